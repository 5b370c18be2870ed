"""What all compressors share: their levels, and running them one after the other."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards.arguments import check_function
from sam_optax._numerics import Tree
from sam_optax._numerics.mesh_axes import Axes
from sam_optax.compression._trial import check_gradient_flows


class Occasion(NamedTuple):
    """What one call tells each stage."""

    key: jax.Array | None
    is_training: bool = False
    param_axes: Axes = ()


class Level:
    """A sparsity or a number of bits: one of `choices`, or from the only one to `up_to`."""

    def __init__(self, name: str, check: Callable, given: Any, up_to: Any = None) -> None:
        is_list = isinstance(given, Sequence | np.ndarray) and np.ndim(given) == 1 and len(given)
        self.name, self.check, self.up_to = name, check, up_to
        self.choices = tuple(given) if is_list else (given,)
        for choice in self.choices:
            check(name, choice)
        if up_to is not None:
            check("up_to", up_to)
            if is_list or given > up_to:
                raise ValueError(
                    f"With `up_to={up_to}`, `{name}` must be one number and no larger, but got"
                    f" {given!r}."
                )

    def draw(self, key: jax.Array | None, convert: Callable[[Any], Any]) -> Any:
        """`convert` of the level. It gets the user's own numbers if it can, so it can be exact."""
        if self.up_to is None and len(self.choices) == 1:
            return convert(self.choices[0])
        if key is None:
            raise ValueError(
                f"This compressor draws its `{self.name}` at random. For the final compression,"
                f" choose one: `compress.at({self.name}={self.choices[0]})(params)`."
            )
        share = jax.random.uniform(key, dtype=jnp.float32)
        if self.up_to is not None:
            return convert(self.choices[0] + share * (self.up_to - self.choices[0]))
        index = (share * len(self.choices)).astype(jnp.int32)
        return jnp.stack([*map(convert, self.choices)]).at[index].get(mode="clip")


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

    def __init__(self, *stages: functools.partial[Tree]) -> None:
        self._stages = stages  # Each takes `(params, occasion)`, and has its levels as keywords.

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
        known = {name for stage in self._stages for name in stage.keywords}
        if unknown := sorted(levels.keys() - known):
            raise TypeError(
                f"This compressor has no level `{unknown[0]}`. `prune` has `sparsity`, and"
                " `quantize` has `bits`."
            )

        def fixed(stage: functools.partial[Tree]) -> functools.partial[Tree]:
            new = {
                k: Level(k, x.check, levels[k]) for k, x in stage.keywords.items() if k in levels
            }
            return functools.partial(stage, **new)

        return Compressor(*map(fixed, self._stages))

    def _apply(self, params: Tree, occasion: Occasion) -> Tree:
        key = occasion.key
        for number, stage in enumerate(self._stages):
            own = jax.random.fold_in(key, number) if number and key is not None else key
            params = stage(params, occasion._replace(key=own))
        return params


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
    stages: list[functools.partial[Tree]] = []
    for compress in compressors or (None,):  # An empty chain is refused too.
        check_function("compressors", compress, "prune(0.8)")
        if isinstance(compress, Compressor):
            stages += compress._stages
        else:
            stages.append(functools.partial(_of_user, compress, set()))
    return Compressor(*stages)


def _of_user(compress: Any, tried: set[tuple], params: Tree, occasion: Occasion) -> Tree:
    """`tried` keeps the shapes that have passed, so that an eager loop compiles one trial."""
    result = compress(jax.tree.map(lambda w: w, params), occasion.key)  # It may change the tree.
    shapes = tuple(map(np.shape, jax.tree.leaves(params)))
    if occasion.is_training and shapes not in tried:
        check_gradient_flows(lambda w: compress(w, occasion.key), params, result)
        tried.add(shapes)
    return result
