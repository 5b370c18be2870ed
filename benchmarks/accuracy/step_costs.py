"""The time and memory of a fine-tuning step, for each method."""

from dataclasses import replace
from typing import Any

from benchmarks.accuracy import arms
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.tasks import TASKS, load
from benchmarks.accuracy.training import Run, Trainer
from benchmarks.speed import cheap_steps, speed_tables, steps

ROUNDS = 3
# For each step of a period, whether it takes the method's extra gradient.
PERIODS = {
    "AdamW": ("base", [False] * 3),
    "SAM": ("sam", [True]),
    "LookSAM": ("looksam", steps.STATIC_REFRESH),
    "Auto, 1/16": ("auto-sam-1/16", cheap_steps.STATIC_PROBE),
}


def _measure(run: Run) -> dict[str, Any]:
    task, compiled = TASKS[run.task], {}
    batch = load(task).train.take(slice(task.batch_size))
    for name, (method, period) in PERIODS.items():
        trainer = Trainer(replace(run, method=method, rho=steps.RHO, k=steps.PERIOD))
        compiled[name] = steps.Arm(trainer.pure_step, trainer.carry, batch, period, len(period))
    return steps.measure(compiled, ROUNDS)


def cells(store: Store, task: str) -> dict[str, str]:
    found = store.record("step-costs", arms.untuned(task), _measure)["arms"]
    times = {name: f"{speed_tables.time_ratio(found, name, 'AdamW')} ×" for name in found}
    times["AdamW"] = f"{sorted(found['AdamW']['step_seconds'])[ROUNDS // 2]:.2f} s"
    return {name: f"{x}, {found[name]['peak_bytes'] / 1e6:.0f} MB" for name, x in times.items()}
