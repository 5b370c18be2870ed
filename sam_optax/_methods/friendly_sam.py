"""Friendly-SAM: SAM that climbs along the batch's noise."""

from typing import Unpack

import optax

from sam_optax import frame
from sam_optax._ascents.running_mean import friendly_ascent
from sam_optax._methods.sam import sam


@frame.takes_options
def friendly_sam(
    rho: frame.Radius = 0.05,
    *,
    sigma: frame.Scalar = 1.0,
    decay: frame.Scalar = 0.9,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """Friendly SAM, which ascends along the batch's noise: `sam` with `friendly_ascent`.

    `ε̂ = ρ·d/‖d‖` with `d = g − sigma·m`; then `m ← decay·m + (1−decay)·g`. Two gradients a step;
    one parameter-sized tree of state.

    Source: Li et al., "Friendly Sharpness-Aware Minimization", CVPR 2024. This follows the authors'
    code (nblt/F-SAM), whose first step is SAM's and sets `m = g`. Accounts of the paper update `m`
    before subtracting it, which gives the same direction at `sigma=1` only.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        sigma: How much of the running mean is taken away. 0 takes none.
        decay: The weight of the past in the running mean.
        ascent: What is applied to `d`; by default `d/‖d‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.friendly_sam(rho=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # the first step is SAM's
        -2.0
    """
    return sam(rho, ascent=friendly_ascent(sigma, decay, ascent=ascent), **options)
