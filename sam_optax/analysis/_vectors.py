"""Parameters seen as one real vector, and arithmetic that leaves it where they lie."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._numerics import arithmetic, is_traced, norms
from sam_optax._numerics.arithmetic import is_float, widen
from sam_optax._params.views import Mask, flags_of_mask, is_numeric

# For each leaf of the parameters: a real array, the two parts of a complex one, or None if fixed.
Vector = list[Any]
Terms = Sequence[tuple[Any, Vector]]

# Terms are added this many at a time, so that one compiled program serves sums of any length.
_GROUP = 4

_scale, _norm = jax.jit(arithmetic.scale), jax.jit(norms.norm)
_dot = jax.jit(lambda a, b: norms.along_units([a], [b], ())[0])


class Space:
    """Converts between trees shaped like `params` and vectors of their measured entries.

    Attributes:
        origin: The vector of `params`. It shares their memory, so it must never be donated.
        fixed: The other leaves, with None in the place of each measured one.
        size: The number of real entries.
        eps: The round-off of the coarsest of them.
        is_widened: Whether any was given in fewer bits than float32's.
    """

    def __init__(self, params: Any, frozen: Mask) -> None:
        check_concrete("params", params)
        self.treedef: Any = jax.tree.structure(params)
        leaves = [jnp.asarray(x) if is_float(x) else x for x in jax.tree.leaves(params)]
        pairs = list(zip(leaves, flags_of_mask(frozen, params, "frozen"), strict=True))
        self.fixed = [x if is_frozen or not is_float(x) else None for x, is_frozen in pairs]
        given = [x if is_float(x) and not is_frozen else None for x, is_frozen in pairs]
        if not jax.tree.leaves(given):
            raise ValueError(
                "`params` has no floating-point entries that are not `frozen`, so there is nothing"
                " to measure."
            )
        # A small step from a 16-bit weight would round back to that weight.
        self.origin = jax.tree.map(_parts, _on_one_mesh(widen(given)))
        self.is_widened = any(x.dtype.itemsize < 4 for x in jax.tree.leaves(given))
        self.size = sum(x.size for x in jax.tree.leaves(self.origin))
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(self.origin))

    def vector(self, tree: Any, name: str) -> Vector:
        """The measured entries of a tree like `params`."""
        try:
            leaves = self.treedef.flatten_up_to(tree)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} must have the parameters' tree structure: {error}") from error
        parts = []
        for i, (leaf, own) in enumerate(zip(leaves, self.origin, strict=True)):
            shape = jnp.shape(leaf) if is_numeric(leaf) else type(leaf).__name__
            for like, part in zip(jax.tree.leaves(own), (np.real, np.imag), strict=False):
                if shape != like.shape:
                    raise ValueError(
                        f"{name} must have the parameters' shapes: leaf {i} is {shape}, not"
                        f" {like.shape}."
                    )
                parts.append(part(leaf))
        return self._placed(parts)

    def from_flat(self, entries: np.ndarray) -> Vector:
        ends = np.cumsum([x.size for x in jax.tree.leaves(self.origin)])
        return self._placed(np.split(entries, ends[:-1]))

    def _placed(self, parts: Sequence[Any]) -> Vector:
        def place(like: jax.Array, part: Any) -> jax.Array:
            return jax.device_put(jnp.asarray(part, like.dtype).reshape(like.shape), split_of(like))

        vector = jax.tree.unflatten(jax.tree.structure(self.origin), parts)
        return jax.tree.map(place, self.origin, vector)

    def directions(self, vectors: Sequence[Vector]) -> list[Any]:
        """Steps along `vectors`: zero on fixed arrays, `None` on keys and on other objects."""
        zeros = list(map(_zero_step, self.fixed))
        return [assemble(self.treedef, vector, zeros) for vector in vectors]


def assemble(treedef: Any, vector: Vector, fixed: Sequence[Any]) -> Any:
    pairs = zip(vector, fixed, strict=True)
    return treedef.unflatten([other if x is None else joined(x) for x, other in pairs])


def _parts(x: jax.Array) -> Any:
    return (x.real, x.imag) if jnp.iscomplexobj(x) else x


def joined(parts: Any) -> jax.Array:
    return jax.lax.complex(*parts) if isinstance(parts, tuple) else parts


def _zero_step(leaf: Any) -> Any:
    if isinstance(leaf, int):
        return type(leaf)(0)
    return jnp.zeros_like(leaf) if is_numeric(leaf) else None


def check_concrete(name: str, tree: Any) -> None:
    if any(map(is_traced, jax.tree.leaves(tree))):
        raise TypeError(
            f"`{name}` is being traced. sam_optax.analysis compiles what it needs by itself: "
            "call it outside jax.jit, jax.vmap and jax.grad."
        )


def split_of(x: jax.Array) -> jax.sharding.Sharding | None:
    """The sharding of an array that lies on several devices."""
    return x.sharding if len(x.sharding.device_set) > 1 else None


def _on_one_mesh(arrays: Vector) -> Vector:
    """If some arrays lie on a mesh, the others are copied to all of it."""
    for split in map(split_of, jax.tree.leaves(arrays)):
        if isinstance(split, jax.NamedSharding):
            whole = jax.NamedSharding(split.mesh, jax.P())
            return jax.device_put(arrays, jax.tree.map(lambda x, s=whole: split_of(x) or s, arrays))
    return arrays


def norm(vector: Vector) -> float:
    return float(_norm(vector))


def dots(vector: Vector, others: Sequence[Vector]) -> np.ndarray:
    """Inner products with vectors of moderate size."""
    return np.array(jax.device_get([_dot(other, vector) for other in others]), np.float64)


@functools.partial(jax.jit, donate_argnums=0)
def _update(vector: Vector, keep: float, factors: list[float], others: list[Vector]) -> Vector:
    def entry(x: jax.Array, *rest: jax.Array) -> jax.Array:
        return sum(map(jnp.multiply, factors, rest), keep * x)

    return jax.tree.map(entry, vector, *others)


def add_into(vector: Vector, terms: Terms, keep: float = 1.0) -> Vector:
    """`keep · vector + Σ factor · other`, in the memory of `vector`, which is used up."""
    for start in range(0, max(len(terms), 1), _GROUP):
        group = list(terms[start : start + _GROUP])
        group += [(0.0, other) for _, other in group[:1]] * (_GROUP - len(group))
        factors, others = [float(factor) for factor, _ in group], [other for _, other in group]
        vector, keep = _update(vector, float(keep), factors, others), 1.0
    return vector


def combination(terms: Terms) -> Vector:
    """`Σ factor · vector`, as a new vector."""
    (factor, first), *rest = terms
    result = _scale(float(factor), first)
    # Waiting keeps results from piling up before their inputs are freed.
    return jax.block_until_ready(add_into(result, rest) if rest else result)


def random_like(vector: Vector, key: jax.Array, *, signs: bool = False) -> Vector:
    """Entries that are standard normal, or else ±1."""
    # On the host, since JAX's generator takes about a second to compile for each shape of leaf.
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    def draw(like: jax.Array) -> jax.Array:
        if signs:
            entries: np.ndarray = 1 - 2 * rng.integers(0, 2, like.shape, bool).view(np.int8)
        else:
            entries = rng.standard_normal(like.shape, np.float32)
        return jax.device_put(entries, split_of(like), may_alias=False).astype(like.dtype)

    return jax.tree.map(draw, vector)
