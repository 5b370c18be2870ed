"""The models that only these tasks use."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

FREQUENCY = 12.0  # Of the oscillator, in radians for each unit of time.
WORDS = 4096


class Network(nn.Module):
    """An MLP. BatchNorm uses the statistics of the examples at hand, in evaluation too."""

    widths: tuple[int, ...]
    outputs: int = 1
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    batch_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.Dense(width)(x)
            x = self.activation(nn.BatchNorm(False)(x) if self.batch_norm else x)
        return nn.Dense(self.outputs)(x)


class Equation(nn.Module):
    """A physics-informed network. It returns a linear operator of its solution, and the solution.

    `constrained(x, y)` makes a solution that meets the boundary conditions from the output `y`.
    The operator is `scale · Laplacian + weight · identity`.
    """

    constrained: Callable[[jax.Array, jax.Array], jax.Array]
    scale: float
    weight: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        network = Network((32, 32), activation=jnp.tanh, parent=None)
        params = self.param("network", network.init, x)

        def solution(x: jax.Array) -> jax.Array:
            y: Any = network.apply(params, 4 * x - 2)
            return self.constrained(x, y[:, 0])

        def second_derivative(axis: jax.Array) -> jax.Array:
            along = jnp.broadcast_to(axis, x.shape)
            return jax.jvp(lambda x: jax.jvp(solution, (x,), (along,))[1], (x,), (along,))[1]

        laplacian, u = sum(map(second_derivative, jnp.eye(x.shape[1]))), solution(x)
        return jnp.stack([self.scale * laplacian + self.weight * u, u], axis=1)


OSCILLATOR = Equation(lambda t, y: 1 + jnp.tanh(4 * t[:, 0]) ** 2 * y, FREQUENCY**-2, 1.0)
POISSON = Equation(lambda x, y: jnp.prod(4 * x * (1 - x), axis=1) * y, -1 / (8 * jnp.pi**2), 0.0)


class BagOfWords(nn.Module):
    """The mean of a sentence's word vectors, and one hidden layer. Word 0 is padding."""

    @nn.compact
    def __call__(self, words: jax.Array) -> jax.Array:
        x = nn.Embed(WORDS, 16)(words).mean(axis=1, where=words[..., None] > 0)
        return Network((32,), 2)(x)
