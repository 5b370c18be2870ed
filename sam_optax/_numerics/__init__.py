"""Arithmetic on trees of arrays.

This file asks JAX about traced values, and holds all that differs between its supported versions.
"""

import contextlib
from collections.abc import Callable, Hashable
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


# The `inline=` of a `jit` that is to leave no call in the traced program.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The `shard_map` axes over which `x` may differ; empty wherever JAX does not track them."""
    kind: Any = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    if hasattr(kind, "manual_axis_type"):
        return kind.manual_axis_type.varying
    return kind.vma


def cast_to_varying(x: Any, axes: tuple[Hashable, ...]) -> Any:
    """Marks `x` as differing over `axes`, so that its gradient is not summed over them."""
    lax: Any = jax.lax
    if hasattr(lax, "pcast"):
        return lax.pcast(x, axes, to="varying")
    return lax.pvary(x, axes)


# Where `pmap` is not built on `shard_map`, JAX has no public list of its axes.
_USUAL_PMAP_AXES = ("batch", "data", "devices", "device", "num_devices", "dp", "replica", "i", "d")


def named_device_axes() -> tuple[Hashable, ...]:
    """The axes of the enclosing `shard_map` or `pmap` over which the user could have averaged."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes and not getattr(jax.config, "jax_pmap_shmap_merge", True):
        axes = tuple(axis for axis in _USUAL_PMAP_AXES if axis_size(axis) <= jax.device_count())
    # `pmap` makes up a private name for an axis that has none.
    return tuple(a for a in axes if isinstance(a, str) and a[:1] != "_" and axis_size(a) > 1)


def axis_size(axis: Hashable) -> int:
    """The size of an enclosing map's axis, or 0 if there is none of that name."""
    try:
        return jax.lax.axis_size(axis)
    except NameError:
        return 0


def can_be_traced(function: Callable[[], Any]) -> bool:
    """Errors are caught inside the trace, which would otherwise never free its values."""
    succeeded = []

    def attempt() -> None:
        with contextlib.suppress(Exception):
            function()
            succeeded.append(True)

    jax.eval_shape(attempt)
    return bool(succeeded)
