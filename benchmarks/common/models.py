"""Small models. The image classifiers map (batch, height, width, channels) to float32 logits.

`dtype` is the type of the computation; the parameters are always float32.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sam_optax import compression


class MLP(nn.Module):
    """A ReLU network with one hidden layer for each of `widths`, optionally with LayerNorm."""

    widths: tuple[int, ...] = (256, 256)
    layer_norm: bool = False
    classes: int = 10
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(len(images), -1)
        for width in self.widths:
            x = nn.Dense(width, dtype=self.dtype)(x)
            if self.layer_norm:
                x = nn.LayerNorm(dtype=self.dtype)(x)
            x = nn.relu(x)
        return nn.Dense(self.classes, dtype=self.dtype)(x).astype(jnp.float32)


class CNN(nn.Module):
    """A 3×3 convolution of stride 2 for each of `channels`, then one hidden layer."""

    channels: tuple[int, ...] = (16, 32)
    hidden: int = 128
    classes: int = 10
    dtype: DTypeLike = jnp.float32
    conv: Callable[..., jax.Array] | None = None

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images
        for channels in self.channels:
            layer = nn.Conv(channels, (3, 3), 2, dtype=self.dtype, conv_general_dilated=self.conv)
            x = nn.relu(layer(x))
        x = nn.relu(nn.Dense(self.hidden, dtype=self.dtype)(x.reshape(len(x), -1)))
        return nn.Dense(self.classes, dtype=self.dtype)(x).astype(jnp.float32)


class ViT(nn.Module):
    """A pre-norm vision transformer with learnt positions and mean pooling."""

    patch: int = 7
    width: int = 64
    depth: int = 2
    heads: int = 4
    mlp_width: int = 128
    classes: int = 10
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Dense(self.width, dtype=self.dtype)(_patches(images, self.patch))
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(x.dtype)
        for _ in range(self.depth):
            x = _transformer_layer(x, self.heads, self.mlp_width, self.dtype)
        x = nn.LayerNorm(dtype=self.dtype)(x).mean(axis=1)
        return nn.Dense(self.classes, dtype=self.dtype)(x).astype(jnp.float32)


class LanguageModel(nn.Module):
    """A causal transformer, from (batch, length) symbols to the logits of each one's successor."""

    symbols: int
    width: int = 48
    depth: int = 2
    heads: int = 2

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        x = nn.Embed(self.symbols, self.width)(text)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        mask = nn.make_causal_mask(text)
        for _ in range(self.depth):
            x = _transformer_layer(x, self.heads, 2 * self.width, jnp.float32, mask)
        return nn.Dense(self.symbols)(nn.LayerNorm()(x))


def divisible_by_four(params: Any) -> Any:
    """The mask for 2:4 pruning: the weights of every layer but a first one with odd inputs."""
    return jax.tree.map(
        lambda flag, w: flag and (w.shape[-2] % 4 == 0 or (w.ndim == 3 and len(w) % 4 == 0)),
        compression.weight_mask(params),
        params,
    )


def _transformer_layer(
    x: jax.Array, heads: int, mlp_width: int, dtype: DTypeLike, mask: jax.Array | None = None
) -> jax.Array:
    y = nn.LayerNorm(dtype=dtype)(x)
    x += nn.MultiHeadDotProductAttention(heads, dtype=dtype)(y, mask=mask)
    y = nn.LayerNorm(dtype=dtype)(x)
    y = nn.gelu(nn.Dense(mlp_width, dtype=dtype)(y))
    return x + nn.Dense(x.shape[-1], dtype=dtype)(y)


def _patches(images: jax.Array, size: int) -> jax.Array:
    # A reshape, not a strided convolution: those are slow inside lax.cond on CPU.
    batch, height, width, channels = images.shape
    if height % size or width % size:
        raise ValueError(f"patch={size} must divide the image's sides, {height} and {width}.")
    grid = images.reshape(batch, height // size, size, width // size, size, channels)
    return grid.swapaxes(2, 3).reshape(batch, -1, size * size * channels)
