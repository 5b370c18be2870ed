"""The usual ways to train for one level of compression, which CrAM is compared with."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.common.models import divisible_by_four
from sam_optax import compression

ROUNDS = 16
# Pruning starts after this many sixteenths of the run, and ends after this many.
FIRST, LAST = 2, 11


def gradual_pruning(
    prune: Callable[[Any, jax.Array], Any], steps: Any
) -> optax.GradientTransformation:
    """Goes after the optimiser, and keeps at zero whatever `prune(params, progress)` has pruned."""

    def init(params: Any) -> Any:
        return jnp.zeros((), jnp.int32), jax.tree.map(lambda w: jnp.zeros(w.shape, bool), params)

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        step, gone = state
        stage, offset = jnp.divmod(step, steps // ROUNDS)

        def prune_more() -> Any:
            pruned = prune(params, (stage + 1 - FIRST) / (LAST + 1 - FIRST))
            return jax.tree.map(lambda was, new, w: was | (new != w), gone, pruned, params)

        gone = jax.lax.cond(
            (offset == 0) & (stage >= FIRST) & (stage <= LAST), prune_more, lambda: gone
        )
        updates = jax.tree.map(lambda x, u, w: jnp.where(x, -w, u), gone, updates, params)
        return updates, (step + 1, gone)

    return optax.GradientTransformation(init, update)


def towards(percent: Any) -> Callable[[Any, jax.Array], Any]:
    """The usual cubic schedule: quickly at first, and slowly at the end."""
    return lambda w, progress: compression.prune(percent / 100 * (1 - (1 - progress) ** 3))(w)


def towards_two_of_four(params: Any, progress: jax.Array) -> Any:
    three, two = (compression.prune_n_m(n, 4, mask=divisible_by_four)(params) for n in (3, 2))
    return optax.tree.where(progress < 0.5, three, two)
