"""Rewrites the tables and figures in the docs from the saved results. Measures nothing."""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import (
    ablations,
    accelerator,
    calibration,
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
from benchmarks.common.tables import without
from benchmarks.decay import tables as decay
from benchmarks.decay.arms import MODELS as SIZES
from benchmarks.forecasting import tables as forecasting
from benchmarks.forecasting.arms import TASKS as FORECASTS
from benchmarks.gpu import count_tables, time_tables
from benchmarks.speed import speed_tables, step_time
from benchmarks.steering import tables as steering

DOCS = Path(__file__).parent.parent / "docs"
# The sections, rows and columns of each table that only its command prints.
LEFT_OUT = {
    "ablations": ["p, m and the second-order term"],
    "accelerators": ["Compile (s)"],
    "bounds": ["A100"],
    "calibration": ["Points above the base optimiser", "`k=10, alpha=0.3`"],
    "compression": ["MLP", "CNN", "MiniLM", "90%", "8 bits"],
    "decay": [
        "Longer, twice the rate",
        "SAM, 0.5",
        "LookSAM, 0.2",
        "Functional-SAM, 0.2",
        "In groups",
        decay.RISES,
    ],
    "development": [
        "Clothes, 40% wrong labels",
        "Fine-tuning an MLP, 20% wrong labels",
        "Clothes, BatchNorm",
        "A random network's labels, BatchNorm",
        "Half an image from the other (error)",
        "Clothes, an MLP that underfits",
        "An oscillator's equation (error)",
        "Gain kept",
    ],
    "family": ["mlp-clean", "Sharpness"],
    "fine-tuning": ["Log loss", "Calibration error (points)"],
    "forecasting": ["ETTh1-192", "ETTh1-336", "ETTh2-192", "ETTh2-336"],
    "hessian": ["Parameters", "Largest"],
    "judges": ["Gain kept"],
    "minima": ["Task"],
    "small": [
        "SGD, averaged",
        "SAM, averaged",
        '`sam("auto")`, cheap ascent',
        "Log loss",
        "Calibration error (points)",
    ],
}


def pages() -> dict[Path, str]:
    """Returns each page with its tables brought up to date."""
    store, tasks = Store(PUBLISHED, read_only=True), list(CLASSIFIERS)
    counts = count_tables.published()
    tables = {
        "results/speed.md": speed_tables.tables(json.loads(step_time.PUBLISHED.read_text())),
        "results/accelerators.md": {
            "accelerators": time_tables.sections(accelerator.PUBLISHED),
            "memory": counts["memory"],
            "bounds": counts["bounds"],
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


def _filled(path: Path, tables: dict[str, str]) -> str:
    text = path.read_text(encoding="utf-8")
    for name, whole in tables.items():
        table = without(whole, *LEFT_OUT.get(name, ()))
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
