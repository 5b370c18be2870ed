"""SAM's own ascent, the steepest one in a p-norm, and USAM's, which is not normalised."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb, as_ascent
from sam_optax._guards.arguments import Scalar, check_number
from sam_optax._numerics import Tree, is_always
from sam_optax._numerics.arithmetic import divide, flush_subnormal, nonzero, scalar_dtype
from sam_optax._numerics.mesh_axes import Axes
from sam_optax._numerics.norms import largest, norm, total


def dual_norm_ascent(p: Scalar = 2.0) -> optax.GradientTransformationExtraArgs:
    """The steepest ascent in the p-norm, as SAM defines it.

    `sign(g)·|g|^(q−1) / (‖g‖_q^q)^(1/p)` with `1/p + 1/q = 1`, over the whole tree. Its p-norm is 1
    and its inner product with `g` is `‖g‖_q`; it is zero for `g = 0`. No gradient, no state.

    Args:
        p: From 1 to `math.inf`. 2 gives `g/‖g‖` and ∞ gives `sign(g)`; 1 puts everything on the
            largest `|g|`, shared equally among ties.

    Returns:
        A transformation from `g` to `ε̂/ρ`.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> ascent = sam_optax.dual_norm_ascent()
        >>> g = jnp.array([3.0, 4.0])
        >>> direction, state = ascent.update(g, ascent.init(g))
        >>> [round(x, 2) for x in direction.tolist()]
        [0.6, 0.8]
    """
    check_p(p)

    def climb(g: Tree, state: optax.OptState, w: Tree, axes: Axes, **_: Any) -> Climb:
        return steepest(g, p, axes)

    return as_ascent(climb)


def check_p(p: Scalar) -> None:
    check_number("p", p, 2.0, "a number from 1 to `math.inf`", lambda x: x >= 1)


def steepest(g: Tree, p: Scalar, param_axes: Axes) -> Climb:
    """The direction of unit p-norm whose inner product with `g` is largest."""
    size = norm(g, param_axes)
    if is_always(p, 2):
        return Climb(divide(g, size), size)
    g = jax.tree.map(flush_subnormal, g)
    if is_always(p, math.inf):
        return Climb(jax.tree.map(jnp.sign, g), size)
    return Climb(_for_any_p(g, p, param_axes), size)


def _for_any_p(g: Tree, p: Scalar, param_axes: Axes) -> Tree:
    p = jnp.asarray(p, scalar_dtype(g))
    exponent = 1 / nonzero(p - 1)  # q − 1, which is zero at p = ∞; p = 1 is handled apart
    magnitudes = jax.tree.map(jnp.abs, g)
    peak = largest(magnitudes, param_axes)

    def weight(magnitude: jax.Array) -> jax.Array:
        """(|g| / max|g|)^(q−1), which is at most 1 and so cannot overflow."""
        # Through logarithms, since for large p a ratio that underflows still has weight.
        ratio = magnitude / nonzero(peak)
        log_ratio = jnp.where(
            ratio > 0, jnp.log(nonzero(ratio)), jnp.log(nonzero(magnitude)) - jnp.log(nonzero(peak))
        )
        smooth = jnp.exp(exponent * log_ratio)
        return jnp.where(magnitude == 0, 0, jnp.where(p == 1, magnitude == peak, smooth))

    weights = jax.tree.map(weight, magnitudes)
    powers = jax.tree.map(
        lambda a, m: jnp.where(p == 1, a, a * (m / nonzero(peak))), weights, magnitudes
    )
    length = nonzero(total(powers, param_axes)) ** (1 / p)
    return jax.tree.map(lambda x, a: jnp.sign(x) * (a / length), g, weights)


def unnormalized_ascent() -> optax.GradientTransformationExtraArgs:
    """USAM's ascent: the gradient itself, so that `ε̂ = ρ·g`.

    `rho` is then a step size, not a radius, and the result changes with the scale of the loss. No
    gradient, no state. See `usam` for the source.

    Returns:
        A transformation from `g` to `ε̂/ρ`.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> ascent = sam_optax.unnormalized_ascent()
        >>> g = jnp.array([3.0, 4.0])
        >>> direction, state = ascent.update(g, ascent.init(g))
        >>> [round(x, 2) for x in direction.tolist()]
        [3.0, 4.0]
    """

    def climb(g: Tree, state: optax.OptState, w: Tree, axes: Axes, **_: Any) -> Climb:
        return Climb(g, norm(g, axes))

    return as_ascent(climb)
