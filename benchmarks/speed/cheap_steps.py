"""Steps with a steered radius, beside their yardsticks."""

import dataclasses

import sam_optax
from benchmarks.speed import steps
from benchmarks.speed.steps import Recipe

RECOMMENDED = "recommended call"


def recipes() -> dict[str, Recipe]:
    """With `sam` among them, since ratios from different runs do not compare."""
    yardsticks = {name: steps.core_recipes()[name] for name in ("base", "sam")}
    steered = steps.chained(sam_optax.sam("held_out"))
    return yardsticks | {
        "sam, cheap ascent": dataclasses.replace(yardsticks["sam"], ascent_fraction="auto"),
        RECOMMENDED: dataclasses.replace(steered, ascent_fraction="auto"),
    }


def sam_both_ways() -> dict[str, Recipe]:
    """Through `sam_optax.step` and through `tx.update`."""
    sam = steps.core_recipes()["sam"]
    return {"sam": sam, "sam, by hand": dataclasses.replace(sam, by_hand=True)}
