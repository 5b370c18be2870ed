"""The one training loop behind every accuracy table and figure."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sam_optax
from benchmarks.accuracy.methods import METHODS, Method, Settings
from benchmarks.accuracy.tasks import FROZEN_BY_LORA, TASKS, Task, base_optimiser, load
from benchmarks.common.data import Examples


@dataclass(frozen=True)
class Run:
    """One training run. `seed` draws the initial weights and the order of the batches."""

    task: str
    method: str
    learning_rate: float
    epochs: int
    rho: float = 0.0
    k: int = 1
    stop_early: bool = False
    seed: int = 0

    @property
    def steps(self) -> int:
        return self.epochs * TASKS[self.task].steps_per_epoch

    def refreshes(self, step: int) -> bool:
        """Says whether `step` takes the method's extra gradients."""
        return step % self.k == 0 and step >= int(METHODS[self.method].start * self.steps)


class Recipe(NamedTuple):
    """The part of a run that decides which program is compiled."""

    model: nn.Module
    adam: bool
    method: Method
    lora: bool

    def optimiser(self, settings: Settings) -> optax.GradientTransformation:
        base = base_optimiser(self.adam, settings.learning_rate, settings.steps)
        if self.lora:
            base = optax.selective_transform(base, freeze_mask=FROZEN_BY_LORA)
            settings = settings._replace(frozen=FROZEN_BY_LORA)
        return self.method.wrap(base, settings)


class Trainer:
    """A run in progress."""

    def __init__(self, run: Run) -> None:
        task = TASKS[run.task]
        self._examples = load(task).train
        self._recipe = Recipe(task.model, task.adam, METHODS[run.method], task.lora)
        self._settings = Settings(
            jnp.float32(run.learning_rate),
            jnp.int32(run.steps),
            jnp.float32(run.rho),
            jnp.int32(run.k),
        )
        params = _initial_params(task.model, run.seed, self._examples.inputs[:1])
        self.carry = params, _initial_state(self._recipe, params, self._settings)

    def step(self, index: np.ndarray, refresh: bool) -> None:
        """Takes one step on the training examples at `index`."""
        self.carry = _step(self._recipe, refresh, self.carry, self._settings, self._examples, index)

    def weights(self) -> Any:
        """Returns a copy of the weights to evaluate: the next step donates the originals."""
        params, state = self.carry
        return jax.tree.map(jnp.copy, self._recipe.method.weights(state, params))


def batches(run: Run) -> Iterator[np.ndarray]:
    """Yields the indices of each step's examples."""
    task = TASKS[run.task]
    rng = np.random.default_rng(run.seed)
    for _ in range(run.epochs):
        yield from rng.permutation(task.train_size).astype(np.int32).reshape(-1, task.batch_size)


def epochs(run: Run) -> Iterator[Trainer]:
    """Trains, and pauses after each epoch."""
    trainer = Trainer(run)
    # A Python loop with a static refresh: on CPU, convolutions are slow inside scan and cond.
    for step, index in enumerate(batches(run)):
        trainer.step(index, run.refreshes(step))
        if (step + 1) % TASKS[run.task].steps_per_epoch == 0:
            yield trainer


def train(run: Run) -> tuple[Any, int]:
    """Returns the final weights, or those of the best validation epoch, and the steps to them."""
    task = TASKS[run.task]
    best, best_accuracy = None, -1.0
    for epoch, trainer in enumerate(epochs(run), start=1):
        if run.stop_early:
            weights = trainer.weights()
            if (score := accuracy(task, weights, load(task).validation)) > best_accuracy:
                best, best_accuracy = (weights, epoch * task.steps_per_epoch), score
    return best or (trainer.weights(), run.steps)


def loss(model: nn.Module, params: Any, batch: Examples) -> jax.Array:
    logits = model.apply(params, batch.inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


def predict(task: Task, params: Any, examples: Examples) -> np.ndarray:
    size = task.batch_size if task.is_costly else len(examples.labels)
    chunks = np.split(np.asarray(examples.inputs), range(size, len(examples.labels), size))
    return np.concatenate([_outputs(task.model, params, chunk) for chunk in chunks])


def accuracy(task: Task, params: Any, examples: Examples) -> float:
    """Returns the percentage of labels predicted."""
    return 100 * float(np.mean(predict(task, params, examples).argmax(axis=-1) == examples.labels))


@functools.partial(jax.jit, static_argnums=0)
def _outputs(model: nn.Module, params: Any, inputs: np.ndarray) -> Any:
    return model.apply(params, inputs)


@functools.partial(jax.jit, static_argnums=0)
def _initial_params(model: nn.Module, seed: int, inputs: jax.Array) -> Any:
    return model.init(jax.random.key(seed), inputs)


@functools.partial(jax.jit, static_argnums=0)
def _initial_state(recipe: Recipe, params: Any, settings: Settings) -> optax.OptState:
    return recipe.optimiser(settings).init(params)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _step(
    recipe: Recipe,
    refresh: bool,
    carry: tuple[Any, optax.OptState],
    settings: Settings,
    examples: Examples,
    index: np.ndarray,
) -> tuple[Any, optax.OptState]:
    params, state = carry
    batch, tx, method = examples.take(index), recipe.optimiser(settings), recipe.method
    model_loss = functools.partial(loss, recipe.model)
    if method.gradient:
        gradient = method.gradient(model_loss, params, batch, settings)
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state
    switch = refresh if method.extra_gradients else None  # With one gradient there is no refresh.
    return sam_optax.step(tx, model_loss, params, state, batch, refresh=switch)[:2]
