"""Image classifiers with BatchNorm. `dtype` is the computation's; the weights are float32."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Small(nn.Module):
    """Three convolutions that each halve the image, and one hidden layer. A CPU can train it."""

    classes: int = 10
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array, training: bool = True) -> jax.Array:
        norm = functools.partial(nn.BatchNorm, not training, momentum=0.9, dtype=self.dtype)
        x = images
        for channels in (32, 64, 128):
            x = nn.relu(norm()(nn.Conv(channels, (3, 3), 2, use_bias=False, dtype=self.dtype)(x)))
        x = nn.relu(norm()(nn.Dense(256, use_bias=False, dtype=self.dtype)(x.reshape(len(x), -1))))
        return nn.Dense(self.classes, dtype=self.dtype)(x).astype(jnp.float32)


class WideResNet(nn.Module):
    """WRN-`depth`-`widen`: three groups of pre-activation blocks, and no dropout."""

    depth: int = 28
    widen: int = 10
    classes: int = 10
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array, training: bool = True) -> jax.Array:
        blocks, remainder = divmod(self.depth - 4, 6)
        if remainder or blocks < 1:
            raise ValueError(f"depth={self.depth} must be 6n + 4, such as 10, 16, 22 or 28.")
        conv = functools.partial(
            nn.Conv, use_bias=False, kernel_init=nn.initializers.he_normal(), dtype=self.dtype
        )
        norm = functools.partial(
            nn.BatchNorm, use_running_average=not training, momentum=0.9, dtype=self.dtype
        )
        x = conv(16, (3, 3))(images)
        for group in range(3):
            channels = 16 * self.widen * 2**group
            for block in range(blocks):
                stride = 2 if group > 0 and block == 0 else 1
                y = nn.relu(norm()(x))
                if x.shape[-1] != channels:
                    x = conv(channels, (1, 1), stride)(y)
                y = nn.relu(norm()(conv(channels, (3, 3), stride)(y)))
                x += conv(channels, (3, 3))(y)
        x = nn.relu(norm()(x)).mean(axis=(1, 2))
        return nn.Dense(self.classes, dtype=self.dtype)(x).astype(jnp.float32)
