"""An arm is a method with one setting to tune. All arms get the same search and seeds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.accuracy.methods import METHODS
from benchmarks.accuracy.store import TUNING_SEED, Measurement, Store
from benchmarks.accuracy.tasks import TASKS
from benchmarks.accuracy.training import Run

TRIALS, MOST_TRIALS = 4, 7
# On noisy labels a very low and a very high learning rate both help, and one search finds only one.
STARTS = (1, 1 / 16)
SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Arm:
    """The first search for `tunes` starts at `scale` times the task's own value."""

    label: str
    method: str
    tunes: Literal["rho", "learning_rate", "epochs"] = "rho"
    scale: float = 1.0
    k: int = 1
    length: int = 1
    stop_early: bool = False


class Outcome(NamedTuple):
    """A run's measurements, one for each of `SEEDS`."""

    run: Run
    measurements: list[Measurement]

    def values(self, field: str) -> np.ndarray:
        return np.array([getattr(measurement, field) for measurement in self.measurements])

    def refreshes(self) -> int:
        return sum(map(self.run.refreshes, range(self.run.steps)))

    def gradients(self) -> float:
        """Returns the minibatch gradients of a run. Finding its best epoch takes all of them."""
        return self.run.steps + METHODS[self.run.method].extra_gradients * self.refreshes()


def untuned(task: str, method: str = "base") -> Run:
    """Returns a run at the task's own learning rate and length."""
    return Run(task, method, TASKS[task].learning_rate, TASKS[task].epochs)


def tune(store: Store, task: str, arm: Arm) -> Run:
    """Returns the arm's run with the best validation accuracy."""
    run = untuned(task, arm.method)
    run = replace(
        run, epochs=arm.length * run.epochs, k=arm.k, stop_early=arm.stop_early, seed=TUNING_SEED
    )

    def trial(value: float) -> Run:
        if arm.tunes == "epochs":
            return replace(run, epochs=max(1, round(value)))
        rounded = float(f"{value:.3g}")
        return (
            replace(run, rho=rounded) if arm.tunes == "rho" else replace(run, learning_rate=rounded)
        )

    def score(value: float) -> float:
        return store.measure(trial(value)).validation

    start = arm.scale * getattr(TASKS[task], arm.tunes)
    limit = run.epochs if arm.tunes == "epochs" else math.inf
    return trial(max((search(score, share * start, limit) for share in STARTS), key=score))


def search(score: Callable[[float], float], start: float, limit: float = math.inf) -> float:
    """Doubles or halves towards a better score, up to `limit`, then bisects beside the best.

    It stops after `TRIALS`, unless the best value is still the smallest or the largest tried.
    """
    scores = {value: score(value) for value in (start, 2 * start)}
    while len(scores) < MOST_TRIALS:
        tried = sorted(scores)
        best = max(tried, key=scores.__getitem__)
        if len(tried) >= TRIALS and best in tried[1:-1]:
            break
        if best == tried[0]:
            value = best / 2
        elif best == tried[-1]:
            value = min(2 * best, math.sqrt(best * limit))
        else:
            place = tried.index(best)
            neighbour = max(tried[place - 1], tried[place + 1], key=scores.__getitem__)
            value = math.sqrt(best * neighbour)
        scores[value] = score(value)
    return max(sorted(scores), key=scores.__getitem__)


def repeat(store: Store, run: Run) -> Outcome:
    """Measures `run` on seeds that tuning did not use."""
    return Outcome(run, [store.measure(replace(run, seed=seed)) for seed in SEEDS])


def evaluate(store: Store, task: str, arm: Arm) -> Outcome:
    return repeat(store, tune(store, task, arm))


BASE = Arm("Base optimiser", "base", "learning_rate")
SHORT = Arm("Base, shorter schedule", "base", "epochs", scale=0.25)
SAM = Arm("SAM", "sam")
LOOKSAM = Arm("LookSAM-5", "looksam", k=5)
MOMENTUM_SAM = Arm("Momentum-SAM", "momentum-sam", scale=5)
MAIN_ARMS = (
    BASE,
    Arm("Base, best epoch", "base", "learning_rate", stop_early=True),
    SHORT,
    Arm("Base, twice the epochs", "base", "learning_rate", length=2),
    SAM,
    Arm("SAM every 5th step", "periodic-sam", scale=4, k=5),
    LOOKSAM,
    Arm("LookSAM-10", "looksam", k=10),
)
