"""Tries whether a compressor of the user's lets a gradient through, by taking that gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from sam_optax._guards.inspection import follow
from sam_optax._numerics import Tree, is_traced, varying_axes
from sam_optax._numerics.arithmetic import is_float, widen

# A function may clip or prune at a fixed size, so it has several chances.
_SCALES = np.array([2**-10, 2**-5, 1, 2**5], np.float32)
_COTANGENT = 2.0**-14  # Like a real gradient, this fits float16 and underflows in float8.
_MOST_WEIGHTS = 2**24


def require_gradient(result: Tree, given: Tree) -> None:
    """Refuses a `result` that has none at all in `given`. Both are inside a gradient."""
    if _trained(jax.tree.leaves(given)) and not _differentiated(jax.tree.leaves(result)):
        _refuse("the weights that it is given")


def check_gradient_flows(function: Callable[[Tree], Tree], params: Tree, result: Tree) -> None:
    """`result` is `function(params)`, inside a gradient. The trial runs now, even under `jit`."""
    paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
    places = _trained(leaves)
    if not places or kinds(result) != kinds(params):  # `cram` has an error for the latter.
        return
    require_gradient(result, params)
    with_gradient = _differentiated(jax.tree.leaves(result))
    tried, size = [], 0
    for i in sorted(places, key=lambda i: np.size(leaves[i])):
        if size < _MOST_WEIGHTS:
            tried.append(i)
            size += np.size(leaves[i])

    def on(places: list[int], weights: list[jax.Array]) -> list[jax.Array]:
        given = dict(zip(places, weights, strict=True))
        whole = [given[i] if i in given else _zeros(w) for i, w in enumerate(leaves)]
        result = jax.tree.leaves(function(jax.tree.unflatten(jax.tree.structure(params), whole)))
        return [result[i] for i in places]

    def trials() -> jax.Array:
        draws = int(np.clip(2**14 // size, 1, 256))  # Few weights are drawn many times.
        scales = np.repeat(_SCALES, draws)
        trial = functools.partial(_trial, functools.partial(on, tried), [leaves[i] for i in tried])
        sums = jax.lax.map(trial, (jax.random.split(jax.random.key(0), len(scales)), scales))
        return sums.reshape(len(_SCALES), draws, len(tried), -1).sum(1)

    weights = jax.eval_shape(lambda: [_zeros(leaves[i]) for i in places])
    program = jax.make_jaxpr(functools.partial(on, places))(weights).jaxpr
    uses_weights = np.compress(follow(program, program.invars)[1], places)
    sums = _run_now(trials)
    for i in np.setdiff1d(uses_weights, with_gradient):
        if sums is None or i not in tried:  # Where there are numbers, they decide.
            _refuse(jax.tree_util.keystr(paths[i]) or "the weights")
    if sums is None:
        return
    own, kept, slope, response, spread = np.moveaxis(sums, -1, 0)
    follows_weights = response > 8 * np.sqrt(spread)
    # Either the kept weights get their own gradient, as in pruning or with any straight-through
    # rule, or the gradient is the true slope of a smooth function. That of a scale is neither.
    flows = (own > 0.6 * kept) | (follows_weights & (slope > 0.6 * response))
    for i in np.compress(follows_weights.any(0) & ~flows.any(0), tried):
        _refuse(jax.tree_util.keystr(paths[i]) or "the weights")


def kinds(tree: Tree) -> dict[str, str]:
    """Each leaf's dtype and shape, by its path."""
    return {
        jax.tree_util.keystr(path) or "the root": (
            f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__
        )
        for path, x in jax.tree.leaves_with_path(tree)
    }


def _trained(leaves: Any) -> list[int]:
    """The places of those that are differentiated, and have more than a byte to hold a gradient."""
    return [i for i in _differentiated(leaves) if leaves[i].dtype.itemsize > 1]


def _differentiated(leaves: Any) -> list[int]:
    """The places of those that the gradient now being taken is following, unlike frozen ones."""
    found: list[int] = []
    places = [i for i, x in enumerate(leaves) if is_float(x)]

    def rule(_: tuple, tangents: tuple) -> tuple:
        found[:] = [i for i, x in zip(places, tangents, strict=True) if type(x) is not SymbolicZero]
        return (), ()

    nothing = jax.custom_jvp(lambda *_: ())
    nothing.defjvp(rule, symbolic_zeros=True)
    nothing(*(leaves[i] for i in places))
    return found


def _trial(function: Callable, like: list[Any], draw: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Five sums for each leaf.

    `slope` is Hutchinson's estimate of the Jacobian's trace. `response` is how far the result
    follows the weights. By Stein's lemma they are about equal unless the function jumps.
    """
    key, scale = draw
    keys = jax.random.split(key, (2, len(like)))

    def noise(key: jax.Array, x: jax.Array, size: Any, spread: float) -> jax.Array:
        u = jax.random.uniform(key, np.shape(x), jnp.float32, -1, 1)
        return _zeros(x) + (size * (jnp.sign(u) + spread * u)).astype(jnp.result_type(x))

    # With magnitudes so near each other, a pruned weight would have counted as much as any.
    weights = [noise(key, w, scale, -0.1) for key, w in zip(keys[0], like, strict=True)]
    results, pullback = jax.vjp(function, weights)
    cotangents = [noise(key, x, _COTANGENT, 0) for key, x in zip(keys[1], results, strict=True)]

    def sums(*arrays: jax.Array) -> jax.Array:
        w, result, cotangent, gradient = (widen(x).real for x in arrays)
        slope, response = jnp.sign(cotangent) * gradient / _COTANGENT, result * w / jnp.mean(w**2)
        terms = jnp.sign(slope), result != 0, slope, response, response**2
        return jnp.stack([jnp.sum(x, dtype=jnp.float32) for x in terms])

    return jnp.stack([*map(sums, weights, results, cotangents, pullback(cotangents)[0])])


def _zeros(x: Any) -> Any:
    """Split as `x` is under `jit`, but the same on every shard of a `shard_map`."""
    if not is_float(x):
        return x
    return jnp.zeros(x.shape, x.dtype) if is_traced(x) and varying_axes(x) else jnp.zeros_like(x)


def _run_now(function: Callable[[], jax.Array]) -> np.ndarray | None:
    """With made-up values for traced ones that it closes over. None if it needs other devices."""
    program = jax.make_jaxpr(function)()
    if any(hasattr(effect, "name") for effect in program.effects):  # That of a collective's axis.
        return None

    def stand_in(x: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jnp.zeros_like(x)
        return jnp.full_like(x, 0.5 if is_float(x) else 1)

    def run() -> jax.Array:
        constants = [stand_in(x) if is_traced(x) else x for x in program.consts]
        return core.jaxpr_as_fun(core.ClosedJaxpr(program.jaxpr, constants))()[0]

    return np.asarray(jax.jit(run).lower().compile()())


def _refuse(name: str) -> None:
    raise ValueError(
        f"No gradient flows through `compress` to {name}, as with plain rounding, so training could"
        " not prepare for it. Declare a straight-through rule:"
        " `sam_optax.compression.straight_through(jnp.round)`, or"
        " `w + jax.lax.stop_gradient(rounded - w)` in your own function."
    )
