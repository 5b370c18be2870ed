"""The command line that the scripts share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.accuracy.store import PUBLISHED, Store
from benchmarks.accuracy.tasks import TASKS
from benchmarks.common.data import DataError


def main(
    description: str | None,
    build: Callable[[Store, Sequence[str]], str],
    tasks: Sequence[str],
    choices: Iterable[str] = TASKS,
    results: Path = PUBLISHED,
) -> None:
    """Prints `build(store, tasks)`, training whatever the results folder lacks."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--results",
        type=Path,
        default=results,
        help="folder to resume from and save to; name a new one to train everything afresh "
        "(default: the published results)",
    )
    parser.add_argument(
        "--tasks", nargs="+", choices=choices, default=tasks, help=f"default: {' '.join(tasks)}"
    )
    arguments = parser.parse_args()
    try:
        print(build(Store(arguments.results), arguments.tasks))
    except DataError as error:
        parser.exit(1, f"error: {error}\n")
