"""Trains one model on CIFAR-100. With no flags it takes a few minutes on a CPU."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cifar import data, runs, train

CHECKPOINTS = data.CACHE.parent / "checkpoints"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, help="a folder with train.bin and test.bin (default: download them)"
    )
    parser.add_argument(
        "--checkpoints",
        type=Path,
        default=CHECKPOINTS,
        help="where an unfinished run is kept; the same command resumes it (default: %(default)s)",
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cifar", description=__doc__)
    add_folders(parser)
    parser.add_argument("--model", choices=train.MODELS, default="small")
    parser.add_argument("--method", choices=train.METHODS, default="recommended")
    parser.add_argument("--epochs", type=positive, help=f"default: 200, or {train.SMALL.epochs}")
    parser.add_argument(
        "--train-size", type=positive, help=f"default: all, or {train.SMALL_TRAIN_SIZE} for small"
    )
    parser.add_argument("--batch-size", type=positive, help="default: 256, or 128 for small")
    parser.add_argument("--seed", type=int)
    for name in ("--rate", "--weight-decay", "--rho", "--alpha"):
        parser.add_argument(name, type=float, help="default: the published value")
    parser.add_argument("--follow", action="store_true", help="LookSAM with `alpha=None`")
    args = parser.parse_args(argv)
    if args.rho is not None and args.method not in train.RADII:
        parser.error(f"--rho is for {', '.join(train.RADII)}.")
    if (args.alpha is not None) + args.follow > (args.method == "looksam"):
        parser.error("--alpha is for looksam, and so is --follow. Give one of them.")

    defaults = train.SMALL if args.model == "small" else train.Settings()
    given = {k: x for k, x in vars(args).items() if hasattr(defaults, k) and x is not None}
    settings = dataclasses.replace(defaults, **given)
    if args.follow:
        settings = dataclasses.replace(settings, alpha=None)
    try:
        splits = data.load(args.data, settings, args.train_size)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"{settings}, on {len(splits.train[1])} images", flush=True)
    *_, state = train.train(settings, splits.train, splits.validation, args.checkpoints)
    found = runs.scores(train.to_evaluate(state, settings, splits.train), splits.test)
    print(
        f"{found['accuracy']:.2f} percent test accuracy, with a log loss of {found['log loss']:.3f}"
        f" and a calibration error of {found['calibration']:.1f} points"
    )


if __name__ == "__main__":
    main()
