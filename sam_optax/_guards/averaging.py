"""An error for a second gradient that nothing averages over the devices."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from sam_optax._guards import SetupError
from sam_optax._guards.inspection import equations, inner_programs
from sam_optax._guards.named_axes import NamedAxes, on_vmap
from sam_optax._numerics import Tree, axis_size, is_traced, varying_axes
from sam_optax._numerics.mesh_axes import is_tracked, varying_anywhere
from sam_optax._params.views import floats

_SHARED, _CAPTURED, _LOCAL_SUM = range(3)
_LOCAL = "is each shard's own gradient, so the shards' weights will drift apart"
_SUMMED = "is summed over the n shards by JAX, not averaged, so the update is n times too large"


def check_averaged(
    program: core.ClosedJaxpr, name: str, params: Tree, grads: Tree, axes: NamedAxes
) -> None:
    """`program` is the second gradient's. The past of the first, `grads`, cannot be seen."""
    if varying_anywhere(grads) - set(axes.params):
        return  # Both are local, so the user reduces the result.
    differing = set().union(*map(varying_axes, program.out_avals))
    for axis in () if grads is None else differing - varying_anywhere((grads, floats(params))):
        _refuse(name, _LOCAL, axis)
    for axis in axes.unaveraged:
        if not is_tracked(axis):
            if _stays_local(program, axis) and not _is_of_vmap(axis):
                _refuse(name, _LOCAL, axis)
        elif _is_summed_by_jax(program.jaxpr, axis):
            _refuse(name, _SUMMED, axis)


def _axes_of(equation: core.JaxprEqn) -> set[Any]:
    axes = equation.params.get("axes", equation.params.get("axis_name", ()))
    return set(axes) if isinstance(axes, tuple) else {axes}


def _refuse(name: str, fault: str, axis: Hashable) -> None:
    raise SetupError(
        f"The second gradient, from `{name}`, {fault}. It replaces `grads`, so averaging `grads`"
        f" is not enough. Give the method `axis_name={axis!r}` (your map's name for the axis) and"
        " pass it local gradients, or average inside `grad_fn` as you do for `grads`. If the shards"
        " are separate models, or you reduce the result yourself, say so with `axis_name=()`."
    )


def _makes_varying(equation: core.JaxprEqn, axis: Hashable) -> bool:
    """Whether it only marks a value as differing over `axis`, or is that axis's index."""
    return axis in _axes_of(equation) and not any(
        axis in varying_axes(x.aval) or not is_tracked(axis) for x in equation.invars
    )


def _communicates(equation: core.JaxprEqn, axis: Hashable) -> bool:
    return axis in _axes_of(equation) and not _makes_varying(equation, axis)


def _contracts(equation: core.JaxprEqn) -> bool:
    """Whether it combines an array's entries, as a product of matrices or a sum does."""
    has_axes = any(isinstance(axis, int) for axis in _axes_of(equation))
    return has_axes or "dimension_numbers" in equation.params


def _locality(program: core.Jaxpr, inputs: dict[Any, int], axis: Hashable) -> list[int]:
    """For each result, how much of the shard's own data reaches it with no collective between."""
    levels = dict(inputs)

    def read(atoms: Any) -> list[int]:
        return [levels.get(x, _SHARED) if isinstance(x, core.Var) else _SHARED for x in atoms]

    for equation in program.eqns:
        given = read(equation.invars)
        level, count = max(given, default=_SHARED), len(equation.outvars)
        found = []
        for inner in inner_programs(equation):
            own = given[len(given) - len(inner.invars) :]
            if "body_jaxpr" in equation.params or len(own) != len(inner.invars):
                own = [level] * len(inner.invars)
            results = _locality(inner, dict(zip(inner.invars, own, strict=True)), axis)
            found += [results] * (len(results) == count)
        if _communicates(equation, axis):
            results = [_SHARED] * count
        elif found:
            results = [max(column) for column in zip(*found, strict=True)]
        else:
            results = [_LOCAL_SUM if level and _contracts(equation) else level] * count
        levels.update(zip(equation.outvars, results, strict=True))
    return read(program.outvars)


def _stays_local(program: core.ClosedJaxpr, axis: Hashable) -> bool:
    """Where no types say so. Any captured array may be the shard's batch."""
    captured = zip(program.jaxpr.constvars, program.consts, strict=True)
    data = {x: _CAPTURED for x, value in captured if is_traced(value) and jnp.ndim(value)}
    level = max(_locality(program.jaxpr, data, axis), default=_SHARED)
    # After an average, a captured array may be a mere mask or weight decay.
    return level >= (_LOCAL_SUM if _sums(program.jaxpr, axis) else _CAPTURED)


def _sums(program: core.Jaxpr, axis: Hashable) -> set[bool]:
    """For the sums over `axis`, whether differentiation put them there."""
    return {
        "transpose" in scope
        for equation, scope in equations(program)
        if _communicates(equation, axis)
    }


def _is_summed_by_jax(program: core.Jaxpr, axis: Hashable) -> bool:
    """Whether a backward pass starts from each shard's own loss and ends in an undivided sum."""
    steps, sums = list(equations(program)), _sums(program, axis)
    seeds = {
        x
        for equation, scope in steps
        if _makes_varying(equation, axis) and "jvp" not in scope
        for x in equation.outvars
        if not getattr(x.aval, "shape", ())
    }
    has_local_loss = any(
        "transpose" in scope
        and any(isinstance(x, core.Var) and x in seeds for x in equation.invars)
        for equation, scope in steps
    )
    is_divided = sums == {True} and any(
        len(equation.invars) == 2
        and "jvp" not in scope
        and np.array_equal(getattr(equation.invars[1], "val", 0), axis_size(axis))
        for equation, scope in steps
    )
    return True in sums and has_local_loss and not is_divided


def _is_of_vmap(axis: Hashable) -> bool:
    """Older JAX lists no `pmap` axes, so this may be an ensemble's. A `jit` between hides that."""
    answers: list[bool] = []
    on_vmap((jax.lax.axis_index(axis),), answers.append)
    return any(answers)
