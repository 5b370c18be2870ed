"""Entry-by-entry arithmetic on trees, and the precision that it runs in.

XLA fuses each of these into whatever uses the result.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._numerics import Tree


def is_float(x: Any) -> bool:
    """Whether `x` holds at least one real or complex floating-point number."""
    if isinstance(x, float | complex):
        return True
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact) and x.size > 0


def widen(tree: Tree) -> Tree:
    """`tree` in float32 at least."""
    # Not by promotion, which JAX refuses for float8.
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype.itemsize < 4 else x, tree)


def scalar_dtype(tree: Tree) -> jnp.dtype:
    """The real dtype for norms of `tree`: float64 if any leaf has that precision, else float32.

    Args:
        tree: A tree of floating-point arrays.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import frame
        >>> frame.scalar_dtype([jnp.ones(2, jnp.bfloat16)]).name
        'float32'
    """
    dtypes = {x.dtype for x in jax.tree.leaves(tree)}
    is_double = any(jnp.finfo(dtype).bits == 64 for dtype in dtypes)
    return jnp.dtype(jnp.float64 if is_double else jnp.float32)


def cast_like(tree: Tree, like: Tree) -> Tree:
    """`tree` in the dtypes of `like`."""

    def cast(new: Any, old: Any) -> jax.Array:
        new, dtype = jnp.asarray(new), jnp.result_type(old)
        # Random keys, as in the state of `optax.add_noise`, cannot be cast.
        return new if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else new.astype(dtype)

    return jax.tree.map(cast, tree, like)


def flush_subnormal(x: jax.Array) -> jax.Array:
    """`x`, or zero where it is subnormal: a CPU does this by itself, but a GPU does not."""
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, 0, x)


def scale(factor: Any, tree: Tree) -> Tree:
    """`factor · tree`, in float32 at least.

    Args:
        factor: A scalar. Its dtype widens no leaf.
        tree: A tree of floating-point arrays.

    Returns:
        A tree like `tree`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import frame
        >>> frame.scale(2, [jnp.ones(2)])[0].tolist()
        [2.0, 2.0]
    """
    return jax.tree.map(lambda x: (factor * x).astype(x.dtype), widen(tree))


def add_scaled(tree: Tree, factor: Any, other: Tree) -> Tree:
    """`tree + factor · other`, in float32 at least.

    Args:
        tree: A tree of floating-point arrays.
        factor: A scalar. Its dtype widens no leaf.
        other: A tree of the same shapes.

    Returns:
        A tree like `tree`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import frame
        >>> frame.add_scaled(jnp.ones(2), 3, jnp.arange(2.0)).tolist()
        [1.0, 4.0]
    """
    return jax.tree.map(lambda x, y: (x + factor * y).astype(x.dtype), widen(tree), widen(other))


def nonzero(x: jax.Array) -> jax.Array:
    """`x` as a divisor under which 0/0 is 0, with no epsilon; NaN stays NaN."""
    return jnp.where(x == 0, 1, x)


@jax.jit
def reciprocal(x: jax.Array) -> jax.Array:
    """`1/x`: zero where `x` is zero or subnormal, and NaN rather than zero where `x` is huge."""
    x = flush_subnormal(x)
    in_range = jnp.abs(x) <= 1 / jnp.finfo(x.dtype).tiny
    # It ends in the division, which XLA computes once, and not again in every leaf's kernel.
    return ((x != 0) & in_range).astype(x.dtype) / jnp.where(in_range, nonzero(x), 0)


@jax.custom_jvp
def _divide(tree: Tree, divisor: jax.Array) -> Tree:
    # XLA fuses a product into each of its users, but gives a quotient a buffer of its own.
    return scale(reciprocal(divisor), tree)


@_divide.defjvp
def _divide_jvp(primals: Any, tangents: Any) -> tuple[Tree, Tree]:
    # JAX's own rule squares the divisor, which leaves the range long before the result does.
    (tree, divisor), (change, growth) = primals, tangents
    quotient = _divide(tree, divisor)
    return quotient, scale(reciprocal(divisor), add_scaled(change, -growth, quotient))


def divide(tree: Tree, divisor: jax.Array) -> Tree:
    """`tree / divisor` in float32 at least, or zeros if the divisor is zero or subnormal.

    Args:
        tree: A tree of floating-point arrays.
        divisor: A scalar, such as the tree's norm.

    Returns:
        A tree like `tree`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import frame
        >>> frame.divide(jnp.ones(2), 2.0).tolist(), frame.divide(jnp.ones(2), 0.0).tolist()
        ([0.5, 0.5], [0.0, 0.0])
    """
    return _divide(tree, divisor)


def keep_if(ok: Any, new: Tree, old: Tree) -> Tree:
    """`new` if `ok`, else `old`, in the dtypes of `old`. A leaf that they share is left alone."""
    return jax.tree.map(lambda n, o: o if n is o else jnp.where(ok, cast_like(n, o), o), new, old)


def flag_unless(ok: Any, tree: Tree) -> Tree:
    """`tree`, with NaN in it unless `ok`, which `optax.apply_if_finite` and loss scaling react to.

    Only the smallest leaf is touched, so this costs no pass over the parameters.
    """
    leaves, structure = jax.tree.flatten(tree)
    if leaves:
        # Some formats of a byte or less have no NaN.
        i = min(range(len(leaves)), key=lambda i: (leaves[i].dtype.itemsize < 2, leaves[i].size))
        # 0/0, since a NaN constant would set off `jax.debug_nans` on a healthy step.
        flag = jnp.asarray(ok, jnp.float32)
        leaves[i] = leaves[i] * (flag / flag).astype(leaves[i].dtype)
    return jax.tree.unflatten(structure, leaves)


def conjugate(grads: Tree) -> Tree:
    """Turns JAX's gradient into Optax's, which is its complex conjugate."""
    return jax.tree.map(lambda g: jnp.conj(g) if is_float(g) else g, grads)


@functools.partial(jax.jit, static_argnums=1)
def round_without_bias(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float32 `x` in a `dtype` of fewer bits. The derivative is that of a cast.

    Each entry goes to one of its two neighbours there, and on average to itself. It needs no key:
    the chance comes from a hash of the numbers themselves.
    """
    exact = jax.lax.stop_gradient(x)
    bits = jax.lax.bitcast_convert_type(exact, jnp.uint32)
    draw = _mix(bits + _places(x.shape) * np.uint32(0x9E3779B9))  # Equal entries draw apart.
    lost = np.uint32(2 ** (jnp.finfo(x.dtype).nmant - jnp.finfo(dtype).nmant) - 1)
    rounded = jax.lax.bitcast_convert_type((bits + (draw & lost)) & ~lost, x.dtype)
    return (x + jnp.where(jnp.isfinite(exact), rounded - exact, 0)).astype(dtype)


def _places(shape: tuple[int, ...]) -> jax.Array:
    """Each entry's number. With no reshape, a split array needs no communication."""
    places = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        places = places * np.uint32(length) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return places


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of `x` flips about half of the result's."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
