"""Reading a traced function: what its inputs reach, and what it communicates.

Primitives' names change with JAX's releases, so an equation is known by its form or as one of the
public objects of `jax.lax`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

LAYERS = {lax.dot_general_p, lax.conv_general_dilated_p}
OUTPUT = "the output"


def inner_programs(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    for value in equation.params.values():
        for x in value if isinstance(value, tuple) else (value,):
            if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
                yield x.jaxpr if isinstance(x, core.ClosedJaxpr) else x


def equations(program: core.Jaxpr, scope: str = "") -> Iterator[tuple[core.JaxprEqn, str]]:
    """Every equation, however deep, with the names of the transformations that made it."""
    for equation in program.eqns:
        names = f"{scope}/{equation.source_info.name_stack}"
        yield equation, names
        for inner in inner_programs(equation):
            yield from equations(inner, names)


def reached(program: core.Jaxpr, sources: Iterable[core.Var]) -> set[Any]:
    """The primitives that compute from `sources`, whether or not their results are used."""
    found, outputs = _follow(program, sources)
    return found | {OUTPUT} if any(outputs) else found


def _follow(program: core.Jaxpr, sources: Iterable[core.Var]) -> tuple[set[Any], list[bool]]:
    dependent, primitives = set(sources), set()

    def depend(atoms: Iterable[Any]) -> list[bool]:
        return [isinstance(x, core.Var) and x in dependent for x in atoms]

    for equation in program.eqns:
        if not any(inputs := depend(equation.invars)):
            continue
        inner = list(inner_programs(equation))
        if _is_call(equation, inner):
            found, outputs = _follow(inner[0], itertools.compress(inner[0].invars, inputs))
            if equation.primitive is lax.scan_p:  # Its carry may hand a value on to any result.
                outputs = [any(outputs)] * len(outputs)
        else:
            found = set() if _is_change_of_type(equation) else {equation.primitive}
            found = found.union(*(_follow(p, p.invars)[0] for p in inner))
            outputs = [True] * len(equation.outvars)
        dependent.update(itertools.compress(equation.outvars, outputs))
        primitives |= found
    return primitives, depend(program.outvars)


def _is_call(equation: core.JaxprEqn, inner: list[core.Jaxpr]) -> bool:
    """Whether it runs one program on its own inputs, as `jit`, `checkpoint` and `scan` do."""
    sizes = [(len(x.invars), len(x.outvars)) for x in inner]
    return sizes == [(len(equation.invars), len(equation.outvars))]


def _is_change_of_type(equation: core.JaxprEqn) -> bool:
    types = [x.aval for x in (*equation.invars, *equation.outvars)]
    shapes = {getattr(x, "shape", None) for x in types}
    return len(types) == 2 and len(shapes) == 1 and types[0] != types[1]


def named_axes_of(equation: core.JaxprEqn) -> set[Any]:
    axes = equation.params.get("axes", equation.params.get("axis_name", ()))
    return set(axes) if isinstance(axes, tuple) else {axes}


def work(program: core.Jaxpr) -> float:
    """Roughly, the arithmetic: that of products and convolutions, or else the results' sizes."""
    products, others = _work(program)
    return float(products or others or 1)


def _work(program: core.Jaxpr) -> np.ndarray:
    total = np.zeros(2)
    for equation in program.eqns:
        shapes = [getattr(x.aval, "shape", ()) for x in equation.invars]
        size = sum(getattr(x.aval, "size", 0) for x in equation.outvars)
        numbers: Any = equation.params.get("dimension_numbers")
        if inner := [*map(_work, inner_programs(equation))]:
            total += np.max(inner, axis=0) * equation.params.get("length", 1)  # That of a `scan`.
        elif equation.primitive is lax.dot_general_p:
            total[0] += size * math.prod(shapes[0][axis] for axis in numbers[0][0])
        elif equation.primitive is lax.conv_general_dilated_p:
            total[0] += size * math.prod(shapes[1]) // shapes[1][numbers.rhs_spec[0]]
        else:
            total[1] += size
    return total
