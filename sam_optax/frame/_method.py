"""One update of a two-gradient method, from `g` to `u`."""

from collections.abc import Callable
from typing import Any, Unpack, cast

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.auto_radius import Radius, auto_settings, refuse_auto
from sam_optax._ascents.perturber import GradFn, Perturbation, Perturber
from sam_optax._guards.arguments import ScalarOrSchedule, check_function, check_integer
from sam_optax._guards.known_states import register_state
from sam_optax._guards.shapes import (
    check_rule_result,
    check_state,
    check_whole_model,
    require_params,
)
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import flag_unless
from sam_optax._numerics.dtypes import scalar_dtype
from sam_optax._numerics.mesh_axes import AxisName, batch_mean
from sam_optax._numerics.tracing import branch, is_always
from sam_optax._params.views import displace, floats, merge, select, zero_gradient
from sam_optax.frame._call import Call, trained_weights
from sam_optax.frame._frozen import Frozen
from sam_optax.frame._gradients import Gradients, GradWithAux
from sam_optax.frame._interception import Description, replaceable
from sam_optax.frame._monitor import Monitor, init_monitor, is_probe_step, split_off_record
from sam_optax.frame._options import Options, takes_options
from sam_optax.frame._state import MethodState, SAMState, as_fields, make_state, memory_of
from sam_optax.frame._step import Step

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
        rho: The radius, an Optax schedule of the step counted from 0, or `"auto"`.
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
    auto = auto_settings(rho)
    is_monitored = bool(auto or options["monitor"])
    perturber = Perturber(0.0 if auto else cast(ScalarOrSchedule, rho), ascent, options["mask"])
    state_type = state_type or (SAMState if init is None else MethodState)
    register_state(state_type)

    def init_state(params: Tree) -> Any:
        check_whole_model(params)
        params = Frozen(options["frozen"], trained_weights(params)).trained
        w, ascent_state = floats(params), perturber.init(params)
        return make_state(
            state_type,
            {} if init is None else init(w),
            radius=jnp.zeros((), scalar_dtype(w)),
            ascent_state=init_monitor(w, auto, ascent_state) if is_monitored else ascent_state,
            **{name: jnp.zeros((), jnp.int32) for name in ("step", "num_second_grads", "age")},
        )

    def with_second_gradient(call: Call, gradients: Gradients, monitor: Monitor, probe: Any) -> Any:
        state = _aged(call.state)._replace(
            radius=monitor.radius(perturber.radius(call.state.step, call.state.radius.dtype)),
            num_second_grads=optax.safe_increment(call.state.num_second_grads),
        )
        step = Step(state, call.batch_axes, call.param_axes)

        def perturb(g: Tree) -> Perturbation:
            where = call.params, state.radius, call.param_axes
            return perturber(g, state.ascent_state, *where, gradients.for_ascent)

        is_cheap = gradients.has_cheap_ascent
        local_g = gradients.first() if needs_g or not is_cheap else None
        g_ascent = gradients.for_ascent(call.params) if is_cheap else local_g
        climb = perturb(g_ascent) if ascent is None else monitor.limited(perturb(g_ascent))
        probe = probe if local_g is None else True
        ascent_sizes = monitor.ascent_sizes(probe, g_ascent, climb, state.radius)

        moved = displace(call.params, climb.epsilon)
        on_the_way = None if through is None else lambda params: through(params, step)
        local_g_s = gradients.second(moved, climb.epsilon, g_ascent, on_the_way)
        g = None if local_g is None else step._average(local_g, watch=is_cheap)
        # From here on g_s speaks for the ascent too, which tells the other shards at no cost.
        g_s = step._average(flag_unless(climb.is_finite, local_g_s))

        u, state = finish("combine", combine(g, g_s, memory_of(state), step), g_s, state, step)

        if call.batch_axes and jax.tree.leaves(climb.ascent_state):
            # The ascent's state follows the mean gradient, so that every shard has the same.
            climb = perturb(batch_mean(g_ascent, call.batch_axes) if is_cheap else g)
        state = state._replace(ascent_state=step.if_finite(climb.ascent_state, state.ascent_state))
        if step.age is not None:
            state = state._replace(age=step.if_finite(0, step.age))

        def whole_g() -> Tree:
            return batch_mean(gradients.first_for_a_probe(), call.batch_axes) if g is None else g

        record = monitor.measured(probe, ascent_sizes, whole_g, g_s, state)
        return u, state, record, probe if g is None else 0

    def without_second_gradient(call: Call, gradients: Gradients, started: bool) -> Any:
        state = _aged(call.state) if started else call.state
        if reuse is None or not started:
            return batch_mean(gradients.first(), call.batch_axes), state
        step = Step(state, call.batch_axes, call.param_axes)
        g = step._average(gradients.first())
        return finish("reuse", reuse(g, memory_of(state), step), g, state, step)

    def finish(rule: str, result: Any, g: Tree, state: Any, step: Step) -> tuple[Tree, Any]:
        """A rule's result, checked, and made safe from a non-finite gradient."""
        check_rule_result(rule, result, g, memory_of(state))
        u, memory = select(result[0], g), step.if_finite(result[1], memory_of(state))
        # A rule may hide a NaN, as a `where` does.
        u = u if keeps_nan and len(step._watched) == 1 else flag_unless(step._finite, u)
        return u, state._replace(**as_fields(state_type, memory))

    def update(
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        grad_fn: GradFn | None = None,
        value_fn: Callable | None = None,
        ascent_grad_fn: GradFn | None = None,
        refresh: Any = None,
        probe: Any = None,
        param_axes: AxisName = None,
        **extra_args: Any,
    ) -> tuple[Tree, Any]:
        require_params(params, "A SAM method")
        check_state(state, jax.eval_shape(lambda: init_state(params)))
        state = jax.tree.map(jnp.asarray, state)  # Checkpoints come back as NumPy arrays.
        state, record = split_off_record(state)
        frozen = Frozen(options["frozen"], trained_weights(params))
        params = frozen.trained
        updates = None if updates is None else frozen.gradient(updates, "`grads`")
        grads = None if isinstance(grad_fn, GradWithAux) else updates
        call = Call(grads, state, params, options["axis_name"], param_axes, extra_args)
        gradients = Gradients(call, frozen, grad_fn, value_fn, ascent_grad_fn, extra_args)
        monitor = Monitor(call, record, auto)
        if refresh is not False:
            gradients.require_function()

        if refresh is None:
            since_start = state.step - jnp.asarray(start_step, jnp.int32)
            started = is_always(start_step, 0) or since_start >= 0
            due = is_always(period, 1) or since_start % jnp.asarray(period, jnp.int32) == 0
        else:
            started, due = True, call.agreed("refresh", refresh)
        if probe is None:
            probe = is_monitored and is_probe_step(state.num_second_grads)

        def close(u: Tree, state: Any, record: Any = record, probes: Any = 0) -> Any:
            cost, aux = gradients.end_branch()
            return call.result(u, monitor.stored(record, state, lambda: cost() + probes)), aux

        (u, new_state), aux = branch(
            started,
            lambda: branch(
                due,
                lambda: close(
                    *with_second_gradient(call, gradients, monitor, call.agreed("probe", probe))
                ),
                lambda: close(*without_second_gradient(call, gradients, started=True)),
            ),
            lambda: close(*without_second_gradient(call, gradients, started=False)),
        )
        if isinstance(grad_fn, GradWithAux):
            grad_fn.aux = aux
        u = frozen.with_zeros(merge(u, zero_gradient(params) if updates is None else updates))
        return u, new_state._replace(step=optax.safe_increment(state.step))

    tx = optax.GradientTransformationExtraArgs(init_state, update)
    masks = options["mask"], options["frozen"]
    return replaceable(Description(tx, rho, *masks, options["axis_name"], period, start_step))


def _aged(state: Any) -> Any:
    return state._replace(age=optax.safe_increment(state.age)) if "age" in state._fields else state
