"""`frozen=`: a method runs on the tree without those leaves, and the user's functions get all."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sam_optax._guards.categories import SetupError
from sam_optax._guards.shapes import check_gradient
from sam_optax._numerics import Tree
from sam_optax._params.masks import Mask, apply_mask
from sam_optax._params.views import floats, is_none, others, without_empty_variables


class Frozen:
    """`leaves` is a view of the frozen leaves, and `trained` is `params` without them."""

    def __init__(self, mask: Mask, params: Tree) -> None:
        self.leaves = None if mask is None else apply_mask(mask, params, params, "frozen")
        self.trained = self._without(params)
        if jax.tree.leaves(self.leaves) and not jax.tree.leaves(floats(self.trained)):
            raise SetupError(
                "`frozen` selects every floating-point leaf, so nothing is trained. It must be True"
                " on the leaves that stay as they are, and False on the others."
            )

    def put_back(self, trained: Tree) -> Tree:
        return self._filled(trained, lambda w: w)

    def gradient(self, grads: Tree, what: str) -> Tree:
        """`grads` without the frozen leaves, whose computation `jit` then drops."""
        check_gradient(grads, floats(self.trained), what)
        return self._without(grads)

    def with_zeros(self, updates: Tree) -> Tree:
        """`updates` with a zero for each frozen array, in that array's dtype."""
        return self._filled(updates, lambda w: jnp.zeros_like(w) if is_numeric(w) else None)

    def _without(self, tree: Tree) -> Tree:
        return tree if self.leaves is None else without_empty_variables(others(tree, self.leaves))

    def _filled(self, tree: Tree, value: Callable[[Any], Any]) -> Tree:
        return jax.tree.map(
            lambda w, x: x if w is None else value(w), self.leaves, tree, is_leaf=is_none
        )


def is_numeric(x: Any) -> bool:
    is_array = hasattr(x, "dtype") and not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return is_array or isinstance(x, int | float | complex)
