"""Gives a wrapper the preprocessing and the defaults of the KerasHub task inside it."""

import functools
import sys
from typing import Any

import keras

_WITH_DATA = "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"


def is_task(model: Any) -> bool:
    return hasattr(model, "preprocess_samples")


def is_backbone(model: Any) -> bool:
    hub = sys.modules.get("keras_hub")
    return hub is not None and isinstance(model, hub.models.Backbone)


def act_as_task(wrapper: keras.Model, task: keras.Model) -> None:
    """Makes the wrapper's `compile`, `fit` and the rest start with the task's own.

    Each of those prepares its arguments and ends in `super()`. So they run on a twin of the task,
    which shares its attributes but has a base class that leads on to the wrapper.
    """
    names = "compile", *_WITH_DATA

    def carry_on(name: str, *args: Any, **kwargs: Any) -> Any:
        if name != "compile" and task.compiled and not wrapper.compiled:  # A task comes compiled.
            # A copy of the optimiser would lose its state and its exclusions from weight decay.
            own = {"optimizer": task.optimizer, "loss": task.loss}
            rest = {key: x for key, x in task.get_compile_config().items() if key not in own}
            keras.Model.compile(wrapper, **own, **keras.saving.deserialize_keras_object(rest))
        return getattr(type(wrapper), name)(wrapper, *args, **kwargs)

    onward = {name: staticmethod(functools.partial(carry_on, name)) for name in names}
    twin: Any = object.__new__(type("Twin", (type(task), type("On", (keras.Model,), onward)), {}))
    object.__setattr__(twin, "__dict__", vars(task))
    # From the class, since `enable` may have given the task itself a `fit`.
    vars(wrapper).update({name: getattr(type(twin), name).__get__(twin) for name in names})
