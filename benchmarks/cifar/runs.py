"""What the tables measure: the scores of one run of the recipe, and the time of its epochs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.accuracy.scores import of_logits
from benchmarks.cifar import train
from benchmarks.cifar.data import Splits
from benchmarks.cifar.train import SMALL, Images, Settings, TrainState
from benchmarks.common import timing
from benchmarks.common.records import Records

TUNING_SEED = 0
# The weight of the past in a moving average that is updated once an epoch.
DECAYS = (0.8, 0.95)
TIMED_EPOCHS = 15  # Whole periods of LookSAM, and of the reports.
SECONDS = "seconds an epoch"

Load = Callable[[Settings], Splits]


def scores(state: TrainState, examples: Images) -> dict[str, float]:
    return of_logits(train.predict(state, examples[0]), examples[1])


def key(settings: Settings) -> str:
    return " ".join(map(str, dataclasses.astuple(settings)))


def result(
    records: Records, load: Load, settings: Settings, checkpoints: Path | None = None
) -> dict[str, Any]:
    """The scores of each kind of weights. A tuning run never sees the test images."""
    return records.get(key(settings), lambda: _measure(settings, load(settings), checkpoints))


def _measure(settings: Settings, splits: Splits, checkpoints: Path | None) -> dict[str, Any]:
    is_small = (settings.model, settings.epochs) == (SMALL.model, SMALL.epochs)
    decays = DECAYS if is_small and settings.method in ("sgd", "sam") else ()
    stops = is_small and settings.method == "sgd" and settings.seed != TUNING_SEED
    states: dict[str, TrainState] = {}
    means: dict[float, Any] = {}
    least, steps_per_epoch = np.inf, len(splits.train[1]) // settings.batch_size
    for epoch, state in enumerate(train.train(settings, *splits[:2], checkpoints)):
        for decay in decays:
            before = means[decay][1] if epoch else optax.ema(decay).init(state.params)
            means[decay] = _averaged(decay, state.params, before)
        is_due = stops and train.is_report_due(epoch, steps_per_epoch)
        if is_due and (loss := float(train.loss_on(state, splits.validation))) < least:
            least, states["stopped"] = loss, jax.tree.map(np.array, state)
    states["last"] = train.to_evaluate(state, settings, splits.train)
    for decay, (mean, _) in means.items():
        states[str(decay)] = train.with_weights(state, mean, settings, splits.train)
    part = "validation" if settings.seed == TUNING_SEED else "test"
    return {
        part: {name: scores(x, getattr(splits, part)) for name, x in states.items()},
        "train": scores(states["last"], (splits.train[0][:1000], splits.train[1][:1000])),
    }


@functools.partial(jax.jit, static_argnums=0)
def _averaged(decay: float, params: Any, state: optax.OptState) -> tuple[Any, optax.OptState]:
    return optax.ema(decay).update(params, state)


def epoch_seconds(records: Records, load: Load, each: Iterable[Settings]) -> dict[str, float]:
    """The mean epoch of each method, from one run in which they take turns."""

    def measure() -> dict[str, float]:
        loops = {
            x.method: train.train(dataclasses.replace(x, epochs=TIMED_EPOCHS + 1), *load(x)[:2])
            for x in each
        }
        seconds = timing.interleave({k: loop.__next__ for k, loop in loops.items()}, TIMED_EPOCHS)
        return {method: round(float(x.mean()), 4) for method, x in seconds.items()}

    return records.get(SECONDS, measure)
