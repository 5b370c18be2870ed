"""One look at the traced program of a gradient function, and what that can tell."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from sam_optax._guards import local_gradient
from sam_optax._guards.categories import SetupError
from sam_optax._guards.jaxprs import LAYER, reached, work
from sam_optax._guards.named_axes import NamedAxes
from sam_optax._numerics import Tree
from sam_optax._numerics.mesh_axes import varying_anywhere
from sam_optax._params.views import floats, merge, others, select


def _program(function: Callable, params: Tree, inputs: Tree) -> core.ClosedJaxpr | None:
    """A gradient function's, in the leaves that the view `inputs` has; `None` if it has none."""
    view = select(params, inputs)
    # What NumPy raises on a traced array, and NNX on a module from outside the trace. If the fault
    # lies elsewhere, the real call raises it again.
    of_nnx = getattr(sys.modules.get("flax.errors"), "TraceContextError", ValueError)
    try:
        return jax.make_jaxpr(lambda x: floats(function(merge(x, params))))(view)
    except (TypeError, IndexError, ValueError, of_nnx):
        return None


def inspect(
    function: Callable[[Tree], Tree],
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
    uses = reached(program.jaxpr, program.jaxpr.invars)
    if not uses:
        _refuse(name, "does not use the perturbed parameters that it is given")
    # A penalty on the argument must not hide that the model runs on other weights.
    is_whole = not jax.tree.leaves(others(floats(params), perturbed))
    if is_whole and LAYER not in uses and LAYER in reached(program.jaxpr, _copies(program, params)):
        _refuse(name, "runs its layers on parameters that it closes over")
    # If the first gradient is local too, the user reduces the result.
    if axes and axes.unaveraged and not varying_anywhere(grads) - set(axes.params):
        if grads is not None:
            local_gradient.check_second_is_shared((grads, floats(params)), program, name)
        for axis in axes.unaveraged:
            local_gradient.check_averaged(program, axis, name)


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


def share_of_work(part: Callable, whole: Callable, params: Tree) -> float:
    """The arithmetic of one gradient function, as a share of another's; 1 if that is unknown."""
    programs: Any = [
        _program(lambda p, f=f: f(p)[0], params, floats(params)) for f in (part, whole)
    ]
    return work(programs[0].jaxpr) / work(programs[1].jaxpr) if all(programs) else 1.0
