"""The object that serves both in training and for the final compression."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from sam_optax._guards.arguments import check_function
from sam_optax._numerics import Tree
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._params.views import Mask
from sam_optax.compression._levels import Level
from sam_optax.compression._weights import Weight, check_layers_are_apart, weights_of


@dataclasses.dataclass(frozen=True)
class Occasion:
    """What one call tells each stage."""

    key: jax.Array | None
    is_training: bool = False
    param_axes: Axes = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """`apply(params, occasion, **levels)` compresses. A level is a setting that may be drawn."""

    apply: Callable[..., Tree]
    levels: Mapping[str, Level] = dataclasses.field(default_factory=dict)
    passes_gradient: bool = True  # Whether it is sure to, as our own stages are.


class Compressor:
    """What the functions of this module return. Call it as `compress(params)`, or with a key.

    The call is always exact. `cram` takes `in_training` instead.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compress = compression.prune(0.3, up_to=0.9)
        >>> compress.at(sparsity=0.5)(jnp.array([[1.0, -4.0], [3.0, 2.0]])).tolist()
        [[0.0, -4.0], [3.0, 0.0]]
    """

    def __init__(self, *stages: Stage) -> None:
        self._stages = stages
        self._passes_gradient = all(stage.passes_gradient for stage in stages)

    def __call__(self, params: Tree, key: jax.Array | None = None) -> Tree:
        """The compressed parameters, in their own structure, shapes and dtypes.

        Args:
            params: The parameters.
            key: A random key. It is needed only where a level is drawn.
        """
        return self._apply(params, Occasion(key))

    def in_training(self, params: Tree, key: jax.Array | None, param_axes: Axes = ()) -> Tree:
        """The same, but `prune` estimates its cut-off from a sample, which is far quicker.

        Args:
            params: The parameters.
            key: A random key.
            param_axes: The axes over which `shard_map` has split the parameters.
        """
        return self._apply(params, Occasion(key, True, param_axes))

    def at(self, **levels: Any) -> "Compressor":
        """This compressor at a fixed level, with all its other settings as they are.

        Args:
            **levels: `sparsity=` for `prune`, or `bits=` for `quantize`.
        """
        known = {name for stage in self._stages for name in stage.levels}
        if unknown := sorted(levels.keys() - known):
            raise TypeError(
                f"This compressor has no level `{unknown[0]}`. `prune` has `sparsity`, and"
                " `quantize` has `bits`."
            )

        def fixed(stage: Stage) -> Stage:
            own = {k: x.at(levels[k]) if k in levels else x for k, x in stage.levels.items()}
            return dataclasses.replace(stage, levels=own)

        return Compressor(*map(fixed, self._stages))

    def _apply(self, params: Tree, occasion: Occasion) -> Tree:
        key = occasion.key
        for number, stage in enumerate(self._stages):
            own = jax.random.fold_in(key, number) if number and key is not None else key
            params = stage.apply(params, dataclasses.replace(occasion, key=own), **stage.levels)
        return params


def of_weights(
    new: Callable[..., list[jax.Array]], mask: Mask, stacked: Mask, **levels: Level
) -> Compressor:
    """Puts `new(weights, occasion, **levels)` in the place of the weights that `mask` selects."""

    def apply(params: Tree, occasion: Occasion, **levels: Level) -> Tree:
        (leaves, structure), weights = jax.tree.flatten(params), weights_of(params, mask, stacked)
        for weight, array in zip(weights, new(weights, occasion, **levels), strict=True):
            leaves[weight.place] = array
        return jax.tree.unflatten(structure, leaves)

    return Compressor(Stage(apply, levels))


def chain(*compressors: Callable[[Tree, Any], Tree]) -> Compressor:
    """Compressors one after the other. Prune before you round, since rounding makes ties.

    Args:
        *compressors: Ours, or any `compress(params, key)`. Each gets a key of its own.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import compression
        >>> both = compression.chain(compression.prune(0.25), compression.quantize(2))
        >>> both({"kernel": jnp.array([[1.0, -4.0], [3.0, 3.0]])})["kernel"].tolist()
        [[0.0, -4.0], [3.0, 4.0]]
    """
    check_function("compressors", compressors[0] if compressors else None, "prune(0.8)")

    def stages(compress: Any) -> tuple[Stage, ...]:
        check_function("compressors", compress, "prune(0.8)")
        if isinstance(compress, Compressor):
            return compress._stages
        return (Stage(lambda params, occasion: compress(params, occasion.key), {}, False),)

    return Compressor(*(stage for compress in compressors for stage in stages(compress)))


def passing_gradient(function: Callable[[jax.Array], jax.Array], w: jax.Array) -> jax.Array:
    constant = jax.lax.stop_gradient(w)
    # `w + stop_gradient(function(w) - w)` would be a rounding error off the grid.
    return function(constant).astype(w.dtype) + (w - constant)


def straight_through(
    function: Callable[[jax.Array], jax.Array], *, mask: Mask = None, stacked: Mask = None
) -> Compressor:
    """Your own rounding, or another library's, with the gradient passed on as if it did nothing.

    Args:
        function: From one layer's array to an array of the same shape.
        mask: The leaves to compress, as in `optax.masked`. By default, `weight_mask`.
        stacked: The leaves that hold many layers, as in `weight_mask`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import compression
        >>> compress, w = compression.straight_through(jnp.round), jnp.array([[0.4, 1.7]])
        >>> compress(w).tolist(), jax.grad(lambda w: compress(w).sum())(w).tolist()
        ([[0.0, 2.0]], [[1.0, 1.0]])
    """
    check_function("function", function, "jnp.round")

    def checked(w: jax.Array) -> jax.Array:
        if getattr(result := function(w), "shape", None) != w.shape:
            raise ValueError(
                f"`function` must return an array of its argument's shape, {w.shape}, but gave"
                f" {result!r}."
            )
        return result

    def rounded(weights: list[Weight], _: Occasion) -> list[jax.Array]:
        check_layers_are_apart(weights)
        return [weight.by_layer(lambda w: passing_gradient(checked, w)) for weight in weights]

    return of_weights(rounded, mask, stacked)
