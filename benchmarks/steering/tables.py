"""The steered radius beside the plain optimiser and a tuned SAM, as Markdown."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.cifar import table as cifar
from benchmarks.common.records import Records
from benchmarks.common.saving import RESULTS
from benchmarks.common.tables import markdown, mean_and_spread
from benchmarks.steering.arms import Scores, scores
from benchmarks.steering.tasks import DEVELOPMENT, JUDGES, TASKS

PUBLISHED = RESULTS / "steering"
HEADER = "Task", "No SAM", "Stopped early", "Tuned SAM", '`"auto"`', '`"held_out"`', "Gain kept"


def gain_kept(found: Scores) -> float | None:
    """The share of tuned SAM's gain, if that is more than the sum of the two deviations."""
    sign, plain = -1 if found.is_error else 1, found.plain.mean()
    gain = sign * (found.tuned_sam.mean() - plain)
    if gain > found.tuned_sam.std(ddof=1) + found.plain.std(ddof=1):
        return sign * (found.held_out.mean() - plain) / gain
    return None


def row(title: str, found: Scores) -> list[str]:
    """An error is given as a percentage of the plain optimiser's."""
    unit = found.plain.mean() / 100 if found.is_error else 1
    cells = [mean_and_spread(np.asarray(x) / unit, 0 if found.is_error else 1) for x in found[:-1]]
    kept = gain_kept(found)
    return [title + " (error)" * found.is_error, *cells, "" if kept is None else f"{kept:.0%}"]


def rows(folder: Path, names: Iterable[str], read_only: bool = False) -> list[list[str]]:
    return [row(TASKS[name].title, scores(folder, name, read_only)) for name in names]


def _on_cifar() -> Scores:
    records = Records(cifar.PUBLISHED / "small.json")
    first = {arm.settings.method: arm for arm in reversed(cifar.saved_arms(records))}
    stopped = first["sgd"]._replace(weights="stopped")
    chosen = first["sgd"], stopped, first["sam"], first["auto"], first["recommended"]
    return Scores._make([*(cifar.on_test(records, arm) for arm in chosen), False])


def tables() -> dict[str, str]:
    judged = [row("CIFAR-100, BatchNorm", _on_cifar()), *rows(PUBLISHED, JUDGES, read_only=True)]
    return {
        "judges": markdown(HEADER, judged),
        "development": markdown(HEADER, rows(PUBLISHED, DEVELOPMENT, read_only=True)),
    }
