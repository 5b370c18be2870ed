"""Which leaves are compressed, and which of them hold many layers."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import is_float
from sam_optax._numerics.mesh_axes import Axes, splitting_axes
from sam_optax._params.layouts import ADDED, SAY_STACKED, Layout, layouts, listing
from sam_optax._params.roles import full_name, has_role
from sam_optax._params.views import Mask, flags_of_mask, is_variable


def weight_mask(params: Tree, stacked: Mask = None) -> Tree:
    """The leaves that are compressed by default: matrices, kernels and embeddings.

    Biases, normalisation layers and whatever is not floating-point are left out.

    Args:
        params: The parameters.
        stacked: The leaves whose first axis counts layers, given like a `mask`. For another axis,
            put its number in the place of True.

    Returns:
        A tree of bools shaped like `params`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compression.weight_mask({"bias": jnp.ones(2), "kernel": jnp.eye(2)})
        {'bias': False, 'kernel': True}
    """

    def is_weight(path: Any, is_matrix: bool, w: Any) -> bool:
        return is_matrix and bool(is_float(w)) and not re.search(ADDED, full_name(path))

    return jax.tree.map_with_path(is_weight, has_role(params, "matrix", stacked=stacked), params)


class Weight(NamedTuple):
    """A leaf to compress."""

    place: int
    array: jax.Array
    layout: Layout

    def by_layer(self, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        axis = self.layout.stack_axis
        return (function if axis is None else jax.vmap(function, axis, axis))(self.array)


def _refuse_stacks(found: list[Layout]) -> None:
    if stacks := [layout for layout in found if layout.seems_stacked]:
        raise ValueError(
            f"There seem to be many layers in {listing(stacks)}, which would be compressed as one."
            f" {SAY_STACKED} If none does, pass `stacked=False`."
        )


def check_layers_are_apart(weights: list[Weight], param_axes: Axes = ()) -> None:
    """For a compressor that takes each layer as a whole."""
    _refuse_stacks([weight.layout for weight in weights])
    for _, array, layout in weights:
        if layout.stack_axis is not None and splitting_axes(array, param_axes):
            raise ValueError(
                f"{layout.name} is split by `shard_map`, which hides whether a shard has whole"
                " layers. Split it under `jit` instead."
            )


def _unwrapped(x: Any) -> Any:
    """An NNX variable's array. One that holds several stays whole, so that no leaf is lost."""
    arrays = jax.tree.leaves(x)
    return arrays[0] if len(arrays) == 1 else x if arrays else None


def weights_of(params: Tree, mask: Mask, stacked: Mask) -> list[Weight]:
    # A mask must see the same paths in `nnx.state(model)` as it did in training.
    params = jax.tree.map(_unwrapped, params, is_leaf=is_variable)
    if any(type(x).__module__.startswith("keras") for x in jax.tree.leaves(params)):
        raise TypeError("To compress a Keras model, call `SharpnessAware.compress(compressor)`.")
    chosen = flags_of_mask(weight_mask(params, stacked) if mask is None else mask, params, "mask")
    leaves = enumerate(zip(jax.tree.leaves(params), layouts(params, stacked), strict=True))
    found = [Weight(i, jnp.asarray(w), x) for i, (w, x) in leaves if chosen[i] and is_float(w)]
    if mask is None:  # A stack of vectors would pass for a matrix.
        _refuse_stacks([weight.layout for weight in found if weight.array.ndim == 2])
    if not found:
        raise ValueError(
            "There is nothing to compress. By default only matrices and kernels are compressed;"
            " `mask` chooses other leaves, and must be True on a floating-point one. Under"
            " `optax.inject_hyperparams`, add `static_args='compress'`."
        )
    return found
