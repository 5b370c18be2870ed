"""An ascent on the leaves that a mask selects: for the methods and every other user of one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.dual_norm import dual_norm_ascent
from sam_optax._ascents.protocol import Climb, climb_of
from sam_optax._guards.categories import SetupError
from sam_optax._guards.known_states import method_states
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import flag_unless
from sam_optax._numerics.dtypes import widen
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._numerics.norms import norm
from sam_optax._params.masks import Mask, apply_mask
from sam_optax._params.views import floats, moved_to, others, select

GradFn = Callable[[Tree], Tree]


def perturbed_leaves(mask: Mask, params: Tree) -> Tree:
    """The view of the leaves that `mask` selects."""
    view = floats(params)
    selected = view if mask is None else apply_mask(mask, view, params)
    if jax.tree.leaves(view) and not jax.tree.leaves(selected):
        raise SetupError(
            "`mask` selects no floating-point leaf, so nothing is perturbed and this is not SAM."
            " It must be True on the leaves to perturb; leave it out to perturb them all."
        )
    return selected


class MaskedAscent:
    """`ascent`, by default `g/‖g‖`, for whole trees of gradients and parameters."""

    def __init__(self, ascent: optax.GradientTransformation | None, mask: Mask) -> None:
        self._ascent, self._mask = dual_norm_ascent() if ascent is None else ascent, mask
        self._climb = climb_of(self._ascent)

    def init(self, params: Tree) -> optax.OptState:
        state = self._ascent.init(widen(perturbed_leaves(self._mask, params)))
        if jax.tree.leaves(state) and method_states(state):
            raise ValueError(
                "`ascent` holds a method or a perturbation, which has a radius of its own. Pass"
                " just a direction, such as `ascent=sam_optax.adaptive_ascent()`."
            )
        return state

    def climb(
        self,
        grads: Tree,
        state: optax.OptState,
        params: Tree,
        param_axes: Axes,
        radius: Any,
        grad_fn: GradFn | None,
    ) -> Climb:
        """The direction is a view of the perturbed leaves. The size speaks for all of `grads`."""
        whole = grads if params is None else params
        w = widen(perturbed_leaves(self._mask, whole))
        climb = Climb(w, jnp.zeros((), jnp.float32), state)
        if jax.tree.leaves(w):
            climb = self._climb(
                widen(select(grads, w)),
                state,
                None if params is None else w,
                param_axes,
                rho=radius,
                grad_fn=grad_fn and (lambda moved: select(grad_fn(moved_to(moved, whole)), w)),
            )
        if self._mask is None:
            return climb
        rest = norm(others(select(grads, floats(whole)), w), param_axes)
        return climb._replace(size=flag_unless(jnp.isfinite(rest), climb.size))
