"""One update of a two-gradient method: from the gradient `g` to the `u` that it hands on.

Start with `with_second_gradient`. `_method.py` makes the arguments, and adds the options around
them. Gradients here are views: trees like the parameters, with `None` for each leaf that is not
floating-point. Each is one shard's own until it is averaged.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.protocol import Climb
from sam_optax._guards.arguments import ScalarOrSchedule, value_at
from sam_optax._guards.shapes import check_rule_result
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import flag_unless, keep_if, scale
from sam_optax._numerics.mesh_axes import Axes, batch_mean, wide_mean
from sam_optax._numerics.norms import norm, projection
from sam_optax._numerics.tracing import choose, is_always
from sam_optax._params.views import displace, merge, select
from sam_optax.frame._state import memory_of, with_memory
from sam_optax.frame._step import Step

Combine = Callable[[Tree, Tree, Tree, Step], tuple[Tree, Tree]]
Reuse = Callable[[Tree, Tree, Step], tuple[Tree, Tree]]


class Formula(NamedTuple):
    """What sets one method apart. `climb` is its ascent; `method` explains the other fields."""

    rho: ScalarOrSchedule
    climb: Callable[..., Climb]
    combine: Combine
    reuse: Reuse | None
    period: Any
    start_step: Any
    needs_g: bool
    keeps_nan: bool


class Inputs(NamedTuple):
    """The weights `w` and the gradients of one batch. Each function returns `(gradient, aux)`."""

    w: Tree
    at_w: Callable[[], tuple[Tree, Any]]
    at_perturbed: Callable[[Tree, Step], tuple[Tree, Any]]
    for_ascent: Callable[[Tree], tuple[Tree, Any]]
    is_cheap: bool  # Whether `for_ascent` is cheaper than the other two, and not the same.
    u_like: Tree  # A view in the dtypes that `u` is to have.
    batch_axes: Axes  # The named axes that split the batch; usually none.
    param_axes: Axes  # Those that split the weights; usually none.
    ascent_axes: Axes  # Those over which the ascent may differ, though the state may not.


class Info(NamedTuple):
    """What a second gradient has shown, for the monitor. `g` is `None` if it was not taken."""

    g: Tree
    g_s: Tree
    g_s_norm: Any  # `None` if `g` was taken.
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
    w, batch_axes, param_axes = inputs.w, inputs.batch_axes, inputs.param_axes
    radius = value_at("rho", formula.rho, state.step, state.radius.dtype)
    # This changes no value. If the old radius were not read, `jit` would drop that input, pair the
    # other donated scalars with the wrong results, and spend a kernel on copying each.
    radius = jnp.where(True, radius, state.radius)
    state = state._replace(radius=radius)

    # 1. The gradient at w. With a cheap ascent, only a rule that uses it pays for the whole of it.
    g = inputs.at_w()[0] if formula.needs_g or not inputs.is_cheap else None
    g_ascent = inputs.for_ascent(w)[0] if inputs.is_cheap else g

    # 2. The perturbation ε̂.
    ascent_arguments = state.ascent_state, w, param_axes, radius, lambda x: inputs.for_ascent(x)[0]
    climb = formula.climb(g_ascent, *ascent_arguments)
    epsilon, is_perturbed = scale(radius, climb.direction), True
    if inputs.is_cheap:
        # A sub-batch may hold no targets, and its loss be 0/0, where the batch's is sound.
        is_sound = jnp.isfinite(climb.size)
        epsilon = jax.tree.map(lambda x: jnp.where(is_sound, x, 0), epsilon)
        has_moved = (is_sound & (climb.size != 0)).astype(jnp.float32)
        is_perturbed = batch_mean(has_moved, inputs.ascent_axes) > 0
    count = state.num_second_grads
    count = jnp.where(is_perturbed, optax.safe_increment(count), count)
    state = state._replace(num_second_grads=count)

    # 3. The second gradient, at w + ε̂. A batch whose first gradient is not finite shows in it.
    g_s, aux = inputs.at_perturbed(displace(w, epsilon), Step(state, param_axes))
    if not inputs.is_cheap:
        g_s = flag_unless(jnp.isfinite(climb.size), g_s)

    # 4. The method's rule, on the shards' means.
    as_given = g_s if g is None else g
    g, g_s = wide_mean(g, batch_axes), wide_mean(g_s, batch_axes)
    # Any sum over the gradients shows whether they are finite. LookSAM's rule takes this one too,
    # so XLA finds it once, and it finds neither unless something uses the answer.
    any_sum = projection(g_s, g, param_axes)[1] if formula.needs_g else norm(g_s, param_axes)
    is_finite = jnp.isfinite(any_sum)
    step = Step(state, param_axes, is_finite, (g_s if g is None else g, as_given))
    result = formula.combine(g, g_s, memory_of(state), step)
    check_rule_result("combine", result, g_s, memory_of(state))

    # 5. The result. After a gradient that is not finite, `u` shows it and no memory changes.
    # A rule may promise that for `g_s`, but beside a cheap ascent `g_s` knows nothing of `g`.
    shows_nan = formula.keeps_nan and not (inputs.is_cheap and formula.needs_g)
    u = select(result[0], g_s) if shows_nan else flag_unless(is_finite, select(result[0], g_s))
    shared = climb
    if inputs.ascent_axes and jax.tree.leaves(climb.state):
        # The ascent's state follows the mean gradient, so that every shard has the same.
        mean = wide_mean(g_ascent, inputs.ascent_axes) if inputs.is_cheap else g
        shared = formula.climb(mean, *ascent_arguments)
    ascent_state = keep_if(is_finite & jnp.isfinite(shared.size), shared.state, state.ascent_state)
    state = with_memory(state, step.if_finite(result[1], memory_of(state)))
    state = state._replace(ascent_state=ascent_state)
    if step.age is not None:
        state = state._replace(age=step.if_finite(0, step.age))
    info = Info(g, g_s, any_sum if g is None else None, climb, is_perturbed, is_finite)
    return Result(merge(u, inputs.u_like), state, aux, info)


def without_second_gradient(formula: Formula, inputs: Inputs, state: Any) -> Result:
    local_g, aux = inputs.at_w()
    if formula.reuse is None:
        return Result(merge(batch_mean(local_g, inputs.batch_axes), inputs.u_like), state, aux)
    g = wide_mean(local_g, inputs.batch_axes)
    is_finite = jnp.isfinite(norm(g, inputs.param_axes))
    step = Step(state, inputs.param_axes, is_finite, (g, local_g))
    result = formula.reuse(g, memory_of(state), step)
    check_rule_result("reuse", result, g, memory_of(state))
    u = select(result[0], g)
    u = u if formula.keeps_nan else flag_unless(is_finite, u)
    state = with_memory(state, step.if_finite(result[1], memory_of(state)))
    return Result(merge(u, inputs.u_like), state, aux)


def one_update(
    formula: Formula,
    inputs: Inputs,
    state: Any,
    refresh: Any,
    wrappers: Sequence[Callable[[Branch], Branch]],
) -> Result:
    """Takes one of the two branches above, and counts the step. The last wrapper is outermost.

    A `refresh` that the user gives replaces the counter's rule whole, `start_step` included.
    """
    started, due = True, refresh
    if refresh is None:
        since_start = state.step - jnp.asarray(formula.start_step, jnp.int32)
        started = is_always(formula.start_step, 0) or since_start >= 0
        period = jnp.asarray(formula.period, jnp.int32)
        due = is_always(formula.period, 1) or since_start % period == 0
    if "age" in state._fields:
        state = state._replace(age=jnp.where(started, optax.safe_increment(state.age), state.age))

    def take(chosen: Branch, formula: Formula = formula) -> Result:
        for wrap in wrappers:
            chosen = wrap(chosen)
        return chosen(formula, inputs, state)._replace(info=None)

    result = choose(
        started,
        lambda: choose(
            due, lambda: take(with_second_gradient), lambda: take(without_second_gradient)
        ),
        lambda: take(without_second_gradient, formula._replace(reuse=None)),
    )
    return result._replace(state=result.state._replace(step=optax.safe_increment(state.step)))
