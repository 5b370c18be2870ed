"""SAM's gradient with no state: `value_and_grad`, and the passes that `sharpness_aware` shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.arguments import Scalar, check_function, check_number, check_transformation
from sam_optax._guards.inspection import check_gradient_function
from sam_optax._guards.named_axes import bound_axes, check_local, resolve_param_axes
from sam_optax._numerics import Tree, choose, is_staging
from sam_optax._numerics.arithmetic import (
    cast_like,
    conjugate,
    divide,
    flag_unless,
    keep_if,
    scalar_dtype,
    widen,
)
from sam_optax._numerics.mesh_axes import AxisName, as_local, batch_mean, varying_anywhere
from sam_optax._params.views import Mask, floats, merge, zero_gradient
from sam_optax._training.loss import loss_and_aux
from sam_optax._training.subbatch import arguments_for_ascent
from sam_optax.frame._door import Frozen
from sam_optax.frame._perturbation import MaskedAscent, perturb, perturbed_leaves
from sam_optax.frame._steering import refuse_auto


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


# From the parameters, and whatever else is differentiated but not perturbed, to `(loss, aux)`.
Evaluate = Callable[[Tree, Tree], tuple[jax.Array, Any]]
# From the loss's weight in what is differentiated, such as a loss scale, to the gradients in both.
Pullback = Callable[[jax.Array], tuple[Tree, Tree]]


def check_options(fun: Any, rho: Any, ascent: Any, ascent_args: Any) -> None:
    if not callable(fun):
        raise TypeError(f"`fun` must be the loss, a function, but got {fun!r}.")
    check_number("rho", rho, 0.05, "a finite number ≥ 0 (for a schedule, pass its value)")
    if ascent is not None:
        check_transformation("ascent", ascent, "sam_optax.dual_norm_ascent()")
    if ascent_args is not None:
        check_function("ascent_args", ascent_args, "lambda batch: subbatch(batch, 1 / 16)")


def on_part(fun: Callable[..., Any], ascent_args: Callable[..., Any]) -> Callable[..., Any]:
    return lambda w, /, *args, **kwargs: fun(w, *arguments_for_ascent(ascent_args, args), **kwargs)


class Passes(NamedTuple):
    """The fields are arguments of `value_and_grad`."""

    ascent: optax.GradientTransformation | None
    mask: Mask
    frozen: Mask
    second_order: bool
    axis_name: AxisName
    param_axes: AxisName

    def vjp(
        self,
        whole: Evaluate,
        part: Evaluate | None,
        params: Tree,
        rest: Tree,
        rho: Scalar,
        is_on: Any = True,
        ascent_weight: Any = None,
    ) -> tuple[jax.Array, Pullback, Any]:
        """Like `jax.vjp(whole, params, rest, has_aux=True)`, but the pullback is at `w + ε̂`.

        `ε̂` is made with `part` if there is one, and is skipped unless `is_on`. The gradient is a
        view of the leaves that are not frozen, and is each shard's own. If `ε̂` comes before the
        pullback, as with `part` or `second_order`, `ascent_weight` is the loss scale of its pass.
        """
        batch_axes, fixed = bound_axes(self.axis_name), Frozen(self.frozen, params)
        split_axes = resolve_param_axes(self.param_axes, fixed.trained, batch_axes)
        local = as_local(fixed.trained, batch_axes)
        w, masked = floats(local), MaskedAscent(self.ascent, self.mask)
        radius, ascent_state = jnp.asarray(rho, scalar_dtype(w)), masked.init(local)
        if jax.tree.leaves(ascent_state):
            raise ValueError(
                "`ascent` keeps state, which `value_and_grad` and `sharpness_aware` have nowhere to"
                " put. Use `optax.chain(sam_optax.sam(rho, ascent=ascent), optimizer)` in"
                " `sam_optax.step`, or an ascent without state."
            )

        def run(evaluate: Evaluate, point: Tree) -> tuple[jax.Array, Pullback, Any]:
            def checked(point: Tree, rest: Tree) -> tuple[jax.Array, Any]:
                loss, aux = evaluate(fixed.put_back(merge(point, local)), rest)
                check_loss(loss)
                check_local(loss, batch_axes, "The result of `fun`")
                return loss, aux

            return jax.vjp(checked, point, rest, has_aux=True)

        def climb(evaluate: Evaluate, w: Tree, g: Tree, weight: jax.Array) -> tuple[Tree, Any]:
            """`w + ε̂`, and whether `g` is finite. `g` is the gradient of `weight · loss`."""
            # Shards whose gradients JAX has summed must all divide by the same number.
            mean = batch_mean(widen(weight), tuple(varying_anywhere(weight) - set(batch_axes)))

            def slope(params: Tree) -> Tree:
                return divide(conjugate(run(evaluate, floats(params))[1](weight)[0]), mean)

            g = divide(conjugate(g), mean)
            found = masked.climb(g, ascent_state, merge(w, local), split_axes, radius, slope)
            return perturb(w, radius, found, evaluate is part), jnp.isfinite(found.size)

        def ascend(w: Tree) -> tuple[Tree, tuple]:
            evaluate = part or whole
            loss, back, aux = run(evaluate, w)
            weight = jnp.ones_like(loss)
            weight = weight if ascent_weight is None else cast_like(weight * ascent_weight, loss)
            top, ok = climb(evaluate, w, back(weight)[0], weight)
            return top, (ok, loss, aux)

        if is_staging():
            perturbed = perturbed_leaves(self.mask, local)
            check_gradient_function(
                lambda p: whole(fixed.put_back(p), rest), "fun", local, perturbed
            )

        if self.second_order:
            top, back_to_w, (ok, *at_w) = jax.vjp(ascend, w, has_aux=True)
            loss, back_to_top, aux = run(whole, top)

            def through_the_ascent(weight: jax.Array) -> tuple[Tree, Tree]:
                g_s, of_rest = back_to_top(weight)
                (total,) = back_to_w(g_s)
                return keep_if(ok, total, g_s) if part else flag_unless(ok, total), of_rest

            loss, aux = (loss, aux) if part else at_w
            return loss, through_the_ascent, aux

        if part:
            return run(whole, choose(is_on, lambda: ascend(w)[0], lambda: w))

        # The climb waits for the weight, so that a loss scale protects both backward passes.
        loss, back, aux = run(whole, w)

        def from_the_top(weight: jax.Array) -> tuple[Tree, Tree]:
            plain = back(weight)

            def second() -> tuple[Tree, Tree]:
                top, ok = climb(whole, w, plain[0], weight)
                g_s, of_rest = run(whole, top)[1](weight)
                return flag_unless(ok, g_s), of_rest

            return choose(is_on, second, lambda: plain)

        return loss, from_the_top, aux


def check_loss(loss: Any) -> None:
    is_number = isinstance(loss, float) or hasattr(loss, "dtype")
    if not is_number or jnp.shape(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        got = jax.typeof(loss).str_short() if is_number else f"a {type(loss).__name__}"
        raise TypeError(
            f"The loss that `fun` returns must be one real floating-point number, but is {got}."
            " Return the mean loss, or `(loss, aux)` with `has_aux=True`."
        )
