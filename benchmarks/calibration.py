"""Tests LookSAM with `alpha=None` when it is given SAM's tuned radius and no tuning of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from benchmarks.accuracy import report
from benchmarks.accuracy.arms import BASE, SAM, repeat, tune
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.tasks import CLASSIFIERS
from benchmarks.common.tables import markdown

# Those on which the rule was chosen.
DEVELOPMENT_TASKS = "mlp-clean", "mlp-noisy", "vit-clean", "vit-noisy", "digits-noisy"


class Check(NamedTuple):
    """A variant of SAM's tuned run."""

    label: str
    method: str
    k: int
    rho_multiple: int = 1


AGAINST_SAM = (
    Check("`k=5`", "looksam", 5),
    Check("`k=10`", "looksam", 10),
    Check("`k=5, alpha=0.3`", "looksam-0.3", 5),
    Check("`k=10, alpha=0.3`", "looksam-0.3", 10),
)
AGAINST_BASE = (
    Check("`k=20`", "looksam", 20),
    Check("`k=5`, twice `rho`", "looksam", 5, rho_multiple=2),
    Check("SAM", "sam", 1),
    Check("SAM, twice `rho`", "sam", 1, rho_multiple=2),
)


def tables(store: Store, tasks: Sequence[str]) -> str:
    """Returns two Markdown tables of differences in test accuracy."""
    against_sam, against_base = [], []
    for task in tqdm(tasks, "Tasks", disable=store.read_only):
        run = tune(store, task, SAM)
        sam, base = (repeat(store, each).values("test") for each in (run, tune(store, task, BASE)))
        role = "development" if task in DEVELOPMENT_TASKS else "held out"
        gaps = [_cell(store, task, check, sam) for check in AGAINST_SAM]
        against_sam.append([task, role, f"{run.rho:g}", f"{sam.mean():.1f}", *gaps])
        gains = [_cell(store, task, check, base) for check in AGAINST_BASE]
        against_base.append([task, role, f"{base.mean():.1f}", *gains])
    sam_header = ["Task", "Role", "`rho`", "SAM (%)", *(check.label for check in AGAINST_SAM)]
    base_header = ["Task", "Role", "Base (%)", *(check.label for check in AGAINST_BASE)]
    return (
        f"### Points above SAM\n\n{markdown(sam_header, against_sam)}\n\n"
        f"### Points above the base optimiser\n\n{markdown(base_header, against_base)}"
    )


def _cell(store: Store, task: str, check: Check, reference: np.ndarray) -> str:
    sam = tune(store, task, SAM)
    run = replace(sam, method=check.method, k=check.k, rho=check.rho_multiple * sam.rho)
    differences = repeat(store, run).values("test") - reference
    return f"{differences.mean():+.2f} ± {differences.std(ddof=1):.2f}"


if __name__ == "__main__":
    report.main(__doc__, tables, list(CLASSIFIERS))
