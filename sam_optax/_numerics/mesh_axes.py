"""Named axes: those that split the batch (`axis_name`) and those that split the parameters."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax

from sam_optax._numerics import Tree, cast_to_varying, varying_axes
from sam_optax._numerics.arithmetic import is_float, scale, widen

Axes = tuple[Hashable, ...]
AxisName = Hashable | Axes | None


def is_tracked(axis: Hashable) -> bool:
    """Whether types say what varies over `axis`, as under `shard_map` with `check_vma` on."""
    return axis in varying_axes(jax.lax.axis_index(axis))


def varying_anywhere(tree: Tree) -> set[Hashable]:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return set()
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return {axis for x in arrays for axis in varying_axes(x)}


def as_varying(tree: Tree, axes: Iterable[Hashable]) -> Tree:
    """`tree`, typed as differing between the shards of `axes`."""
    axes = sorted(axes, key=str)

    def cast(x: Any) -> Any:
        missing = tuple(axis for axis in axes if axis not in varying_axes(x))
        return cast_to_varying(x, missing) if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def splitting_axes(leaf: Any, param_axes: Axes) -> Axes:
    """Those of `param_axes` over which `leaf` is split rather than replicated."""
    return tuple(a for a in param_axes if a in varying_axes(leaf) or not is_tracked(a))


def may_be_split(tree: Tree) -> bool:
    """Whether `jit` may have split a leaf over devices."""
    of_leaves = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    meshes = [mesh for mesh in (jax.sharding.get_abstract_mesh(), *of_leaves) if not mesh.empty]
    if not meshes:  # Types do not show a split that only `in_shardings` asks for.
        return jax.default_backend() != "cpu" and jax.device_count() > 1
    return any(m.shape[axis] > 1 for m in meshes for axis in (*m.auto_axes, *m.explicit_axes))


def as_local(params: Tree, batch_axes: Axes) -> Tree:
    """`params` as each shard's own copy, so that differentiating gives a local gradient."""
    tracked = [axis for axis in batch_axes if is_tracked(axis)]
    if not tracked:
        return params
    return jax.tree.map(lambda w: as_varying(w, tracked) if is_float(w) else w, params)


def as_copies_like(result: Tree, state: Tree, param_axes: Axes) -> Tree:
    """`result` as each shard's own wherever `state` is, so that two branches agree in type."""
    return as_varying(result, varying_anywhere(state) - set(param_axes))


def batch_mean(tree: Tree, batch_axes: Axes) -> Tree:
    return jax.lax.pmean(tree, batch_axes) if batch_axes else tree


def wide_mean(tree: Tree, batch_axes: Axes) -> Tree:
    """The same in float32 at least, but sent in the tree's own dtypes."""
    if not batch_axes:
        return widen(tree)
    return scale(1 / jax.lax.axis_size(batch_axes), jax.lax.psum(tree, batch_axes))
