"""A sparsity or a number of bits: fixed, or drawn from a list or a range."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Level:
    """One of `choices` or, with `up_to`, anything from the only choice to that."""

    name: str
    check: Callable[[str, Any], None]
    choices: tuple[Any, ...]
    up_to: Any = None

    @classmethod
    def of(cls, name: str, check: Callable, given: Any, up_to: Any = None) -> "Level":
        is_list = isinstance(given, Sequence | np.ndarray) and np.ndim(given) == 1 and len(given)
        choices = tuple(given) if is_list else (given,)
        for choice in choices:
            check(name, choice)
        if up_to is not None:
            check("up_to", up_to)
            if is_list or given > up_to:
                raise ValueError(
                    f"With `up_to={up_to}`, `{name}` must be one number and no larger, but got"
                    f" {given!r}."
                )
        return cls(name, check, choices, up_to)

    def at(self, value: Any) -> "Level":
        return Level.of(self.name, self.check, value)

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
