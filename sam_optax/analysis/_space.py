"""A parameter pytree seen as one real vector."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._numerics.dtypes import is_float, widen
from sam_optax._params.masks import Mask, flags_of_mask
from sam_optax._params.views import is_numeric
from sam_optax.analysis._checks import check_concrete
from sam_optax.analysis._vectors import Vector, split_of


def _zero_step(leaf: Any) -> Any:
    """What a direction holds in the place of a fixed leaf."""
    if isinstance(leaf, int | float | complex):
        return type(leaf)(0)
    return jnp.zeros_like(leaf) if is_numeric(leaf) else None


class Space:
    """Converts between trees shaped like `params` and vectors of their measured entries.

    Attributes:
        origin: The vector of `params`. It shares their memory, so it must never be donated.
        size: The number of real entries.
        eps: The round-off of the coarsest of them.
        is_widened: Whether any was given in fewer bits than float32's.
    """

    def __init__(self, params: Any, frozen: Mask = None) -> None:
        check_concrete("params", params)
        self._treedef: Any
        self._leaves, self._treedef = jax.tree.flatten(params)
        is_frozen = flags_of_mask(frozen, params, "frozen")
        self._measured = [i for i, x in enumerate(self._leaves) if is_float(x) and not is_frozen[i]]
        if not self._measured:
            raise ValueError(
                "`params` has no floating-point entries that are not `frozen`, so there is nothing"
                " to measure."
            )
        self._frozen = {
            i: jnp.asarray(x) for i, x in enumerate(self._leaves) if is_float(x) and is_frozen[i]
        }
        # A small step from a 16-bit weight would round back to that weight.
        given = [jnp.asarray(self._leaves[i]) for i in self._measured]
        self._arrays = _on_one_mesh(widen(given))
        self.is_widened = any(x.dtype.itemsize < 4 for x in given)
        self.origin = self._real_parts(self._arrays)
        self.size = sum(x.size for x in self.origin)
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in self.origin)

    def vector(self, tree: Any, name: str) -> Vector:
        """The measured entries of a tree like `params`."""
        try:
            leaves = self._treedef.flatten_up_to(tree)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} must have the parameters' tree structure: {error}") from error
        for i, like in zip(self._measured, self._arrays, strict=True):
            found = jnp.shape(leaves[i]) if is_numeric(leaves[i]) else type(leaves[i]).__name__
            if found != like.shape:
                raise ValueError(
                    f"{name} must have the parameters' shapes: leaf {i} is {found}, not"
                    f" {like.shape}."
                )
        return self.join([leaves[i] for i in self._measured])

    def join(self, leaves: Sequence[Any]) -> Vector:
        """The vector of the measured leaves, in the parameters' dtypes and places."""
        pairs = zip(leaves, self._arrays, strict=True)
        return self._real_parts(
            [jax.device_put(jnp.asarray(x, like.dtype), split_of(like)) for x, like in pairs]
        )

    def split(self, vector: Sequence[Any], pair: Any = jax.lax.complex) -> list[Any]:
        """The inverse of `join`. `pair` puts a complex leaf's two parts together."""
        parts = iter(vector)
        return [
            pair(next(parts), next(parts)) if jnp.iscomplexobj(like) else next(parts)
            for like in self._arrays
        ]

    def from_flat(self, entries: np.ndarray) -> Vector:
        parts = np.split(entries, np.cumsum([x.size for x in self.origin])[:-1])
        return [
            jax.device_put(part.reshape(like.shape).astype(like.dtype), split_of(like))
            for part, like in zip(parts, self.origin, strict=True)
        ]

    def measured(self, one_for_each_leaf: Sequence[Any]) -> list[Any]:
        return [one_for_each_leaf[i] for i in self._measured]

    def point(self, vector: Vector) -> Any:
        """The parameters at `vector`, with frozen leaves widened and others as they were given."""
        frozen = widen(self._frozen)
        return self.tree(self.split(vector), [frozen.get(i, x) for i, x in enumerate(self._leaves)])

    def directions(self, vectors: Sequence[Vector]) -> list[Any]:
        """Steps along `vectors`: zero on fixed arrays, `None` on keys and on other objects."""
        measured = set(self._measured)
        zeros = [None if i in measured else _zero_step(x) for i, x in enumerate(self._leaves)]
        return [self.tree(self.split(vector), zeros) for vector in vectors]

    def tree(self, measured: Sequence[Any], others: Sequence[Any] = ()) -> Any:
        leaves = list(others) or [None] * len(self._leaves)
        for i, leaf in zip(self._measured, measured, strict=True):
            leaves[i] = leaf
        return self._treedef.unflatten(leaves)

    @staticmethod
    def _real_parts(arrays: Sequence[jax.Array]) -> Vector:
        return [
            part for x in arrays for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))
        ]


def _on_one_mesh(arrays: list[jax.Array]) -> list[jax.Array]:
    """If some arrays lie on a mesh, the others are copied to all of it."""
    mesh = next((s.mesh for x in arrays if isinstance(s := split_of(x), jax.NamedSharding)), None)
    if mesh is None:
        return arrays
    return [
        x if split_of(x) else jax.device_put(x, jax.NamedSharding(mesh, jax.P())) for x in arrays
    ]
