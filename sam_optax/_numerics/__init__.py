"""Arithmetic on trees of arrays. This file tells traced values from those that are known."""

from collections.abc import Callable
from typing import Any

import jax

Tree = Any


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_staging() -> bool:
    """Whether this runs inside `jit` or the like, where even a new array is traced."""
    return is_traced(jax.lax.iota("int32", 1))


def is_always(value: Any, constant: float) -> bool:
    return not is_traced(value) and bool(value == constant)


def choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, or no branch at all where the condition is known while tracing."""
    if is_traced(condition):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()
