"""The models that are timed on an accelerator, and their training steps."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import sam_optax
from benchmarks.cifar.models import WideResNet
from benchmarks.common.models import MLP, ViT
from benchmarks.speed import cheap_steps, steps
from benchmarks.speed.steps import Tree

ARMS = (
    "base",
    "contrib, opaque",
    "sam",
    "looksam, counter",
    "looksam, static",
    cheap_steps.RECOMMENDED,
)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A classifier, and the size of its square colour images and of their batches."""

    title: str
    model: WideResNet | ViT | MLP
    side: int
    batch_size: int

    def init(self) -> tuple[Tree, Tree, Tree]:
        """Its parameters, its running statistics if any, and one synthetic batch."""
        image_key, label_key, init_key = jax.random.split(jax.random.key(0), 3)
        shape = (self.batch_size, self.side, self.side, 3)
        images = jax.random.normal(image_key, shape, jnp.bfloat16)
        labels = jax.random.randint(label_key, shape[:1], 0, self.model.classes)
        variables = dict(self.model.init(init_key, images[:1]))
        return variables.pop("params"), variables, (images, labels)


FULL = {
    # So small that the cost of each kernel and each branch shows.
    "mlp": Workload(
        "Small MLP", MLP((256, 256), True, dtype=jnp.bfloat16), side=16, batch_size=128
    ),
    "wrn": Workload("WRN-28-10", WideResNet(28, 10, dtype=jnp.bfloat16), side=32, batch_size=256),
    "vit": Workload(
        "ViT-B/16",
        ViT(16, width=768, depth=12, heads=12, mlp_width=3072, classes=1000, dtype=jnp.bfloat16),
        side=224,
        batch_size=64,
    ),
}
SMALL = {
    "mlp": Workload("Tiny MLP", MLP((8,), dtype=jnp.bfloat16), side=4, batch_size=32),
    "wrn": Workload("WRN-10-1", WideResNet(10, 1, dtype=jnp.bfloat16), side=8, batch_size=32),
    "vit": Workload("One-layer ViT", ViT(4, depth=1, dtype=jnp.bfloat16), side=16, batch_size=32),
}


def train_step(model: nn.Module, recipe: steps.Recipe) -> steps.Step:
    """A step on a carry of parameters, running statistics and optimiser state."""

    def loss(p: Tree, batch: Tree, statistics: Tree) -> tuple[jax.Array, Tree]:
        logits, moved = model.apply({"params": p, **statistics}, batch[0], mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), moved

    def step(carry: Tree, batch: Tree, refresh: bool | None) -> Tree:
        (params, statistics, state), keywords = carry, recipe.keywords(refresh)
        params, state, (_, moved) = sam_optax.step(
            recipe.tx, loss, params, state, batch, statistics, has_aux=True, **keywords
        )
        return params, moved, state

    def contrib_step(carry: Tree, batch: Tree, _: bool | None) -> Tree:
        params, statistics, state = carry
        gradient = jax.grad(lambda p: loss(p, batch, statistics), has_aux=True)
        grads, moved = gradient(params)  # Only this pass moves the running statistics.
        updates, state = recipe.tx.update(grads, state, params, grad_fn=lambda p, _: gradient(p)[0])
        return optax.apply_updates(params, updates), moved, state

    return contrib_step if recipe.by_hand else step


def compile_arms(workload: Workload) -> dict[str, steps.Arm]:
    params, statistics, batch = jax.jit(workload.init)()

    def arm(recipe: steps.Recipe) -> steps.Arm:
        step = train_step(workload.model, recipe)
        carry = params, statistics, recipe.tx.init(params)
        return steps.Arm(step, carry, batch, recipe.refreshes, recipe.steps)

    known = steps.core_recipes() | cheap_steps.recipes()
    recipes = {name: known[name] for name in ARMS}
    print(f"Compiling {workload.title}", flush=True)
    # XLA compiles outside Python's lock, and the accelerator would stand idle meanwhile.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(recipes, pool.map(arm, recipes.values()), strict=True))


def measure(workload: Workload, rounds: int) -> dict[str, Any]:
    arms = compile_arms(workload)
    title = (
        f"{workload.title}: {optax.tree.size(arms['base'].carry[0]):,} parameters, batches of"
        f" {workload.batch_size} at {workload.side} × {workload.side}, {rounds} rounds"
    )
    return {"title": title, **steps.measure(arms, rounds)}
