"""SAM inside the loss, for a trainer that takes the gradient itself."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.custom_derivatives import SymbolicZero

from sam_optax._guards.arguments import Scalar
from sam_optax._guards.categories import NothingPerturbedWarning, warn
from sam_optax._guards.named_axes import bound_axes, resolve_param_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.dtypes import is_float
from sam_optax._numerics.mesh_axes import AxisName, as_local
from sam_optax._numerics.tracing import is_traced
from sam_optax._params.masks import Mask
from sam_optax._training.evaluation import loss_and_aux
from sam_optax._training.nnx_objects import apply_changes, arrays_of, call_on_copies
from sam_optax._training.passes import Evaluate, Passes, check_options, on_part
from sam_optax._training.programs import as_program, hide_constants, show_constants, with_values
from sam_optax.frame._auto_radius import auto_settings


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
    differentiation it is one forward pass.

    Every pass sees the same random numbers. The statistics and random streams of NNX objects among
    the arguments advance once; what `fun` writes to an `nnx.Param` is dropped.

    Args:
        fun: The loss, `fun(params, *args, **kwargs)`, which must work under `jit`. `params` is a
            pytree, or an NNX or Equinox module. If the result is a container, as Tunix's
            `LossOutput` is, the loss must be its first array.
        rho: The radius. For a schedule, call `sharpness_aware` inside your loss with
            `schedule(step)`. A step on which that is 0 takes one gradient, unless `second_order`.
        ascent: As in `value_and_grad`.
        mask: As in `value_and_grad`. For an NNX module it describes `nnx.state(module)`. A
            function sees `None` for the leaves that are not differentiated.
        frozen: Given like `mask`: leaves that the trainer differentiates but does not train.
        has_aux: Whether `fun` returns `(loss, aux)`.
        second_order: As in `value_and_grad`. A loss scale then misses the ascent's backward pass.
        axis_name: The data-parallel axis of a `shard_map`, for an `ε̂` on each shard. Averaging is
            still left to the trainer.
        param_axes: As in `value_and_grad`.
        ascent_args: As in `value_and_grad`: a cheap ascent. While it is differentiated, the result
            then comes from `w + ε̂`, and a loss scale misses the ascent's backward pass.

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
            " To find a number, run a few hundred steps of `sam_optax.step` with"
            ' `optax.chain(sam_optax.sam("auto"), optimizer)`, and read'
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

        programs = program(fun), ascent_args and program(on_part(fun, ascent_args))
        known_rho, traced_rho = (None, rho) if is_traced(rho) else (float(rho), None)
        results = _with_sam_gradient(passes, known_rho)(w, programs, traced_rho)
        output, changes = show_constants(results)
        apply_changes(changes, args, kwargs)
        return output

    return sam_loss


def _with_sam_gradient(passes: Passes, known_rho: float | None) -> Callable[..., Tree]:
    """From the weights, the programs of the batch and of its part, and a traced radius if any."""

    @jax.custom_vjp
    def call(w: Tree, programs: tuple, rho: Any) -> Tree:
        return programs[0](w)

    def forward(*primals: Any) -> tuple[Tree, Callable]:
        w, programs, traced_rho = jax.tree.map(lambda x: x.value, primals)
        moving, rest, _ = jax.tree.map(lambda x: x.value if x.perturbed else None, primals)
        if not jax.tree.leaves(moving):
            warn(
                NothingPerturbedWarning,
                "The loss from `sharpness_aware` is differentiated, but not in its first argument,"
                " so nothing is perturbed and this is not SAM. Put the weights first.",
            )

        def evaluate(index: int) -> Evaluate:
            def run(moving: Tree, rest: Tree) -> tuple[Any, Tree]:
                results = with_values(rest, programs)[index](with_values(moving, w))
                return next(iter(jax.tree.leaves(results[0])), None), results

            return run

        rho = traced_rho if known_rho is None else known_rho
        whole, part = evaluate(0), programs[1] and evaluate(1)
        loss, pullback, results = passes.vjp(whole, part, moving, rest, rho, is_on=rho != 0)
        return results, as_program(pullback, loss)

    def backward(pullback: Callable, cotangents: Tree) -> tuple:
        weight, *of_others = jax.tree.leaves(cotangents)
        if any(not isinstance(x, SymbolicZero) and is_float(x) for x in of_others):
            raise ValueError(
                "`sharpness_aware` takes the first array that `fun` returns for the loss, but"
                " another is differentiated. Return the whole loss first, as `(loss, aux)` with"
                " `has_aux=True`, and put `jax.lax.stop_gradient` on the aux that comes back."
            )
        return (None, None, None) if isinstance(weight, SymbolicZero) else (*pullback(weight), None)

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call
