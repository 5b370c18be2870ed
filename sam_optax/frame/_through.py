"""`through=`: the second gradient is that of the loss at a function of the perturbed weights."""

from collections.abc import Callable

import jax

from sam_optax._guards.compress import check_gradient_flows, check_same_kind
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import conjugate
from sam_optax._numerics.dtypes import cast_like
from sam_optax._numerics.mesh_axes import Axes, as_local
from sam_optax._params.views import floats, merge, select
from sam_optax.frame._frozen import Frozen


def pass_through(
    function: Callable[[Tree], Tree], moved: Tree, frozen: Frozen, batch_axes: Axes
) -> tuple[Tree, Callable[[Tree], Tree]]:
    """The whole tree after `function`, and how a gradient there becomes one at `moved`."""
    view = as_local(floats(moved), batch_axes)

    def apply(view: Tree) -> tuple[Tree, Tree]:
        whole = frozen.whole(merge(view, moved))
        result = function(jax.tree.map(lambda w: w, whole))  # It may change its argument.
        check_same_kind(result, whole)
        return as_local(select(result, view), batch_axes), floats(result)

    check_gradient_flows(lambda view: apply(view)[0], view)
    trained, pullback, everything = jax.vjp(apply, view, has_aux=True)

    def pull_back(g: Tree) -> Tree:
        return conjugate(pullback(conjugate(cast_like(g, trained)))[0])

    return merge(trained, merge(everything, frozen.whole(moved))), pull_back
