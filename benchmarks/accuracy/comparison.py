"""Compares SAM and LookSAM with the base optimiser: accuracy, cost and sharpness on each task."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks.accuracy.arms import MAIN_ARMS, SAM, Arm, Outcome, evaluate
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.tasks import TASKS
from benchmarks.common.tables import markdown, mean_and_spread


def tables(store: Store, tasks: Sequence[str], arms: Sequence[Arm] = MAIN_ARMS) -> str:
    """Returns one Markdown table for each task."""
    header = "Arm", "Tuned", "Test accuracy (%)", "Gradients", "Sharpness"
    sections = []
    for task in tasks:
        outcomes = [evaluate(store, task, arm) for arm in tqdm(arms, task, disable=store.read_only)]
        rows = map(_row, arms, outcomes)
        sections.append(f"### {task}\n\n{markdown(header, rows)}")
    return "\n\n".join(sections)


def summary(store: Store, tasks: Sequence[str]) -> str:
    """Returns each arm's mean test accuracy less SAM's, with a column for each task."""
    means = {
        (arm, task): evaluate(store, task, arm).values("test").mean()
        for arm in MAIN_ARMS
        for task in tasks
    }
    rows = [
        [arm.label, *(f"{means[arm, task] - means[SAM, task]:+.1f}" for task in tasks)]
        for arm in MAIN_ARMS
        if arm != SAM
    ]
    return markdown(["Points above SAM", *tasks], rows)


def figure(store: Store, tasks: Sequence[str]) -> Figure:
    """Plots test accuracy against gradient evaluations, with a panel for each task."""
    rows = min(2, len(tasks))
    columns = -(-len(tasks) // rows)
    result = Figure(figsize=(max(8, 2.8 * columns), 2.6 * rows + 0.8), layout="constrained")
    panels = result.subplots(rows, columns, squeeze=False).T.flat
    for panel, task in zip(panels, tasks, strict=False):
        for arm, marker in zip(MAIN_ARMS, "ov<s*XDd", strict=True):
            outcome = evaluate(store, task, arm)
            test = outcome.values("test")
            panel.errorbar(
                outcome.gradients(),
                test.mean(),
                test.std(ddof=1),
                fmt=marker,
                markersize=11 if arm == SAM else 6,
                markerfacecolor="white" if arm.method == "base" else None,
                label=arm.label,
            )
        panel.set_title(task)
        panel.set_xlim(left=0)
        panel.grid(alpha=0.3)
    result.supylabel("Test accuracy (%)")
    result.supxlabel("Gradient evaluations")
    result.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return result


def _row(arm: Arm, outcome: Outcome) -> list[str]:
    setting = "lr" if arm.tunes == "learning_rate" else arm.tunes
    epoch = outcome.values("steps").mean() / TASKS[outcome.run.task].steps_per_epoch
    return [
        arm.label,
        f"{setting} {getattr(outcome.run, arm.tunes):g}" + arm.stop_early * f", epoch {epoch:.0f}",
        mean_and_spread(outcome.values("test")),
        f"{outcome.gradients():,.0f}",
        f"{outcome.values('sharpness').mean():.3f}",
    ]
