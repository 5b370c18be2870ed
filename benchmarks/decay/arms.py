"""The runs: each branches from one checkpoint, and is then rounded and fine-tuned.

A run's `epochs` is the length of its decay, and `k` multiplies the rate that the decay starts at.
"""

import bisect
import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from benchmarks.accuracy.arms import SEEDS
from benchmarks.accuracy.store import TUNING_SEED, Store
from benchmarks.accuracy.training import Run
from benchmarks.common.models import LanguageModel
from benchmarks.decay import text
from benchmarks.decay.training import Phase, adamw, as_batches, mean_loss, train
from sam_optax.compression import quantize

MODELS = {"small": LanguageModel(256, 64, 2, 2), "large": LanguageModel(256, 128, 4, 4)}
RATES = {"small": (0.002, 0.005, 0.0125), "large": (0.0008, 0.002, 0.005)}
WARM_UP, BEFORE_DECAY, DECAY, FINE_TUNING = 200, 6000, 600, 100
RADII = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
AFFORDABLE_LOSS = 0.01
FINE_TUNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3)
ROUNDINGS = {"4 bits": quantize(4), "3 bits": quantize(3), "groups": quantize(4, group_size=32)}
# Validation data choose the radius of these. Five steps of LookSAM take six gradients.
TUNED: dict[str, dict[str, Any]] = {
    "SAM": {"method": "sam"},
    "Longer LookSAM": {"method": "looksam", "epochs": 2 * DECAY * 5 // 6},
}
ARMS: dict[str, dict[str, Any]] = {
    "AdamW": {},
    "Longer decay": {"epochs": 2 * DECAY},
    "Longer, twice the rate": {"epochs": 2 * DECAY, "k": 2},
    "Longer, quantisation-aware": {"epochs": 2 * DECAY, "method": "quantisation-aware"},
    **{f"SAM, {rho}": {"method": "sam", "rho": rho} for rho in (0.1, 0.2, 0.5)},
    "LookSAM, 0.2": {"method": "looksam", "rho": 0.2},
    "CrAM, 0.05": {"method": "cram", "rho": 0.05},
    "Functional-SAM, 0.2": {"method": "functional", "rho": 0.2},
}


def tuned_base(store: Store, size: str) -> Run:
    """Returns plain AdamW at the rate with the lowest validation loss, on a seed of its own."""
    runs = [Run(size, "base", rate, DECAY, seed=TUNING_SEED) for rate in RATES[size]]
    return min(runs, key=functools.partial(_validation_loss, store))


def tuned_radius(store: Store, size: str, arm: str) -> float:
    """Returns the widest radius whose price in validation loss is affordable, or 0."""
    base = tuned_base(store, size)

    def price(rho: float) -> float:
        run = replace(base, rho=rho, **TUNED[arm])
        return _validation_loss(store, run) - _validation_loss(store, base)

    return (0, *RADII)[bisect.bisect(RADII, AFFORDABLE_LOSS, key=price)]


def results(store: Store, size: str) -> dict[str, list[dict[str, Any]]]:
    """Returns each arm's measurements, one for each seed."""
    base, radii = tuned_base(store, size), {x: tuned_radius(store, size, x) for x in TUNED}
    every = ARMS | {f"{x}, {rho}": TUNED[x] | {"rho": rho} for x, rho in radii.items()}
    by_seed = [
        [store.record("decay", replace(base, seed=seed, **arm), measure) for arm in every.values()]
        for seed in SEEDS
    ]
    return dict(zip(every, map(list, zip(*by_seed, strict=True)), strict=True))


def measure(run: Run) -> dict[str, Any]:
    model, old, new = MODELS[run.task], text.film_reviews(), text.python_source()
    carry, batches = _checkpoint(run.task, run.learning_rate, run.seed)
    decay = Phase(BEFORE_DECAY, BEFORE_DECAY + run.epochs, run.k * run.learning_rate, 0)
    params, _ = train(model, carry, batches, decay, run.method, run.rho)

    def loss(params: Any, rows: np.ndarray) -> float:
        return round(float(mean_loss(model, params, rows)), 4)

    if run.seed == TUNING_SEED:
        return {"tuning": loss(params, old.validation)}
    fresh, source = (params, adamw(1.0).init(params)), as_batches(new.train, run.seed)
    tuned = [
        train(model, fresh, source, Phase(0, FINE_TUNING, rate, 0), "base")[0]
        for rate in FINE_TUNING_RATES
    ]
    return {
        "loss": loss(params, old.test),
        **{name: loss(jax.jit(rounded)(params), old.test) for name, rounded in ROUNDINGS.items()},
        "new": [loss(each, new.test) for each in tuned],
        "old": [loss(each, old.test) for each in tuned],
    }


def _validation_loss(store: Store, run: Run) -> float:
    return store.record("decay", run, measure)["tuning"]


@functools.lru_cache(1)
def _checkpoint(size: str, rate: float, seed: int) -> tuple[Any, jax.Array]:
    model, batches = MODELS[size], as_batches(text.film_reviews().train, seed)
    params = jax.jit(model.init)(jax.random.key(seed), np.zeros((1, text.CONTEXT), np.int32))
    carry = params, adamw(rate).init(params)
    for phase in Phase(0, WARM_UP, 0, rate), Phase(WARM_UP, BEFORE_DECAY, rate, rate):
        carry = train(model, carry, batches, phase, "base")
    return carry, batches
