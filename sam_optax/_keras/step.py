"""Keras's training step with a method in it, for `enable` and `SharpnessAware` alike."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import keras
import optax

from sam_optax._keras import CHOOSE_JAX
from sam_optax._keras.layers import adapted_layers, keys, named
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import cast_like, scale
from sam_optax._state import MonitorState, states_of_kind
from sam_optax._training.cuts import Cuts
from sam_optax._training.loss import Loss, Outputs
from sam_optax._training.step import prepare_update
from sam_optax._training.subbatch import Fraction, check_fraction
from sam_optax.frame._door import Method
from sam_optax.frame._monitor import metrics


def check_arguments(call: str, model: Any, method: Any, ascent_fraction: Any) -> None:
    if (backend := keras.backend.backend()) != "jax":
        raise RuntimeError(f"`{call}` needs JAX, but Keras runs on {backend}. {CHOOSE_JAX}")
    if not isinstance(model, keras.Model):
        raise TypeError(f"Call `{call}(model, method)`, but `model` is {model!r}.")
    if type(model).train_step is not keras.Model.train_step:
        raise TypeError(
            "`model` has its own `train_step`, which would be ignored. Call the method's `update`"
            " in that step, or move what it adds to `compute_loss`."
        )
    update = getattr(method, "update", None)
    if not isinstance(update, Method) or update.wraps_optimizer or update.axis_name:
        raise TypeError(
            "`method` must be one two-gradient method with no `axis_name`, such as"
            ' `sam_optax.sam("held_out")`. The optimiser, with any clipping, goes to `compile`.'
        )
    if update.frozen is not None:
        raise TypeError("Keras freezes layers itself. Use `layer.trainable = False`, not `frozen`.")
    if ascent_fraction is not None:
        check_fraction("ascent_fraction", ascent_fraction)


class _ScaledLoss(Loss):
    """`evaluate` gives the gradient too, since Keras must scale and unscale it."""

    def gradient(self, params: Tree, args: tuple, changes: Any = None) -> Any:
        return self.evaluate(params, args, changes)


def take_step(
    method: optax.GradientTransformation,
    ascent_fraction: Fraction | None,
    model: keras.Model,
    state: tuple,
    leaves: list,
    data: Any,
) -> tuple[dict, tuple, list]:
    """Returns the logs, Keras's `state` and the `leaves` of the method's, one step on."""
    trainable, non_trainable, optimizer_state, metrics_state = state
    if not trainable:
        logs, state = keras.Model.train_step(model, state, data)
        return logs, state, leaves
    if method.update.name == "cram" and adapted_layers(model):
        raise ValueError(
            "In Keras `cram` would compress LoRA's factors, and not the merged kernels that"
            " `compress` works on. Train without LoRA, or use `sam`."
        )
    batch = keras.utils.unpack_x_y_sample_weight(data)
    names = keys(model, model.trainable_variables)
    with keras.StatelessScope(list(zip(model.optimizer.variables, optimizer_state, strict=True))):
        loss_scale = model.optimizer.scale_loss(1.0)

    if ascent_fraction and any(hasattr(x, "todense") for x in keras.tree.flatten(batch)):
        raise ValueError("A sparse batch cannot be cut. Leave out `ascent_fraction`.")

    def gradient(params: Tree, args: tuple, _: None) -> Any:
        share = count_rows(args[0][0]) / count_rows(batch[0])
        # Each example weighs more in the mean of a part. At the batch's loss scale the part alone
        # would overflow, and the scale would never learn of it.
        weight = 1.0 if isinstance(loss_scale, float) and loss_scale == 1 else share

        def weighted(w: list) -> tuple[jax.Array, tuple]:
            loss, aux = model.compute_loss_and_updates(
                w,
                non_trainable,
                metrics_state,
                *args[0],
                training=True,
                optimizer_variables=optimizer_state,
            )
            return weight * loss, aux

        try:
            grads, (loss, *aux) = jax.grad(weighted, has_aux=True)(list(params.values()))
        except (TypeError, ValueError) as error:
            if share == 1:
                raise
            raise ValueError(
                "`ascent_fraction` gives the model a part of each batch, on which it fails. If its"
                " batch size is fixed, as a stateful RNN's is, leave out `ascent_fraction`."
            ) from error
        # A loss that is not finite is the fault of the radius or the batch, and not of the scale.
        overflowed = jnp.isfinite(loss) & ~jnp.stack([jnp.isfinite(g).all() for g in grads]).all()
        outputs = Outputs(loss, (aux, overflowed))
        # The method's state must not depend on the scale of the moment.
        return named(names, scale(1 / (weight * loss_scale), grads)), outputs

    params = named(names, trainable)
    structure = jax.tree.structure(jax.eval_shape(method.init, params))
    method_state = jax.tree.unflatten(structure, leaves)
    scaled, cuts = _ScaledLoss(gradient), Cuts(ascent_fraction)
    grads, gradients, _ = prepare_update(
        method, scaled, params, method_state, (batch,), {}, cuts, aux_is_from_w=False
    )
    if gradients.cheap and isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        gradients = dataclasses.replace(gradients, overflowed=lambda outputs: outputs.aux[1])
    u, method_state = method.update(grads, method_state, params, grad_fn=gradients)
    loss, ((y_pred, non_trainable, metrics_state), _), _ = gradients.reply.aux

    trainable, optimizer_state = model.optimizer.stateless_apply(
        optimizer_state, cast_like(scale(loss_scale, list(u.values())), trainable), trainable
    )
    logs, metrics_state = _log(model, metrics_state, loss, batch, y_pred)
    if states_of_kind(method_state, MonitorState):
        logs |= {"sam_optax": metrics(method_state)}
    state = trainable, list(non_trainable), optimizer_state, metrics_state
    return logs, state, jax.tree.leaves(method_state)


def count_rows(x: Any) -> int:
    # To `jax.tree`, a sparse array's leaves would be its non-zero entries.
    return next(part.shape[0] for part in keras.tree.flatten(x) if part is not None)


def _log(
    model: keras.Model, values: list, loss: jax.Array, batch: tuple, y_pred: Any
) -> tuple[dict, list]:
    x, y, sample_weight = batch
    with keras.StatelessScope(list(zip(model.metrics_variables, values, strict=True))) as scope:
        tracker = keras.Model.metrics.fget(model)[0]  # Keras's, even if `metrics` is overridden.
        tracker.update_state(loss, sample_weight=count_rows(x))
        logs = model.compute_metrics(x, y, y_pred, sample_weight)
    return logs, [scope.get_current_value(variable) for variable in model.metrics_variables]
