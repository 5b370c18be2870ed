"""Fills a table of CIFAR-100 results. Each run is saved as it ends, so the command resumes."""

import argparse
import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from benchmarks.cifar import arms, data, runs
from benchmarks.cifar.__main__ import add_folders, positive
from benchmarks.cifar.arms import Arm
from benchmarks.cifar.train import MODELS, RADII, Settings
from benchmarks.common.records import Records
from benchmarks.common.saving import RESULTS
from benchmarks.common.tables import markdown, mean_and_spread

PUBLISHED = RESULTS / "cifar"
SEEDS = (1, 2, 3)
SCORES = {
    "Accuracy (%)": ("accuracy", 1),
    "Log loss": ("log loss", 2),
    "Calibration error (points)": ("calibration", 1),
}
# The gradients of a step. A cheap ascent takes two on a sixteenth of the batch.
GRADIENTS = {
    "sgd": 1,
    "sam": 2,
    "asam": 2,
    "looksam": 1.2,
    "momentum_sam": 1,
    "recommended": 1.125,
    "auto": 1.125,
}


def on_test(records: Records, arm: Arm, score: str = "accuracy") -> np.ndarray:
    """For each seed that has been saved."""
    saved = records.saved()
    keys = (runs.key(replace(arm.settings, seed=seed)) for seed in range(1, len(saved) + 1))
    return np.array([saved[key]["test"][arm.weights][score] for key in keys if key in saved])


def saved_arms(records: Records) -> list[Arm]:
    """The file's name begins with the model's."""
    model = next(name for name in MODELS if records.path.stem.startswith(name))
    if model != "small":
        return arms.wide_arms(model)
    return [*arms.small_arms(lambda settings: records.saved()[runs.key(settings)])]


def _chosen(arm: Arm) -> str:
    x = arm.settings
    parts = [f"rate {x.rate:g}", f"decay {x.weight_decay:g}"]
    parts += [f"`rho={x.rho or RADII[x.method]:g}`"] if x.method in RADII else []
    parts += [f"`alpha={x.alpha}`"] * (x.method == "looksam")
    return ", ".join(parts + [f"average {arm.weights}"] * (arm.weights != "last"))


def table(records: Records) -> str:
    """Only what has been measured. The cost is in gradients, unless the epochs were timed."""
    seconds, found = records.saved().get(runs.SECONDS, {}), saved_arms(records)

    def cell(arm: Arm, score: str, digits: int) -> str:
        values = on_test(records, arm, score)
        return mean_and_spread(values, digits) if len(values) > 1 else f"{values[0]:.{digits}f}"

    def cost(x: Settings) -> str:
        length = x.epochs / found[0].settings.epochs
        if not seconds:
            return f"{length * GRADIENTS[x.method]:g}"
        ratio = length * seconds[x.method] / seconds["sgd"]
        return f"{x.epochs * seconds[x.method]:.0f} s ({ratio:.2f} ×)"

    rows = [
        [arm.title, _chosen(arm), *(cell(arm, *x) for x in SCORES.values()), cost(arm.settings)]
        for arm in found
        if len(on_test(records, arm))
    ]
    return markdown(["Arm", "Settings", *SCORES, "Time" if seconds else "Gradients, × SGD's"], rows)


def tables(folder: Path = PUBLISHED) -> dict[str, str]:
    wide = [f"`{x.stem}`\n\n{table(Records(x))}" for x in sorted(folder.glob("wrn-*.json"))]
    return {
        "small": table(Records(folder / "small.json")),
        "wide": "\n\n".join(wide) or "**We have not trained the wide ResNets to the end.**",
    }


def fill(
    records: Records,
    model: str,
    seeds: Sequence[int],
    load: runs.Load,
    checkpoints: Path | None = None,
) -> None:
    result, done = functools.partial(runs.result, records, load, checkpoints=checkpoints), []
    for arm in arms.small_arms(result) if model == "small" else arms.wide_arms(model):
        for seed in seeds:
            result(replace(arm.settings, seed=seed))
        done.append(arm.settings)
    if model != "small":
        runs.epoch_seconds(records, load, {x.method: x for x in reversed(done)}.values())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cifar.table", description=__doc__)
    add_folders(parser)
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--seeds", type=positive, help="default: 1, or 3 for small")
    parser.add_argument(
        "--results", type=Path, default=PUBLISHED, help="the folder to resume from and save to"
    )
    args = parser.parse_args(argv)
    is_small = args.model == "small"
    hardware = re.sub(r"\W+", "-", jax.devices()[0].device_kind.lower())
    name = args.model if is_small else f"{args.model}-on-{jax.device_count()}-{hardware}"
    records = Records(args.results / f"{name}.json")
    seeds = range(1, 1 + (args.seeds or (len(SEEDS) if is_small else 1)))
    # A small run is short, and its averages of the weights are not in a checkpoint.
    checkpoints = None if is_small else args.checkpoints
    try:
        load = functools.partial(data.load, args.data)
        fill(records, args.model, seeds, load, checkpoints=checkpoints)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(table(records))


if __name__ == "__main__":
    main()
