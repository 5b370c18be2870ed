"""`method`: makes a transformation from a formula. Its `update` wraps the one in `_update.py`."""

import functools
from collections.abc import Callable
from typing import Any, Unpack, cast

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.masked import GradFn, MaskedAscent, perturbed_leaves
from sam_optax._guards.arguments import (
    ScalarOrSchedule,
    check_flag,
    check_function,
    check_integer,
    check_schedulable,
    value_at,
)
from sam_optax._guards.inspection import share_of_work
from sam_optax._guards.interception import Description, replaceable
from sam_optax._guards.named_axes import check_local, find_axes
from sam_optax._guards.shapes import check_state, check_whole_model, require_params
from sam_optax._numerics import Tree
from sam_optax._numerics.dtypes import scalar_dtype
from sam_optax._numerics.mesh_axes import AxisName
from sam_optax._numerics.tracing import is_staging, is_traced
from sam_optax._params.views import floats, merge, trained_weights, zero_gradient
from sam_optax.frame._auto_radius import Radius, auto_settings, refuse_auto
from sam_optax.frame._frozen import Frozen
from sam_optax.frame._gradient_functions import StepGradient, read_functions, require_function
from sam_optax.frame._inputs import inputs_of
from sam_optax.frame._monitor import first_record, monitored
from sam_optax.frame._options import Options, takes_options
from sam_optax.frame._shards import agreed, local_gradients, typed_alike
from sam_optax.frame._state import MethodState, SAMState, make_state
from sam_optax.frame._step import Step
from sam_optax.frame._through import passing_through
from sam_optax.frame._update import Combine, Formula, Reuse, one_update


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
    auto, mask, axis_name = auto_settings(rho), options["mask"], options["axis_name"]
    fixed_rho = 0.0 if auto else cast(ScalarOrSchedule, rho)
    check_schedulable("rho", fixed_rho, 0.05)
    is_monitored, masked = bool(auto or options["monitor"]), MaskedAscent(ascent, mask)
    formula = Formula(
        fixed_rho, masked.climb, combine, reuse, period, start_step, needs_g, keeps_nan
    )
    tried: set[str] = set()

    def first_state(params: Tree) -> Any:
        w, ascent_state = floats(params), masked.init(params)
        if is_monitored:
            ascent_state = first_record(w, auto, bool(auto) and rho == "held_out", ascent_state)
        return make_state(
            state_type or (SAMState if init is None else MethodState),
            {} if init is None else init(w),
            radius=jnp.zeros((), scalar_dtype(w)),
            ascent_state=ascent_state,
            **{name: jnp.zeros((), jnp.int32) for name in ("step", "num_second_grads", "age")},
        )

    def init_state(params: Tree) -> Any:
        check_whole_model(params)
        value_at("rho", fixed_rho, jnp.zeros((), jnp.int32), jnp.float32)  # Checks a schedule.
        return first_state(Frozen(options["frozen"], trained_weights(params)).trained)

    def update(
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        grad_fn: GradFn | None = None,
        value_fn: Callable | None = None,
        ascent_grad_fn: GradFn | None = None,
        refresh: Any = None,
        param_axes: AxisName = None,
        **extra_args: Any,
    ) -> tuple[Tree, Any]:
        # What was given.
        require_params(params, "A SAM method")
        check_flag("refresh", refresh)
        params = trained_weights(params)
        frozen = None if options["frozen"] is None else Frozen(options["frozen"], params)
        params = frozen.trained if frozen else params
        check_state(state, jax.eval_shape(lambda: first_state(params)))
        state = jax.tree.map(jnp.asarray, state)  # Checkpoints come back as NumPy arrays.
        axes = find_axes(axis_name, extra_args.get("axis_name"), param_axes, params)
        if refresh is not False or updates is None:
            require_function(grad_fn, value_fn)
        functions, aux_holder = read_functions(
            grad_fn, value_fn, ascent_grad_fn, params, axes.batch, extra_args
        )
        of_step = grad_fn if isinstance(grad_fn, StepGradient) else None
        if needs_g and of_step and of_step.only_to_save:
            functions = functions._replace(cheap=None)

        # The options. Each wraps the gradient functions, or the branches of the update.
        wrappers: list[Any] = []
        if through:
            functions = passing_through(through, functions, params, axes.batch, tried)
        if frozen:
            functions = functions.between(frozen.put_back, frozen.gradient)
            updates = None if updates is None else frozen.gradient(updates, "`grads`")
        grads = updates if aux_holder is None else None
        if axes.batch:
            check_local(floats(grads), axes.batch, "`grads`")
            functions = local_gradients(functions, axes.batch)
            refresh = agreed(refresh, axes.batch)
        if is_monitored:
            cost = 1.0
            if functions.cheap and refresh is not False:
                known = of_step and of_step.ascent_share
                cost = known or share_of_work(functions.cheap, functions.whole, params)
            is_unit = ascent is None and mask is None
            wrappers.append(functools.partial(monitored, auto, cost, is_unit))
        if axes.are_typed:
            wrappers.append(typed_alike)

        # The update itself. Outside `jit`, its functions are inspected until the first that climbs.
        is_new = is_staging() or is_traced(state.num_second_grads) or not state.num_second_grads
        perturbed = perturbed_leaves(mask, params) if is_new and refresh is not False else None
        inputs = inputs_of(grads, params, functions, needs_g, axes, perturbed)
        u, state, aux, _ = one_update(formula, inputs, state, refresh, wrappers)
        if aux_holder is not None:
            aux_holder.aux = aux
        u = merge(u, zero_gradient(params) if updates is None else updates)  # Puts back the rest.
        return frozen.with_zeros(u) if frozen else u, state

    tx = optax.GradientTransformationExtraArgs(init_state, update)
    return replaceable(Description(tx, rho, mask, options["frozen"], axis_name, period, start_step))
