"""Reading a traced function: what its inputs reach, and what it communicates.

Primitives change with JAX's releases, so an equation is known only by its form.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax.extend import core

ARITHMETIC, LAYER, OUTPUT = "arithmetic", "a layer", "the output"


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


def reached(program: core.Jaxpr, sources: Iterable[core.Var]) -> set[str]:
    """The kinds of thing that are computed from `sources`, whether or not they are used."""
    found, outputs = _follow(program, sources)
    return found | {OUTPUT} if any(outputs) else found


def _follow(program: core.Jaxpr, sources: Iterable[core.Var]) -> tuple[set[str], list[bool]]:
    dependent, kinds = set(sources), set()

    def depend(atoms: Iterable[Any]) -> list[bool]:
        return [isinstance(x, core.Var) and x in dependent for x in atoms]

    for equation in program.eqns:
        if not any(inputs := depend(equation.invars)):
            continue
        inner = list(inner_programs(equation))
        if _is_call(equation, inner):
            found, outputs = _follow(inner[0], itertools.compress(inner[0].invars, inputs))
            if "length" in equation.params:  # A loop's carry may hand a value on to any result.
                outputs = [any(outputs)] * len(outputs)
        else:
            found = set() if _is_change_of_type(equation) else {ARITHMETIC}
            found |= {LAYER} if _terms(equation) else set()
            found = found.union(*(_follow(p, p.invars)[0] for p in inner))
            outputs = [True] * len(equation.outvars)
        dependent.update(itertools.compress(equation.outvars, outputs))
        kinds |= found
    return kinds, depend(program.outvars)


def _is_call(equation: core.JaxprEqn, inner: list[core.Jaxpr]) -> bool:
    """Whether it runs one program on its own inputs, as `jit`, `checkpoint` and `scan` do."""
    sizes = [(len(x.invars), len(x.outvars)) for x in inner]
    return sizes == [(len(equation.invars), len(equation.outvars))]


def _is_change_of_type(equation: core.JaxprEqn) -> bool:
    types = [x.aval for x in (*equation.invars, *equation.outvars)]
    shapes = {getattr(x, "shape", None) for x in types}
    return len(types) == 2 and len(shapes) == 1 and types[0] != types[1]


def _terms(equation: core.JaxprEqn) -> int:
    """How many products make each result of a matrix product or a convolution. Otherwise 0."""
    numbers: Any = equation.params.get("dimension_numbers")
    shapes = [getattr(x.aval, "shape", ()) for x in equation.invars]
    if len(shapes) != 2:  # A sparse matrix is several operands, none of which has its shape.
        return 0
    if hasattr(numbers, "rhs_spec"):
        return math.prod(shapes[1]) // shapes[1][numbers.rhs_spec[0]]
    return math.prod(shapes[0][axis] for axis in numbers[0][0]) if type(numbers) is tuple else 0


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
        size = sum(getattr(x.aval, "size", 0) for x in equation.outvars)
        if inner := [*map(_work, inner_programs(equation))]:
            total += np.max(inner, axis=0) * equation.params.get("length", 1)  # That of a `scan`.
        else:
            total += size * _terms(equation), size
    return total
