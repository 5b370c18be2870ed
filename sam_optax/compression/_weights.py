"""The leaves that are compressed: choosing them, replacing them, and counting their zeros."""

import dataclasses
import functools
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
from sam_optax._params.views import Mask, flags_of_mask, floats, is_variable
from sam_optax.compression._compressor import Compressor, Level, Occasion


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


def check_layers_are_apart(weights: list[Weight]) -> None:
    if stacks := [weight.layout for weight in weights if weight.layout.seems_stacked]:
        raise ValueError(
            f"There seem to be many layers in {listing(stacks)}, which would be compressed as one."
            f" {SAY_STACKED} If none does, pass `stacked=False`."
        )


def check_not_split(weight: Weight, param_axes: Axes) -> None:
    if splitting_axes(weight.array, param_axes):
        raise ValueError(
            f"{weight.layout.name} is split by `shard_map`, which hides whether a shard has whole"
            " layers or channels. Split it under `jit` instead. Rounding by tensor needs neither."
        )


def _unwrapped(x: Any) -> Any:
    """An NNX variable's array. One that holds several stays whole, so that no leaf is lost."""
    arrays = jax.tree.leaves(x)
    return arrays[0] if len(arrays) == 1 else x if arrays else None


def _weights_of(params: Tree, mask: Mask, stacked: Mask) -> list[Weight]:
    # A mask must see the same paths in `nnx.state(model)` as it did in training.
    params = jax.tree.map(_unwrapped, params, is_leaf=is_variable)
    if any(type(x).__module__.startswith("keras") for x in jax.tree.leaves(params)):
        raise TypeError("To compress a Keras model, call `SharpnessAware.compress(compressor)`.")
    chosen = flags_of_mask(weight_mask(params, stacked) if mask is None else mask, params, "mask")
    leaves = enumerate(zip(jax.tree.leaves(params), layouts(params, stacked), strict=True))
    found = [Weight(i, jnp.asarray(w), x) for i, (w, x) in leaves if chosen[i] and is_float(w)]
    if mask is None:  # A stack of vectors would pass for a matrix.
        check_layers_are_apart([weight for weight in found if weight.array.ndim == 2])
    if not found:
        raise ValueError(
            "There is nothing to compress. By default only matrices and kernels are compressed;"
            " `mask` chooses other leaves, and must be True on a floating-point one. Under"
            " `optax.inject_hyperparams`, add `static_args='compress'`."
        )
    return found


def of_weights(
    new: Callable[..., list[jax.Array]], mask: Mask, stacked: Mask, **levels: Level
) -> Compressor:
    """Puts `new(weights, occasion, **levels)` in the place of the weights that `mask` selects."""

    def apply(params: Tree, occasion: Occasion, /, **levels: Level) -> Tree:
        (leaves, structure), weights = jax.tree.flatten(params), _weights_of(params, mask, stacked)
        for weight, array in zip(weights, new(weights, occasion, **levels), strict=True):
            leaves[weight.place] = array
        return jax.tree.unflatten(structure, leaves)

    return Compressor(functools.partial(apply, **levels))


@dataclasses.dataclass(frozen=True)
class SparsityReport:
    """Shares of zeros, from 0 to 1. Printing it gives a line.

    Attributes:
        weights: Among the leaves that the mask selects.
        model: Among all floating-point parameters.
        by_leaf: In each selected leaf, by its name.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compression.sparsity({"dense": {"kernel": jnp.eye(4)}}).by_leaf
        {'dense/kernel': 0.75}
    """

    weights: float
    model: float
    by_leaf: dict[str, float]

    def __str__(self) -> str:
        name = max(self.by_leaf, key=self.by_leaf.__getitem__)
        return (
            f"Zeros: {self.weights:.1%} of the weights, {self.model:.1%} of the model;"
            f" most in {name}, {self.by_leaf[name]:.1%}"
        )


def sparsity(params: Tree, *, mask: Mask = None, stacked: Mask = None) -> SparsityReport:
    """Counts the zeros, whatever made them. Call it outside `jit`.

    Args:
        params: The parameters, after compression.
        mask: The leaves that count as weights. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> print(compression.sparsity({"bias": jnp.ones(4), "kernel": jnp.eye(4)}))
        Zeros: 75.0% of the weights, 60.0% of the model; most in kernel, 75.0%
    """

    def share(arrays: list[jax.Array]) -> float:
        zeros = sum(int(jnp.sum(w == 0, dtype=jnp.uint32)) for w in arrays)
        return zeros / sum(w.size for w in arrays)

    weights = _weights_of(params, mask, stacked)
    return SparsityReport(
        weights=share([weight.array for weight in weights]),
        model=share(jax.tree.leaves(floats(params))),
        by_leaf={weight.layout.name: share([weight.array]) for weight in weights},
    )
