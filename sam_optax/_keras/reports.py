"""`rho="held_out"` in Keras: after each validation, both losses go to `report_losses`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from sam_optax._keras.state import _Arrays
from sam_optax._keras.step import count_rows
from sam_optax.frame._held_out import report_losses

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
