"""What each way of decaying costs in loss, and what it saves in rounding and in forgetting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.accuracy.store import Store
from benchmarks.common.tables import markdown, mean_and_spread
from benchmarks.decay import arms

LOSSES = {"Loss": "loss", "4 bits": "4 bits", "In groups": "groups", "3 bits": "3 bits"}
RISES = "The four rises from Loss, against AdamW's"
# A seed's arms are compared at the new loss that its AdamW reaches when fine-tuned at this rate.
GOAL_RATE = 3e-4
PICTURED = "AdamW", "Longer decay", "Longer, twice the rate", "SAM, 0.2", "SAM, 0.5"


def after_fine_tuning(found: dict[str, Any], new_loss: float) -> float:
    """Returns the old loss where fine-tuning first reaches `new_loss`, if it does."""
    best = int(np.argmin(found["new"]))
    new, old = (found[name][best::-1] for name in ("new", "old"))
    return float(np.interp(new_loss, new, old, np.nan, np.nan))


def table(store: Store, sizes: Sequence[str]) -> str:
    return "\n\n".join(f"### The {size} model\n\n{_table(store, size)}" for size in sizes)


def figure(store: Store) -> Figure:
    result = Figure(figsize=(9, 3.6), layout="constrained")
    for panel, size in zip(result.subplots(1, len(arms.MODELS)), arms.MODELS, strict=True):
        results = arms.results(store, size)
        for name in PICTURED:
            new, old = (np.mean([x[key] for x in results[name]], axis=0) for key in ("new", "old"))
            panel.plot(new, old, "o-" if "SAM" in name else "s--", label=name)
        panel.set(title=f"The {size} model", xlabel="Loss on Python", ylabel="Loss on reviews")
        panel.grid(alpha=0.3)
    result.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return result


def _table(store: Store, size: str) -> str:
    results = arms.results(store, size)
    goals = [found["new"][arms.FINE_TUNING_RATES.index(GOAL_RATE)] for found in results["AdamW"]]

    def losses(seeds: list[dict[str, Any]]) -> np.ndarray:
        saved = [[found[key] for found in seeds] for key in LOSSES.values()]
        return np.array([*saved, list(map(after_fine_tuning, seeds, goals))])

    by_arm = {name: losses(seeds) for name, seeds in results.items()}

    def row(name: str) -> list[str]:
        own, plain = by_arm[name].mean(axis=1), by_arm["AdamW"].mean(axis=1)
        changes = (own[1:] - own[0]) / (plain[1:] - plain[0]) - 1
        cells = [mean_and_spread(seeds, 3) for seeds in by_arm[name]]
        return [name, *cells, ", ".join(f"{change:+.0%}" for change in changes)]

    rate = arms.tuned_base(store, size).learning_rate
    radii = " and ".join(f"{arms.tuned_radius(store, size, x)} for {x}" for x in arms.TUNED)
    tuned = f"Validation data chose a learning rate of {rate}, and radii of {radii}."
    header = "Decay", *LOSSES, "Fine-tuned", RISES
    return f"{tuned}\n\n{markdown(header, map(row, results))}"
