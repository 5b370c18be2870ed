"""The scores of each arm on a task, trained once and then read back."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accuracy.arms import search
from benchmarks.accuracy.store import TUNING_SEED
from benchmarks.common.records import Records
from benchmarks.steering import training
from benchmarks.steering.tasks import TASKS


class Scores(NamedTuple):
    """Each seed's score on the test data."""

    plain: np.ndarray
    stopped_early: np.ndarray
    tuned_sam: np.ndarray
    auto: np.ndarray
    held_out: np.ndarray
    is_error: bool  # Or else it is an accuracy.


def result(records: Records, name: str, rho: Any, seed: int) -> dict[str, float]:
    """A tuning run is scored on the validation data, and never sees the test data."""

    def measure() -> dict[str, float]:
        task, found = TASKS[name], training.load(TASKS[name])
        examples = found.validation if seed == TUNING_SEED else found.test
        last, best = training.train(task, rho, seed)
        weights = {"last": last, "stopped": best} if rho is None else {"last": last}
        kind = "error" if training.is_regression(task) else "accuracy"
        return {
            f"{which} {kind}": float(f"{training.score(task, w, examples):.4g}")
            for which, w in weights.items()
        }

    return records.get(f"{rho} {seed}", measure)


def tuned_radius(records: Records, name: str) -> float:
    def merit(rho: float) -> float:
        found = result(records, name, float(f"{rho:.3g}"), TUNING_SEED)
        return found["last accuracy"] if "last accuracy" in found else -found["last error"]

    return float(f"{search(merit, TASKS[name].rho):.3g}")


def scores(folder: Path, name: str, read_only: bool = False) -> Scores:
    records = Records(folder / f"{name}.json", read_only)
    seeds = range(1, 1 + TASKS[name].seeds)
    is_error = "last error" in result(records, name, None, seeds[0])

    def on_test(rho: Any, which: str = "last") -> np.ndarray:
        key = f"{which} {'error' if is_error else 'accuracy'}"
        return np.array([result(records, name, rho, seed)[key] for seed in seeds])

    with_sam = map(on_test, (tuned_radius(records, name), "auto", "held_out"))
    return Scores._make([on_test(None), on_test(None, "stopped"), *with_sam, is_error])
