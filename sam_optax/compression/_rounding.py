"""Rounding, to a number of bits or by the user's rule, with the gradient passed straight on."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sam_optax._guards.arguments import check_function, check_integer, check_number
from sam_optax._numerics.arithmetic import flush_subnormal, nonzero, widen
from sam_optax._numerics.mesh_axes import Axes, splitting_axes
from sam_optax._params.layouts import Channels, Layout, with_axes
from sam_optax._params.views import Mask
from sam_optax.compression._compressor import Compressor, Level, Occasion
from sam_optax.compression._weights import (
    Weight,
    check_layers_are_apart,
    check_not_split,
    of_weights,
)


def quantize(
    bits: int | Sequence[int],
    *,
    by_channel: bool = True,
    channel_axis: Channels = None,
    group_size: int | None = None,
    mask: Mask = None,
    stacked: Mask = None,
) -> Compressor:
    """Rounds each weight to the nearest of `2**bits − 1` even steps, with zero in the middle.

    The steps reach from minus to plus the largest magnitude, so two bits give three values. The
    gradient passes straight through. The result keeps its floating-point dtype.

    Args:
        bits: From 2 to 16. From a list, each key draws one.
        by_channel: Whether each output channel has its own steps, or else each layer.
        channel_axis: The axis of a layer's outputs, a tuple of them, or a function from
            `(name, shape)` to either or None. By default they are looked up by name and shape,
            and a leaf that leaves a doubt is refused.
        group_size: If given, every run of so many inputs of an output channel has its own steps.
            The last run may be short. With `channel_axis`, the runs start along the last of the
            other axes.
        mask: The leaves to compress, as in `optax.masked`. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compression.quantize(3, by_channel=False)(jnp.array([[0.8, -3.0, 2.2]])).tolist()
        [[1.0, -3.0, 2.0]]
    """
    for name, value in {"channel_axis": channel_axis, "group_size": group_size}.items():
        if value is not None and not by_channel:
            raise ValueError(f"`{name}` has no use with `by_channel=False`. Leave one out.")
    if group_size is not None:
        check_integer("group_size", group_size, 32, least=2)

    def all_rounded(weights: list[Weight], occasion: Occasion, bits: Level) -> list[jax.Array]:
        steps = bits.draw(occasion.key, lambda b: jnp.asarray(2 ** (b - 1) - 1, jnp.float32))

        def rounded(weight: Weight, layout: Layout) -> jax.Array:
            channels = layout.axes("o") if by_channel else ()
            if channels or group_size or layout.stack_axis is not None:
                check_not_split(weight, occasion.param_axes)
            if jnp.iscomplexobj(weight.array):
                raise TypeError(f"{layout.name} is complex. Leave it out of `quantize`'s `mask`.")
            if group_size:
                to_grid = functools.partial(_in_groups, layout=layout, size=int(group_size))
            else:
                block = [1 if i in channels else size for i, size in enumerate(layout.shape)]
                split = splitting_axes(weight.array, occasion.param_axes)
                to_grid = functools.partial(_to_grid, block=block, split=split)
            return weight.by_layer(lambda w: _passing_gradient(lambda w: to_grid(w, steps), w))

        layouts = [weight.layout for weight in weights]
        if by_channel:
            layouts = with_axes(layouts, "channel_axis", channel_axis)
        else:
            check_layers_are_apart(weights)
        return list(map(rounded, weights, layouts))

    return of_weights(all_rounded, mask, stacked, bits=Level("bits", _check, bits))


def _check(name: str, value: Any) -> None:
    check_number(name, value, 4, "a whole number from 2 to 16", lambda x: x in range(2, 17))


def _in_groups(w: jax.Array, steps: jax.Array, layout: Layout, size: int) -> jax.Array:
    """A group runs along the inputs, and then on over heads or a window."""
    summed = (*layout.axes("hk"), *layout.axes("i"))
    block, left = [1] * w.ndim, size
    for axis in reversed(summed):
        block[axis] = math.gcd(left, w.shape[axis])
        left //= block[axis]
        if block[axis] < w.shape[axis]:
            break
    if left == 1:  # The groups are blocks, so no weight has to move between devices.
        return _to_grid(w, steps, block, ())

    def by_rows(w: jax.Array, steps: jax.Array) -> jax.Array:
        moved = jnp.transpose(w, order := (*layout.axes("o"), *summed))
        rows = moved.reshape(-1, inputs := math.prod(w.shape[axis] for axis in summed))
        padded = jnp.pad(rows, [(0, 0), (0, -inputs % size)])  # Zeros leave the steps as they are.
        rows = _to_grid(padded, steps, [1, size], ())[:, :inputs]
        return jnp.transpose(rows.reshape(moved.shape), [*map(order.index, range(w.ndim))])

    if any((sharding := jax.typeof(w).sharding).spec):  # An Explicit axis cannot be padded.
        return jax.sharding.auto_axes(by_rows, out_sharding=sharding)(w, steps)
    return by_rows(w, steps)


def _to_grid(w: jax.Array, steps: jax.Array, block: list[int], split: Axes) -> jax.Array:
    """Each part of `w` of the shape `block` has steps of its own."""
    shape: list[int] = []
    within = []
    for size, part in zip(w.shape, block, strict=True):
        shape += [size // part, part] if 1 < part < size else [size]
        within += [len(shape) - 1] * (part > 1)
    parts = widen(w).reshape(shape)
    largest = jnp.abs(parts).max(within, keepdims=True)
    step = flush_subnormal((jax.lax.pmax(largest, split) if split else largest) / steps)
    return (jnp.round(parts / nonzero(step)) * step).reshape(w.shape)


def _passing_gradient(function: Callable[[jax.Array], jax.Array], w: jax.Array) -> jax.Array:
    constant = jax.lax.stop_gradient(w)
    # `w + stop_gradient(function(w) - w)` would be a rounding error off the grid.
    return function(constant).astype(w.dtype) + (w - constant)


def straight_through(
    function: Callable[[jax.Array], jax.Array], *, mask: Mask = None, stacked: Mask = None
) -> Compressor:
    """Your own rounding, or another library's, with the gradient passed on as if it did nothing.

    Args:
        function: From one layer's array to an array of the same shape.
        mask: The leaves to compress, as in `optax.masked`. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compress, w = compression.straight_through(jnp.round), jnp.array([[0.4, 1.7]])
        >>> compress(w).tolist(), jax.grad(lambda w: compress(w).sum())(w).tolist()
        ([[0.0, 2.0]], [[1.0, 1.0]])
    """
    check_function("function", function, "jnp.round")

    def checked(w: jax.Array) -> jax.Array:
        if getattr(result := function(w), "shape", None) != w.shape:
            raise ValueError(
                f"`function` must return an array of its argument's shape, {w.shape}, but gave"
                f" {result!r}."
            )
        return result

    def rounded(weights: list[Weight], _: Occasion) -> list[jax.Array]:
        check_layers_are_apart(weights)
        return [weight.by_layer(lambda w: _passing_gradient(checked, w)) for weight in weights]

    return of_weights(rounded, mask, stacked)
