"""Fine-tunes pretrained networks with AdamW, SAM, LookSAM and the untuned call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.accuracy import arms, report, step_costs
from benchmarks.accuracy.scores import scores
from benchmarks.accuracy.store import TUNING_SEED, Store
from benchmarks.accuracy.tasks import PRETRAINED, TASKS, load
from benchmarks.accuracy.training import Run, epochs
from benchmarks.common.tables import markdown, mean_and_spread

RATE_FACTORS = (1 / 3, 1, 3)
RADII = (0.0125, 0.05, 0.2)
FIXED_ALPHA_TASKS = ("minilm-clean", "lora-clean")
SCORES = (
    ("Accuracy (%)", "accuracy", 1),
    ("Log loss", "log loss", 2),
    ("Calibration error (points)", "calibration", 1),
)


def _measure(run: Run) -> dict[str, Any]:
    """Returns the scores of the last weights and, for AdamW, those of its best epoch."""
    task, splits = TASKS[run.task], load(TASKS[run.task])
    best: Any = None
    for epoch, trainer in enumerate(epochs(run), start=1):
        if run.method == "base" or epoch == run.epochs:
            weights = trainer.weights()
            last = weights, {"epoch": epoch, "validation": scores(task, weights, splits.validation)}
            best = max(best or last, last, key=lambda each: _merit(each[1]))
    if run.seed != TUNING_SEED:
        for weights, found in [last] if best is last else [last, best]:
            found["test"] = scores(task, weights, splits.test)
    return {"last": last[1], "best": best[1]}


def _merit(found: dict[str, Any]) -> tuple[float, float]:
    return found["validation"]["accuracy"], -found["validation"]["log loss"]


def result(store: Store, run: Run) -> dict[str, Any]:
    """Stopping early changes nothing in the training, so both results come from one run."""
    both = store.record("fine-tuning", replace(run, stop_early=False), _measure)
    return both["best" if run.stop_early else "last"]


def _best(store: Store, runs: list[Run]) -> Run:
    return max(runs, key=lambda run: _merit(result(store, run)))


def at_each_rate(run: Run) -> list[Run]:
    return [replace(run, learning_rate=float(f"{x * run.learning_rate:.3g}")) for x in RATE_FACTORS]


def tuned_base(store: Store, task: str, stop_early: bool = False) -> Run:
    run = replace(arms.untuned(task), stop_early=stop_early, seed=TUNING_SEED)
    return _best(store, at_each_rate(run))


def tuned_sam(store: Store, task: str) -> Run:
    base = tuned_base(store, task)
    return _best(store, [replace(base, method="sam", rho=rho) for rho in RADII])


def tuned(store: Store, task: str) -> dict[str, Run]:
    """Returns each arm's run. The methods take the learning rate that was best for AdamW."""
    base, sam = tuned_base(store, task), tuned_sam(store, task)
    fixed_alpha = {"LookSAM, `alpha=0.3`": replace(sam, method="looksam-0.3", k=5)}
    return {
        "AdamW": base,
        "AdamW, best epoch": tuned_base(store, task, stop_early=True),
        "SAM": sam,
        "LookSAM": replace(sam, method="looksam", k=5),
        "Auto, 1/16": replace(base, method="auto-sam-1/16"),
        **(fixed_alpha if task in FIXED_ALPHA_TASKS else {}),
    }


def on_test(store: Store, run: Run, score: str) -> np.ndarray:
    return np.array([result(store, replace(run, seed=x))["test"][score] for x in arms.SEEDS])


def _by_task(cells: dict[str, dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for row in cells.values() for name in row))
    rows = [[task, *(row.get(name, "") for name in names)] for task, row in cells.items()]
    return markdown(["Task", *names], rows)


def _trials(store: Store, task: str) -> dict[str, str]:
    base = tuned_base(store, task)
    runs = {"No SAM": base} | {f"`rho={x}`": replace(base, method="sam", rho=x) for x in RADII}
    found = {name: result(store, run)["validation"]["accuracy"] for name, run in runs.items()}
    return {"Learning rate": f"{base.learning_rate:g}"} | {k: f"{x:.1f}" for k, x in found.items()}


def tables(store: Store, tasks: Sequence[str]) -> str:
    """Returns the test scores, the trials of each radius, and the costs."""
    runs = {task: tuned(store, task) for task in tasks}
    made = {
        title: {
            task: {k: mean_and_spread(on_test(store, x, score), digits) for k, x in row.items()}
            for task, row in runs.items()
        }
        for title, score, digits in SCORES
    }
    made["Accuracy on validation data at each radius (%)"] = {x: _trials(store, x) for x in tasks}
    clean = [task for task in tasks if task.endswith("clean")]
    made["Step time and peak memory"] = {task: step_costs.cells(store, task) for task in clean}
    return "\n\n".join(f"### {title}\n\n{_by_task(cells)}" for title, cells in made.items())


if __name__ == "__main__":
    report.main(__doc__, tables, list(PRETRAINED))
