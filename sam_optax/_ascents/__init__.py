"""Ascents, which map a gradient to a direction up the loss.

This file makes a built-in one an Optax transformation, and lets a method reuse its norm.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.arguments import check_transformation
from sam_optax._guards.named_axes import resolve_param_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import keep_if, widen
from sam_optax._numerics.mesh_axes import Axes, AxisName
from sam_optax._numerics.norms import norm
from sam_optax._params.views import floats, merge, select


class Climb(NamedTuple):
    """An ascent's result.

    `size` is a scalar that is finite only if the gradient is. Most ascents have one at hand, which
    saves the method a pass over the gradient.
    """

    direction: Tree
    size: jax.Array
    state: optax.OptState = optax.EmptyState()


# (g, state, w, param_axes, **extra_args) → Climb, on widened views. `w` may be None.
ClimbFn = Callable[..., Climb]


@dataclasses.dataclass(frozen=True)
class _Update:
    climb: ClimbFn

    def __call__(
        self,
        updates: Tree,
        state: optax.OptState,
        params: Tree = None,
        *,
        param_axes: AxisName = None,
        **extra_args: Any,
    ) -> tuple[Tree, optax.OptState]:
        g = widen(floats(updates))
        if not jax.tree.leaves(g):
            return updates, state
        w = None if params is None else widen(select(params, g))
        climb = self.climb(g, state, w, resolve_param_axes(param_axes, w), **extra_args)
        if jax.tree.leaves(state):
            state = keep_if(jnp.isfinite(climb.size), climb.state, state)
        return merge(climb.direction, updates), state


def as_ascent(
    climb: ClimbFn, init: Callable[[Tree], optax.OptState] = optax.init_empty_state
) -> optax.GradientTransformationExtraArgs:
    return optax.GradientTransformationExtraArgs(init, _Update(climb))


def climb_of(ascent: optax.GradientTransformation) -> ClimbFn:
    """The `ClimbFn` of any transformation. One of the user's costs a norm more."""
    check_transformation("ascent", ascent, "sam_optax.dual_norm_ascent()")
    if isinstance(ascent.update, _Update):
        return ascent.update.climb
    update = optax.with_extra_args_support(ascent).update

    def climb(g: Tree, state: optax.OptState, w: Tree, axes: Axes, **extra_args: Any) -> Climb:
        direction, state = update(g, state, w, param_axes=axes, **extra_args)
        return Climb(direction, norm(g, axes), state)

    return climb
