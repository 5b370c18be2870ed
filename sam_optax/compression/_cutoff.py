"""Where magnitude pruning cuts: exactly, or by a sample, and never by a sort of all the weights.

Weights are ordered by magnitude and then by position, so no two are equal. A magnitude is handled
as its bits, which as unsigned integers have the same order, with NaN last.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from sam_optax._numerics.arithmetic import scalar_dtype, widen
from sam_optax._numerics.many_leaves import add_up
from sam_optax._numerics.mesh_axes import Axes, as_varying, splitting_axes, varying_anywhere


class Order(NamedTuple):
    """The places of some weights in the order, or of the first weight that is kept."""

    magnitude: jax.Array
    position: jax.Array

    def reaches(self, cutoff: "Order") -> jax.Array:
        is_later = (self.magnitude == cutoff.magnitude) & (self.position >= cutoff.position)
        return (self.magnitude > cutoff.magnitude) | is_later


def magnitude_bits(w: jax.Array, dtype: Any) -> jax.Array:
    size = jnp.abs(widen(jax.lax.stop_gradient(w))).astype(dtype)
    return jax.lax.bitcast_convert_type(size, f"uint{8 * size.dtype.itemsize}")


def _starts(arrays: list[jax.Array]) -> Iterator[np.uint32]:
    *starts, total = itertools.accumulate((w.size for w in arrays), initial=0)
    if total >= 2**32:
        raise ValueError(
            f"`prune` can rank fewer than 2**32 weights together, but got {total:,}. Pass"
            " `by_layer=True`."
        )
    return map(np.uint32, starts)


def orders(arrays: list[jax.Array]) -> list[Order]:
    dtype = scalar_dtype(arrays)

    def order(w: jax.Array, start: np.uint32) -> Order:
        position = jnp.full(w.shape, start)
        for axis in range(w.ndim):  # Not by a reshape, which would gather a sharded leaf.
            stride = np.uint32(math.prod(w.shape[axis + 1 :]))
            position += stride * jax.lax.broadcasted_iota(jnp.uint32, w.shape, axis)
        return Order(magnitude_bits(w, dtype), position)

    return [*map(order, arrays, _starts(arrays))]


def sample(arrays: list[jax.Array], size: int, param_axes: Axes) -> Order:
    """Weights from all over the arrays, the same ones each time; all of them if they are few."""
    split = [splitting_axes(w, param_axes) for w in arrays]
    total = sum(w.size * jax.lax.axis_size(axes) for w, axes in zip(arrays, split, strict=True))
    # One from each stretch, at random, since a fixed stride could pick a single column.
    stretch, rng, parts = max(total / size, 1), np.random.default_rng(0), []
    for w, axes, start in zip(arrays, split, _starts(arrays), strict=True):
        if count := int(w.size / stretch + rng.random()):
            edges = np.arange(count + 1) * w.size // count
            places = rng.integers(edges[:-1], edges[1:]).astype(np.uint32)
            bits = magnitude_bits(_entries(w, places), scalar_dtype(arrays))
            positions = jnp.asarray(np.tile(start + places, jax.lax.axis_size(axes)))
            parts.append(Order(_from_every_shard(bits, axes), positions))
    return Order(*map(jnp.concatenate, zip(*parts, strict=True)))


def _entries(w: jax.Array, places: np.ndarray) -> jax.Array:
    index = tuple(i.astype(np.int32) for i in np.unravel_index(places, w.shape or (1,)))
    w, sharding = jnp.atleast_1d(jax.lax.stop_gradient(w)), jax.typeof(w).sharding
    everywhere = sharding.update(spec=PartitionSpec()) if any(sharding.spec) else None
    return w.at[index].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=everywhere
    )


def _from_every_shard(values: jax.Array, axes: Axes) -> jax.Array:
    if not axes:
        return values
    # A sum, since the types would not show that the result of `all_gather` is alike on all shards.
    is_own = jnp.arange(jax.lax.axis_size(axes)) == jax.lax.axis_index(axes)
    return jax.lax.psum(jnp.where(is_own[:, None], values, 0), axes).ravel()


def _nth_smallest(values: list[jax.Array], n: jax.Array) -> jax.Array:
    """Counted from 0. It takes one pass for each bit of the answer."""
    dtype = values[0].dtype

    def try_bit(_: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        found, bit = carry
        below = add_up([jnp.sum(x < found | bit, dtype=jnp.uint32) for x in values])
        return jnp.where(below <= n, found | bit, found), bit >> 1

    width = 8 * dtype.itemsize
    zero = as_varying(jnp.zeros((), dtype), varying_anywhere((values, n)))
    return jax.lax.fori_loop(0, width, try_bit, (zero, jnp.array(1 << width - 1, dtype)))[0]


def exact_cutoff(parts: list[Order], pruned: jax.Array) -> Order:
    magnitude = _nth_smallest([part.magnitude for part in parts], pruned)
    below = add_up([jnp.sum(part.magnitude < magnitude, dtype=jnp.uint32) for part in parts])
    ties = [jnp.where(m == magnitude, position, np.uint32(2**32 - 1)) for m, position in parts]
    return Order(magnitude, _nth_smallest(ties, pruned - below))


@jax.jit
def cutoff_of_sample(few: Order, pruned: jax.Array) -> Order:
    def by_sorting() -> Order:
        return Order(*(x[pruned] for x in jax.lax.sort(tuple(few), num_keys=2)))

    # A CPU sorts slowly, and an accelerator would wait for its host in a loop.
    by_counting = functools.partial(exact_cutoff, [few], pruned)
    return jax.lax.platform_dependent(cpu=by_counting, default=by_sorting)
