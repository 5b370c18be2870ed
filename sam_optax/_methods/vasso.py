"""VaSSO: SAM that climbs along a running mean of the gradient."""

from typing import Unpack

import optax

from sam_optax import frame
from sam_optax._ascents.running_mean import smoothed_ascent
from sam_optax._methods.sam import sam


@frame.takes_options
def vasso(
    rho: frame.Radius = 0.05,
    *,
    theta: frame.Scalar = 0.9,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """Variance-suppressed SAM: `sam` with `smoothed_ascent`.

    `d ← (1−theta)·d + theta·g`, and `ε̂ = ρ·d/‖d‖`. Two gradients a step; one parameter-sized tree
    of state.

    Source: Li and Giannakis, "Enhancing Sharpness-Aware Optimization Through Variance Suppression",
    NeurIPS 2023. This follows the authors' code (BingcongLi/VaSSO), where `d` starts at the first
    gradient, not at zero.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        theta: The weight of the newest gradient, above 0 and at most 1. 1 is no smoothing.
        ascent: What is applied to `d`; by default `d/‖d‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.vasso(rho=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # the first step is SAM's
        -2.0
    """
    return sam(rho, ascent=smoothed_ascent(theta, ascent=ascent), **options)
