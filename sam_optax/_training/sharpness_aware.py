"""SAM inside the loss, for a trainer that takes the gradient itself."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero

from sam_optax._guards import SetupError
from sam_optax._guards.arguments import Scalar
from sam_optax._guards.inspection import dtypes_in
from sam_optax._guards.named_axes import bound_axes, resolve_param_axes
from sam_optax._numerics import Tree, is_traced
from sam_optax._numerics.arithmetic import is_float, nonzero, widen
from sam_optax._numerics.mesh_axes import AxisName, as_local
from sam_optax._params.views import Mask, with_values
from sam_optax._training.loss import loss_and_aux
from sam_optax._training.nnx_objects import apply_changes, arrays_of, call_on_copies
from sam_optax._training.programs import as_program, hide_constants, show_constants
from sam_optax._training.subbatch import arguments_for_ascent
from sam_optax._training.value_and_grad import Evaluate, Passes, check_options, on_part
from sam_optax.frame._steering import auto_settings


def sharpness_aware(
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
) -> Callable[..., Any]:
    """The same loss, but its gradient is SAM's. The trainer and its optimiser need no change.

    Only the leaves that are being differentiated are perturbed, so LoRA needs no mask. Each call
    makes its own `ε̂`, so under the trainer's accumulation or `pmean` this is m-sharpness. Without
    differentiation it is one forward pass. It refuses second derivatives.

    Every pass sees the same random numbers. The statistics and random streams of NNX objects among
    the arguments advance once; what `fun` writes to an `nnx.Param` is dropped.

    Args:
        fun: The loss, `fun(params, *args, **kwargs)`, which must work under `jit`. `params` is a
            pytree, or an NNX or Equinox module. If the result is a container, as Tunix's
            `LossOutput` is, its first array must be a loss. If the trainer adds others to it, with
            any weights, the gradient is SAM's for that sum, at one forward pass more.
        rho: The radius. For a schedule, call `sharpness_aware` inside your loss with
            `schedule(step)`. A step on which that is 0 takes one gradient, unless `second_order`.
        ascent: As in `value_and_grad`.
        mask: As in `value_and_grad`. For an NNX module it describes `nnx.state(module)`. A
            function sees `None` for the leaves that are not differentiated.
        frozen: Given like `mask`: leaves that the trainer differentiates but does not train.
        has_aux: Whether `fun` returns `(loss, aux)`.
        second_order: As in `value_and_grad`.
        axis_name: The data-parallel axis of a `shard_map`, for an `ε̂` on each shard. Averaging is
            still left to the trainer.
        param_axes: As in `value_and_grad`.
        ascent_args: As in `value_and_grad`: a cheap ascent. While it is differentiated, the result
            then comes from `w + ε̂`. In float16 it comes from `w`, at one forward pass more, since
            the ascent waits for the trainer's loss scale.

    Returns:
        A function with the arguments and the result of `fun`, whose gradient is that at `w + ε̂`.

    Example:
        >>> import jax, sam_optax
        >>> loss = sam_optax.sharpness_aware(lambda w: w**2, rho=0.5)
        >>> loss(1.0), float(jax.grad(loss)(1.0))  # the value at 1, and the slope at 1.5
        (1.0, 3.0)
    """
    if auto_settings(rho):
        raise TypeError(
            '`sharpness_aware` cannot take `rho="auto"` or `"held_out"`, since it keeps no state.'
            " To find a number, train a shorter run by `sam_optax.step` with"
            ' `optax.chain(sam_optax.sam("held_out"), optimizer)`, and read'
            ' `sam_optax.metrics(opt_state)["radius"]`.'
        )
    check_options(fun, rho, ascent, ascent_args)

    @functools.wraps(fun, updated=())
    def sam_loss(*args: Any, **kwargs: Any) -> Any:
        if not any(map(is_traced, jax.tree.leaves(arrays_of((args, kwargs))))):
            return fun(*args, **kwargs)
        # A trainer may pass the weights, or the batch that an ascent cuts, by keywords.
        if kwargs and len(args) < (1 if ascent_args is None else 2):
            bound = inspect.signature(fun).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if not args:
            raise TypeError("`fun` must take the weights as its first positional argument.")
        arrays = arrays_of(args[0])
        w = jax.tree.map(lambda x: x if is_traced(x) and is_float(x) else None, arrays)
        batch_axes = bound_axes(axis_name)
        split_axes = resolve_param_axes(param_axes, w, batch_axes)
        passes = Passes(ascent, mask, frozen, second_order, axis_name, split_axes)
        w = as_local(w, batch_axes)  # Out here, JAX sums the shards' gradients as it would have.

        def program(function: Callable) -> Callable:
            def evaluate(w: Tree) -> Tree:
                output, changes = call_on_copies(function, with_values(w, arrays), args, kwargs)
                loss_and_aux(output, has_aux, "fun")
                return hide_constants((output, changes))

            return as_program(evaluate, w)

        shares = [1.0]

        def cut(*rest: Any) -> tuple:
            part = arguments_for_ascent(ascent_args, rest)
            shares.extend(_shares(part, rest))
            return part

        programs = program(fun), ascent_args and program(on_part(fun, cut))
        known_rho, traced_rho = (None, rho) if is_traced(rho) else (float(rho), None)
        climbs_first = (ascent_args or second_order) and known_rho != 0
        # Trainers scale the loss only for the narrow range of float16.
        waits = bool(climbs_first and "float16" in dtypes_in(programs[0], w))
        results = _with_sam_gradient(passes, known_rho, min(shares), waits)(w, programs, traced_rho)
        output, changes = show_constants(results)
        apply_changes(changes, args, kwargs)
        return output

    return sam_loss


def _shares(part: tuple, whole: tuple) -> list[float]:
    """For each array among the arguments, how much of it the ascent has."""
    sizes = ([getattr(x, "size", 0) for x in jax.tree.leaves(arrays_of(x))] for x in (part, whole))
    return [some / every for some, every in zip(*sizes, strict=False) if some and every]


def _with_sam_gradient(
    passes: Passes, known_rho: float | None, share: float, waits: bool
) -> Callable[..., Tree]:
    """From the weights, the programs of the batch and of its `share`, and a traced radius if any.

    If it `waits`, every gradient is taken in the backward rule, where the loss scale is known. That
    costs a forward pass more.
    """

    @jax.custom_vjp
    def call(w: Tree, programs: tuple, rho: Any) -> Tree:
        return programs[0](w)

    def vjp(inputs: tuple, loss_of: Callable[[list], Any], weight: Any = None) -> tuple:
        (w, programs, traced_rho), (moving, rest, _) = inputs

        def evaluate(index: int) -> Evaluate:
            def run(moving: Tree, rest: Tree) -> tuple[Any, Tree]:
                results = with_values(rest, programs)[index](with_values(moving, w))
                return loss_of(jax.tree.leaves(results[0])), results

            return run

        rho = traced_rho if known_rho is None else known_rho
        whole, part = evaluate(0), programs[1] and evaluate(1)
        # Each example then weighs what it does in the batch, and so stays in the same range.
        for_ascent = None if weight is None else share * weight
        return passes.vjp(whole, part, moving, rest, rho, rho != 0, for_ascent)

    def forward(*primals: Any) -> tuple[Tree, tuple]:
        values = jax.tree.map(lambda x: x.value, primals)
        differentiated = jax.tree.map(lambda x: x.value if x.perturbed else None, primals)
        if not jax.tree.leaves(differentiated[0]):
            raise SetupError(
                "The loss from `sharpness_aware` is differentiated, but not in its first argument,"
                " so nothing is perturbed and this is not SAM. Put the weights first."
            )
        inputs = values, differentiated
        if waits:
            return values[1][0](values[0]), (None, inputs)
        loss, pullback, results = vjp(inputs, _first)
        return results, (as_program(pullback, loss), inputs)

    def backward(saved: tuple, cotangents: Tree) -> tuple:
        pullback, inputs = saved
        given = enumerate(jax.tree.leaves(cotangents[0]))
        weights = {i: x for i, x in given if not isinstance(x, SymbolicZero) and is_float(x)}
        if not weights:
            return None, None, None
        loss_of, weight = (_first, weights[0]) if list(weights) == [0] else _weighted_sum(weights)
        if pullback is None or loss_of is not _first:
            pullback = vjp(inputs, loss_of, weight)[1]
        return *_final(pullback(weight)), None

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _first(outputs: list) -> Any:
    return next(iter(outputs), None)


def _weighted_sum(weights: dict[int, jax.Array]) -> tuple[Callable[[list], Any], jax.Array]:
    """The loss of a trainer that differentiates other outputs than the first, and its weight."""
    weight = nonzero(widen(weights.get(0, jnp.ones(()))))

    def term(x: jax.Array, output: jax.Array) -> jax.Array:
        if x.shape != output.shape:  # The ascent's examples share the weight of the batch's.
            x, output = widen(x).sum(), widen(output).mean()
        return jnp.sum(widen(x) / weight * output).real

    def loss_of(outputs: list) -> Any:
        if all(outputs[i].shape == x.shape for i, x in weights.items()):
            return sum(term(x, outputs[i]) for i, x in weights.items())
        # Weights on logits may sum to nothing, so the part climbs the first loss in any case.
        others = (term(x, outputs[i]) for i, x in weights.items() if i and 0 in weights)
        return sum(others, widen(outputs[0]))

    return loss_of, weight


class SecondDerivativeError(ValueError):
    """SAM's gradient is that of no loss, so its derivative would pass for a Hessian and be none."""


@jax.custom_jvp
def _final(gradients: Tree) -> Tree:
    return gradients


@_final.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise SecondDerivativeError(
        "The loss from `sharpness_aware` has SAM's gradient in place of its own, so it gives no"
        " Hessian and no sharpness. Measure the loss that you wrapped. To differentiate through"
        " SAM's gradient, take that with `sam_optax.value_and_grad`."
    )
