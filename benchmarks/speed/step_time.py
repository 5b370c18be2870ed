"""Step time, compile time and memory of each method: `python -m benchmarks.speed`."""

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import sam_optax
from benchmarks.common import timing
from benchmarks.common.models import CNN, MLP, ViT
from benchmarks.common.saving import RESULTS, save
from benchmarks.speed import (
    adapter_steps,
    cheap_steps,
    lora_steps,
    microbatch_steps,
    sharded_steps,
    speed_tables,
    steps,
)
from benchmarks.speed.canonical_conv import canonical_conv
from benchmarks.speed.steps import Arm, Recipe, classification

PUBLISHED = RESULTS / "speed.json"
BATCH_SIZE, LARGE_BATCH_SIZE = 128, 1024
WIDE_MLP = MLP((1024,) * 3, layer_norm=True)
SMALL_CNN = CNN((16, 32), hidden=32)
SMALL_VIT = ViT(patch=7, width=96, depth=4, heads=4, mlp_width=384)
DEEP_MLP = MLP((32,) * 45, layer_norm=True)


def compile_arms(model: Any, recipes: Mapping[str, Recipe], suffix: str = "") -> dict[str, Arm]:
    problem = classification(model, BATCH_SIZE)
    progress = tqdm(recipes.items(), "compiling", leave=False, disable=None)
    return {name + suffix: recipe.compile(*problem) for name, recipe in progress}


def core_arms(model: Any) -> dict[str, Arm]:
    recipes = cheap_steps.recipes() | steps.core_recipes()
    arms = compile_arms(model, recipes)
    if isinstance(model, CNN):
        counter = {"looksam, counter": recipes["looksam, counter"]}
        arms |= compile_arms(dataclasses.replace(model, conv=canonical_conv), counter, ", own conv")
    return arms


def family_arms(model: Any) -> dict[str, Arm]:
    recipes = {name: steps.core_recipes()[name] for name in ("base", "sam")}
    recipes |= steps.family_recipes()
    if isinstance(model, CNN):
        del recipes["sam, SAM-ON"]  # It has no normalisation layer.
    return compile_arms(model, recipes)


def cram_arms(model: Any) -> dict[str, Arm]:
    return compile_arms(model, steps.cram_recipes())


def many_leaves_arms() -> dict[str, Arm]:
    known = steps.core_recipes() | cheap_steps.recipes()
    names = "base", "sam", cheap_steps.RECOMMENDED, "contrib, opaque", "looksam, counter"
    layerwise = {"look_layer_sam": steps.chained(sam_optax.look_layer_sam(steps.RHO))}
    return compile_arms(DEEP_MLP, {name: known[name] for name in names} | layerwise)


def on_mlp(build: Callable[..., dict[str, Arm]]) -> dict[str, Arm]:
    return build(*classification(WIDE_MLP, BATCH_SIZE))


def cheap_arms(model: Any, batch_size: int) -> dict[str, Arm]:
    problem = classification(model, batch_size)
    return {name: recipe.compile(*problem) for name, recipe in cheap_steps.recipes().items()}


def step_arms(model: Any) -> dict[str, Arm]:
    return compile_arms(model, cheap_steps.sam_both_ways())


def microbatch_arms(model: Any) -> dict[str, Arm]:
    return microbatch_steps.arms(*classification(model, LARGE_BATCH_SIZE))


def nnx_arms() -> dict[str, Arm]:
    return adapter_steps.nnx_arms(WIDE_MLP.widths, classification(WIDE_MLP, BATCH_SIZE)[2])


# The arms of a section are timed together, for this many rounds by default. With 0, they are
# only compiled.
SECTIONS: dict[str, tuple[Callable[[], dict[str, Arm]], int]] = {
    "mlp": (functools.partial(core_arms, WIDE_MLP), 30),
    "cnn": (functools.partial(core_arms, SMALL_CNN), 30),
    "vit": (functools.partial(core_arms, SMALL_VIT), 10),
    "mlp1024": (functools.partial(cheap_arms, WIDE_MLP, LARGE_BATCH_SIZE), 8),
    "leaves": (many_leaves_arms, 0),
    "mlp-family": (functools.partial(family_arms, WIDE_MLP), 20),
    "cnn-family": (functools.partial(family_arms, SMALL_CNN), 15),
    "vit-family": (functools.partial(family_arms, SMALL_VIT), 4),
    "mlp-step": (functools.partial(step_arms, WIDE_MLP), 20),
    "cnn-step": (functools.partial(step_arms, SMALL_CNN), 20),
    "vit-step": (functools.partial(step_arms, SMALL_VIT), 10),
    "mlp-microbatches": (functools.partial(microbatch_arms, WIDE_MLP), 0),
    "vit-microbatches": (functools.partial(microbatch_arms, SMALL_VIT), 0),
    "mlp-cram": (functools.partial(cram_arms, WIDE_MLP), 20),
    "cnn-cram": (functools.partial(cram_arms, SMALL_CNN), 15),
    "vit-cram": (functools.partial(cram_arms, SMALL_VIT), 5),
    "linen": (functools.partial(on_mlp, adapter_steps.linen_arms), 20),
    "nnx": (nnx_arms, 20),
    "frozen": (lora_steps.arms, 20),
    "m-sharpness": (functools.partial(on_mlp, sharded_steps.m_sharpness_arms), 15),
    "fsdp": (functools.partial(on_mlp, sharded_steps.fsdp_arms), 15),
}
PUBLISHED_SECTIONS = ("mlp", "cnn", "vit", "mlp1024", "leaves")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=SECTIONS,
        default=PUBLISHED_SECTIONS,
        help="default: the manual's",
    )
    parser.add_argument("--rounds", type=int, help="timed rounds; each section has its default")
    parser.add_argument(
        "--results", type=Path, help="a JSON file to save to; sections already in it are not rerun"
    )
    args = parser.parse_args(argv)
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    print(f"Device: {timing.device_description()}", flush=True)
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for name in tqdm([name for name in args.sections if name not in results], disable=None):
        build, rounds = SECTIONS[name]
        results[name] = steps.measure(build(), rounds and (args.rounds or rounds))
        if args.results:
            save(args.results, f"{json.dumps(results)}\n".encode())
    for title, table in speed_tables.tables(results).items():
        print(f"\n{title}\n\n{table}")
