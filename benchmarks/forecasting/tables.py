"""The forecasting benchmark's table and picture."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benchmarks.accuracy.store import Store
from benchmarks.common.tables import markdown, mean_and_spread
from benchmarks.forecasting import arms

# Each arm of the picture, with its label, colour and marker.
PICTURED = {
    "Adam, 0.001": ("Adam at the authors' rate", "C3", "s"),
    "Adam, tuned": ("Adam, its rate tuned", "C1", "v"),
    "Linear": ("A linear model", "0.55", "^"),
    "SAM": ("SAM at the authors' radius", "C2", "D"),
}


def table(store: Store, tasks: Sequence[str]) -> str:
    """Returns the mean squared error of each arm on the test data."""
    rows = [
        [task, *(mean_and_spread(arms.on_test(store, task, arm), 3) for arm in arms.ARMS)]
        for task in tasks
    ]
    return markdown(["Series and horizon", *arms.ARMS], rows)


def figure(store: Store) -> Figure:
    result = Figure(figsize=(9, 3.8), layout="constrained")
    for panel, name in zip(result.subplots(1, 2), ("ETTh1", "ETTh2"), strict=True):
        tasks = [task for task in arms.TASKS if task.startswith(name)]
        for arm, (label, colour, marker) in PICTURED.items():
            errors = [arms.on_test(store, task, arm) for task in tasks]
            panel.errorbar(
                [task.split("-")[1] for task in tasks],
                [x.mean() for x in errors],
                [x.std(ddof=1) for x in errors],
                color=colour,
                marker=marker,
                capsize=3,
                label=label,
            )
        panel.set(title=name, xlabel="Hours ahead", ylabel="Mean squared error")
        panel.grid(alpha=0.3)
    result.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return result
