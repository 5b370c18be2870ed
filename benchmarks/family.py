"""Compares the rest of the SAM family with SAM, each with its radius tuned."""

from collections.abc import Sequence

from benchmarks.accuracy import comparison, report
from benchmarks.accuracy.arms import BASE, MOMENTUM_SAM, SAM, Arm
from benchmarks.accuracy.store import Store

FAMILY_TASKS = ("mlp-noisy", "mlp-clean")
# Each method measures its radius in its own units, so each search starts at its own scale.
FAMILY_ARMS = (
    BASE,
    SAM,
    Arm("ASAM", "asam", scale=10),
    Arm("GSAM", "gsam"),
    Arm("VaSSO", "vasso"),
    Arm("Friendly SAM", "friendly-sam"),
    Arm("SAM in the second half", "late-sam", scale=2),
    Arm("SAM-ON", "sam-on", scale=10),
    Arm("Gradient-norm penalty", "gradient-norm-penalty"),
    Arm("USAM", "usam"),
    Arm("Two-step SAM", "multistep-sam"),
    Arm("Look-LayerSAM-5", "look-layer-sam", scale=0.1, k=5),
    MOMENTUM_SAM,
)


def tables(store: Store, tasks: Sequence[str]) -> str:
    """Returns one Markdown table for each task, less SAM-ON where there is no norm layer."""
    return "\n\n".join(comparison.tables(store, [task], arms(task)) for task in tasks)


def arms(task: str) -> list[Arm]:
    has_norm_layers = task.startswith(("mlp", "vit"))
    return [arm for arm in FAMILY_ARMS if has_norm_layers or arm.method != "sam-on"]


if __name__ == "__main__":
    report.main(__doc__, tables, FAMILY_TASKS)
