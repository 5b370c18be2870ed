"""One run of a table: the recipe, and its scores."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax

from benchmarks.accuracy.scores import of_logits
from benchmarks.cifar.data import Images, Splits
from benchmarks.cifar.train import Settings, TrainState, predict, to_evaluate, train, with_weights
from benchmarks.common.records import Records

TUNING_SEED = 0
# The weight of the past in a moving average that is updated once an epoch.
DECAYS = (0.6, 0.85)


def scores(state: TrainState, examples: Images) -> dict[str, float]:
    return of_logits(predict(state, examples[0]), examples[1])


def result(
    records: Records,
    settings: Settings,
    load: Callable[[Settings], Splits],
    averaged: bool = False,
    checkpoints: Path | None = None,
) -> dict[str, Any]:
    key = " ".join(map(str, dataclasses.astuple(settings)))
    return records.get(key, lambda: _measure(settings, load(settings), averaged, checkpoints))


def _measure(
    settings: Settings, splits: Splits, averaged: bool, checkpoints: Path | None
) -> dict[str, Any]:
    """The scores of the last weights, and of their averages. Tuning never sees the test images."""
    part = "validation" if settings.seed == TUNING_SEED else "test"
    average = {decay: optax.ema(decay) for decay in DECAYS if averaged}
    means: dict[float, Any] = {}
    for state in train(settings, splits.train, splits.validation, checkpoints):
        for decay, ema in average.items():
            before = means[decay][1] if decay in means else ema.init(state.params)
            means[decay] = jax.jit(ema.update)(state.params, before)
    last = to_evaluate(state, settings, splits.train)
    states = {"last": last} | {
        str(decay): with_weights(last, mean, settings, splits.train)
        for decay, (mean, _) in means.items()
    }
    found = {name: scores(x, getattr(splits, part)) for name, x in states.items()}
    return {part: found, "train": scores(last, (splits.train[0][:1000], splits.train[1][:1000]))}
