"""The running mean of the gradient that VaSSO's and Friendly-SAM's ascents keep."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from sam_optax._ascents.dual_norm import dual_norm_ascent
from sam_optax._ascents.protocol import Climb, as_ascent, climb_of
from sam_optax._guards.arguments import Scalar
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import add_scaled, scale
from sam_optax._numerics.dtypes import scalar_dtype, widen
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._params.views import floats, select
from sam_optax._state import RunningMeanState


def after_running_mean(
    decay: Scalar,
    direction: Callable[[Tree, Tree, Tree], Tree],
    ascent: optax.GradientTransformation | None,
) -> optax.GradientTransformationExtraArgs:
    """`ascent` applied to `direction(g, mean before this step, mean after it)`."""
    inner = dual_norm_ascent() if ascent is None else ascent
    inner_climb = climb_of(inner)

    def init(params: Tree) -> optax.OptState:
        mean = optax.tree.zeros_like(widen(floats(params)))
        return RunningMeanState(mean, jnp.array(False)), inner.init(params)

    def climb(g: Tree, state: optax.OptState, w: Tree, axes: Axes, **extra_args: Any) -> Climb:
        (before, started), inner_state = state
        g = widen(select(g, before))
        # The mean starts at the first gradient; until then it holds zeros.
        share = jnp.where(started, jnp.asarray(1 - decay, scalar_dtype(g)), 1)
        after = add_scaled(scale(decay, before), share, g)
        # Both directions hold a multiple of g, so their size also tells whether g is finite.
        result = inner_climb(direction(g, before, after), inner_state, w, axes, **extra_args)
        return result._replace(state=(RunningMeanState(after, jnp.array(True)), result.state))

    return as_ascent(climb, init)
