"""The speed benchmark's results as Markdown tables."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.common import timing
from benchmarks.common.tables import markdown
from benchmarks.speed import cheap_steps, microbatch_steps, steps

Results = Mapping[str, Any]
MODELS = {"mlp": "MLP", "cnn": "CNN", "vit": "ViT"}
TITLES = {**MODELS, "mlp1024": "MLP, batches of 1,024", "leaves": "182 small leaves"}
# These take one gradient a step, so their yardstick is the base step and not SAM's.
ONE_GRADIENT = ("sam, before start_step", "looksam, before start_step")


def time_ratio(arms: Results, name: str, base: str) -> str:
    seconds = {key: np.array(arms[key]["step_seconds"]) for key in (name, base)}
    low, median, high = timing.ratio(seconds, name, base)
    return f"{median:.2f} ({low:.2f}–{high:.2f})"


def _extra_trees(arms: Results, name: str, field: str) -> str:
    """Bytes beyond the base optimiser's, in parameter-sized trees. It carries two of those."""
    return f"{2 * (arms[name][field] - arms['base'][field]) / arms['base']['carried_bytes']:+.1f}"


def _by_model(sections: Results, names: list[str], cell: Callable[[Results, str], str]) -> str:
    models = {TITLES[key.partition("-")[0]]: arms for key, arms in sections.items()}
    rows = [
        [name, *(cell(arms, name) if name in arms else "" for arms in models.values())]
        for name in names
        if any(name in arms for arms in models.values())
    ]
    return markdown(["Arm", *models], rows)


def _core_cell(arms: Results, name: str) -> str:
    if name == "base":
        return f"{1000 * np.median(arms[name]['step_seconds']):.1f} ms"
    return time_ratio(arms, name, "base")


def _family_cell(arms: Results, name: str) -> str:
    return (
        f"{time_ratio(arms, name, 'base')} × base"
        if name in ONE_GRADIENT
        else time_ratio(arms, name, "sam")
    )


def _compile_cell(arms: Results, name: str) -> str:
    return f"{arms[name]['compile_seconds']:.1f} s"


def _memory_cell(arms: Results, name: str) -> str:
    return " / ".join(_extra_trees(arms, name, key) for key in ("carried_bytes", "temporary_bytes"))


def _step_cell(arms: Results, name: str) -> str:
    """The time and the peak memory of `sam_optax.step`, as multiples of those by hand."""
    memory = arms[name]["peak_bytes"] / arms[f"{name}, by hand"]["peak_bytes"]
    return f"{time_ratio(arms, name, f'{name}, by hand')} / {memory:.3f}"


def _microbatches(sections: Mapping[str, Results]) -> str:
    """Peak memory in MB, without the batch itself, which is the same however it is cut."""
    rows = []
    for key, arms in sections.items():
        accumulator = arms["base"]["carried_bytes"] / 2  # One parameter-sized tree.
        for name in microbatch_steps.METHODS:
            whole, in_parts, one = (
                arms[name + suffix]["peak_bytes"] - arms[name + suffix]["batch_bytes"]
                for suffix in ("", ", in parts", ", one part")
            )
            sizes = (f"{x / 1e6:.1f} MB" for x in (whole, in_parts, one + accumulator))
            ratio = f"{in_parts / (one + accumulator):.2f}"
            rows.append([MODELS[key.partition("-")[0]], name, *sizes, ratio])
    parts = f"{microbatch_steps.PARTS} microbatches"
    header = "Model", "Arm", "Whole batch", parts, "One alone, and an accumulator", "Ratio of those"
    return markdown(header, rows)


def _adapters(sections: Mapping[str, Results]) -> str:
    rows = [
        [
            name,
            time_ratio(arms, "adapter", "by hand"),
            f"{arms['adapter']['peak_bytes'] / arms['by hand']['peak_bytes']:.3f}",
        ]
        for name, arms in sections.items()
    ]
    return markdown(["Adapter", "Time, × by hand", "Peak memory, × by hand"], rows)


def _sharded(sections: Mapping[str, Results]) -> str:
    rows = [
        [name, *(_core_cell(arms, name) for arms in sections.values())]
        for name in next(iter(sections.values()))
    ]
    return markdown(["Arm", *sections], rows)


def tables(results: Results) -> dict[str, str]:
    """Every table that `results` has the sections for, by name."""

    def sections(*names: str) -> dict[str, Results]:
        return {name: results[name]["arms"] for name in names if name in results}

    made = {}
    core, family = [*cheap_steps.recipes() | steps.core_recipes()], [*steps.family_recipes()]
    if models := sections(*MODELS, "mlp1024"):
        made["step-time"] = _by_model(models, [*core, "looksam, counter, own conv"], _core_cell)
    if models := sections(*MODELS):
        made["memory"] = _by_model(models, core[1:], _memory_cell)
    if models := sections(*MODELS, "leaves"):
        made["compile-time"] = _by_model(models, [*core, "look_layer_sam"], _compile_cell)
    if models := sections(*(f"{model}-family" for model in MODELS)):
        made["family-time"] = _by_model(models, family, _family_cell)
        made["family-memory"] = _by_model(models, family, _memory_cell)
    if models := sections(*(f"{model}-step" for model in MODELS)):
        made["step-by-hand"] = _by_model(models, ["sam"], _step_cell)
    if models := sections(*(f"{model}-microbatches" for model in MODELS)):
        made["microbatches"] = _microbatches(models)
    if models := sections(*(f"{model}-cram" for model in MODELS)):
        crams = list(steps.cram_recipes())[1:]
        made["cram-time"] = _by_model(models, crams, lambda arms, x: time_ratio(arms, x, "sam"))
    if adapters := sections("linen", "nnx", "frozen"):
        made["adapters"] = _adapters(adapters)
    if sharded := sections("m-sharpness", "fsdp"):
        made["sharded"] = _sharded(sharded)
    return made
