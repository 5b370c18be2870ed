"""Fine-tunes pretrained networks with AdamW, SAM and LookSAM."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchmarks.accuracy import arms, report
from benchmarks.accuracy.pretrained_tuning import RADII, result, tuned_base, tuned_sam, usual_base
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.tasks import PRETRAINED
from benchmarks.accuracy.training import Run
from benchmarks.common.tables import markdown, mean_and_spread

SCORES = (
    ("Accuracy (%)", "accuracy", 1),
    ("Log loss", "log loss", 2),
    ("Calibration error (points)", "calibration", 1),
)


def tuned(store: Store, task: str) -> dict[str, Run]:
    """Returns each arm's run. All but the two rivals take the rate that suits clean labels."""
    base, sam = usual_base(store, task), tuned_sam(store, task)
    return {
        "AdamW": base,
        "AdamW, rate tuned": tuned_base(store, task),
        "AdamW, best epoch": tuned_base(store, task, stop_early=True),
        "SAM": sam,
        "LookSAM": replace(sam, method="looksam", k=5),
    }


def on_test(store: Store, run: Run, score: str) -> np.ndarray:
    return np.array([result(store, replace(run, seed=x))["test"][score] for x in arms.SEEDS])


def _by_task(cells: dict[str, dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for row in cells.values() for name in row))
    rows = [[task, *(row.get(name, "") for name in names)] for task, row in cells.items()]
    return markdown(["Task", *names], rows)


def _trials(store: Store, task: str) -> dict[str, str]:
    base = usual_base(store, task)
    runs = {"No SAM": base} | {f"`rho={x}`": replace(base, method="sam", rho=x) for x in RADII}
    found = {name: result(store, run)["validation"]["accuracy"] for name, run in runs.items()}
    return {"Learning rate": f"{base.learning_rate:g}"} | {k: f"{x:.1f}" for k, x in found.items()}


def tables(store: Store, tasks: Sequence[str]) -> str:
    """Returns the test scores, and the trials of each radius."""
    runs = {task: tuned(store, task) for task in tasks}
    made = {
        title: {
            task: {k: mean_and_spread(on_test(store, x, score), digits) for k, x in row.items()}
            for task, row in runs.items()
        }
        for title, score, digits in SCORES
    }
    made["Accuracy on validation data at each radius (%)"] = {x: _trials(store, x) for x in tasks}
    return "\n\n".join(f"### {title}\n\n{_by_task(cells)}" for title, cells in made.items())


if __name__ == "__main__":
    report.main(__doc__, tables, list(PRETRAINED))
