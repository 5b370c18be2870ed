"""SAM for Keras 3 on the JAX backend: `fit` trains with any two-gradient method."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import optax

from sam_optax._keras import CHOOSE_JAX
from sam_optax._methods.sam import sam
from sam_optax._numerics import Tree
from sam_optax._training.subbatch import Fraction

try:
    import keras
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        '`sam_optax.keras` needs Keras 3 on JAX: run `pip install ".[keras]"` in a clone of'
        f" sam_optax. {CHOOSE_JAX}",
        name=error.name,
    ) from error

from sam_optax._keras.fit import Fitting
from sam_optax._keras.in_place import enable
from sam_optax._keras.layers import compress_in_place
from sam_optax._keras.state import _Arrays
from sam_optax._keras.step import check_arguments

__all__ = ["SharpnessAware", "enable"]


@keras.saving.register_keras_serializable("sam_optax")
class SharpnessAware(keras.Model):
    """`model`, trained with a SAM method. Compile and fit this, and it trains `model`'s weights.

    It takes the same step as `enable`, but leaves `model.fit` as it is. The method's state is among
    this model's non-trainable weights, so `save_weights` and `BackupAndRestore` keep it. `save`
    writes `model` alone. Around a KerasHub task, it has the task's preprocessing and attributes.

    Args:
        model: A Keras model that overrides none of Keras's steps, nor `compute_loss`.
        method: A method that takes a second gradient, with no optimiser chained to it. If it is
            monitored, each of its `metrics` is in the logs of `fit`, with "sam_" before its name.
        ascent_fraction: For a cheap ascent, as in `enable`.
        **kwargs: Passed to `keras.Model`, such as `name`.

    Example:
        >>> import keras, numpy as np, sam_optax
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> trainer = sam_optax.keras.SharpnessAware(model, sam_optax.sam(rho=0.5))
        >>> trainer.compile(keras.optimizers.SGD(1.0), "mse")
        >>> history = trainer.fit(np.ones((1, 1)), np.zeros(1), verbose=0)
        >>> model.get_weights()[0].item()  # 1 minus the slope at 1.5
        -2.0
    """

    def __init__(
        self,
        model: keras.Model,
        method: optax.GradientTransformation,
        *,
        ascent_fraction: Fraction | None = None,
        **kwargs: Any,
    ) -> None:
        check_arguments("SharpnessAware", model, method, ascent_fraction)
        for name in ("test_step", "predict_step", "compute_loss", "compute_metrics"):
            if getattr(type(model), name) is not getattr(keras.Model, name):
                raise TypeError(
                    f"`model` has its own `{name}`, which a wrapper would ignore. Train it in"
                    " place, with `sam_optax.keras.enable(model, method)`."
                )
        # Keras would cast the inputs to this model's dtype before `model` saw them.
        super().__init__(**{"autocast": False, "dtype": model.dtype_policy, **kwargs})
        self.model, self.ascent_fraction = model, ascent_fraction
        self._saved_paths: list[str] | None = None  # Only `from_config` sets it.
        self.method_state = _Arrays(self, method.init)
        self._fitting = Fitting(method, self.method_state)
        if names := getattr(model, "output_names", None):  # Losses and metrics go by these.
            self.output_names = names
        if _is_task(model):
            _act_as_task(self, model)
        if model.built:
            self.method_state.prepare()
            self.built = True

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("model")
        if _is_task(model) and name[0] != "_" and name not in ("optimizer", "history"):
            return getattr(model, name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "preprocessor" and _is_task(vars(self).get("model")):
            self.model.preprocessor = value
        else:
            super().__setattr__(name, value)

    @property
    def metrics(self) -> list:
        """With those that `model` holds, which Keras leaves out for a model inside another."""
        held = keras.layers.Layer.metrics.fget(self.model)
        inner = [metric for metric in self.model.metrics if metric in held]
        return [metric for metric in super().metrics if metric not in inner] + inner

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """Calls `model`.

        Args:
            inputs: A batch.
            training: Whether layers such as dropout are to act.
        """
        outputs = self.model(inputs, training=training)
        if not self.method_state.leaves:  # The call has only now built `model`.
            self.method_state.prepare()
        return outputs

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        """Like Keras's steps, which call it, it passes `training` only to a model that asks.

        Args:
            *args: As in `keras.Model.stateless_call`.
            **kwargs: Likewise.
        """
        call = self.model.call if type(self).call is SharpnessAware.call else self.call
        if "training" not in inspect.signature(call).parameters:
            kwargs.pop("training", None)
        return super().stateless_call(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> Any:
        """Saves `model` alone, with no optimiser, so that it loads without this library.

        Args:
            *args: As in `keras.Model.save`.
            **kwargs: Likewise.
        """
        with _uncompiled(self.model):
            return self.model.save(*args, **kwargs)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Loads what `save`, `save_weights` or a checkpoint of this wrapper wrote.

        Args:
            filepath: As in `keras.Model.load_weights`.
            *args: Likewise.
            **kwargs: Likewise.
        """
        name = str(filepath)
        if name.endswith((".keras", ".h5", ".hdf5")) and not name.endswith(".weights.h5"):
            with _uncompiled(self.model):
                self.model.load_weights(filepath, *args, **kwargs)
        else:
            super().load_weights(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """What `OrbaxCheckpoint` saves beside the weights. A method is code, so it is left out."""
        model = keras.saving.serialize_keras_object(self.model)
        return {"model": model, "name": self.name, "paths": [w.path for w in self.model.weights]}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SharpnessAware":
        """A wrapper that evaluates and predicts, but has no method to train with.

        Args:
            config: From `get_config`.
            custom_objects: As in `keras.Model.from_config`.
        """
        if cls is not SharpnessAware:
            raise TypeError(f"Make the `{cls.__name__}` again, and call its `load_weights`.")
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        wrapper = cls(model, sam(0.0), name=config["name"])
        wrapper._saved_paths, wrapper.built = config["paths"], True
        return wrapper

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        """Keras goes by the weights' paths, but those of a model that it has rebuilt may differ.

        Args:
            state_tree: As in `keras.Model.set_state_tree`.
        """
        if self._saved_paths is None:
            self.method_state.prepare()
            super().set_state_tree(state_tree)
        else:
            saved = {"/".join(path[1:]): x for path, x in keras.tree.flatten_with_path(state_tree)}
            self.model.set_weights([saved[path] for path in self._saved_paths])

    def compress(self, compressor: Callable[[Tree], Tree]) -> None:
        """Compresses `model`'s trainable weights in place, under the names that `cram` saw.

        LoRA's factors are first merged into their kernels, and add nothing afterwards.

        Args:
            compressor: One from `sam_optax.compression`, at a fixed level.
        """
        compress_in_place(self.model, compressor)

    def make_train_function(self, force: bool = False) -> None:
        """Makes the method's state first, if the trainable weights have changed. `fit` calls it.

        Args:
            force: As in `keras.Model.make_train_function`.
        """
        if self.train_function is None or force:
            self.method_state.prepare()
            self.test_function = self.predict_function = None  # These take the state too.
            super().make_train_function(force)
            self.train_function: Any = self._fitting.watched(self, self.train_function)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `fit`. With `rho="held_out"` it reports the losses, as after `enable`.

        Args:
            *args: As in `keras.Model.fit`.
            **kwargs: Likewise.
        """
        return self._fitting.fit(self, super().fit, args, kwargs)

    def train_step(self, state: tuple, data: Any) -> tuple[dict, tuple]:
        """One step of the method and the optimiser. `fit` calls it.

        Args:
            state: The values of the trainable, non-trainable, optimiser's and metrics' variables.
            data: A batch.
        """
        if self._saved_paths is not None:
            raise ValueError(
                "A checkpoint does not hold the method. To resume, make the model and its wrapper"
                " as before, and call the wrapper's `load_weights`."
            )
        index = {id(variable): i for i, variable in enumerate(self.non_trainable_variables)}
        places = [index[id(leaf)] for leaf in self.method_state.leaves]
        leaves = [state[1][place] for place in places]
        logs, state, leaves = self._fitting.step(self, self.ascent_fraction, state, leaves, data)
        for place, x in zip(places, leaves, strict=True):
            state[1][place] = x
        return logs, state


@contextlib.contextmanager
def _uncompiled(model: keras.Model) -> Iterator[None]:
    """Hides an optimiser that `model` was given before it was wrapped."""
    before = {key: vars(model).pop(key) for key in vars(model).keys() & {"compiled", "optimizer"}}
    vars(model)["compiled"] = False
    try:
        yield
    finally:
        vars(model).update(before)


def _is_task(model: Any) -> bool:
    return hasattr(model, "preprocess_samples")


def _act_as_task(wrapper: keras.Model, task: keras.Model) -> None:
    """Makes the wrapper's `compile`, `fit` and the rest start with the task's own.

    Each of those prepares its arguments and ends in `super()`. So they run on a twin of the task,
    which shares its attributes but has a base class that leads on to the wrapper.
    """
    names = ["compile", "fit", "evaluate", "predict"]
    names += ["train_on_batch", "test_on_batch", "predict_on_batch"]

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
