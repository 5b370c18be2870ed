"""Errors for parameters, gradients and states that do not fit each other."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._numerics import Tree
from sam_optax._numerics.dtypes import is_float
from sam_optax._params.views import is_none, select


def require_params(params: Tree, who: str) -> None:
    if params is None:
        raise ValueError(f"{who} needs `params`: call `tx.update(grads, state, params, ...)`.")


def check_arrays_only(params: Tree) -> None:
    for path, x in jax.tree.leaves_with_path(params):
        if not hasattr(x, "dtype") and not isinstance(x, int | float | complex):
            raise TypeError(
                f"`params` must hold arrays only, but has a {type(x).__name__} at"
                f" {jax.tree_util.keystr(path) or 'the root'}. In Equinox, pass the first part of"
                " `eqx.partition(model, eqx.is_inexact_array)`, and combine the two in the loss."
            )


def check_whole_model(params: Tree) -> None:
    def is_masked(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "A SAM method must see all the parameters, so it cannot go inside `optax.masked` or"
            " `optax.partition`. Choose what is perturbed with its own `mask=` or `frozen=`, and"
            " put `optax.partition` or `optax.freeze` after it in the chain."
        )


def difference(got: Tree, expected: Tree) -> str:
    """Where two trees first differ in their paths or shapes. It is empty if they do not."""
    got_shapes, expected_shapes = (
        {
            jax.tree_util.keystr(at): getattr(x, "shape", ())
            for at, x in jax.tree.leaves_with_path(t)
        }
        for t in (got, expected)
    )
    for path in expected_shapes | got_shapes:
        has, wants = got_shapes.get(path), expected_shapes.get(path)
        if has != wants:
            has, wants = ("nothing" if s is None else f"shape {s}" for s in (has, wants))
            return f"at {path or 'the root'} it has {has}, where {wants} is expected"
    return ""


def is_shaped_like(tree: Tree, view: Tree) -> bool:
    """Whether `tree` has an array of the same shape, or `None`, for each leaf of `view`."""
    structure: Any
    leaves, structure = jax.tree.flatten(view, is_leaf=is_none)
    try:
        pairs = zip(leaves, structure.flatten_up_to(tree), strict=True)
    except (TypeError, ValueError):
        return False
    return all(
        (is_float(x) or hasattr(x, "shape")) and jnp.shape(x) == wanted.shape
        for wanted, x in pairs
        if wanted is not None and x is not None
    )


def as_view(grads: Tree, view: Tree, what: str) -> Tree:
    """The leaves of a gradient that `view` has. It is refused unless it is shaped like those."""
    if grads is not None and is_shaped_like(grads, view):
        return select(grads, view)
    if not jax.tree.leaves(grads):
        raise ValueError(
            f"{what} is empty. `nnx.Optimizer.update` makes that of `None`, so in NNX call"
            " `sam_optax.nnx.step`, which takes the gradients itself. Otherwise it must be a"
            " gradient shaped like `params`."
        )
    raise ValueError(
        f"{what} must be a gradient alone, shaped like `params`, but"
        f" {difference(grads, view) or 'its containers are of other types'}. From"
        " `jax.value_and_grad` take item [1]; from `jax.grad(..., has_aux=True)` take item [0]."
    )


def check_state(state: Tree, expected: Tree) -> None:
    """Refuses a state other than one that `init` makes for these parameters."""
    if type(state) is not type(expected):
        problem = f"it is a {type(state).__name__}, not a {type(expected).__name__}"
    elif not (problem := difference(state, expected)):
        return
    raise ValueError(
        f"`state` does not fit this method and these parameters: {problem}. Make it with"
        " `tx.init(params)`, and restore a checkpoint into that as the target."
    )
