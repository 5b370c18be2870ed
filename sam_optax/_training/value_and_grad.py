"""SAM in one line, as a stand-in for `jax.value_and_grad`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.arguments import Scalar
from sam_optax._guards.named_axes import bound_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import conjugate
from sam_optax._numerics.mesh_axes import AxisName, batch_mean
from sam_optax._params.masks import Mask
from sam_optax._params.views import merge, zero_gradient
from sam_optax._training.loss import loss_and_aux
from sam_optax._training.passes import Evaluate, Passes, check_options, on_part
from sam_optax.frame._auto_radius import refuse_auto
from sam_optax.frame._door import Frozen


def value_and_grad(
    fun: Callable[..., Any],
    rho: Scalar = 0.05,
    *,
    ascent: optax.GradientTransformation | None = None,
    mask: Mask = None,
    frozen: Mask = None,
    has_aux: bool = False,
    second_order: bool = False,
    axis_name: AxisName = None,
    param_axes: AxisName = None,
    ascent_args: Callable[..., Any] | None = None,
) -> Callable[..., tuple[Any, Tree]]:
    """Like `jax.value_and_grad`, but the gradient is SAM's. The optimiser needs no change.

    Args:
        fun: The loss, `fun(params, *args, **kwargs)`, differentiated in its first argument.
        rho: The radius. There is no step count here, so for a schedule pass `schedule(step)`.
        ascent: As in `perturbation`, but without state.
        mask: The leaves to perturb, as in `perturbation`.
        frozen: The leaves that do not train, given like `mask`. Their gradient is zero, and is not
            computed.
        has_aux: Whether `fun` returns `(loss, aux)`.
        second_order: Differentiate `L(w + ε̂(w))` through `ε̂` too. That keeps the term which SAM
            drops, for one Hessian-vector product more.
        axis_name: The data-parallel axis. `fun` is then the shard's local loss; the value stays
            local, and the gradient comes back averaged.
        param_axes: The `shard_map` axes that split the parameters, as in `sam`'s `update`.
        ascent_args: For a cheap ascent: from the other positional arguments of `fun` to a tuple of
            those that `ε̂` is made with, such as `lambda batch: subbatch(batch, 1 / 16)`. The loss
            and aux then come from the whole batch's pass at `w + ε̂`. If the cheap gradient is not
            finite, `ε̂` is zero.

    Returns:
        A function with the arguments of `fun` that returns the loss (and aux) at `w`, and the
        gradient at `w + ε̂`. On complex leaves that is already conjugated, ready for Optax.

    Example:
        >>> import sam_optax
        >>> value, grad = sam_optax.value_and_grad(lambda w: w**2, rho=0.5)(1.0)
        >>> float(value), float(grad)
        (1.0, 3.0)
    """
    refuse_auto(rho, "`value_and_grad`", "it keeps no state")
    check_options(fun, rho, ascent, ascent_args)
    passes = Passes(ascent, mask, frozen, second_order, axis_name, param_axes)

    def sam_value_and_grad(params: Tree, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        def on_arguments(function: Callable) -> Evaluate:
            def evaluate(w: Tree, _: None) -> tuple[jax.Array, Any]:
                output = function(w, *args, **kwargs)
                return loss_and_aux(output, has_aux, "fun")[0], output

            return evaluate

        part = None if ascent_args is None else on_arguments(on_part(fun, ascent_args))
        loss, pullback, output = passes.vjp(on_arguments(fun), part, params, None, rho)
        g_s = batch_mean(conjugate(pullback(jnp.ones_like(loss))[0]), bound_axes(axis_name))
        fixed = Frozen(frozen, params)
        zeros = zero_gradient(jax.tree.map(jnp.asarray, fixed.trained))
        return output, fixed.with_zeros(merge(g_s, zeros))

    return sam_value_and_grad
