"""`method`: makes a transformation from a formula, and puts its options around `_update.py`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack, cast

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.arguments import (
    ScalarOrSchedule,
    check_flag,
    check_function,
    check_integer,
    check_schedulable,
    check_state,
    check_whole_model,
    value_at,
)
from sam_optax._guards.averaging import check_averaged
from sam_optax._guards.inspection import check_gradient_function
from sam_optax._guards.named_axes import NamedAxes, check_state_stays_shared
from sam_optax._numerics import Tree, is_always, is_staging, is_traced
from sam_optax._numerics.arithmetic import scalar_dtype
from sam_optax._numerics.mesh_axes import Axes, as_copies_like
from sam_optax._params.views import floats, merge, select, trained_weights, zero_gradient
from sam_optax._state import MethodState, SAMState, first_record, make_state, with_record
from sam_optax.frame._door import Frozen, Method
from sam_optax.frame._gradients import Gradients, apply_rule
from sam_optax.frame._monitor import monitored
from sam_optax.frame._options import Options, takes_options
from sam_optax.frame._perturbation import MaskedAscent, perturbed_leaves
from sam_optax.frame._steering import Radius, auto_settings, refuse_auto
from sam_optax.frame._step import Step
from sam_optax.frame._update import (
    Branch,
    Formula,
    Inputs,
    Result,
    one_update,
    with_second_gradient,
    without_second_gradient,
)

Combine = Callable[[Tree, Tree, Tree, Step], tuple[Tree, Tree]]
Reuse = Callable[[Tree, Tree, Step], tuple[Tree, Tree]]


@takes_options
def method(
    combine: Combine,
    rho: Radius = 0.05,
    *,
    ascent: optax.GradientTransformation | None = None,
    init: Callable[[Tree], Tree] | None = None,
    reuse: Reuse | None = None,
    period: int = 1,
    state_type: type | None = None,
    keeps_nan: bool = False,
    needs_g: bool = True,
    through: Callable[[Tree, Step], Tree] | None = None,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Builds a method from the rules that say what to do with `g` and `g_s`.

    A rule gets gradients that are averaged over `axis_name`, in float32 at least, with `None` in
    place of leaves that are not floating-point. If a gradient is not finite, then neither is `u`,
    and the memory keeps its last good value, whatever the rule does.

    Args:
        combine: `(g, g_s, memory, step) → (u, memory)`, for a step with a second gradient.
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        ascent: The direction of `ε̂`, as in `perturbation`; by default `g/‖g‖`.
        init: From the floating-point parameters to the first `memory`, a tree of arrays. The
            memory keeps those dtypes. By default there is none.
        reuse: `(g, memory, step) → (u, memory)`, for a step without a second gradient. By default
            `u = g`.
        period: The counter takes a second gradient on one step in this many, from `start_step` on.
        state_type: A `NamedTuple` to use in place of `MethodState`. It has the fields of
            `SAMState`, and may have `age`. The memory is then a dict of its other fields.
        keeps_nan: A promise that the rules' `u` is not finite if their last gradient is not, as
            with any linear rule. It saves the pass that would make sure.
        needs_g: Whether `combine` uses `g`. If not, it gets `None` on a step with an
            `ascent_grad_fn`, which saves that gradient.
        through: `(params, step) → params`, on the whole tree. `g_s` is then the gradient of
            `L(through(x, step))` at `x = w + ε̂`, as in `cram`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, whose `update` is as described under `sam`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import frame
        >>> def halfway(g, g_s, memory, step):
        ...     return frame.scale(0.5, frame.add_scaled(g, 1, g_s)), memory
        >>> tx = frame.method(halfway, rho=0.5)
        >>> grad_fn, w = jax.grad(lambda w: w**2), jnp.array(1.0)
        >>> u, state = tx.update(grad_fn(w), tx.init(w), w, grad_fn=grad_fn)
        >>> float(u)  # between the slopes at 1 and at 1.5
        2.5
    """
    check_function("combine", combine, "lambda g, g_s, memory, step: (g_s, memory)")
    check_integer("period", period, 5, least=1)
    start_step = options["start_step"]
    check_integer("start_step", start_step, 1000, least=0)
    if through is not None:
        check_function("through", through, "lambda params, step: params")
        why = "the angle that it steers by would measure the compression, and not the radius"
        refuse_auto(rho, "`cram`, or any method with `through`,", why)
    auto, mask = auto_settings(rho), options["mask"]
    fixed_rho = 0.0 if auto else cast(ScalarOrSchedule, rho)
    check_schedulable("rho", fixed_rho, 0.05)
    is_monitored, masked = bool(auto or options["monitor"]), MaskedAscent(ascent, mask)

    def first_state(w: Tree) -> Any:
        view = floats(w)
        state = make_state(
            state_type or (SAMState if init is None else MethodState),
            {} if init is None else init(view),
            radius=jnp.zeros((), scalar_dtype(view)),
            ascent_state=masked.init(w),
            **{name: jnp.zeros((), jnp.int32) for name in ("step", "num_second_grads", "age")},
        )
        if not is_monitored:
            return state
        target_angle = auto.angle if auto and rho == "held_out" else None
        return with_record(state, first_record(state.radius.dtype, bool(auto), target_angle))

    def init_state(params: Tree) -> Any:
        check_whole_model(params)
        value_at("rho", fixed_rho, jnp.zeros((), jnp.int32), jnp.float32)  # Checks a schedule.
        return first_state(Frozen(options["frozen"], trained_weights(params)).trained)

    def run(
        updates: Tree, state: Any, w: Tree, gradients: Gradients, axes: NamedAxes, _: dict
    ) -> tuple[Tree, Any]:
        check_state(state, jax.eval_shape(lambda: first_state(w)))
        state = jax.tree.map(jnp.asarray, state)  # Checkpoints come back as NumPy arrays.
        if needs_g and gradients.cheap_is_optional:
            gradients = dataclasses.replace(gradients, cheap=None)
        has_started, is_due = _timing(state.step, start_step, period, gradients.refresh, axes.batch)

        # Outside `jit`, the functions are inspected until the first step that climbs.
        is_new = is_staging() or is_traced(state.num_second_grads) or not state.num_second_grads
        grads = updates if gradients.aux_to is None else None
        if is_new and is_due is not False:
            perturbed = perturbed_leaves(mask, w)
            program = check_gradient_function(gradients.whole, gradients.name, w, perturbed)
            if program and axes.unaveraged:
                check_averaged(program, gradients.name, w, grads, axes)
            if gradients.cheap and gradients.is_from_own_loop:
                check_gradient_function(gradients.cheap, "ascent_grad_fn", w, perturbed)

        # `g` is taken here if every branch needs it, so that it is compiled once and outside them.
        first, u_like = None, floats(w)
        if grads is not None:
            u_like = select(grads, u_like)
            first = u_like, None
        elif needs_g or not gradients.cheap:
            first = gradients.whole(w)
        ascent_axes = axes.batch + (axes.unaveraged if gradients.cheap else ())
        inputs = Inputs(w, first, gradients, u_like, axes, ascent_axes)

        # A rule may keep the NaN of `g_s`, but beside a cheap ascent `g_s` knows nothing of `g`.
        shows_nan = keeps_nan and not (gradients.cheap and needs_g)
        formula = Formula(
            lambda state: value_at("rho", fixed_rho, state.step, state.radius.dtype),
            masked.climb,
            functools.partial(apply_rule, combine, "combine", shows_nan),
            None if reuse is None else functools.partial(apply_rule, reuse, "reuse", keeps_nan),
            needs_g,
        )

        branches: list[Branch] = [with_second_gradient, without_second_gradient]
        if is_monitored:
            is_unit_ascent = ascent is None and mask is None
            branches = [functools.partial(monitored, auto, is_unit_ascent, x) for x in branches]
        if axes.are_typed:
            branches = [functools.partial(_typed_alike, x) for x in branches]

        climbing, plain = branches
        u, state, aux = one_update(climbing, plain, formula, inputs, state, has_started, is_due)
        if gradients.aux_to is not None:
            gradients.aux_to.aux = aux
        return merge(u, zero_gradient(w) if updates is None else updates), state

    update = Method(
        run, rho, mask, options["frozen"], options["axis_name"], through, period, start_step
    )
    return optax.GradientTransformationExtraArgs(init_state, update)


def _timing(step: jax.Array, start: Any, period: Any, refresh: Any, batch_axes: Axes) -> tuple:
    """Whether the method has started, and whether a second gradient is due: bools if known now."""
    if refresh is None:
        since_start = step - jnp.asarray(start, jnp.int32)
        is_due = is_always(period, 1) or since_start % jnp.asarray(period, jnp.int32) == 0
        return is_always(start, 0) or since_start >= 0, is_due
    check_flag("refresh", refresh)
    if batch_axes and is_traced(refresh):  # Shards in different branches would wait for ever.
        refresh = jax.lax.pmax(refresh.astype(jnp.int32), batch_axes) > 0
    return True, refresh


def _typed_alike(branch: Branch, formula: Formula, inputs: Inputs, state: Any) -> Result:
    """`branch`, with results in types on which all the branches agree under `shard_map`."""
    result = branch(formula, inputs, state)
    check_state_stays_shared(result.state, state, inputs.w)
    u, new_state = as_copies_like((result.u, result.state), state, inputs.axes.params)
    return result._replace(u=u, state=new_state)
