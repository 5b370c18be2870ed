"""The methods' formulas in plain JAX, with the naive norm and no guard against bad numbers.

Each maps a loss, the parameters, a state and a batch to the next parameters and state. The state
is a pair of the formula's own memory and the optimiser's state.
"""

import jax
import jax.numpy as jnp
import optax
from optax import tree

from benchmarks.gpu.models import Loss, Tree

RHO, ALPHA, PERIOD, DECAY, STRIDE, ANGLE = 0.05, 0.3, 5, 0.9, 16, 0.6
OPTIMIZER = optax.adamw(1e-3)
CONTRIB_SAM = optax.contrib.sam(
    OPTIMIZER, optax.chain(optax.contrib.normalize(), optax.sgd(RHO)), opaque_mode=True
)


def _descend(params: Tree, u: Tree, memory: Tree, inner: Tree) -> tuple[Tree, Tree]:
    updates, inner = OPTIMIZER.update(u, inner, params)
    return optax.apply_updates(params, updates), (memory, inner)


def _second_gradient(loss: Loss, params: Tree, batch: Tree, g: Tree, rho: Tree = RHO) -> Tree:
    return jax.grad(loss)(tree.add_scale(params, rho / tree.norm(g), g), batch)


def init_base(params: Tree) -> Tree:
    return None, OPTIMIZER.init(params)


def base(loss: Loss, params: Tree, state: Tree, batch: Tree) -> tuple[Tree, Tree]:
    return _descend(params, jax.grad(loss)(params, batch), *state)


def contrib_sam(loss: Loss, params: Tree, state: Tree, batch: Tree) -> tuple[Tree, Tree]:
    grad_fn = jax.grad(lambda p, *_: loss(p, batch))  # Optax passes an index too.
    updates, state = CONTRIB_SAM.update(grad_fn(params), state, params, grad_fn=grad_fn)
    return optax.apply_updates(params, updates), state


def init_with_tree(params: Tree) -> Tree:
    """The memory is a tree, its norm, and a count of steps."""
    memory = tree.zeros_like(params), jnp.ones(()), jnp.zeros((), jnp.int32)
    return memory, OPTIMIZER.init(params)


def looksam(
    loss: Loss, params: Tree, state: Tree, batch: Tree, refresh: bool | None = None
) -> tuple[Tree, Tree]:
    (g_v, size, step), inner = state
    g = jax.grad(loss)(params, batch)

    def refreshing() -> Tree:
        g_s = _second_gradient(loss, params, batch, g)
        new = tree.add_scale(g_s, -tree.vdot(g, g_s) / tree.norm(g, squared=True), g)
        return g_s, new, tree.norm(new)

    def reusing() -> Tree:
        return tree.add_scale(g, ALPHA * tree.norm(g) / size, g_v), g_v, size

    if refresh is None:
        u, *kept = jax.lax.cond(step % PERIOD == 0, refreshing, reusing)
    else:
        u, *kept = refreshing() if refresh else reusing()
    return _descend(params, u, (*kept, step + 1), inner)


def momentum_sam(loss: Loss, params: Tree, state: Tree, batch: Tree) -> tuple[Tree, Tree]:
    (m, size, step), inner = state
    g, w = jax.grad(loss)(params, batch), tree.add_scale(params, RHO / size, m)
    m = tree.add_scale(g, DECAY, m)
    size = tree.norm(m)
    w, state = _descend(w, g, (m, size, step + 1), inner)
    return tree.add_scale(w, -RHO / size, m), state


def init_steered(params: Tree) -> Tree:
    return jnp.array(RHO), OPTIMIZER.init(params)


def steered(loss: Loss, params: Tree, state: Tree, batch: Tree) -> tuple[Tree, Tree]:
    """It takes every norm that the radius is steered by. The arithmetic on them is simpler."""
    rho, inner = state
    part = batch[:: min(STRIDE, len(batch) // 8)]
    g = jax.grad(loss)(params, part)
    moved = tree.add_scale(params, rho / tree.norm(g), g)
    turned, g_s = jax.grad(loss)(moved, part), jax.grad(loss)(moved, batch)
    first, second, gap, whole = map(tree.norm, (g, turned, tree.sub(turned, g), g_s))
    angle = jnp.arccos((first**2 + second**2 - gap**2) / (2 * first * second))
    load = angle / (ANGLE * jnp.sqrt(first / whole))
    weights = tree.norm(jax.tree.map(lambda g, w: jnp.where(g == 0, 0, w), g, params))
    u = tree.where(jnp.isfinite(whole), g_s, tree.zeros_like(g_s))
    return _descend(params, u, jnp.minimum(rho / load**0.1, weights / 4), inner)
