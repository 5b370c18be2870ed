"""Which leaves are compressed, and which of their axes are a layer's inputs and outputs."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sam_optax._numerics import Tree
from sam_optax._numerics.dtypes import is_float
from sam_optax._params.masks import Mask, flags_of_mask
from sam_optax._params.roles import has_role, layer_and_name, stacked_flags

Axis = int | Callable[[str, tuple[int, ...]], int | None] | None


def weight_mask(params: Tree, stacked: Mask = None) -> Tree:
    """The leaves that are compressed by default: matrices, kernels and embeddings.

    Biases, normalisation layers and whatever is not floating-point are left out.

    Args:
        params: The parameters.
        stacked: The leaves whose first axis counts layers, given like a `mask`.

    Returns:
        A tree of bools shaped like `params`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compression.weight_mask({"bias": jnp.ones(2), "kernel": jnp.eye(2)})
        {'bias': False, 'kernel': True}
    """
    is_matrix = has_role(params, "matrix", stacked=stacked)
    return jax.tree.map(lambda flag, w: flag and bool(is_float(w)), is_matrix, params)


class Weight(NamedTuple):
    """A leaf to compress. `shape` and the axes are those of one layer, even if it is a stack."""

    place: int
    name: str
    array: jax.Array
    is_stacked: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[self.is_stacked :]

    def by_layer(self, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return (jax.vmap(function) if self.is_stacked else function)(self.array)

    def input_axis(self, given: Axis) -> int:
        axis = self._given("axis", given)
        return self._usual_axes()[0] if axis is None else axis

    def output_axes(self, given: Axis) -> tuple[int, ...]:
        axis = self._given("channel_axis", given)
        return self._usual_axes()[1] if axis is None else (axis,)

    def _given(self, keyword: str, given: Axis) -> int | None:
        axis, rank = given(self.name, self.shape) if callable(given) else given, len(self.shape)
        if axis is not None and not (type(axis) is int and -rank <= axis < rank):
            raise ValueError(
                f"`{keyword}` must be an axis of {self.name}, whose shape is {self.shape}, but is"
                f" {axis!r}. It may be a function: `{keyword}=lambda name, shape: 0`."
            )
        return None if axis is None else axis % rank

    def _usual_axes(self) -> tuple[int, tuple[int, ...]]:
        last = len(self.shape) - 1
        if last < 1:
            return 0, ()
        if last == 2 and re.search(r"(^|/)(query|key|value)/kernel$", self.name):
            return 0, (1, 2)  # Flax and Keras keep the heads on an axis of their own.
        is_gpt_2 = re.search(r"(^|/)c_(attn|proj|fc)/weight$", self.name)
        if re.search(r"(^|/)(weight|embeddings?)$|_weight$|weight_[ih]h", self.name):
            return (0, (1,)) if is_gpt_2 else (1, (0,))
        return last - 1, (last,)


def weights_of(params: Tree, mask: Mask, stacked: Mask) -> list[Weight]:
    chosen = flags_of_mask(weight_mask(params, stacked) if mask is None else mask, params, "mask")
    leaves = zip(jax.tree.leaves_with_path(params), stacked_flags(stacked, params), strict=True)
    found = [
        Weight(i, "/".join(layer_and_name(path)).lstrip("/") or "params", jnp.asarray(w), flag)
        for i, ((path, w), flag) in enumerate(leaves)
        if chosen[i] and is_float(w)
    ]
    if not found:
        raise ValueError(
            "There is nothing to compress. By default only matrices and kernels are compressed;"
            " `mask` chooses other leaves, and must be True on a floating-point one. Under"
            " `optax.inject_hyperparams`, add `static_args='compress'`."
        )
    return found


def replace_weights(
    params: Tree, mask: Mask, stacked: Mask, new: Callable[[list[Weight]], Iterable[jax.Array]]
) -> Tree:
    (leaves, structure), weights = jax.tree.flatten(params), weights_of(params, mask, stacked)
    for weight, array in zip(weights, new(weights), strict=True):
        leaves[weight.place] = array
    return jax.tree.unflatten(structure, leaves)
