"""SAM for Flax NNX: one whole training step, with the model's state advanced once."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

import sam_optax.linen  # noqa: F401  It says what to install if Flax is missing.
from sam_optax._guards import SetupError
from sam_optax._numerics import Tree
from sam_optax._numerics.mesh_axes import AxisName
from sam_optax._training.chain import (
    accepted,
    check_keywords,
    checked_update,
    take_named,
    warn_unless_method,
)
from sam_optax._training.cuts import Cuts, cut_gradients
from sam_optax._training.loss import Loss, Outputs, loss_and_aux
from sam_optax._training.nnx_objects import as_pure, changed_since, contents
from sam_optax._training.step import prepare_update
from sam_optax._training.subbatch import Fraction
from sam_optax.frame._gradients import Base
from sam_optax.frame._offset_method import eval_params

# isort: split
from flax import nnx

__all__ = ["eval_model", "step"]

Model = TypeVar("Model")


def step(
    model: Any,
    optimizer: nnx.Optimizer,
    loss_fn: Callable[..., Any],
    *args: Any,
    has_aux: bool = False,
    axis_name: AxisName = None,
    ascent_args: Callable[..., Any] | None = None,
    ascent_fraction: Fraction | None = None,
    microbatches: int | None = None,
    microbatch_weight: Callable[..., Any] | None = None,
    **extra_args: Any,
) -> Any:
    """One step of `optimizer` on `loss_fn(model, *args)`, in place.

    This is `sam_optax.step` for NNX. It stands in for `nnx.value_and_grad` and `optimizer.update`,
    and trains what the optimiser's `wrt` selects. Every pass starts from the same state, so all see
    one dropout mask. Only the changes of the pass that gives the result are kept, so BatchNorm
    statistics and RNG counters advance once, or once for each microbatch.

    Args:
        model: The model that `optimizer` was made for.
        optimizer: An `nnx.Optimizer` whose `tx` holds a SAM method.
        loss_fn: Returns the scalar loss, or `(loss, aux)`.
        *args: As in `sam_optax.step`. Any `nnx.Rngs`, modules and metrics among them also advance
            once; they are not trained.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        axis_name: As in `sam_optax.step`. The loss and the model's statistics stay local.
        ascent_args: As in `sam_optax.step`, but with any method the result and the changes that are
            kept then come from the whole batch's pass at `w + ε̂`.
        ascent_fraction: As in `sam_optax.step`: the share of the batch that `ε̂` is made from.
        microbatches: As in `sam_optax.step`: into how many parts to cut the batch.
        microbatch_weight: As in `sam_optax.step`: from a part to its weight.
        **extra_args: Passed to `tx.update`, such as `refresh`. One that nothing uses is an error.

    Returns:
        What `loss_fn` returned, at the point that `sam_optax.step` describes.

    Warns:
        NoMethodWarning: If the optimiser holds no SAM method.

    Raises:
        SetupError: As `sam_optax.step` does, and if the optimiser's `wrt` matches no variable.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> from flax import nnx
        >>> ones = nnx.initializers.ones
        >>> model = nnx.Linear(1, 1, use_bias=False, kernel_init=ones, rngs=nnx.Rngs(0))
        >>> tx = optax.chain(sam_optax.sam(rho=0.5), optax.sgd(1.0))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> loss = sam_optax.nnx.step(model, optimizer, lambda m, x: m(x)[0] ** 2, jnp.ones(1))
        >>> float(loss), model.kernel[...].item()  # 1 minus the slope at 1.5
        (1.0, -2.0)
    """
    params = as_pure(_trained(model, optimizer))
    check_keywords(loss_fn, args, extra_args, "step(model, optimizer, loss_fn, batch)")
    if not jax.tree.leaves(params):
        raise SetupError(
            f"The optimiser's `wrt={optimizer.wrt!r}` matches no variable of the model, so nothing"
            " is trained. Use `wrt=nnx.Param`, or a filter that this model's variables match."
        )
    state = as_pure(optimizer.opt_state)
    warn_unless_method(state)
    start = nnx.clone((model, args))
    own = take_named(optimizer.update, extra_args)
    cuts = Cuts(ascent_fraction, ascent_args, microbatches, microbatch_weight)
    if ascent_args:
        cuts = cuts._replace(ascent_args=lambda *args: ascent_args(*nnx.clone(args)))
    loss = _on_copies(start, loss_fn, has_aux, axis_name)
    is_overridden = type(optimizer).update is not nnx.Optimizer.update
    grads, planned, keywords = prepare_update(
        optimizer.tx,
        loss,
        params,
        state,
        start[1],
        extra_args,
        cuts,
        needs_grads=is_overridden,
        aux_is_from_w=ascent_args is None,
    )
    if first := planned.reply.aux:
        nnx.update((model, args), first.changes)
        if axis_name is not None:
            # `nnx.remat` and its like write back local copies, which must not replace the shared.
            nnx.update(model, params)
    new = as_pure(_trained(model, optimizer))

    def as_before(moved: Tree) -> Tree:
        # Layers such as WeightNorm rewrite their weights; ε̂ belongs on those that gave `grads`.
        return jax.tree.map(lambda x, a, b: x if a is b else x + (a - b), moved, params, new)

    def on_base(moved: Tree, base: Tree) -> tuple[Tree, Outputs]:
        copies = nnx.clone(start)
        nnx.update(copies[0], base)
        loss = _on_copies(copies, loss_fn, has_aux, axis_name)
        parts = Cuts(microbatches=microbatches, microbatch_weight=microbatch_weight)
        return cut_gradients(loss, params, state, copies[1], parts)[0](as_before(moved))

    gradients = dataclasses.replace(
        planned,
        whole=lambda moved: planned.whole(as_before(moved)),
        base=_base(start[0], optimizer.wrt, on_base),
    )
    # Flax looks for variables in the gradients.
    variables = jax.tree.structure(_trained(model, optimizer))
    grads, tx = jax.tree.unflatten(variables, jax.tree.leaves(grads)), optimizer.tx

    def update(*given: Any, grad_fn: Callable = gradients, **rest: Any) -> Any:
        used = gradients
        if grad_fn is not gradients:  # A subclass of the optimiser has wrapped it.
            used = dataclasses.replace(used, whole=lambda w: (grad_fn(w), gradients.whole(w)[1]))
        return checked_update(tx, used, *given, **rest)

    optimizer.tx = optax.GradientTransformationExtraArgs(tx.init, update)
    try:
        optimizer.update(
            model, grads, **accepted(optimizer, keywords | own | {"grad_fn": gradients})
        )
    finally:
        optimizer.tx = tx
    value, aux, changes = gradients.reply.aux
    trained = as_pure(_trained(model, optimizer))
    if not first:
        nnx.update((model, args), changes)  # The pass may have written back perturbed parameters.
    nnx.update(model, trained)
    return (value, aux) if has_aux else value


def _base(model: Any, wrt: Any, gradient: Callable) -> Base | None:
    """The parameters outside `wrt`, which `cram` compresses as it does frozen ones."""
    base = as_pure(nnx.state(model, nnx.All(nnx.Param, nnx.Not(wrt))))
    paths = {path for path, _ in nnx.to_flat_state(base)}

    def split(weights: Tree) -> Any:
        return nnx.split_state(weights, lambda path, _: path not in paths, ...)

    return Base(lambda params: nnx.merge_state(params, base), split, gradient) if paths else None


def _on_copies(start: tuple, loss_fn: Callable, has_aux: bool, axis_name: AxisName) -> Loss:
    """The loss as a pure function. Each pass runs on a copy of `start`, a model and arguments."""
    at_start = contents(start)

    def is_carried(path: tuple, x: Any) -> bool:
        """Not so a variable that the pass makes or lengthens, as `sow` does."""
        return [*map(jnp.shape, at_start.get(path, ()))] == [*map(jnp.shape, jax.tree.leaves(x))]

    def evaluate(params: Tree, args: tuple, changes: nnx.State | None) -> Outputs:
        copies = model, args = nnx.clone((start[0], args))
        if changes is not None:
            nnx.update(copies, nnx.filter_state(changes, is_carried))
        nnx.update(model, params)
        is_changed = changed_since(contents(copies))
        output = loss_and_aux(loss_fn(model, *args), has_aux, "loss_fn")
        return Outputs(*output, nnx.state(copies, is_changed))

    def before(changes: nnx.State) -> nnx.State:
        def old(path: tuple, x: Any) -> Any:
            zeros = [*map(jnp.zeros_like, jax.tree.leaves(x))]
            leaves = at_start[path] if is_carried(path, x) else zeros
            return jax.tree.unflatten(jax.tree.structure(x), leaves)

        return nnx.map_state(old, changes)

    return Loss(evaluate, axis_name, before)


def eval_model(model: Model, optimizer: nnx.Optimizer) -> Model:
    """A copy of a model that `momentum_sam` is training, with the weights to evaluate and export.

    This is `sam_optax.eval_params` for NNX. BatchNorm statistics are copied as they are, and were
    gathered at the perturbed weights.

    Args:
        model: The model in training, which is left as it is.
        optimizer: Its `nnx.Optimizer`.

    Returns:
        A copy with the unperturbed weights `w`.

    Raises:
        ValueError: If the optimiser holds no `momentum_sam`. No other method needs this.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> from flax import nnx
        >>> ones = nnx.initializers.ones
        >>> model = nnx.Linear(1, 1, use_bias=False, kernel_init=ones, rngs=nnx.Rngs(0))
        >>> tx = sam_optax.momentum_sam(optax.sgd(0.0), rho=0.5)
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> loss = sam_optax.nnx.step(model, optimizer, lambda m: m(jnp.ones(1))[0])
        >>> model.kernel[...].item(), sam_optax.nnx.eval_model(model, optimizer).kernel[...].item()
        (0.5, 1.0)
    """
    params = as_pure(_trained(model, optimizer))
    copy = nnx.clone(model)
    nnx.update(copy, eval_params(as_pure(optimizer.opt_state), params))
    return copy


def _trained(model: Any, optimizer: nnx.Optimizer) -> nnx.State:
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            "`optimizer` must be an `nnx.Optimizer(model, tx, wrt=nnx.Param)`, passed after the"
            f" model, but got a {type(optimizer).__name__}."
        )
    return nnx.state(model, optimizer.wrt)
