"""What a leaf does in its layer, judged by its name and shape."""

import re
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import is_float
from sam_optax._params.views import Mask, flags_of_mask, is_none

_SCALES, _SHIFTS = {"scale", "gamma", "weight"}, {"bias", "beta", "offset"}
# Checkpoints keep BatchNorm's statistics beside its parameters.
_STATISTIC = re.compile(r"(running|moving)_(mean|var|variance)|num_batches_tracked")


def layer_and_name(path: Any) -> tuple[str, str]:
    """A leaf's place, also where one key holds all of it, as in `encoder.norm.weight`."""
    # An NNX variable adds one attribute to the path, after its own name.
    if len(path) > 1 and getattr(path[-1], "name", None) in ("value", "raw_value"):
        path = path[:-1]
    place = jax.tree_util.keystr(path, simple=True, separator="/").replace(".", "/")
    layer, _, name = place.rpartition("/")
    return layer, name


def full_name(path: Any) -> str:
    return "/".join(layer_and_name(path)).lstrip("/") or "params"


def _declared(stacked: Mask, params: Tree) -> list[bool | int]:
    """What `stacked` says of each leaf: a bool, or the number of the axis that counts layers."""
    if not jax.tree.leaves(params):
        return []
    if callable(stacked) and all(map(callable, jax.tree.leaves(stacked))):
        stacked = stacked(params)
    plain = jax.tree.map(lambda x: False if type(x) is int else x, stacked)
    found: list[bool | int] = [*flags_of_mask(plain, params, "stacked")]
    for axis in {x for x in jax.tree.leaves(stacked) if type(x) is int}:
        mask = jax.tree.map(lambda x, axis=axis: type(x) is int and x == axis, stacked)
        flags = flags_of_mask(mask, params, "stacked")
        found = [axis if flag else x for x, flag in zip(found, flags, strict=True)]
    for (path, w), x in zip(jax.tree.leaves_with_path(params), found, strict=True):
        if x is not False and is_float(w) and (0 if x is True else x) not in range(np.ndim(w)):
            what = "leaf" if np.ndim(w) else "scalar"
            raise ValueError(
                f"`stacked` selects the {what} {jax.tree_util.keystr(path)}, which has no such axis"
                " of layers. It must be False except on leaves that `nn.scan` or `nnx.vmap` has"
                " stacked, and there True or the axis's number, counted from 0."
            )
    return found


def stack_axes(stacked: Mask, params: Tree) -> list[int | None]:
    """For each leaf, the axis that counts layers, if any. True means the first, if it can be."""
    declared, blocks = _declared(stacked, params), defaultdict(list)
    for (path, w), x in zip(jax.tree.leaves_with_path(params), declared, strict=True):
        if x is True and np.ndim(w) > 1:
            blocks[layer_and_name(path)[0].rpartition("/")[0]].append(np.shape(w))
    for block, shapes in blocks.items():
        if len({x[0] for x in shapes}) > 1 and len({x[1] for x in shapes}) == 1:
            raise ValueError(
                f"`stacked=True` means that the first axis counts layers, but the leaves of"
                f" {block or 'the model'} agree only in their second. Put the axis's number in the"
                " place of True: 1 for MaxText's stacks, or 0 for stacks of different depths."
            )
    return [None if x is False else 0 if x is True else x for x in declared]


def _place(path: Any) -> tuple[str, str]:
    """`layer_and_name`, seen through a wrapper such as Levanter's named arrays."""
    is_wrapped = path and isinstance(path[-1], jax.tree_util.FlattenedIndexKey)
    if is_wrapped and (outer := layer_and_name(path[:-1]))[1] in _SCALES | _SHIFTS:
        return outer
    return layer_and_name(path)


def _is_normalization(layer: str, shapes: dict[str, tuple[int, ...]]) -> bool:
    scales, shifts = _SCALES & shapes.keys(), _SHIFTS & shapes.keys()
    if not all(shapes.values()) or shapes.keys() - scales - shifts or len(scales) > 1:
        return False
    if "scale" in scales:
        return True
    # PyTorch and Equinox also call a dense layer's matrix `weight`. Its bias has another shape.
    if scales and shifts:
        return len(set(shapes.values())) == 1
    own_name = re.sub(r"(/\d+)+$", "", layer).rpartition("/")[2].lower()
    is_matrix = len(shapes.get("weight", ())) > 1
    return bool(re.search(r"norm\d*$" if is_matrix else r"norm|^ln(_|\d|$)", own_name))


def roles(params: Tree, stacked: Mask = None) -> list[str]:
    """For each leaf: "norm scale", "norm shift", "matrix", "scale" or "other", as a bias is."""
    leaves = [(*_place(path), np.shape(w)) for path, w in jax.tree.leaves_with_path(params)]
    layers: dict[str, dict] = defaultdict(dict)
    for layer, name, shape in leaves:
        if not _STATISTIC.fullmatch(name):
            layers[layer][name] = shape
    for path, w in jax.tree.leaves_with_path(params, is_leaf=is_none):
        if w is None and (place := layer_and_name(path))[1] == "kernel":  # A frozen dense layer.
            layers[place[0]]["kernel"] = ()
    norms = {layer for layer, shapes in layers.items() if _is_normalization(layer, shapes)}

    def role(layer: str, name: str, shape: tuple[int, ...], is_stacked: bool) -> str:
        if layer in norms and name in layers[layer]:
            return "norm scale" if name in _SCALES else "norm shift"
        is_bias = name in _SHIFTS or (name == "b" and "w" in layers[layer])  # As Haiku names it.
        if len(shape) - is_stacked >= 2 and not is_bias and name not in ("scale", "gamma"):
            return "matrix"
        return (
            "scale"
            if name in ("scale", "weight") or (name == "gamma" and len(shape) > 1)
            else "other"
        )

    flags = [x is not False for x in _declared(stacked, params)]
    return [role(*leaf, flag) for leaf, flag in zip(leaves, flags, strict=True)]


def has_role(params: Tree, *wanted: str, stacked: Mask = None) -> Tree:
    return jax.tree.unflatten(
        jax.tree.structure(params), [x in wanted for x in roles(params, stacked)]
    )


def normalization_mask(params: Tree) -> Tree:
    """The mask of SAM-ON: true on the parameters of normalisation layers, false elsewhere.

    Pass the function itself, as in `sam(rho=0.5, mask=normalization_mask)`. It costs what the
    method costs, and usually wants a larger `rho`, since the radius is spent on few weights.

    It knows the names of Flax, Haiku, Equinox, Keras and Hugging Face checkpoints, nested or joined
    by dots or slashes. A layer counts if it has just a scale (`scale`, `gamma` or `weight`) and a
    shift (`bias`, `offset` or `beta`) of the same shape, or an array `scale` alone. Any other of
    these names alone counts if its layer's name has "norm" in it, or is like "ln_f".

    Source: Mueller et al., "Normalization Layers Are All That Sharpness-Aware Minimization Needs",
    NeurIPS 2023. The authors' code (mueller-mp/SAM-ON) finds the layers by name. Its recipe is
    adaptive on scales and biases alike:
    `ascent=adaptive_ascent(eta=0, adapt=True)`, with `rho=10`.

    Args:
        params: The parameters.

    Returns:
        A tree of bools shaped like `params`.

    Raises:
        ValueError: If there is no such layer, since training would then be without SAM.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> params = {"dense": {"kernel": jnp.eye(2)}, "norm": {"scale": jnp.ones(2)}}
        >>> sam_optax.normalization_mask(params)
        {'dense': {'kernel': False}, 'norm': {'scale': True}}
    """
    mask = has_role(params, "norm scale", "norm shift")
    if not any(jax.tree.leaves(mask)):
        raise ValueError(
            "`normalization_mask` found no normalisation layer (one with just a scale and a bias),"
            " so nothing would be perturbed. Leave `mask` out to perturb every layer, or pass your"
            " own `mask`. Under `optax.inject_hyperparams`, add `static_args='mask'`."
        )
    return mask
