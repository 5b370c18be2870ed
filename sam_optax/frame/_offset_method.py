"""One update of a one-gradient method, which keeps the loop's parameters perturbed."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards import SetupError
from sam_optax._guards.arguments import (
    ScalarOrSchedule,
    check_schedulable,
    check_state,
    check_transformation,
    check_whole_model,
    is_shaped_like,
    value_at,
)
from sam_optax._guards.named_axes import NamedAxes
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import add_scaled, is_float, scalar_dtype, widen
from sam_optax._numerics.mesh_axes import wide_mean
from sam_optax._numerics.norms import norm
from sam_optax._params.views import floats, is_none, merge, others, select
from sam_optax._state import is_offset, make_state, memory_of, method_states, with_memory
from sam_optax.frame._door import Frozen, Method
from sam_optax.frame._gradients import Gradients
from sam_optax.frame._options import BasicOptions, takes_options
from sam_optax.frame._perturbation import perturbed_leaves
from sam_optax.frame._steering import refuse_auto
from sam_optax.frame._step import Step

NO_ASCENT = (
    "`momentum_sam` climbs along its momentum on every step, and has no ascent to cheapen or to"
    " skip. Leave out `ascent_fraction`, `ascent_args`, `ascent_grad_fn` and `refresh`."
)


@takes_options
def offset_method(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    rho: ScalarOrSchedule,
    *,
    init: Callable[[Tree], Tree],
    advance: Callable[[Tree, Tree, Step], Tree],
    state_type: type,
    **options: Unpack[BasicOptions],
) -> optax.GradientTransformationExtraArgs:
    """Builds a method that perturbs the loop's own parameters, from what earlier steps saw.

    `optimizer` sees the unperturbed weights `w` that are not `frozen`. `eval_params` returns `w`.

    Args:
        optimizer: The optimiser, with any clipping and weight decay.
        rho: The radius, or a schedule. The state's `radius` is its value on the last finite step.
        init: From the perturbed leaves, in float32 at least, to the first memory.
        advance: `(g, memory, step) → memory`, with `g` on the perturbed leaves alone.
        state_type: A `NamedTuple` with the fields `step`, `radius` and `inner_state`, and a method
            `way_back()` that gives `w` less the loop's parameters, zero at first. The memory is its
            field `memory`, or else a dict of its other fields.
        **options: The options that all methods share.

    Returns:
        A complete optimiser. Its `update` needs `params`, but no `grad_fn`.

    Example:
        >>> from typing import NamedTuple
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> from sam_optax import frame
        >>> class State(NamedTuple):
        ...     step: int
        ...     radius: float
        ...     inner_state: optax.OptState
        ...     memory: optax.Updates
        ...     def way_back(self):  # The loop sits one ascent step along the last gradient.
        ...         return frame.scale(-self.radius, self.memory)
        >>> tx = frame.offset_method(
        ...     optax.sgd(0.0), 0.5, init=optax.tree.zeros_like,
        ...     advance=lambda g, memory, step: g, state_type=State)
        >>> w = jnp.array(1.0)
        >>> update, state = tx.update(2 * w, tx.init(w), w)
        >>> float(w + update), float(sam_optax.eval_params(state, w + update))
        (2.0, 1.0)
    """
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    check_transformation("optimizer", optimizer, "optax.sgd(0.1)")
    refuse_auto(rho, "`momentum_sam`", "it takes no second gradient to steer by")
    check_schedulable("rho", rho, 0.3)
    inner, mask = optax.with_extra_args_support(optimizer), options["mask"]

    def own_state(params: Tree) -> Any:
        check_whole_model(params)
        return make_state(
            state_type,
            init(widen(perturbed_leaves(mask, params))),
            step=jnp.zeros((), jnp.int32),
            radius=jnp.zeros((), scalar_dtype(floats(params))),
            inner_state=None,
        )

    def init_state(params: Tree) -> Any:
        params = Frozen(options["frozen"], params).trained
        inner_state = inner.init(params)
        if method_states(inner_state):
            raise ValueError(
                "`optimizer` holds another SAM method, but the gradient that `momentum_sam` is"
                " given is already perturbed. Wrap the base optimiser alone."
            )
        if any(w.dtype.itemsize < 4 for w in jax.tree.leaves(perturbed_leaves(mask, params))):
            raise SetupError(
                "`momentum_sam` moves the weights out and back on every step, so 16-bit ones would"
                " drift by rounding. Keep them in float32 and cast inside the model, or use `sam`."
            )
        return own_state(params)._replace(inner_state=inner_state)

    def run(
        updates: Tree, state: Any, params: Tree, gradients: Gradients, axes: NamedAxes, extra: dict
    ) -> tuple[Tree, Any]:
        if gradients.cheap or (gradients.refresh is not None and not gradients.is_from_own_loop):
            raise TypeError(NO_ASCENT)
        own = state._replace(inner_state=None) if is_offset(state) else state
        check_state(own, jax.eval_shape(lambda: own_state(params)))
        local_g, back = select(updates, floats(params)), state.way_back()
        g, rest = (wide_mean(part(local_g, back), axes.batch) for part in (select, others))
        is_finite = jnp.isfinite(norm([g, rest], axes.params))
        step = Step(state, axes.params, is_finite, (g, select(local_g, back)))

        extra = {name: x for name, x in extra.items() if name != "param_axes"}
        change, inner_state = inner.update(
            merge(g, merge(rest, updates)), state.inner_state, _add(params, back), **extra
        )

        memory = step.if_finite(advance(g, memory_of(state), step), memory_of(state))
        new_state = with_memory(state, memory)._replace(
            step=optax.safe_increment(state.step),
            radius=step.if_finite(
                value_at("rho", rho, state.step, state.radius.dtype), state.radius
            ),
            inner_state=inner_state,
        )
        move = add_scaled(back, -1, new_state.way_back())
        return _add(_as_precise_as(select(params, move), change), move), new_state

    update = Method(run, rho, mask, options["frozen"], options["axis_name"], wraps_optimizer=True)
    return optax.GradientTransformationExtraArgs(init_state, update)


def _add(tree: Tree, view: Tree) -> Tree:
    """Rounded to the nearest. These sums last, so the noise of `perturb` would pile up in them."""
    return merge(add_scaled(select(tree, view), 1, view), tree)


def _as_precise_as(weights: Tree, change: Tree) -> Tree:
    """`change`, widened where it would round the move more coarsely than `weights` are rounded."""

    def cast(w: Any, x: Any) -> Any:
        is_coarser = w is not None and is_float(x) and x.dtype.itemsize < w.dtype.itemsize
        return x.astype(w.dtype) if is_coarser else x

    return jax.tree.map(cast, weights, change, is_leaf=is_none)


def eval_params(state: optax.OptState, params: Tree) -> Tree:
    """The unperturbed weights `w` of a run with `momentum_sam`: those to evaluate and export.

    Args:
        state: The optimiser's state, with the `MomentumSAMState` anywhere inside it.
        params: The training loop's parameters.

    Returns:
        `w`, shaped like `params`.

    Raises:
        ValueError: If `state` is not from one `momentum_sam`. No other method perturbs the loop's
            parameters, so those need no conversion.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> tx, w = sam_optax.momentum_sam(optax.sgd(0.0), rho=0.5), jnp.array(1.0)
        >>> update, state = tx.update(2 * w, tx.init(w), w)
        >>> float(w + update), float(sam_optax.eval_params(state, w + update))
        (0.5, 1.0)
    """
    found = [x for x in method_states(state) if is_offset(x)]
    if len(found) != 1:
        raise ValueError(
            f"`state` must hold one `momentum_sam` state, but holds {len(found)}. Call"
            " `eval_params(opt_state, params)`, in that order. With any other method, evaluate"
            " `params` as they are."
        )
    back = found[0].way_back()
    if not is_shaped_like(params, back):
        raise ValueError("`state` does not fit `params`: pass the two from one training run.")
    return _add(params, back)
