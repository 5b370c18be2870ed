"""One trace of a gradient function, to see which of its inputs it uses.

Primitives change with JAX's releases, so none is known by its name.
"""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from sam_optax._guards import SetupError
from sam_optax._guards.named_axes import NamedAxes, on_vmap
from sam_optax._numerics import Tree, is_traced
from sam_optax._numerics.arithmetic import is_float
from sam_optax._numerics.jax_versions import axis_size, varying_axes
from sam_optax._numerics.mesh_axes import as_local, is_tracked, varying_anywhere
from sam_optax._params.views import floats, select, with_values

Gradient = Callable[[Tree], tuple[Tree, Any]]  # From parameters to the gradient and the aux.


def check_gradient_function(
    function: Gradient,
    name: str,
    params: Tree,
    perturbed: Tree,
    axes: NamedAxes | None = None,
    grads: Tree = None,
) -> None:
    """Refuses a `function` that ignores its argument, or that nothing averages over the devices."""
    if not jax.tree.leaves(perturbed) or not (program := _program(function, params, perturbed)):
        return
    # A linear loss passes, since its forward pass stays in the program.
    is_used, results = follow(program.jaxpr, program.jaxpr.invars)
    if not is_used and not any(results):
        _refuse_as_plain(name, "does not use the perturbed parameters that it is given")
    # A penalty on the argument must not hide that the model runs on other weights.
    captured = zip(program.jaxpr.constvars, program.consts, strict=True)
    arrays = {x: value for x, value in captured if np.shape(value) or not is_float(value)}
    is_whole = len(jax.tree.leaves(perturbed)) == len(jax.tree.leaves(floats(params)))
    uses_data = any(follow(program.jaxpr, arrays)[1])
    if is_whole and not uses_data and _hold_model_and_data([*arrays.values()], params):
        _refuse_as_plain(name, "runs its model on parameters that it closes over")
    # If the first gradient is local too, the user reduces the result.
    if axes and axes.unaveraged and not varying_anywhere(grads) - set(axes.params):
        for axis in axes.unaveraged:
            if not is_tracked(axis):
                _check_averaged(program, params, axis, name)
            elif axis not in varying_anywhere(params):
                _check_types(function, program, params, perturbed, axis, name, grads is not None)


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


def follow(
    program: core.Jaxpr, sources: Iterable[core.Var], until: Hashable = None
) -> tuple[bool, list[bool]]:
    """Whether anything is computed from `sources`, and which results are.

    With `until`, the trail ends where the devices of that axis communicate.
    """
    reached, is_used = set(map(id, sources)), False
    for equation in program.eqns:
        if not any(inputs := [id(x) in reached for x in equation.invars]):
            continue
        inner, counts = _inner_programs(equation), (len(inputs), len(equation.outvars))
        if [(len(x.invars), len(x.outvars)) for x in inner] == [counts]:  # As `jit` or `scan` has.
            uses, outputs = follow(inner[0], itertools.compress(inner[0].invars, inputs), until)
        else:
            given, made = equation.invars[0], equation.outvars[0] if counts == (1, 1) else None
            uses = not made or _shape(given) != _shape(made) or given.aval == made.aval  # No cast.
            outputs = [until is None or not _communicates(equation, until)] * counts[1]
        is_used |= uses
        reached.update(map(id, itertools.compress(equation.outvars, outputs)))
    return is_used, [id(x) in reached for x in program.outvars]


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value.aval, "shape", ())


def _inner_programs(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    values = (x for v in equation.params.values() for x in (v if isinstance(v, tuple) else (v,)))
    programs = (x for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
    return [x.jaxpr if isinstance(x, core.ClosedJaxpr) else x for x in programs]


def _equations(program: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Those that hold no others, however deep they lie."""
    for equation in program.eqns:
        inner = _inner_programs(equation)
        yield from itertools.chain(*map(_equations, inner)) if inner else [equation]


def dtypes_in(function: Callable[[Tree], Any], argument: Tree) -> set[str]:
    """The names of the dtypes of all the values that `function` computes."""
    steps = _equations(jax.make_jaxpr(function)(argument).jaxpr)
    return {str(getattr(x.aval, "dtype", None)) for equation in steps for x in equation.outvars}


def _hold_model_and_data(arrays: list[Any], params: Tree) -> bool:
    """Whether some are parameters, or a whole model of those shapes, and some are not."""
    own = set(map(id, jax.tree.leaves(params)))
    shapes = [w.shape for w in jax.tree.leaves(floats(params)) if w.ndim]
    if len(set(shapes)) > 1 and not Counter(shapes) - Counter(map(np.shape, arrays)):
        return len(arrays) > len(shapes)
    return {id(x) in own for x in arrays} == {True, False}


def _refuse_as_plain(name: str, fault: str) -> None:
    raise SetupError(
        f"`{name}` {fault}, so this step is not SAM: it is plain SGD, or no update at all. Compute"
        " from the argument, as in `lambda p: loss(p, batch)`, and not from a `params`,"
        " `state.params` or `model` outside the function. If there is a `mask`, it must select a"
        " leaf that the loss uses."
    )


def _communicates(equation: core.JaxprEqn, axis: Hashable) -> bool:
    has_axis = any(getattr(effect, "name", None) == axis for effect in equation.effects)
    return has_axis and bool(equation.invars)


def _check_averaged(program: core.ClosedJaxpr, params: Tree, axis: Hashable, name: str) -> None:
    """Where no types say what is a shard's own, as under `pmap`, any captured array may be."""
    captured = zip(program.jaxpr.constvars, program.consts, strict=True)
    data = [x for x, value in captured if is_traced(value) and np.shape(value)]
    trails = [program.jaxpr.invars, data]
    if any(_communicates(x, axis) for x in _equations(program.jaxpr)):
        # After an average there may well be weight decay, and a mask.
        shapes = set(map(np.shape, jax.tree.leaves(params)))
        trails[1] = [x for x in data if _shape(x) not in shapes]
    else:
        del trails[0]
    if all(any(follow(program.jaxpr, sources, axis)[1]) for sources in trails):
        # Older JAX lists no `pmap` axes, so this may be an ensemble's. A `jit` between hides that.
        is_of_vmap: list[bool] = []
        on_vmap((jax.lax.axis_index(axis),), is_of_vmap.append)
        if not any(is_of_vmap):
            _refuse_as_unaveraged(name, _LOCAL, axis)


def _check_types(
    function: Gradient,
    program: core.ClosedJaxpr,
    params: Tree,
    perturbed: Tree,
    axis: Hashable,
    name: str,
    is_first_shared: bool,
) -> None:
    """Under `shard_map`, JAX itself sums the gradient of shared weights, and not of local ones."""
    if is_first_shared and any(axis in varying_axes(x) for x in program.out_avals):
        _refuse_as_unaveraged(name, _LOCAL, axis)
    if not (local := _program(function, as_local(params, (axis,)), perturbed)):
        return
    every, own = (
        [x for x in _equations(each.jaxpr) if _communicates(x, axis)] for each in (program, local)
    )
    if own:  # A scalar is the loss.
        is_averaged = any(not _shape(x) for equation in own for x in equation.outvars)
    else:  # The sum may be divided by hand.
        shapes = set(map(np.shape, jax.tree.leaves(params)))
        last = (x.invars[-1] for x in program.jaxpr.eqns if shapes & set(map(_shape, x.invars[:1])))
        is_averaged = any(np.array_equal(getattr(n, "val", 0), axis_size(axis)) for n in last)
    if len(every) > len(own) and not is_averaged:
        _refuse_as_unaveraged(name, _SUMMED, axis)


_LOCAL = "is each shard's own gradient, so the shards' weights will drift apart"
_SUMMED = "is summed over the n shards by JAX, not averaged, so the update is n times too large"


def _refuse_as_unaveraged(name: str, fault: str, axis: Hashable) -> None:
    raise SetupError(
        f"The second gradient, from `{name}`, {fault}. It replaces `grads`, so averaging `grads`"
        f" is not enough. Give the method `axis_name={axis!r}` (your map's name for the axis) and"
        " pass it local gradients, or average inside `grad_fn` as you do for `grads`. If the shards"
        " are separate models, or you reduce the result yourself, say so with `axis_name=()`."
    )


def share_of_work(part: Gradient, whole: Gradient, params: Tree) -> float:
    """The products in one gradient function as a share of another's; 1 if that is unknown."""
    programs = (_program(function, params, floats(params)) for function in (part, whole))
    some, every = (program and _products(program.jaxpr) for program in programs)
    return some / every if some and every else 1.0


def _products(program: core.Jaxpr) -> int:
    """Of matrices and convolutions, which are known by their argument `dimension_numbers`."""
    total = 0
    for equation in program.eqns:
        numbers: Any = equation.params.get("dimension_numbers")
        shapes = [_shape(x) for x in (*equation.invars, *equation.outvars)]
        if inner := _inner_programs(equation):
            total += max(map(_products, inner)) * equation.params.get("length", 1)
        elif hasattr(numbers, "rhs_spec"):
            total += math.prod(shapes[1] + shapes[2]) // shapes[1][numbers.rhs_spec[0]]
        elif type(numbers) is tuple and len(shapes) == 3:  # A sparse matrix is several operands.
            total += math.prod([*(shapes[0][axis] for axis in numbers[0][0]), *shapes[2]])
    return total
