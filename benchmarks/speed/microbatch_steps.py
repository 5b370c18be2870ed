"""Steps that accumulate over microbatches, beside one microbatch alone and the whole batch."""

import dataclasses

import jax

from benchmarks.speed import cheap_steps
from benchmarks.speed.steps import Arm, Loss, Tree

PARTS = 16
METHODS = ("base", "sam", cheap_steps.RECOMMENDED)


def arms(loss: Loss, params: Tree, batch: Tree) -> dict[str, Arm]:
    part, made = jax.tree.map(lambda x: x[::PARTS], batch), {}
    for name in METHODS:
        recipe = cheap_steps.recipes()[name]
        accumulating = dataclasses.replace(recipe, microbatches=PARTS)
        made[name] = recipe.compile(loss, params, batch)
        made[f"{name}, in parts"] = accumulating.compile(loss, params, batch)
        made[f"{name}, one part"] = recipe.compile(loss, params, part)
    return made
