"""Rewrites the tables and figures in the docs from the saved results. Measures nothing."""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import (
    ablations,
    accelerator,
    calibration,
    compile_time,
    compressing,
    drift,
    family,
    fine_tuning,
    hessian,
    minima,
)
from benchmarks.accuracy import comparison
from benchmarks.accuracy.store import PUBLISHED, Store
from benchmarks.accuracy.tasks import CLASSIFIERS, PRETRAINED
from benchmarks.cifar import table as cifar
from benchmarks.decay import tables as decay
from benchmarks.decay.arms import MODELS as SIZES
from benchmarks.forecasting import tables as forecasting
from benchmarks.forecasting.arms import TASKS as FORECASTS
from benchmarks.gpu import count_tables, time_tables
from benchmarks.speed import speed_tables, step_time
from benchmarks.steering import tables as steering

DOCS = Path(__file__).parent.parent / "docs"


def pages() -> dict[Path, str]:
    """Returns each page with its tables brought up to date."""
    store, tasks = Store(PUBLISHED, read_only=True), list(CLASSIFIERS)
    tables = {
        "results/speed.md": _speed_tables(),
        "results/accelerators.md": {
            "accelerators": time_tables.sections(accelerator.PUBLISHED),
            **count_tables.published(),
        },
        "results/hessian.md": {"hessian": hessian.table(json.loads(hessian.PUBLISHED.read_text()))},
        "results/accuracy.md": {
            "summary": comparison.summary(store, tasks),
            "family": family.tables(store, family.FAMILY_TASKS),
        },
        "results/cifar.md": cifar.tables(),
        "results/auto-radius.md": steering.tables(),
        "results/forecasting.md": {"forecasting": forecasting.table(store, FORECASTS)},
        "results/fine-tuning.md": {"fine-tuning": fine_tuning.tables(store, [*PRETRAINED])},
        "results/language-models.md": {"decay": decay.table(store, [*SIZES])},
        "results/compression.md": {"compression": compressing.tables(store, [*compressing.TITLES])},
        "results/calibration.md": {"calibration": calibration.tables(store, tasks)},
        "results/paper-figures.md": {
            "minima": minima.table(store, minima.MINIMA_TASKS),
            "drift": drift.table(store, drift.DRIFT_TASKS),
            "ablations": ablations.tables(store, ablations.ABLATION_TASKS),
        },
    }
    return {DOCS / name: _filled(DOCS / name, page) for name, page in tables.items()}


def figures() -> dict[Path, Figure]:
    store = Store(PUBLISHED, read_only=True)
    drawn = {
        "accuracy-cost": comparison.figure(store, list(CLASSIFIERS)),
        "forecasting": forecasting.figure(store),
        "forgetting": decay.figure(store),
        "compression": compressing.figure(store),
        "paper-minima": minima.surfaces_figure(store, minima.MINIMA_TASKS[0]),
        "paper-spectra": minima.spectra_figure(store, minima.MINIMA_TASKS[0]),
        "paper-drift": drift.figure(store, drift.DRIFT_TASKS[0]),
    }
    return {DOCS / "images" / f"{name}.png": figure for name, figure in drawn.items()}


def _speed_tables() -> dict[str, str]:
    leaves = compile_time.table(json.loads(compile_time.PUBLISHED.read_text()))
    return speed_tables.tables(json.loads(step_time.PUBLISHED.read_text())) | {
        "many-leaves": leaves
    }


def _filled(path: Path, tables: dict[str, str]) -> str:
    text = path.read_text(encoding="utf-8")
    for name, table in tables.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        text, count = re.subn(f"(?s){start}.*{end}", f"{start}\n\n{table}\n\n{end}", text)
        if not count:
            raise ValueError(f"{path} has no place for its table. Add {start} and {end}.")
    return text


def main() -> None:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    for path, figure in figures().items():
        figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
