"""From the arguments of `update` to the core's `Inputs`, checked."""

from typing import Any

from sam_optax._guards.inspection import inspect
from sam_optax._guards.named_axes import NamedAxes
from sam_optax._guards.shapes import check_gradient
from sam_optax._numerics import Tree
from sam_optax._params.views import floats, select
from sam_optax.frame._gradient_functions import GradientFunctions
from sam_optax.frame._step import Step
from sam_optax.frame._update import Inputs


def inputs_of(
    grads: Tree,
    params: Tree,
    functions: GradientFunctions,
    needs_g: bool,
    axes: NamedAxes,
    perturbed: Tree,
) -> Inputs:
    """`grads` is `None` if the method is to take the gradient at `params` itself.

    Unless `perturbed` is `None`, the functions are inspected for their use of that view's leaves.
    """
    view, of_whole = floats(params), f"The result of `{functions.name}`"

    def checked(what: str, gradient: Tree, aux: Any) -> tuple[Tree, Any]:
        check_gradient(gradient, view, what)
        return select(gradient, view), aux

    def whole(point: Tree) -> tuple[Tree, Any]:
        return checked(of_whole, *functions.whole(point))

    def cheap(point: Tree) -> tuple[Tree, Any]:
        assert functions.cheap is not None
        return checked("The result of `ascent_grad_fn`", *functions.cheap(point))

    inspect(lambda point: whole(point)[0], functions.name, params, perturbed, axes, grads)
    if functions.cheap and functions.name != "loss_fn":  # A step makes both from one loss.
        inspect(lambda point: cheap(point)[0], "ascent_grad_fn", params, perturbed)

    # Taken here if every branch needs it, so that it is compiled once and outside them.
    first: Any = None
    if grads is not None:
        first = checked("`grads`", grads, None)
    elif needs_g or not functions.cheap:
        first = whole(params)

    def at_perturbed(point: Tree, step: Step) -> tuple[Tree, Any]:
        g_s, aux = checked(of_whole, *functions.second(point, step))
        return g_s, first[1] if first and functions.aux_is_from_w else aux

    return Inputs(
        w=params,
        at_w=lambda: first or whole(params),
        at_perturbed=at_perturbed,
        for_ascent=cheap if functions.cheap else whole,
        is_cheap=functions.cheap is not None,
        u_like=view if grads is None else first[0],
        batch_axes=axes.batch,
        param_axes=axes.params,
        ascent_axes=axes.batch + (axes.unaveraged if functions.cheap else ()),
    )
