"""One update of a two-gradient method: from the gradient `g` to the `u` that it hands on.

Start with `with_second_gradient`. Gradients here are views: trees like the parameters, with `None`
for each leaf that is not floating-point. Each is one shard's own until it is averaged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb
from sam_optax._guards.named_axes import NamedAxes
from sam_optax._numerics import Tree, choose
from sam_optax._numerics.arithmetic import flag_unless, keep_if
from sam_optax._numerics.mesh_axes import Axes, batch_mean, wide_mean
from sam_optax._numerics.norms import norm, projection
from sam_optax._params.views import merge
from sam_optax.frame._gradients import Gradients
from sam_optax.frame._perturbation import perturb
from sam_optax.frame._step import Step


class Formula(NamedTuple):
    """What sets one method apart. A rule maps gradients, state and `Step` to `u` and state."""

    radius: Callable[[Any], jax.Array]  # From the state.
    climb: Callable[..., Climb]
    combine: Callable[[tuple, Any, Step], tuple[Tree, Any]]
    reuse: Callable[[tuple, Any, Step], tuple[Tree, Any]] | None
    needs_g: bool  # Whether `combine` uses it.


class Inputs(NamedTuple):
    w: Tree
    first: tuple[Tree, Any] | None  # The gradient at `w` and its aux, if they have been taken.
    gradients: Gradients
    u_like: Tree  # A view in the dtypes that `u` is to have.
    axes: NamedAxes
    ascent_axes: Axes  # Those over which the ascent may differ, though the state may not.


class Info(NamedTuple):
    """What a second gradient has shown, for the monitor. `g` is `None` if it was not taken."""

    g: Tree
    g_s: Tree
    g_s_norm: Any  # `None` if `g` was taken, as the monitor then takes all the norms at once.
    climb: Climb
    is_perturbed: Any
    is_finite: jax.Array


class Result(NamedTuple):
    u: Tree
    state: Any
    aux: Any
    info: Info | None = None


Branch = Callable[[Formula, Inputs, Any], Result]


def with_second_gradient(formula: Formula, inputs: Inputs, state: Any) -> Result:
    w, first, gradients, u_like, axes, ascent_axes = inputs
    # The `where` changes no value. If the old radius were not read, `jit` would drop that input,
    # pair the other donated scalars with the wrong results, and spend a kernel on copying each.
    radius = jnp.where(True, formula.radius(state), state.radius)
    state = state._replace(radius=radius)

    # 1. The gradient at w. With a cheap ascent, only a rule that uses it pays for the whole of it.
    is_cheap, for_ascent = gradients.cheap is not None, gradients.cheap or gradients.whole
    g = first[0] if first and (formula.needs_g or not is_cheap) else None
    g_ascent = for_ascent(w)[0] if is_cheap else g

    # 2. The climb to w + ε̂.
    ascent_arguments = state.ascent_state, w, axes.params, radius, lambda x: for_ascent(x)[0]
    climb = formula.climb(g_ascent, *ascent_arguments)
    top, is_perturbed = perturb(w, radius, climb, is_cheap), True
    if is_cheap:
        has_moved = jnp.isfinite(climb.size) & (climb.size != 0)
        is_perturbed = batch_mean(has_moved.astype(jnp.float32), ascent_axes) > 0
    count = state.num_second_grads
    count = jnp.where(is_perturbed, optax.safe_increment(count), count)
    state = state._replace(num_second_grads=count)

    # 3. The second gradient, there. A batch whose first gradient is not finite shows in it.
    second = gradients.second
    g_s, aux = second(top, Step(state, axes.params)) if second else gradients.whole(top)
    aux = first[1] if first and gradients.aux_is_from_w else aux
    if not is_cheap:
        g_s = flag_unless(jnp.isfinite(climb.size), g_s)

    # 4. The method's rule, on the shards' means.
    as_given = g_s if g is None else g
    g, g_s = wide_mean(g, axes.batch), wide_mean(g_s, axes.batch)
    # Any sum over the gradients shows whether they are finite. LookSAM's rule takes this one too,
    # so XLA finds it once, and it finds neither unless something uses the answer.
    any_sum = projection(g_s, g, axes.params)[1] if formula.needs_g else norm(g_s, axes.params)
    is_finite = jnp.isfinite(any_sum)
    step = Step(state, axes.params, is_finite, (g_s if g is None else g, as_given))
    u, state = formula.combine((g, g_s), state, step)

    # 5. The ascent's state. It follows the mean gradient, so that every shard has the same.
    shared = climb
    if ascent_axes and jax.tree.leaves(climb.state):
        shared = formula.climb(
            wide_mean(g_ascent, ascent_axes) if is_cheap else g, *ascent_arguments
        )
    ascent_state = keep_if(is_finite & jnp.isfinite(shared.size), shared.state, state.ascent_state)
    state = state._replace(ascent_state=ascent_state)
    if step.age is not None:
        state = state._replace(age=step.if_finite(0, step.age))
    g_s_norm = any_sum if g is None else None
    info = Info(g, g_s, g_s_norm, climb, is_perturbed, is_finite)
    return Result(merge(u, u_like), state, aux, info)


def without_second_gradient(formula: Formula, inputs: Inputs, state: Any) -> Result:
    w, first, gradients, u_like, axes, _ = inputs
    local_g, aux = first or gradients.whole(w)
    if formula.reuse is None:
        return Result(merge(batch_mean(local_g, axes.batch), u_like), state, aux)
    g = wide_mean(local_g, axes.batch)
    step = Step(state, axes.params, jnp.isfinite(norm(g, axes.params)), (g, local_g))
    u, state = formula.reuse((g,), state, step)
    return Result(merge(u, u_like), state, aux)


def one_update(
    climbing: Branch,
    plain: Branch,
    formula: Formula,
    inputs: Inputs,
    state: Any,
    has_started: Any,
    is_due: Any,
) -> tuple[Tree, Any, Any]:
    """`u`, the state and the aux, from one of the two branches above, which options may wrap."""
    if "age" in state._fields:
        age = jnp.where(has_started, optax.safe_increment(state.age), state.age)
        state = state._replace(age=age)
    given = formula, inputs, state
    u, new_state, aux = choose(
        has_started,
        lambda: choose(is_due, lambda: climbing(*given)[:3], lambda: plain(*given)[:3]),
        lambda: plain(formula._replace(reuse=None), inputs, state)[:3],
    )
    return u, new_state._replace(step=optax.safe_increment(state.step)), aux
