"""Errors for bad arguments. Traced values, as under `optax.inject_hyperparams`, go unchecked."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sam_optax._numerics.tracing import is_traced

Scalar = float | jax.Array
ScalarOrSchedule: TypeAlias = Scalar | optax.Schedule


def check_number(
    name: str,
    value: Any,
    example: Any,
    expected: str = "a finite number ≥ 0",
    accepts: Callable[[float], bool] = lambda x: 0 <= x < math.inf,
) -> None:
    """Refuses a setting that is not one real number in its range.

    Args:
        name: The setting's name, for the error.
        value: What the user gave.
        example: A good value, for the error.
        expected: The range in words, for the error.
        accepts: Whether a number is in the range.

    Example:
        >>> from sam_optax import frame
        >>> frame.check_number("decay", 0.9, 0.9, "a number from 0 to 1", lambda x: 0 <= x <= 1)
    """
    message = f"`{name}` must be {expected}, such as `{name}={example}`"
    if isinstance(value, optax.GradientTransformation):
        raise TypeError(
            f"{message}, but got an optimiser. A method wraps no optimiser; it goes first in a"
            " chain: `optax.chain(sam_optax.sam(rho=0.05), optimizer)`."
        )
    # NumPy, since making a method must not start JAX before `jax.distributed.initialize`.
    is_number = isinstance(value, int | float) or hasattr(value, "dtype")
    if not is_number or isinstance(value, bool) or np.shape(value) or np.iscomplexobj(value):
        raise TypeError(f"{message}, but got {value!r}.")
    if not is_traced(value) and not accepts(float(value)):
        raise ValueError(f"{message}, but got {value!r}.")


def check_schedulable(name: str, value: Any, example: float) -> None:
    """Refuses a setting that is neither a finite number ≥ 0 nor a schedule.

    Args:
        name: The setting's name, for the error.
        value: What the user gave.
        example: A good value, for the error.

    Example:
        >>> from sam_optax import frame
        >>> frame.check_schedulable("alpha", lambda step: 0.3, 0.3)
    """
    if not callable(value):
        check_number(name, value, example, "a finite number ≥ 0 or an Optax schedule")


def check_integer(name: str, value: Any, example: int, *, least: int) -> None:
    """Refuses a setting that is not a whole number from `least` to the largest int32.

    Args:
        name: The setting's name, for the error.
        value: What the user gave.
        example: A good value, for the error.
        least: The smallest value allowed.

    Example:
        >>> from sam_optax import frame
        >>> frame.check_integer("k", 10, 5, least=1)
    """
    expected = f"a whole number ≥ {least}"
    check_number(name, value, example, expected, lambda x: x >= least and x.is_integer())
    # Steps are counted in int32, where a larger number would wrap round.
    check_number(name, value, example, "less than 2**31", lambda x: x < 2**31)


def check_decay(name: str, value: Any) -> None:
    check_number(name, value, 0.9, "a number from 0 to 1", lambda x: 0 <= x <= 1)


def value_at(name: str, value: ScalarOrSchedule, step: jax.Array, dtype: Any) -> jax.Array:
    """A number, or a schedule's value on this step."""
    if callable(value):
        value = value(step)
        check_number(name, value, "optax.constant_schedule(0.1)", "a schedule of numbers ≥ 0")
    return jnp.asarray(value, dtype)


def check_flag(name: str, flag: Any) -> None:
    is_bool = isinstance(flag, bool) or getattr(flag, "dtype", None) == jnp.bool_
    if not is_bool or jnp.shape(flag):
        raise TypeError(
            f"`{name}` must be None or one bool, such as `{name}=(step % k == 0)`, but got"
            f" {flag!r}."
        )


def check_transformation(name: str, value: Any, example: str) -> None:
    if not isinstance(value, optax.GradientTransformation):
        raise TypeError(
            f"`{name}` must be an optax.GradientTransformation, such as `{name}={example}`"
            f" (note the call), but got {value!r}."
        )


def check_function(name: str, value: Any, example: str) -> None:
    """Refuses a setting that cannot be called.

    Args:
        name: The setting's name, for the error.
        value: What the user gave.
        example: The source of a good value, for the error.

    Example:
        >>> from sam_optax import frame
        >>> frame.check_function("rule", max, "lambda g, g_s: g_s")
    """
    if not callable(value):
        raise TypeError(f"`{name}` must be a function, such as `{example}`, but got {value!r}.")
