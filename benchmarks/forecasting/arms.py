"""The runs of the table. A task is a series and a horizon, such as "ETTh1-96"."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.accuracy.arms import SEEDS
from benchmarks.accuracy.store import TUNING_SEED, Store
from benchmarks.accuracy.training import Run
from benchmarks.forecasting import series, training
from benchmarks.forecasting.model import Forecaster

TASKS = [f"{name}-{horizon}" for name in series.SHA_256 for horizon in (96, 192, 336, 720)]
RATE, RHO, MOST_EPOCHS = 1e-3, 0.7, 100  # As in the authors' script.
RATES = (1e-4, 1e-3, 1e-2, 1e-1)
FIXED: dict[str, dict[str, Any]] = {
    "Adam, 0.001": {},
    "SAM": {"method": "sam", "rho": RHO},
    "LookSAM": {"method": "looksam", "rho": RHO, "k": 5},
}
TUNED: dict[str, list[dict[str, Any]]] = {
    "Adam, tuned": [{"learning_rate": rate} for rate in RATES],
    "Linear": [{"learning_rate": rate} for rate in RATES],
}
ARMS = ["Adam, 0.001", "Adam, tuned", "Linear", "SAM", "LookSAM"]


def result(store: Store, run: Run, attends: bool = True) -> dict[str, Any]:
    name = "samformer" if attends else "linear"
    return store.record(name, run, functools.partial(_measure, attends))


def chosen(store: Store, task: str, arm: str) -> Run:
    """Returns the arm's run. A tuned arm takes the setting that is best on the validation data."""
    run = Run(task, "base", RATE, MOST_EPOCHS, seed=TUNING_SEED)
    if arm in FIXED:
        return replace(run, **FIXED[arm])
    trials = [replace(run, **setting) for setting in TUNED[arm]]
    return min(trials, key=lambda x: min(result(store, x, arm != "Linear")["validation"]))


def on_test(store: Store, task: str, arm: str, field: str = "test") -> np.ndarray:
    """Returns the mean squared error, or another `field`, for each seed."""
    run = chosen(store, task, arm)
    return np.array([result(store, replace(run, seed=x), arm != "Linear")[field] for x in SEEDS])


def _measure(attends: bool, run: Run) -> dict[str, Any]:
    name, horizon = run.task.split("-")
    model, hours = Forecaster(int(horizon), attends), series.load(name)
    weights, errors = training.train(model, hours, run)
    found: dict[str, Any] = {"validation": [round(error, 4) for error in errors]}
    if run.seed != TUNING_SEED:
        found["test"] = round(training.error(model, weights, hours.test), 4)
    return found
