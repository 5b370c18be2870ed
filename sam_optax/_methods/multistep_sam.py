"""SAM with several steps of ascent."""

from typing import Unpack

import optax

from sam_optax import frame
from sam_optax._ascents.projected import projected_ascent
from sam_optax._methods.sam import sam


@frame.takes_options
def multistep_sam(
    rho: frame.Radius = 0.05,
    *,
    steps: int = 3,
    step_size: frame.Scalar = 1.0,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """SAM with a better inner maximisation: `sam` with `projected_ascent`.

    From `ε = 0`, `steps` times: `ε ← Π(ε + step_size·ρ·g(ε)/‖g(ε)‖)`, with `g(ε) = ∇L(w + ε)` and
    `Π` the projection on `‖ε‖ ≤ ρ`. `steps + 1` gradients a step; no parameter-sized state.

    Source: the training script of tml-epfl/understanding-sam (see `usam`), whose step is also `rho`
    by default. Kim et al., "Exploring the Effect of Multi-step Ascent in Sharpness-Aware
    Minimization", 2023, find that more steps rarely improve generalisation.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        steps: How many steps of ascent. With the default `step_size`, 1 is `sam`.
        step_size: The length of a step as a fraction of `rho`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.multistep_sam(rho=0.5, steps=2), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # 1 minus the slope at w + 0.5
        -2.0
    """
    return sam(rho, ascent=projected_ascent(steps, step_size=step_size), **options)
