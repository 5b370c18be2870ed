"""Stochastic rounding with no key: the chance comes from a hash of the numbers themselves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


@functools.partial(jax.jit, static_argnums=1)
def round_without_bias(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float32 `x` in a `dtype` of fewer bits. The derivative is that of a cast.

    Each entry goes to one of its two neighbours there, and on average to itself.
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
