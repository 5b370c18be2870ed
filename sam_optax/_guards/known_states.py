"""Finding a method's state inside an optimiser's, by its fields."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax


def _is_ours(x: Any) -> bool:
    # Not by class, which a process that has only unpickled the state may never have been told of.
    fields = set(getattr(x, "_fields", ())) if isinstance(x, tuple) else set()
    return {"step", "radius"} <= fields and ("ascent_state" in fields or hasattr(x, "way_back"))


def method_states(state: optax.OptState) -> list[Any]:
    """The outermost states of SAM methods and perturbations inside `state`."""
    return _outermost(state, _is_ours)


def takes_second_gradients(state: optax.OptState) -> bool:
    return any(hasattr(own, "num_second_grads") for own in method_states(state))


def states_of_kind(state: optax.OptState, kind: type | tuple[type, ...]) -> list[Any]:
    return _outermost(state, lambda x: isinstance(x, kind))


def _outermost(state: optax.OptState, is_wanted: Callable[[Any], bool]) -> list[Any]:
    def is_leaf(x: Any) -> bool:
        # It would pass for a plain optimiser's, so reports would be lost and metrics empty.
        if isinstance(x, Mapping) and {"step", "radius", "num_second_grads"} <= {*x}:
            raise TypeError(
                "The method's state has been turned into dicts. After `nnx.split` or `nnx.state`,"
                " merge it and pass the `nnx.Optimizer`. Restore a checkpoint with"
                " `tx.init(params)` as the target."
            )
        return is_wanted(x)

    return list(filter(is_wanted, jax.tree.leaves(state, is_leaf=is_leaf)))
