"""USAM: SAM with no normalisation."""

from typing import Unpack

import optax

from sam_optax import frame
from sam_optax._ascents.dual_norm import unnormalized_ascent
from sam_optax._methods.sam import sam


@frame.takes_options
def usam(
    rho: frame.Radius = 0.05,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """Unnormalised SAM: `sam` with `unnormalized_ascent`.

    `ε̂ = ρ·g`. Two gradients a step; no parameter-sized state.

    Source: Andriushchenko and Flammarion, "Towards Understanding Sharpness-Aware Minimization",
    ICML 2022. This follows the `SAM` class of the authors' code (tml-epfl/understanding-sam); their
    training script also projects `ε̂` on the ball of radius `rho`, which this does not.

    Args:
        rho: The step size of the ascent, a schedule, `"auto"` or `"held_out"`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.usam(rho=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # 1 minus the slope at w + 0.5·2
        -3.0
    """
    return sam(rho, ascent=unnormalized_ascent(), **options)
