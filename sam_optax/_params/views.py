"""Views: trees shaped like the parameters, on which all the maths runs.

A view has `None` in place of every leaf that is masked out or cannot be perturbed (integers, keys,
`float0`, empty arrays).
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sam_optax._numerics import Tree
from sam_optax._numerics.dtypes import is_float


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
