"""Magnitude pruning, which finds its cut-off exactly or by a sample, but never sorts all weights.

Weights are ordered by magnitude and then by position, so no two are equal. A magnitude is handled
as its bits, which as unsigned integers have the same order, with NaN last.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from sam_optax._guards.arguments import Scalar, check_number
from sam_optax._numerics import is_traced
from sam_optax._numerics.arithmetic import scalar_dtype, widen
from sam_optax._numerics.many_leaves import add_up
from sam_optax._numerics.mesh_axes import Axes, as_varying, splitting_axes, varying_anywhere
from sam_optax._params.layouts import Layout, with_axes
from sam_optax._params.views import Mask
from sam_optax.compression._compressor import Compressor, Level, Occasion
from sam_optax.compression._weights import (
    Weight,
    check_layers_are_apart,
    check_not_split,
    of_weights,
)

Axis = int | Callable[[str, tuple[int, ...]], int | None] | None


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
        if not by_layer:
            return together([weight.array for weight in weights])
        check_layers_are_apart(weights)
        for weight in weights:
            if weight.layout.stack_axis is not None:
                check_not_split(weight, occasion.param_axes)
        return [weight.by_layer(lambda w: together([w])[0]) for weight in weights]

    return of_weights(pruned, mask, stacked, sparsity=Level("sparsity", _check, sparsity, up_to))


def _check(name: str, value: Any) -> None:
    check_number(name, value, 0.8, "a share from 0 to less than 1", lambda x: 0 <= x < 1)


def _pruned(arrays: list[jax.Array], sparsity: Level, occasion: Occasion) -> list[jax.Array]:
    def count(total: int) -> jax.Array:
        return sparsity.draw(occasion.key, functools.partial(_count, total))

    orders = _orders(arrays)
    if occasion.is_training:
        few = _sample(arrays, _sample_size(sparsity), occasion.param_axes)
        pruned = count(len(few.position))
        cutoff = _cutoff_of_sample(few, pruned)
        # The sample's least weight is not the least of all.
        cutoff = _Order(*(jnp.where(pruned == 0, 0, x) for x in cutoff))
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


class _Order(NamedTuple):
    """The places of some weights in the order, or of the first weight that is kept."""

    magnitude: jax.Array
    position: jax.Array

    def reaches(self, cutoff: "_Order") -> jax.Array:
        is_later = (self.magnitude == cutoff.magnitude) & (self.position >= cutoff.position)
        return (self.magnitude > cutoff.magnitude) | is_later


def _magnitude_bits(w: jax.Array, dtype: Any) -> jax.Array:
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


def _orders(arrays: list[jax.Array]) -> list[_Order]:
    dtype = scalar_dtype(arrays)

    def order(w: jax.Array, start: np.uint32) -> _Order:
        position = jnp.full(w.shape, start)
        for axis in range(w.ndim):  # Not by a reshape, which would gather a sharded leaf.
            stride = np.uint32(math.prod(w.shape[axis + 1 :]))
            position += stride * jax.lax.broadcasted_iota(jnp.uint32, w.shape, axis)
        return _Order(_magnitude_bits(w, dtype), position)

    return [*map(order, arrays, _starts(arrays))]


def _sample(arrays: list[jax.Array], size: int, param_axes: Axes) -> _Order:
    """Weights from all over the arrays, the same ones each time; all of them if they are few."""
    split = [splitting_axes(w, param_axes) for w in arrays]
    total = sum(w.size * jax.lax.axis_size(axes) for w, axes in zip(arrays, split, strict=True))
    # One from each stretch, at random, since a fixed stride could pick a single column.
    stretch, rng, parts = max(total / size, 1), np.random.default_rng(0), []
    for w, axes, start in zip(arrays, split, _starts(arrays), strict=True):
        if count := int(w.size / stretch + rng.random()):
            edges = np.arange(count + 1) * w.size // count
            places = rng.integers(edges[:-1], edges[1:]).astype(np.uint32)
            bits = _magnitude_bits(_entries(w, places), scalar_dtype(arrays))
            positions = jnp.asarray(np.tile(start + places, jax.lax.axis_size(axes)))
            parts.append(_Order(_from_every_shard(bits, axes), positions))
    return _Order(*map(jnp.concatenate, zip(*parts, strict=True)))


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


@jax.jit
def _exact_cutoff(parts: list[_Order], pruned: jax.Array) -> _Order:
    magnitude = _nth_smallest([part.magnitude for part in parts], pruned)
    below = add_up([jnp.sum(part.magnitude < magnitude, dtype=jnp.uint32) for part in parts])
    ties = [jnp.where(m == magnitude, position, np.uint32(2**32 - 1)) for m, position in parts]
    return _Order(magnitude, _nth_smallest(ties, pruned - below))


@jax.jit
def _cutoff_of_sample(few: _Order, pruned: jax.Array) -> _Order:
    def by_sorting() -> _Order:
        return _Order(*(x[pruned] for x in jax.lax.sort(tuple(few), num_keys=2)))

    # A CPU sorts slowly, and an accelerator would wait for its host in a loop.
    by_counting = functools.partial(_exact_cutoff, [few], pruned)
    return jax.lax.platform_dependent(cpu=by_counting, default=by_sorting)


def prune_n_m(
    n: int = 2, m: int = 4, *, axis: Axis = None, mask: Mask = None, stacked: Mask = None
) -> Compressor:
    """Keeps the `n` largest of every `m` neighbouring weights, along each layer's inputs.

    Of equal weights the earlier go first. A pruned weight gets no gradient.

    Args:
        n: How many of a group are kept.
        m: The size of a group, at most 32.
        axis: The axis of a layer's inputs, or a function `(name, shape) → axis or None`. By
            default it is looked up by name and shape, and a leaf that leaves a doubt is refused.
        mask: The leaves to compress, as in `optax.masked`. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> params = {"weight": jnp.array([[1.0, -4.0, 3.0, 2.0]])}
        >>> compression.prune_n_m(2, 4)(params)["weight"].tolist()
        [[0.0, -4.0, 3.0, 0.0]]
    """
    if not (type(n) is type(m) is int and 0 < n <= m <= 32):
        raise ValueError(
            f"`n` and `m` must be whole numbers with 0 < n ≤ m ≤ 32, as in `prune_n_m(2, 4)`, but"
            f" got {n!r} and {m!r}."
        )

    def pruned(weight: Weight, layout: Layout) -> jax.Array:
        # A depthwise kernel has no axis of inputs, but its channels are on the last but one.
        (along,) = layout.axes("i") or (len(layout.shape) - 2,)
        if not layout.shape or layout.shape[along] % m:
            raise ValueError(
                f"{layout.name} has shape {layout.shape}, and groups of {m} do not divide its axis"
                f" {along}. Leave it out with `mask=`, as is usual for a first layer, or name"
                " another `axis=`."
            )
        is_after_layers = layout.stack_axis is not None and along >= layout.stack_axis
        return _keep_largest(weight.array, n, m, along + is_after_layers)

    def all_pruned(weights: list[Weight], _: Occasion) -> list[jax.Array]:
        return list(map(pruned, weights, with_axes([x.layout for x in weights], "axis", axis)))

    return of_weights(all_pruned, mask, stacked)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _keep_largest(w: jax.Array, n: int, m: int, axis: int) -> jax.Array:
    grouped = (*w.shape[:axis], w.shape[axis] // m, m, *w.shape[axis + 1 :])
    sizes = _magnitude_bits(w, scalar_dtype(w)).reshape(grouped)
    members = jnp.unstack(sizes, axis=axis + 1)

    def is_kept(i: int) -> jax.Array:
        ahead = [x >= members[i] if j > i else x > members[i] for j, x in enumerate(members)]
        return jnp.uint32(sum(x.astype(jnp.int32) for x in ahead) < n)

    # A bit for each member. Without the barrier a CPU would rank a group again for each of them.
    bits = jax.lax.optimization_barrier(sum(is_kept(i) << i for i in range(m)))
    place = jax.lax.broadcasted_iota(jnp.uint32, grouped, axis + 1)
    keep = (jnp.expand_dims(bits, axis + 1) >> place) & 1 == 1
    return jnp.where(keep, w.reshape(grouped), 0).reshape(w.shape)
