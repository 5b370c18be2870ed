"""Saved measurements: a run is trained once, added to its task's CSV file, then read back."""

import csv
import functools
import io
from collections.abc import Callable
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from benchmarks.accuracy.tasks import TASKS, Task, load
from benchmarks.accuracy.training import Run, accuracy, loss, train
from benchmarks.common.records import Records
from benchmarks.common.saving import RESULTS, save
from sam_optax import analysis

PUBLISHED = RESULTS / "accuracy"
TUNING_SEED = 0
SHARPNESS_RHO = 0.05
SHARPNESS_EXAMPLES = 512


class Measurement(NamedTuple):
    """Accuracies are percentages. A tuning run never sees the test set: its last two are NaN."""

    steps: int
    train: float
    validation: float
    test: float
    sharpness: float


class Store:
    """The measurements in `folder`. With `read_only`, a missing one is an error, not a run."""

    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        self.folder = folder
        self.read_only = read_only
        self._saved: dict[tuple[str, ...], Measurement] = {}

    def measure(self, run: Run) -> Measurement:
        key = tuple(map(str, astuple(run)))
        path = self.folder / f"{run.task}.csv"
        if key not in self._saved and path.exists():
            self._saved.update(_read(path))
        if key not in self._saved:
            self.require_writable(str(run))
            self._saved[key] = _measure(run)
            _append(path, key, self._saved[key])
            tqdm.write(f"{run}: {self._saved[key].validation:.1f}% on validation")
        return self._saved[key]

    def record(self, name: str, run: Run, compute: Callable[[Run], Any]) -> Any:
        """Returns `compute(run)`, from a JSON file for `name` and the task if it is there."""
        records = Records(self.folder / f"{name}-{run.task}.json", self.read_only)
        return records.get(" ".join(map(str, astuple(run)[1:])), lambda: compute(run))

    def arrays(
        self, name: str, compute: Callable[[], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Returns the arrays saved under `name`, computing them if there are none."""
        path = self.folder / f"{name}.npz"
        if not path.exists():
            self.require_writable(path.name)
            archive = io.BytesIO()
            np.savez_compressed(archive, allow_pickle=False, **compute())
            save(path, archive.getvalue())
        with np.load(path) as saved:
            return dict(saved)

    def require_writable(self, missing: str) -> None:
        if self.read_only:
            raise LookupError(f"{self.folder} lacks {missing}. Run that table's command first.")


def _measure(run: Run) -> Measurement:
    task = TASKS[run.task]
    splits = load(task)
    weights, steps = train(run)
    test = sharpness = float("nan")
    if run.seed != TUNING_SEED:
        test = accuracy(task, weights, splits.test)
        sharpness = _sharpness(task, weights)
    return Measurement(
        steps,
        round(accuracy(task, weights, splits.train), 2),
        round(accuracy(task, weights, splits.validation), 2),
        round(test, 2),
        round(sharpness, 5),
    )


def _sharpness(task: Task, params: Any) -> float:
    examples = load(task).train.take(slice(SHARPNESS_EXAMPLES))
    objective = functools.partial(loss, task.model, batch=examples)
    if not np.isfinite(jax.jit(loss, static_argnums=0)(task.model, params, examples)):
        return float("nan")
    return analysis.sharpness(
        objective, params, SHARPNESS_RHO, steps=10, restarts=0, progress=False
    )


def _read(path: Path) -> dict[tuple[str, ...], Measurement]:
    width = len(fields(Run))
    saved = {}
    for number, row in enumerate(csv.reader(path.read_text().splitlines()[1:]), start=2):
        if len(row) != width + len(Measurement._fields):
            raise ValueError(f"Line {number} of {path} is incomplete. Delete it and run again.")
        saved[tuple(row[:width])] = Measurement(int(row[width]), *map(float, row[width + 1 :]))
    return saved


def _append(path: Path, key: tuple[str, ...], measurement: Measurement) -> None:
    header = [*(field.name for field in fields(Run)), *Measurement._fields]
    before = path.read_text() if path.exists() else ",".join(header) + "\n"
    save(path, (before + ",".join(map(str, [*key, *measurement])) + "\n").encode())
