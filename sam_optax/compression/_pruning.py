"""Magnitude pruning."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards.arguments import Scalar, check_number
from sam_optax._numerics import is_traced
from sam_optax._params.views import Mask
from sam_optax.compression import _cutoff
from sam_optax.compression._compressor import Compressor, Occasion, of_weights
from sam_optax.compression._levels import Level
from sam_optax.compression._weights import Weight, check_layers_are_apart

_exact_cutoff = jax.jit(_cutoff.exact_cutoff)


def prune(
    sparsity: Scalar | Sequence[float],
    *,
    up_to: float | None = None,
    by_layer: bool = False,
    mask: Mask = None,
    stacked: Mask = None,
) -> Compressor:
    """Sets the weights of smallest magnitude to zero. A pruned weight gets no gradient.

    Of `n` weights, exactly `round(sparsity·n)` are pruned, but never all. Weights that are zero
    already go first, and of equal ones the earlier go first. In `cram` the cut-off comes from a
    sample of 4,096 weights or more, so the share pruned there is within about a point of that.

    Args:
        sparsity: The share to prune, from 0 to less than 1. From a list, each key draws one.
        up_to: If given, each key draws a share evenly between `sparsity` and this.
        by_layer: Whether every layer loses the same share. By default all are ranked together.
        mask: The leaves to compress, as in `optax.masked`. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compression.prune(0.5)(jnp.array([[1.0, -4.0], [2.0, 2.0]])).tolist()
        [[0.0, -4.0], [0.0, 2.0]]
    """

    def pruned(weights: list[Weight], occasion: Occasion, sparsity: Level) -> list[jax.Array]:
        together = functools.partial(_pruned, sparsity=sparsity, occasion=occasion)
        if by_layer:
            check_layers_are_apart(weights, occasion.param_axes)
            return [weight.by_layer(lambda w: together([w])[0]) for weight in weights]
        return together([weight.array for weight in weights])

    return of_weights(pruned, mask, stacked, sparsity=Level.of("sparsity", _check, sparsity, up_to))


def _check(name: str, value: Any) -> None:
    check_number(name, value, 0.8, "a share from 0 to less than 1", lambda x: 0 <= x < 1)


def _pruned(arrays: list[jax.Array], sparsity: Level, occasion: Occasion) -> list[jax.Array]:
    def count(total: int) -> jax.Array:
        return sparsity.draw(occasion.key, functools.partial(_count, total))

    orders = _cutoff.orders(arrays)
    if occasion.is_training:
        few = _cutoff.sample(arrays, _sample_size(sparsity), occasion.param_axes)
        pruned = count(len(few.position))
        cutoff = _cutoff.cutoff_of_sample(few, pruned)
        # The sample's least weight is not the least of all.
        cutoff = _cutoff.Order(*(jnp.where(pruned == 0, 0, x) for x in cutoff))
    else:
        cutoff = _exact_cutoff(orders, count(sum(w.size for w in arrays)))
    return [jnp.where(order.reaches(cutoff), w, 0) for w, order in zip(arrays, orders, strict=True)]


def _sample_size(sparsity: Level) -> int:
    """Enough for 400 to be kept, so that the count kept is right to about 5%."""
    known = [x for x in (*sparsity.choices, sparsity.up_to or 0) if not is_traced(x)]
    return int(np.clip(400 / (1 - float(max(known))), 2**12, 2**16))


def _count(total: int, share: Any) -> jax.Array:
    count = jnp.round(share * float(total)) if is_traced(share) else round(float(share) * total)
    return jnp.minimum(jnp.asarray(count, jnp.uint32), np.uint32(total - 1))
