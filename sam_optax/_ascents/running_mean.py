"""VaSSO's and Friendly-SAM's ascents, which keep a running mean of the gradient."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb, as_ascent, climb_of
from sam_optax._ascents.dual_norm import dual_norm_ascent
from sam_optax._guards.arguments import Scalar, check_decay, check_number
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import add_scaled, scalar_dtype, scale, widen
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._params.views import floats, select
from sam_optax._state import RunningMeanState


def smoothed_ascent(
    theta: Scalar = 0.9, *, ascent: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """VaSSO's ascent: along a running mean of the gradient, which varies less between batches.

    `d ← (1−theta)·d + theta·g`, starting at the first `g`; then `ascent(d)`. No gradient; one
    parameter-sized tree of state. See `vasso` for the source.

    Args:
        theta: The weight of the newest gradient, above 0 and at most 1. 1 is no smoothing.
        ascent: What is applied to `d`; by default `dual_norm_ascent()`.

    Returns:
        A transformation from `g` to `ε̂/ρ`.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> ascent = sam_optax.smoothed_ascent(theta=0.5)
        >>> g = jnp.array([1.0, 0.0])
        >>> _, state = ascent.update(g, ascent.init(g))
        >>> direction, state = ascent.update(jnp.array([0.0, 1.0]), state)
        >>> [round(x, 2) for x in direction.tolist()]
        [0.71, 0.71]
    """
    check_number("theta", theta, 0.9, "a number above 0 and at most 1", lambda x: 0 < x <= 1)
    return after_running_mean(1 - theta, lambda g, before, after: after, ascent)


def friendly_ascent(
    sigma: Scalar = 1.0, decay: Scalar = 0.9, *, ascent: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """Friendly-SAM's ascent: along what is particular to this batch in the gradient.

    `ascent(g − sigma·m)`, then `m ← decay·m + (1−decay)·g`. The first step is `ascent(g)`, and sets
    `m = g`. No gradient; one parameter-sized tree of state. See `friendly_sam` for the source.

    Args:
        sigma: How much of the running mean is taken away. 0 takes none.
        decay: The weight of the past in the running mean.
        ascent: What is applied to the difference; by default `dual_norm_ascent()`.

    Returns:
        A transformation from `g` to `ε̂/ρ`.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> ascent = sam_optax.friendly_ascent()
        >>> g = jnp.array([1.0, 0.0])
        >>> _, state = ascent.update(g, ascent.init(g))
        >>> direction, state = ascent.update(jnp.array([0.0, 1.0]), state)
        >>> [round(x, 2) for x in direction.tolist()]
        [-0.71, 0.71]
    """
    check_number("sigma", sigma, 1.0)
    check_decay("decay", decay)
    return after_running_mean(decay, lambda g, before, _: add_scaled(g, -sigma, before), ascent)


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
