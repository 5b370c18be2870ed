"""Random directions in which each filter moves by its own norm (Li et al., 2018)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from sam_optax._params.layouts import Channels, Layout, layouts, with_axes
from sam_optax._params.masks import Mask
from sam_optax._params.roles import roles
from sam_optax.analysis._space import Space
from sam_optax.analysis._vectors import Vector, random_like

Axes = tuple[int, ...]


def filter_directions(
    space: Space, params: Any, key: jax.Array, axis: Channels, stacked: Mask
) -> list[Vector]:
    within = _axes_within_filters(space, params, axis, stacked)

    def direction(key: jax.Array) -> Vector:
        weights, noise = space.split(space.origin), space.split(random_like(space.origin, key))
        return space.join(list(map(_normalised, weights, noise, within)))

    return [direction(part) for part in jax.random.split(key)]


@functools.partial(jax.jit, static_argnums=2)
def _normalised(weights: jax.Array, noise: jax.Array, within: Axes | None) -> jax.Array:
    if within is None:
        return 0 * noise
    wanted, found = (
        jnp.linalg.vector_norm(x, axis=within, keepdims=True) for x in (weights, noise)
    )
    return noise * (wanted / found)


def _axes_within_filters(
    space: Space, params: Any, axis: Channels, stacked: Mask
) -> list[Axes | None]:
    """For each measured leaf, the axes that one filter spans, or `None` if the leaf stays put."""
    is_matrix = [role == "matrix" for role in space.measured(roles(params, stacked))]

    def within(layout: Layout) -> Axes:
        given = axis(layout.name, layout.shape) if callable(axis) else None if axis == -1 else axis
        is_flat = sum(size > 1 for size in layout.shape) < 3
        if layout.letters is not None:  # Of matrices, only PyTorch's and Equinox's are turned.
            is_flat = len(layout.shape) == 2 and not layout.name.endswith("weight")
        if given is None and is_flat and not layout.seems_stacked:
            given = -1
        # Each of attention's heads has filters of its own.
        return with_axes([layout], "filter_axis", given)[0].axes("ik")

    def axes(layout: Layout, has_filters: bool) -> Axes | None:
        if not has_filters and any(is_matrix):
            return None
        found = within(layout) if has_filters else range(len(layout.shape))
        return tuple(i + (layout.stack_axis is not None and i >= layout.stack_axis) for i in found)

    return list(map(axes, space.measured(layouts(params, stacked)), is_matrix))
