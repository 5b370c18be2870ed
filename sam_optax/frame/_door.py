"""The `update` of every method: it checks what comes in, and applies the options that all share.

Behind it, a method sees only the weights that train, and gradients in one form.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from sam_optax._guards import SetupError
from sam_optax._guards.arguments import as_view, require_params
from sam_optax._guards.named_axes import NamedAxes, check_local, find_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.mesh_axes import AxisName, as_local
from sam_optax._params.views import (
    Mask,
    apply_mask,
    floats,
    others,
    trained_weights,
    with_values,
    without_empty_variables,
    zeros_like,
)
from sam_optax.frame._gradients import Gradients, as_gradients, no_function, passing_through
from sam_optax.frame._step import Step


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """What a method was built with. `run` is one update behind the door."""

    run: Callable[[Tree, Any, Tree, Gradients, NamedAxes, dict[str, Any]], tuple[Tree, Any]]
    rho: Any
    mask: Mask = None
    frozen: Mask = None
    axis_name: AxisName = None
    through: Callable[[Tree, Step], Tree] | None = None
    period: Any = 1
    start_step: Any = 0
    wraps_optimizer: bool = False
    name: str = "method"
    __name__ = "update"  # For tools that expect a function.

    def __call__(
        self, updates: Tree, state: Any, params: Tree = None, **keywords: Any
    ) -> tuple[Tree, Any]:
        require_params(params, "A SAM method")
        gradients = as_gradients(keywords)
        reply = gradients.reply
        reply.method, reply.received = self, updates
        if gradients.is_rehearsal and not self.wraps_optimizer:
            return updates, state
        if (
            gradients.whole is no_function
            and not self.wraps_optimizer
            and gradients.refresh is not False
        ):
            no_function(params)  # Now, and not only at `start_step`.

        w = params if self.wraps_optimizer else trained_weights(params)
        frozen = None if self.frozen is None else Frozen(self.frozen, w)
        if frozen:
            w, reply.frozen = frozen.trained, frozen.leaves
        axes = find_axes(self.axis_name, gradients.axis_name, gradients.param_axes, w)

        def whole_model(w: Tree) -> Tree:
            return frozen.put_back(as_local(w, axes.batch)) if frozen else as_local(w, axes.batch)

        def checked(grads: Tree, what: str) -> Tree:
            """A view without the frozen leaves, whose computation `jit` then drops."""
            view = as_view(grads, floats(w), what)
            check_local(floats(others(grads, reply.frozen)), axes.batch, what)
            return view

        if self.through:
            gradients = passing_through(self.through, gradients, w, axes.batch)
        if gradients.is_from_own_loop or frozen or axes.batch:
            gradients = gradients.between(whole_model, checked)
            if self.wraps_optimizer or (updates is not None and gradients.aux_to is None):
                checked(updates, "`grads`")
        if frozen and updates is not None:
            updates = frozen.without(updates)

        u, state = self.run(updates, state, w, gradients, axes, keywords)
        reply.returned = frozen.with_zeros(u) if frozen else u
        return reply.returned, state


class Frozen:
    """`leaves` is a view of the frozen leaves, and `trained` is `params` without them."""

    def __init__(self, mask: Mask, params: Tree) -> None:
        self.leaves = None if mask is None else apply_mask(mask, params, params, "frozen")
        self.trained = self.without(params)
        if jax.tree.leaves(self.leaves) and not jax.tree.leaves(floats(self.trained)):
            raise SetupError(
                "`frozen` selects every floating-point leaf, so nothing is trained. It must be True"
                " on the leaves that stay as they are, and False on the others."
            )

    def without(self, tree: Tree) -> Tree:
        return tree if self.leaves is None else without_empty_variables(others(tree, self.leaves))

    def put_back(self, trained: Tree) -> Tree:
        return with_values(self.leaves, trained)

    def with_zeros(self, updates: Tree) -> Tree:
        """`updates` with a zero for each frozen array, in that array's dtype."""
        return with_values(zeros_like(self.leaves), updates)
