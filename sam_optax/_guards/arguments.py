"""Errors for bad settings, and for parameters, gradients and states that do not fit each other.

Traced values, as under `optax.inject_hyperparams`, go unchecked.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sam_optax._numerics import Tree, is_traced
from sam_optax._numerics.arithmetic import is_float
from sam_optax._params.views import is_none, select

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


def require_params(params: Tree, who: str) -> None:
    if params is None:
        raise ValueError(f"{who} needs `params`: call `tx.update(grads, state, params, ...)`.")


def check_arrays_only(params: Tree) -> None:
    for path, x in jax.tree.leaves_with_path(params):
        if not hasattr(x, "dtype") and not isinstance(x, int | float | complex):
            raise TypeError(
                f"`params` must hold arrays only, but has a {type(x).__name__} at"
                f" {jax.tree_util.keystr(path) or 'the root'}. In Equinox, pass the first part of"
                " `eqx.partition(model, eqx.is_inexact_array)`, and combine the two in the loss."
            )


def check_whole_model(params: Tree) -> None:
    def is_masked(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "A SAM method must see all the parameters, so it cannot go inside `optax.masked` or"
            " `optax.partition`. Choose what is perturbed with its own `mask=` or `frozen=`, and"
            " put `optax.partition` or `optax.freeze` after it in the chain."
        )


def difference(got: Tree, expected: Tree) -> str:
    """Where two trees first differ in their paths or shapes. It is empty if they do not."""
    got_shapes, expected_shapes = (
        {
            jax.tree_util.keystr(at): getattr(x, "shape", ())
            for at, x in jax.tree.leaves_with_path(t)
        }
        for t in (got, expected)
    )
    for path in expected_shapes | got_shapes:
        has, wants = got_shapes.get(path), expected_shapes.get(path)
        if has != wants:
            has, wants = ("nothing" if s is None else f"shape {s}" for s in (has, wants))
            return f"at {path or 'the root'} it has {has}, where {wants} is expected"
    return ""


def is_shaped_like(tree: Tree, view: Tree) -> bool:
    """Whether `tree` has an array of the same shape, or `None`, for each leaf of `view`."""
    structure: Any
    leaves, structure = jax.tree.flatten(view, is_leaf=is_none)
    try:
        pairs = zip(leaves, structure.flatten_up_to(tree), strict=True)
    except (TypeError, ValueError):
        return False
    return all(
        (is_float(x) or hasattr(x, "shape")) and jnp.shape(x) == wanted.shape
        for wanted, x in pairs
        if wanted is not None and x is not None
    )


def as_view(grads: Tree, view: Tree, what: str) -> Tree:
    """The leaves of a gradient that `view` has. It is refused unless it is shaped like those."""
    if grads is not None and is_shaped_like(grads, view):
        return select(grads, view)
    if not jax.tree.leaves(grads):
        raise ValueError(
            f"{what} is empty. `nnx.Optimizer.update` makes that of `None`, so in NNX call"
            " `sam_optax.nnx.step`, which takes the gradients itself. Otherwise it must be a"
            " gradient shaped like `params`."
        )
    raise ValueError(
        f"{what} must be a gradient alone, shaped like `params`, but"
        f" {difference(grads, view) or 'its containers are of other types'}. From"
        " `jax.value_and_grad` take item [1]; from `jax.grad(..., has_aux=True)` take item [0]."
    )


def check_state(state: Tree, expected: Tree) -> None:
    """Refuses a state other than one that `init` makes for these parameters."""
    if type(state) is not type(expected):
        problem = f"it is a {type(state).__name__}, not a {type(expected).__name__}"
    elif not (problem := difference(state, expected)):
        return
    raise ValueError(
        f"`state` does not fit this method and these parameters: {problem}. Make it with"
        " `tx.init(params)`, and restore a checkpoint into that as the target."
    )
