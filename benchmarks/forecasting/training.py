"""The authors' training: Adam, a cosine that restarts, and the epoch that is best on validation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sam_optax
from benchmarks.accuracy.methods import METHODS, Method, Settings
from benchmarks.accuracy.training import Run
from benchmarks.forecasting.model import Forecaster
from benchmarks.forecasting.series import HISTORY, Series

BATCH_SIZE = 32
CYCLE = 5
PATIENCE = 5
LEAST_RATE = 1e-6


def train(model: Forecaster, series: Series, run: Run) -> tuple[Any, list[float]]:
    """Returns the best epoch's weights, and every epoch's error on the validation data."""
    method, rng = METHODS[run.method], np.random.default_rng(run.seed)
    best = params = model.init(jax.random.key(run.seed), series.train[None, :, :HISTORY])
    state = _optimiser(method, run.learning_rate, run.rho, run.k).init(params)
    count, errors = _count_windows(model, series.train), [np.inf]
    for epoch in range(run.epochs):
        share = (1 + np.cos(np.pi * (epoch % CYCLE) / CYCLE)) / 2
        rate = np.float32(LEAST_RATE + share * (run.learning_rate - LEAST_RATE))
        starts = rng.permutation(count)[count % BATCH_SIZE :].reshape(-1, BATCH_SIZE)
        params, state = _epoch(
            model, method, run.k, (params, state), rate, run.rho, series.train, starts
        )
        errors.append(error(model, params, series.validation))
        if errors[-1] < min(errors[:-1]):
            best = params
        elif len(errors) - np.nanargmin(errors) > PATIENCE:
            break
    return best, errors[1:]


def error(model: Forecaster, params: Any, hours: np.ndarray) -> float:
    """Returns the mean squared error over every window of `hours`."""
    return float(_error(model, params, hours))


def loss(model: Forecaster, params: Any, windows: jax.Array) -> jax.Array:
    forecast: Any = model.apply(params, windows[..., :HISTORY])
    return optax.squared_error(forecast, windows[..., HISTORY:]).mean()


def _optimiser(method: Method, rate: Any, rho: Any, k: int) -> optax.GradientTransformation:
    # Keras's Adam has this epsilon.
    return method.wrap(optax.adam(rate, eps=1e-7), Settings(rate, None, rho, k))


def _count_windows(model: Forecaster, hours: Any) -> int:
    return hours.shape[1] - HISTORY - model.horizon + 1


def _window(model: Forecaster, hours: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(hours, start, HISTORY + model.horizon, axis=1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _epoch(
    model: Forecaster,
    method: Method,
    k: int,
    carry: Any,
    rate: jax.Array,
    rho: jax.Array,
    hours: jax.Array,
    starts: jax.Array,
) -> Any:
    tx, model_loss = _optimiser(method, rate, rho, k), functools.partial(loss, model)

    def step(carry: Any, starts: jax.Array) -> Any:
        windows = jax.vmap(lambda start: _window(model, hours, start))(starts)
        return sam_optax.step(tx, model_loss, *carry, windows)[:2], None

    return jax.lax.scan(step, carry, starts)[0]


@functools.partial(jax.jit, static_argnums=0)
def _error(model: Forecaster, params: Any, hours: jax.Array) -> jax.Array:
    def of_window(start: jax.Array) -> jax.Array:
        return loss(model, params, _window(model, hours, start)[None])

    return jax.lax.map(of_window, jnp.arange(_count_windows(model, hours)), batch_size=64).mean()
