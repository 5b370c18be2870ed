"""The standard augmentation for CIFAR, as JAX functions that run on the device."""

import jax
import jax.numpy as jnp
import numpy as np

MEAN = np.array([0.5071, 0.4865, 0.4409], np.float32)
DEVIATION = np.array([0.2673, 0.2564, 0.2762], np.float32)
SHIFT, HOLE = 4, 16  # In pixels.


def normalise(images: jax.Array) -> jax.Array:
    return (images / 255 - MEAN) / DEVIATION


@jax.vmap
def augment(image: jax.Array, key: jax.Array) -> jax.Array:
    """Shifts and normalises each image. It flips half of them, and cuts a square out of half."""
    shift_key, hole_key, coin_key = jax.random.split(key, 3)
    is_flipped, has_hole = jax.random.bernoulli(coin_key, shape=(2,))
    padded = jnp.pad(image, ((SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)))
    top, left = jax.random.randint(shift_key, (2,), 0, 2 * SHIFT + 1)
    image = jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)
    image = normalise(jnp.where(is_flipped, image[:, ::-1], image))

    pixels = jnp.indices(image.shape[:2]).transpose(1, 2, 0)
    offsets = pixels - jax.random.randint(hole_key, (2,), 0, np.array(image.shape[:2]))
    in_hole = ((offsets >= -HOLE // 2) & (offsets < HOLE // 2)).all(axis=-1, keepdims=True)
    return jnp.where(has_hole & in_hole, 0, image)
