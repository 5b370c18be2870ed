"""One trace of a gradient function, to see whether it uses its argument.

Primitives change with JAX's releases, so none is known by its name.
"""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend import core

from sam_optax._guards import SetupError
from sam_optax._numerics import Tree
from sam_optax._params.views import floats, select, with_values

Gradient = Callable[[Tree], tuple[Tree, Any]]  # From parameters to the gradient and the aux.
_ARITHMETIC, _LAYER = "arithmetic", "a layer"


def check_gradient_function(
    function: Gradient, name: str, params: Tree, perturbed: Tree
) -> core.ClosedJaxpr | None:
    """Refuses a `function` that ignores its argument. Returns its program, if it has one."""
    if not jax.tree.leaves(perturbed) or not (program := _program(function, params, perturbed)):
        return None
    # A linear loss passes, since its forward pass stays in the program.
    uses, results = follow(program.jaxpr, program.jaxpr.invars)
    if not uses and not any(results):
        _refuse(name, "does not use the perturbed parameters that it is given")
    # A penalty on the argument must not hide that the model runs on other weights.
    is_whole = len(jax.tree.leaves(perturbed)) == len(jax.tree.leaves(floats(params)))
    copies = _copies(program, params) if is_whole and _LAYER not in uses else []
    if _LAYER in follow(program.jaxpr, copies)[0]:
        _refuse(name, "runs its layers on parameters that it closes over")
    return program


def _program(function: Gradient, params: Tree, inputs: Tree) -> core.ClosedJaxpr | None:
    """The gradient's, in the leaves that the view `inputs` has; `None` if it cannot be traced."""
    view = select(params, inputs)
    # What NumPy raises on a traced array, and NNX on a module from outside the trace. If the fault
    # lies elsewhere, the real call raises it again.
    of_nnx = getattr(sys.modules.get("flax.errors"), "TraceContextError", ValueError)
    try:
        return jax.make_jaxpr(lambda x: floats(function(with_values(x, params))[0]))(view)
    except (TypeError, IndexError, ValueError, of_nnx):
        return None


def _copies(program: core.ClosedJaxpr, params: Tree) -> list[core.Var]:
    """The constants that are the parameters, or a whole model of their shapes from elsewhere."""
    own, constants = set(map(id, jax.tree.leaves(params))), program.jaxpr.constvars
    shapes = [w.shape for w in jax.tree.leaves(floats(params)) if w.ndim]
    found = [getattr(x, "shape", None) for x in program.consts]
    is_model = len(set(shapes)) > 1 and not Counter(shapes) - Counter(found)
    return [
        x
        for x, value, shape in zip(constants, program.consts, found, strict=True)
        if id(value) in own or (is_model and shape in shapes)
    ]


def _refuse(name: str, fault: str) -> None:
    raise SetupError(
        f"`{name}` {fault}, so this step is not SAM: it is plain SGD, or no update at all. Compute"
        " from the argument, as in `lambda p: loss(p, batch)`, and not from a `params`,"
        " `state.params` or `model` outside the function. If there is a `mask`, it must select a"
        " leaf that the loss uses."
    )


def follow(program: core.Jaxpr, sources: Iterable[core.Var]) -> tuple[set[str], list[bool]]:
    """The kinds of thing that are computed from `sources`, and which of the results are."""
    reached, kinds = set(map(id, sources)), set[str]()
    for equation in program.eqns:
        if not any(inputs := [id(x) in reached for x in equation.invars]):
            continue
        inner, counts = inner_programs(equation), (len(inputs), len(equation.outvars))
        if [(len(x.invars), len(x.outvars)) for x in inner] == [counts]:  # As `jit` or `scan` has.
            found, outputs = follow(inner[0], itertools.compress(inner[0].invars, inputs))
            if "length" in equation.params:  # A loop's carry may hand a value on to any result.
                outputs = [any(outputs)] * len(outputs)
        else:
            types = [x.aval for x in (*equation.invars, *equation.outvars)]
            is_cast = len(types) == 2 and len({getattr(x, "shape", ()) for x in types}) == 1
            found = set() if is_cast and types[0] != types[1] else {_ARITHMETIC}
            found |= {_LAYER} if _products(equation) else set()
            found = found.union(*(follow(x, x.invars)[0] for x in inner))
            outputs = [True] * counts[1]
        kinds |= found
        reached.update(map(id, itertools.compress(equation.outvars, outputs)))
    return kinds, [id(x) in reached for x in program.outvars]


def inner_programs(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    values = (x for v in equation.params.values() for x in (v if isinstance(v, tuple) else (v,)))
    programs = (x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
    return [x.jaxpr if isinstance(x, core.ClosedJaxpr) else x for x in programs]


def equations(program: core.Jaxpr, scope: str = "") -> Iterator[tuple[core.JaxprEqn, str]]:
    """Every equation, however deep, with the names of the transformations that made it."""
    for equation in program.eqns:
        names = f"{scope}/{equation.source_info.name_stack}"
        yield equation, names
        for inner in inner_programs(equation):
            yield from equations(inner, names)


def dtypes_in(function: Callable[[Tree], Any], argument: Tree) -> set[str]:
    """The names of the dtypes of all the values that `function` computes."""
    steps = equations(jax.make_jaxpr(function)(argument).jaxpr)
    return {str(getattr(x.aval, "dtype", None)) for equation, _ in steps for x in equation.outvars}


def _products(equation: core.JaxprEqn) -> int:
    """How many a matrix product or a convolution takes. Both have `dimension_numbers`."""
    numbers: Any = equation.params.get("dimension_numbers")
    shapes = [getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)]
    if len(shapes) != 3:  # A sparse matrix is several operands, none of which has its shape.
        return 0
    if hasattr(numbers, "rhs_spec"):
        return math.prod(shapes[1] + shapes[2]) // shapes[1][numbers.rhs_spec[0]]
    if type(numbers) is tuple:
        return math.prod([*(shapes[0][axis] for axis in numbers[0][0]), *shapes[2]])
    return 0


def share_of_work(part: Gradient, whole: Gradient, params: Tree) -> float:
    """The products in one gradient function as a share of another's; 1 if that is unknown."""

    def work(program: core.Jaxpr) -> int:
        return sum(
            max(map(work, inner_programs(x)), default=_products(x)) * x.params.get("length", 1)
            for x in program.eqns
        )

    programs = (_program(function, params, floats(params)) for function in (part, whole))
    some, every = (program and work(program.jaxpr) for program in programs)
    return some / every if some and every else 1.0
