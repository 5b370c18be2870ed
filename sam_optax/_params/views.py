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
from sam_optax._numerics.arithmetic import add_scaled
from sam_optax._numerics.dtypes import is_float
from sam_optax._numerics.rounding import round_without_bias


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


def displace(params: Tree, epsilon: Tree) -> Tree:
    """`w + ε̂` in each leaf's dtype, to take a gradient at."""
    return moved_to(add_scaled(select(params, epsilon), 1, epsilon), params)


def moved_to(point: Tree, params: Tree) -> Tree:
    """`merge`, but leaves of under 32 bits reach the wider view `point` on average.

    Rounding to the nearest would lose most of `ε̂`, whose entries are smaller than their gaps.
    """

    def rounded(x: Any, w: Any) -> Any:
        is_coarse = x is not None and is_float(w) and jnp.result_type(w).itemsize < 4
        return round_without_bias(x.astype(jnp.float32), w.dtype) if is_coarse else x

    return merge(jax.tree.map(rounded, point, params, is_leaf=is_none), params)


def zero_gradient(params: Tree) -> Tree:
    """Zeros of the shapes and dtypes that `jax.grad(..., allow_int=True)` gives."""

    def zeros(w: Any) -> Any:
        if is_float(w) or (hasattr(w, "dtype") and jnp.issubdtype(w.dtype, jnp.inexact)):
            return jnp.zeros_like(w)
        return np.zeros(w.shape, jax.dtypes.float0) if hasattr(w, "dtype") else None

    return jax.tree.map(zeros, params)
