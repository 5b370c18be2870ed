"""What `fit` does around the steps, for `enable` and `SharpnessAware` alike.

With `rho="held_out"`, both losses go to `report_losses` after each validation.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from sam_optax._keras.state import _Arrays
from sam_optax._keras.step import count_rows, take_step
from sam_optax._training.subbatch import Fraction
from sam_optax.frame._steering import report_losses

TrainFunction = Callable[[tuple, Iterator], tuple[dict, tuple]]


class Fitting:
    """One model's method. Keras does not look inside this, so it neither lists nor saves it."""

    def __init__(self, method: optax.GradientTransformation, arrays: _Arrays) -> None:
        self._method, self._arrays = method, arrays
        self._is_in_fit = False
        self._reporter: Reporter | None = None
        self._rank = 0  # Of the first array in a batch.

    def step(
        self, model: keras.Model, fraction: Fraction | None, state: tuple, leaves: list, data: Any
    ) -> tuple[dict, tuple, list]:
        self._rank = jax.tree.leaves(data)[0].ndim
        return take_step(self._method, fraction, model, state, leaves, data)

    def watched(self, model: keras.Model, steps: TrainFunction) -> TrainFunction:
        """Keras's `train_function`. Only in `fit` does it keep batches, and log the method."""
        self._test = tester(model)  # Like `steps`, it is compiled once for every `fit`.

        def train_function(state: tuple, iterator: Iterator) -> tuple[dict, tuple]:
            if self._reporter and self._reporter.is_collecting:
                taken: list = []
                logs, state = steps(state, _noting(iterator, taken))
                for batch in (batch for item in taken for batch in self._batches_in(item)):
                    self._reporter.offer(batch)
            else:
                logs, state = steps(state, iterator)
            measures = logs.pop("sam_optax", {})
            if self._is_in_fit:  # `train_on_batch` would return them in a list with its loss.
                logs |= {f"sam_{name}": x for name, x in measures.items()}
            return logs, state

        return train_function

    def _batches_in(self, item: Any) -> list:
        """With `steps_per_execution`, Keras 3.16 stacks the batches, and lists those left over."""
        first = jax.tree.leaves(item)[0]
        if isinstance(first, list):
            return first
        if first.ndim == self._rank:
            return [item]
        return [jax.tree.map(lambda x, i=i: x[i], item) for i in range(len(first))]

    def fit(self, model: keras.Model, fit: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """`fit(*args, **kwargs)`, which reports the losses if the radius goes by them."""
        with contextlib.ExitStack() as undo:
            undo.callback(vars(self).update, _is_in_fit=False, _reporter=None)
            self._is_in_fit = True
            if not isinstance(rho := self._method.update.rho, str) or rho != "held_out":
                return fit(*args, **kwargs)

            names = _names_in_fit(type(model))
            given = dict(zip(names, args, strict=False)) | kwargs
            _check_validation(given)
            reporter = Reporter(
                self._arrays, lambda x: self._test(x), _only_training_is_weighted(given)
            )
            self._reporter, callbacks = reporter, given.get("callbacks")
            if isinstance(callbacks, keras.callbacks.CallbackList):
                callbacks.callbacks.insert(0, reporter)
                undo.callback(callbacks.callbacks.remove, reporter)
            else:
                callbacks = [reporter, *keras.tree.flatten(callbacks or [])]
            if "callbacks" in names[: len(args)]:
                at = names.index("callbacks")
                return fit(*args[:at], callbacks, *args[at + 1 :], **kwargs)
            return fit(*args, **kwargs | {"callbacks": callbacks})


def _noting(iterator: Iterator, taken: list) -> Iterator:
    for item in iterator:
        taken.append(item)
        yield item


def _names_in_fit(kind: type) -> list[str]:
    """Those of its arguments, in order. KerasHub has an order of its own."""
    fits = (vars(base)["fit"] for base in kind.__mro__ if "fit" in vars(base))
    signatures = (list(inspect.signature(fit).parameters)[1:] for fit in fits)
    return next(names for names in signatures if "validation_data" in names)


def _check_validation(given: dict[str, Any]) -> None:
    if given.get("validation_data") is None and not given.get("validation_split"):
        raise ValueError(
            '`rho="held_out"` steers by the validation loss, but `fit` has none. Give it'
            ' `validation_data` or `validation_split`, or with nothing held out use `rho="auto"`.'
        )


def _only_training_is_weighted(given: dict[str, Any]) -> bool:
    held_out = given.get("validation_data")
    is_unweighted = isinstance(held_out, tuple | list) and len(held_out) < 3
    has_weights = given.get("sample_weight") is not None
    return bool(given.get("class_weight")) or (has_weights and is_unweighted)


_MOST_EXAMPLES = 512

Test = Callable[[list[tuple]], float]  # From batches to their mean loss, as validation finds it.


class Reporter(keras.callbacks.Callback):
    """Keeps some of the batches that one `fit` trains on, and tests the model on them again.

    It is the first callback, so it sees the weights that were validated, even if another callback
    swaps them, and a checkpoint of that epoch holds its report.
    """

    def __init__(self, arrays: _Arrays, test: Test, drops_weights: bool) -> None:
        super().__init__()
        self._arrays, self._test, self._drops_weights = arrays, test, drops_weights
        self._kept: list[tuple] = []
        self._seen, self._stride = 0, 1
        self.is_collecting = True  # Until the first report: each is to be of the same examples.

    def offer(self, batch: Any) -> None:
        """The batches kept are spread evenly over those offered, since the data may be sorted."""
        if self._seen % self._stride == 0:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
            batch = x, y, None if self._drops_weights else weight
            self._kept.append(jax.tree.map(_off_the_device, batch))
            if len(self._kept) > 1 and sum(count_rows(x[0]) for x in self._kept) > _MOST_EXAMPLES:
                self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._seen += 1

    def on_test_end(self, logs: Any = None) -> None:
        if not self._kept or not self._arrays.leaves:
            return
        if "loss" not in logs:
            raise ValueError(
                '`rho="held_out"` reads the validation\'s "loss", but the model logs only'
                f' {list(logs)}. Log the loss under that name, or use `rho="auto"`.'
            )
        self.is_collecting = False
        state = report_losses(self._arrays.read(), self._test(self._kept), float(logs["loss"]))
        self._arrays.write(state)


def tester(model: keras.Model) -> Test:
    """Keras's own `evaluate` would overwrite the metrics, and move an RNN's state on."""

    def step(state: tuple, batch: tuple) -> tuple[Any, list]:
        logs, (_, _, metrics) = model.test_step(state, batch)
        return logs["loss"], metrics

    compiled = jax.jit(step) if model.jit_compile and not model.run_eagerly else step

    def test(batches: list[tuple]) -> float:
        trainable = [x.value for x in model.trainable_variables]
        non_trainable = [x.value for x in model.non_trainable_variables]
        metrics = [jnp.zeros_like(x.value) for x in model.metrics_variables]
        for batch in batches:
            mean_so_far, metrics = compiled((trainable, non_trainable, metrics), batch)
        return float(mean_so_far)

    return test


def _off_the_device(x: Any) -> Any:
    """Hundreds of examples might not fit on one accelerator. A split batch keeps its layout."""
    return x if isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 else np.array(x)
