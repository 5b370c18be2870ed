"""`through=`: the second gradient is that of the loss at a function of the perturbed weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from sam_optax._guards.arguments import as_view
from sam_optax._guards.compress import check_gradient_flows, check_same_kind
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import cast_like, conjugate
from sam_optax._numerics.mesh_axes import Axes, as_local
from sam_optax._params.views import floats, merge, select
from sam_optax.frame._gradients import Base, Gradients
from sam_optax.frame._step import Step


def passing_through(
    through: Callable[[Tree, Step], Tree],
    tried: set[str],
    functions: Gradients,
    trained: Tree,
    batch_axes: Axes,
) -> Gradients:
    """`through` gets the whole model, and is differentiated in the leaves that `trained` has.

    `tried` keeps the shapes at which its gradient has been tried, so that an eager loop tries once.
    """
    base = functions.base or Base(lambda p: p, lambda p: (p, None), lambda p, _: functions.whole(p))

    def second(moved: Tree, step: Step) -> tuple[Tree, Any]:
        view = select(moved, floats(trained))

        def on_model(params: Tree) -> tuple[Tree, Tree]:
            whole = base.join(params)
            result = through(jax.tree.map(lambda w: w, whole), step)  # It may change its argument.
            check_same_kind(result, whole)
            return base.split(result)

        def apply(view: Tree) -> tuple[Tree, Tree]:
            result, rest = on_model(merge(view, moved))
            return as_local(select(result, view), batch_axes), (floats(result), rest)

        changed, pullback, (everything, rest) = jax.vjp(apply, view, has_aux=True)
        shapes = str([w.shape for w in jax.tree.leaves(view)])
        if shapes not in tried and not getattr(through, "passes_gradient", False):
            check_gradient_flows(lambda params: on_model(params)[0], moved, view)
            tried.add(shapes)
        grads, aux = base.gradient(merge(changed, merge(everything, moved)), rest)
        grads = as_view(grads, view, f"The result of `{functions.name}`")
        return conjugate(pullback(conjugate(cast_like(grads, changed)))[0]), aux

    if not jax.tree.leaves(floats(trained)):
        return functions
    # The second pass is of another model, so its loss and statistics are not the ones to keep.
    return dataclasses.replace(functions, second=second, aux_is_from_w=True)
