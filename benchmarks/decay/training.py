"""Pretraining, the decay by each method, and fine-tuning, all by one loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sam_optax
from benchmarks.common.models import LanguageModel
from sam_optax.compression import quantize

BATCH_SIZE = 32
SAM_METHODS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sam": sam_optax.sam,
    "functional": sam_optax.sam,
    "looksam": lambda rho: sam_optax.looksam(rho, k=5, alpha=None),
    "cram": lambda rho: sam_optax.cram(quantize(4), rho),
}


class Phase(NamedTuple):
    """The rate goes in a line from `first_rate` to `last_rate`, from step `start` to `stop`."""

    start: Any
    stop: Any
    first_rate: Any
    last_rate: Any


def adamw(rate: Any) -> optax.GradientTransformation:
    matrices = functools.partial(jax.tree.map, lambda w: w.ndim > 1)
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=matrices)
    )


def as_batches(rows: np.ndarray, seed: int) -> jax.Array:
    shuffled = np.random.default_rng(seed).permutation(rows)[len(rows) % BATCH_SIZE :]
    return jnp.asarray(shuffled.reshape(-1, BATCH_SIZE, rows.shape[1]))


def train(
    model: LanguageModel, carry: Any, batches: jax.Array, phase: Phase, method: str, rho: float = 0
) -> Any:
    """From the weights and AdamW's state to the next. Step `t` takes `batches[t]`."""
    if phase.stop > len(batches):
        raise ValueError(f"The text has {len(batches)} batches, too few for {phase.stop} steps.")
    phase = Phase(*phase[:2], *map(float, phase[2:]))
    return _train(model, method, carry, batches, phase, float(rho))


@functools.partial(jax.jit, static_argnums=0)
def mean_loss(model: LanguageModel, params: Any, rows: jax.Array) -> jax.Array:
    batches = rows.reshape(-1, BATCH_SIZE, rows.shape[1])
    return jax.lax.map(functools.partial(_loss, model, params), batches).mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(
    model: LanguageModel, method: str, carry: Any, batches: jax.Array, phase: Phase, rho: jax.Array
) -> Any:
    first = SAM_METHODS[method](rho) if method in SAM_METHODS else optax.identity()
    rounding = quantize(4) if method == "quantisation-aware" else lambda params: params

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return _loss(model, rounding(params), batch)

    def step(t: jax.Array, carry: Any) -> Any:
        done = (t - phase.start) / (phase.stop - phase.start)
        tx = optax.chain(first, adamw(phase.first_rate * (1 - done) + phase.last_rate * done))
        if method == "functional":
            return _functional_step(model, tx, carry, batches[t])
        return sam_optax.step(tx, loss, *carry, batches[t])[:2]

    params, state = carry
    carry = params, (first.init(params), state)
    params, (_, state) = jax.lax.fori_loop(phase.start, phase.stop, step, carry)
    return params, state


def _functional_step(model: LanguageModel, tx: Any, carry: Any, batch: jax.Array) -> Any:
    """Functional-SAM pulls the loss's gradient in the logits at `w` back through `w + ε̂`."""
    params, state = carry
    forward = functools.partial(_logits, model, batch=batch)
    logits, pull_back = jax.vjp(forward, params)
    slope = jax.grad(_cross_entropy)(logits, batch)
    updates, state = tx.update(
        pull_back(slope)[0], state, params, grad_fn=lambda p: jax.vjp(forward, p)[1](slope)[0]
    )
    return optax.apply_updates(params, updates), state


def _logits(model: LanguageModel, params: Any, batch: jax.Array) -> Any:
    return model.apply(params, batch[:, :-1].astype(jnp.int32))


def _cross_entropy(logits: jax.Array, batch: jax.Array) -> jax.Array:
    targets = batch[:, 1:].astype(jnp.int32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def _loss(model: LanguageModel, params: Any, batch: jax.Array) -> jax.Array:
    return _cross_entropy(_logits(model, params, batch), batch)
