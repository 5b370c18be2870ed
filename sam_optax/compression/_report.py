"""The sparsity that a model really has."""

import dataclasses

import jax
import jax.numpy as jnp

from sam_optax._numerics import Tree
from sam_optax._params.views import Mask, floats
from sam_optax.compression._weights import weights_of


@dataclasses.dataclass(frozen=True)
class SparsityReport:
    """Shares of zeros, from 0 to 1. Printing it gives a line.

    Attributes:
        weights: Among the leaves that the mask selects.
        model: Among all floating-point parameters.
        by_leaf: In each selected leaf, by its name.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compression.sparsity({"dense": {"kernel": jnp.eye(4)}}).by_leaf
        {'dense/kernel': 0.75}
    """

    weights: float
    model: float
    by_leaf: dict[str, float]

    def __str__(self) -> str:
        name = max(self.by_leaf, key=self.by_leaf.__getitem__)
        return (
            f"Zeros: {self.weights:.1%} of the weights, {self.model:.1%} of the model;"
            f" most in {name}, {self.by_leaf[name]:.1%}"
        )


def sparsity(params: Tree, *, mask: Mask = None, stacked: Mask = None) -> SparsityReport:
    """Counts the zeros, whatever made them. Call it outside `jit`.

    Args:
        params: The parameters, after compression.
        mask: The leaves that count as weights. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> print(compression.sparsity({"bias": jnp.ones(4), "kernel": jnp.eye(4)}))
        Zeros: 75.0% of the weights, 60.0% of the model; most in kernel, 75.0%
    """

    def share(arrays: list[jax.Array]) -> float:
        zeros = sum(int(jnp.sum(w == 0, dtype=jnp.uint32)) for w in arrays)
        return zeros / sum(w.size for w in arrays)

    weights = weights_of(params, mask, stacked)
    return SparsityReport(
        weights=share([weight.array for weight in weights]),
        model=share(jax.tree.leaves(floats(params))),
        by_leaf={weight.layout.name: share([weight.array]) for weight in weights},
    )
