"""One run of a task, in the loop that the manual shows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sam_optax
from benchmarks.accuracy.tasks import base_optimiser
from benchmarks.common.data import Examples
from benchmarks.steering.data import HELD_OUT, Data
from benchmarks.steering.models import Equation
from benchmarks.steering.tasks import Task


@functools.cache
def load(task: Task) -> Data:
    return jax.device_put(task.load())


def is_regression(task: Task) -> bool:
    return load(task).train.labels.dtype.kind == "f"


def _outputs(task: Task, params: Any, inputs: Any) -> Any:
    return task.model.apply({"params": params}, inputs, mutable="batch_stats")[0]


def _loss(task: Task, params: Any, batch: Examples) -> jax.Array:
    outputs = _outputs(task, params, batch.inputs)
    if isinstance(task.model, Equation):
        return optax.squared_error(outputs, batch.labels)[:, 0].mean()
    if is_regression(task):
        return optax.squared_error(outputs, batch.labels).mean()
    return optax.softmax_cross_entropy_with_integer_labels(outputs, batch.labels).mean()


loss = jax.jit(_loss, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def score(task: Task, params: Any, examples: Examples) -> jax.Array:
    """The accuracy in percent, or the mean squared error. For an equation it is the solution's."""
    outputs = _outputs(task, params, examples.inputs)
    if not is_regression(task):
        return 100 * jnp.mean(outputs.argmax(axis=-1) == examples.labels)
    errors = optax.squared_error(outputs, examples.labels)
    return errors[:, 1].mean() if isinstance(task.model, Equation) else errors.mean()


def optimiser(task: Task, rho: Any) -> optax.GradientTransformation:
    base = base_optimiser(task.adam, task.rate, task.steps)
    return base if rho is None else optax.chain(sam_optax.sam(rho), base)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(task: Task, steered: Any, rho: Any, carry: Any, examples: Examples, rows: Any) -> Any:
    """A steered radius has the cheap ascent, and a fixed one the whole batch's."""
    tx = optimiser(task, steered or rho)
    fraction: Any = steered and "auto"
    loss_fn = functools.partial(_loss, task)
    return sam_optax.step(tx, loss_fn, *carry, examples.take(rows), ascent_fraction=fraction)[:2]


@functools.cache
def first_weights(task: Task, seed: int) -> Any:
    if task.pretraining:
        return train(task.pretraining, None, seed)[0]
    return jax.jit(task.model.init)(jax.random.key(seed), load(task).train.inputs[:1])["params"]


def train(
    task: Task, rho: Any, seed: int, report: Callable[..., Any] = sam_optax.report_losses
) -> tuple[Any, Any]:
    """Returns the last weights, and those with the least held-out loss. `rho=None` is no SAM."""
    examples, held_out = load(task)[:2]
    seen, rng = examples.take(slice(HELD_OUT)), np.random.default_rng(seed)
    count, size = len(examples.labels), task.batch_size
    order = [rng.permutation(count)[count % size :] for _ in range(task.steps * size // count + 9)]
    params = first_weights(task, seed)
    state, best = optimiser(task, rho).init(params), (np.inf, params)
    radius = (None, rho) if isinstance(rho, float) else (rho, None)
    for step, rows in enumerate(np.reshape(order, (-1, size))[: task.steps], start=1):
        params, state = _step(task, *radius, (params, state), examples, rows)
        if step % task.report_every == 0 and rho in (None, "held_out"):
            losses = loss(task, params, seen), loss(task, params, held_out)
            state = report(state, *losses)
            best = min(best, (float(losses[1]), params), key=lambda x: x[0])
    return params, best[1]
