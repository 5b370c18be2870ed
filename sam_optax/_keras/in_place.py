"""Trains the user's own model with a method, and leaves its class and its variables as they are."""

import functools
import sys
from typing import Any

import keras
import optax

from sam_optax._keras.fit import Fitting
from sam_optax._keras.state import _Arrays
from sam_optax._keras.step import check_arguments
from sam_optax._training.subbatch import Fraction


def enable(
    model: keras.Model,
    method: optax.GradientTransformation,
    *,
    ascent_fraction: Fraction | None = None,
) -> None:
    """Makes `model.fit` and `model.train_on_batch` train with a SAM method, from now on.

    Call it before or after `compile`. Every pass of a step starts from the same state, so dropout
    is the same in each, and BatchNorm's statistics move once. The model gains no weights. Its
    checkpoints also hold the method's state, and still load with Keras alone.

    With `rho="held_out"`, `fit` needs validation data. After each validation it reports that loss,
    and the same loss on a few hundred examples that it has trained on.

    Args:
        model: The Keras model or KerasHub task that you fit. It has no `train_step` of its own.
        method: A method that takes a second gradient, with no optimiser chained to it. If it is
            monitored, each of its `metrics` is in the logs of `fit`, with "sam_" before its name.
            Its state starts afresh when the trainable weights change, and at each `enable`.
        ascent_fraction: For a cheap ascent: the share of each batch that `ε̂` is made from, or
            `"auto"`. The logged training loss and metrics then come from the pass at `w + ε̂`.

    Example:
        >>> import keras, numpy as np, sam_optax
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> sam_optax.keras.enable(model, sam_optax.sam(rho=0.5))
        >>> model.compile(keras.optimizers.SGD(1.0), "mse")
        >>> history = model.fit(np.ones((1, 1)), np.zeros(1), verbose=0)
        >>> model.get_weights()[0].item()  # 1 minus the slope at 1.5
        -2.0
    """
    check_arguments("enable", model, method, ascent_fraction)
    if _is_backbone(model):
        raise TypeError(
            "`model` is a KerasHub backbone, and a task around it would train without SAM. Call"
            " `enable` on the model that you fit. To fit a backbone alone, use `SharpnessAware`."
        )
    if keras.config.is_nnx_enabled():
        raise RuntimeError(
            "With NNX enabled, Keras takes its step from the model's class, so `enable` cannot"
            " replace it. Unset KERAS_NNX_ENABLED, or train with `sam_optax.nnx.step`."
        )
    arrays, own = _Arrays(model, method.init), type(model)
    fitting = Fitting(method, arrays)

    @functools.wraps(own.fit.__get__(model))
    def fit(*args: Any, **kwargs: Any) -> Any:
        return fitting.fit(model, functools.partial(own.fit, model), args, kwargs)

    def train_step(state: tuple, data: Any) -> tuple[dict, tuple]:
        logs, state, leaves = fitting.step(model, ascent_fraction, *_unpack(state), data)
        return logs, _pack(state, leaves)

    def make_train_function(force: bool = False) -> None:
        if model.train_function is not None and not force:
            return
        arrays.prepare()
        own.make_train_function(model, force)
        steps = fitting.watched(model, model.train_function)

        def train_function(state: tuple, iterator: Any) -> tuple[dict, tuple]:
            logs, state = steps(_pack(state, [leaf.value for leaf in arrays.leaves]), iterator)
            state, leaves = _unpack(state)
            arrays.write(leaves)
            return logs, state

        model.train_function = train_function

    def get_state_tree(value_format: str = "backend_tensor") -> dict:
        tree = own.get_state_tree(model, value_format)
        if arrays.leaves:
            tree["non_trainable_variables"]["sam_optax"] = {
                str(number): leaf.numpy() if value_format == "numpy_array" else leaf.value
                for number, leaf in enumerate(arrays.leaves)
            }
        return tree

    def set_state_tree(state_tree: dict) -> None:
        own.set_state_tree(model, state_tree)  # It ignores paths that it does not know.
        saved = state_tree.get("non_trainable_variables", {}).get("sam_optax", {})
        arrays.restore([saved[str(number)] for number in range(len(saved))])

    # `setattr` would make `arrays` one of the model's layers. Keras saves it either way, as it does
    # every attribute. Only `OrbaxCheckpoint` goes by the state tree instead.
    vars(model).update(
        sam_optax=arrays,
        fit=fit,
        train_step=train_step,
        train_function=None,
        make_train_function=make_train_function,
        get_state_tree=get_state_tree,
        set_state_tree=set_state_tree,
    )


def _pack(state: tuple, leaves: list) -> tuple:
    """Puts the method's state with the optimiser's first variable, which counts the steps.

    Under a distribution Keras gives `jit` one sharding a variable, so the lists must keep their
    lengths. A sharding holds for a whole subtree, and that of a scalar fits any array.
    """
    trainable, non_trainable, (count, *rest), metrics = state
    return trainable, non_trainable, [(count, leaves), *rest], metrics


def _unpack(state: tuple) -> tuple[tuple, list]:
    trainable, non_trainable, (first, *rest), metrics = state
    if not isinstance(first, tuple):
        raise TypeError(
            "After `enable`, `train_step` needs the method's state too. Call `train_on_batch`."
        )
    count, leaves = first
    return (trainable, non_trainable, [count, *rest], metrics), leaves


def _is_backbone(model: Any) -> bool:
    hub = sys.modules.get("keras_hub")
    return hub is not None and isinstance(model, hub.models.Backbone)
