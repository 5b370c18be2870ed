"""Views: trees shaped like the parameters, on which all the maths runs, and masks that make them.

A view has `None` in place of every leaf that is masked out or cannot be perturbed (integers, keys,
`float0`, empty arrays).
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sam_optax._numerics import Tree, is_traced
from sam_optax._numerics.arithmetic import is_float


def is_none(x: Any) -> bool:
    return x is None


def is_variable(x: Any) -> bool:
    """Whether `x` is an NNX variable: `nnx.Optimizer` passes them to `init`, but not `update`."""
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def without_empty_variables(view: Tree) -> Tree:
    """`view` with `None` in place of `Param(None)`, which Flax 0.11 cannot keep as state."""
    return jax.tree.map(lambda x: x if jax.tree.leaves(x) else None, view, is_leaf=is_variable)


def trained_weights(params: Tree) -> Tree:
    """The weights at which gradients are taken: under `optax.lookahead`, the fast ones."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def floats(tree: Tree) -> Tree:
    """The view of every leaf that can be perturbed."""
    view = jax.tree.map(lambda x: jnp.asarray(x) if is_float(x) else None, tree)
    return without_empty_variables(view)


def select(tree: Tree, view: Tree) -> Tree:
    """The leaves of `tree` that `view` has; a missing gradient counts as zero."""

    def pick(wanted: Any, x: Any) -> Any:
        if wanted is None:
            return None
        return jnp.asarray(x) if is_float(x) else jnp.zeros_like(wanted)

    return jax.tree.map(pick, view, tree, is_leaf=is_none)


def merge(view: Tree, tree: Tree) -> Tree:
    """`tree` with the values of `view`, each leaf keeping its dtype."""

    def pick(new: Any, old: Any) -> Any:
        return new.astype(jnp.result_type(old)) if new is not None and is_float(old) else old

    return jax.tree.map(pick, view, tree, is_leaf=is_none)


def others(view: Tree, part: Tree) -> Tree:
    """The leaves of `view` that `part` has not."""
    return jax.tree.map(lambda p, x: x if p is None else None, part, view, is_leaf=is_none)


def flags_of(part: Tree, view: Tree) -> np.ndarray:
    """For each leaf of `view`, whether `part` has it."""
    paths = {path for path, _ in jax.tree.leaves_with_path(part)}
    return np.array([path in paths for path, _ in jax.tree.leaves_with_path(view)], bool)


def zero_gradient(params: Tree) -> Tree:
    """Zeros of the shapes and dtypes that `jax.grad(..., allow_int=True)` gives."""

    def zeros(w: Any) -> Any:
        if is_float(w) or (hasattr(w, "dtype") and jnp.issubdtype(w.dtype, jnp.inexact)):
            return jnp.zeros_like(w)
        return np.zeros(w.shape, jax.dtypes.float0) if hasattr(w, "dtype") else None

    return jax.tree.map(zeros, params)


def with_values(view: Tree, tree: Tree) -> Tree:
    """`tree` with the leaves that `view` has, whatever their dtypes."""
    return jax.tree.map(lambda new, old: old if new is None else new, view, tree, is_leaf=is_none)


def zeros_like(tree: Tree) -> Tree:
    """With `None` for each leaf that holds no numbers, such as a key or a function."""
    return jax.tree.map(lambda x: jnp.zeros_like(x) if is_numeric(x) else None, tree)


def is_numeric(x: Any) -> bool:
    is_array = hasattr(x, "dtype") and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return is_array or isinstance(x, int | float | complex)


def without_variables(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x[...], tree, is_leaf=is_variable)


Mask = Tree | Callable[[Tree], Tree] | None


def flags_of_mask(mask: Mask, params: Tree, name: str) -> list[bool]:
    """For each leaf, whether `mask` selects it. `None` selects nothing."""
    chosen = None if mask is None else apply_mask(mask, params, params, name)
    return flags_of(chosen, params).tolist()


def apply_mask(mask: Mask, view: Tree, params: Tree, name: str = "mask") -> Tree:
    """`view` without the leaves that `mask` leaves out."""
    # `optax.tree.map_params` calls `init` with a leafless placeholder that no mask fits.
    if mask is None or not jax.tree.leaves(view):
        return view
    # An Equinox module of bools is callable too, but its leaves are not.
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
    flags = mask(params) if is_function else mask
    flags = jax.tree.map(
        lambda x: all(jax.tree.leaves(x)) if is_variable(x) else x, flags, is_leaf=is_variable
    )

    def keep(flag: Any, subtree: Tree) -> Tree:
        if not jax.tree.leaves(subtree):
            return subtree
        if is_traced(flag) or np.shape(flag) or np.asarray(flag).dtype != bool:
            raise TypeError(
                f"`{name}` must hold one Python bool for each leaf or subtree, but has {flag!r}."
                f" Build it from names or shapes: `{name}=lambda params: jax.tree.map(lambda w:"
                " w.ndim > 1, params)`. Under `optax.inject_hyperparams`, add"
                f" `static_args={name!r}`."
            )
        return subtree if flag else jax.tree.map(lambda _: None, subtree)

    try:
        return without_empty_variables(jax.tree.map(keep, flags, view, is_leaf=is_none))
    except ValueError as error:
        raise ValueError(
            f"`{name}` must have the structure of the parameters or of a prefix of them, as"
            f" `jax.tree.map(lambda w: True, params)` has. {error}"
        ) from error
