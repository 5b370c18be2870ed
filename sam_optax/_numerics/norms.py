"""Norms and projections over a whole tree, each from one pass and safe to differentiate."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import add_scaled, divide, nonzero, scalar_dtype
from sam_optax._numerics.inner_products import Leaves, Sum, evaluated, inner_products, signed_roots
from sam_optax._numerics.mesh_axes import Axes, splitting_axes


def along_units(units: list[Tree], others: list[Tree], param_axes: Axes) -> jax.Array:
    """Inner products that need no care, since one side of each has unit length."""
    pairs = tuple((i, len(units) + i) for i in range(len(units)))
    return inner_products([*map(jax.tree.leaves, units + others)], pairs, param_axes)[:, 0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _norms(trees: list[Leaves | Sum], param_axes: Axes) -> jax.Array:
    return signed_roots(trees, tuple((i, i) for i in range(len(trees))), param_axes)


@_norms.defjvp
def _norms_jvp(param_axes: Axes, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    sizes = _norms(*primals, param_axes)
    trees, changes = jax.jvp(lambda trees: [*map(evaluated, trees)], primals, tangents)
    units = [divide(tree, size) for tree, size in zip(trees, sizes, strict=True)]
    return sizes, along_units(units, changes, param_axes).astype(sizes.dtype)


def norms(trees: Sequence[Tree | Sum], param_axes: Axes = ()) -> jax.Array:
    """The Euclidean norm of each whole tree: zero if subnormal, not finite if an entry is not."""
    # As lists, so that trees of one shape share a trace.
    leaves = [tree if isinstance(tree, Sum) else jax.tree.leaves(tree) for tree in trees]
    if not any(tree.first if isinstance(tree, Sum) else tree for tree in leaves):
        return jnp.zeros(len(trees), jnp.float32)
    return _norms(leaves, param_axes)


def norm(tree: Tree | Sum, param_axes: Axes = ()) -> jax.Array:
    return norms([tree], param_axes)[0]


def unevaluated_sum(tree: Tree, factor: Any, other: Tree) -> Sum:
    """`tree + factor · other`, for `norm`."""
    factor = jnp.asarray(factor, scalar_dtype(tree))
    return Sum(jax.tree.leaves(tree), factor, jax.tree.leaves(other))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _projection(tree: Leaves, to: Leaves, param_axes: Axes) -> tuple[jax.Array, jax.Array]:
    size, root = signed_roots([to, tree], ((0, 0), (0, 1)), param_axes)
    return size, root * divide(jnp.abs(root), size)


@_projection.defjvp
def _projection_jvp(param_axes: Axes, primals: Any, tangents: Any) -> Any:
    def slowly(tree: Leaves, to: Leaves) -> tuple[jax.Array, jax.Array]:
        size = norm(to, param_axes)
        return size, along_units([divide(to, size)], [tree], param_axes)[0]

    return jax.jvp(slowly, primals, tangents)


def projection(tree: Tree, to: Tree, param_axes: Axes = ()) -> tuple[jax.Array, jax.Array]:
    """`‖to‖`, and the signed length of `tree` along `to`: not finite if either is not."""
    if not jax.tree.leaves(to):
        return jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32)
    return _projection(jax.tree.leaves(tree), jax.tree.leaves(to), param_axes)


def without_part_along(tree: Tree, to: Tree, size: jax.Array, length: jax.Array) -> Tree:
    """The part of `tree` orthogonal to `to`, given their `projection`; all if `to` is zero."""
    return add_scaled(tree, -length, divide(to, size))


def _reduce(tree: Tree, param_axes: Axes, local: Callable, collective: Callable) -> jax.Array:
    by_axes = defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        by_axes[splitting_axes(leaf, param_axes)].append(local(leaf))
    parts = {axes: local(jnp.stack(scalars)) for axes, scalars in by_axes.items()}
    return local(jnp.stack([collective(x, axes) if axes else x for axes, x in parts.items()]))


def total(tree: Tree, param_axes: Axes = ()) -> jax.Array:
    """The sum of every entry."""
    return _reduce(tree, param_axes, jnp.sum, jax.lax.psum)


def largest(magnitudes: Tree, param_axes: Axes = ()) -> jax.Array:
    """The largest entry, as a constant for differentiation."""
    return _reduce(jax.lax.stop_gradient(magnitudes), param_axes, jnp.max, jax.lax.pmax)


def round_off_angle(g: Tree, param_axes: Axes = ()) -> Any:
    """The angle between two gradients like `g` that rounding alone can account for."""
    by_tolerance = defaultdict(list)
    for x in jax.tree.leaves(g):
        # Entries are rounded to their own dtype, and the long sums to float32 at least.
        entry, long_sum = (float(jnp.finfo(dtype).eps) for dtype in (x.dtype, scalar_dtype(x)))
        by_tolerance[max(2 * entry, 32 * long_sum)].append(x)
    if len(by_tolerance) <= 1:
        return max(by_tolerance, default=0.0)
    # One small half-precision leaf must not set the tolerance of the whole model.
    sizes = norms(list(by_tolerance.values()), param_axes)
    return norm(jnp.array(list(by_tolerance), sizes.dtype) * sizes) / nonzero(norm(sizes))
