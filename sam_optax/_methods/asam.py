"""ASAM: SAM in a ball that scales with the weights."""

from typing import Unpack

import optax

from sam_optax import frame
from sam_optax._ascents.adaptive import adaptive_ascent
from sam_optax._methods.sam import sam


@frame.takes_options
def asam(
    rho: frame.Radius = 0.5,
    *,
    eta: frame.Scalar = 0.01,
    stacked: frame.Mask = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """Adaptive SAM, whose ball scales with the weights: `sam` with `adaptive_ascent`.

    `ε̂ = ρ·T²g/‖T·g‖`, with `T = |w| + eta` on weights and 1 on biases. Weights are matrices and
    normalisation scales; `adaptive_ascent` says how they are found, and lets you choose others. Two
    gradients a step; no parameter-sized state.

    Source: Kwon et al., "ASAM: Adaptive Sharpness-Aware Minimization for Scale-Invariant Learning
    of Deep Neural Networks", ICML 2021. This follows the authors' code (SamsungLabs/ASAM), which
    adapts normalisation scales but no bias. davda54/sam adapts biases too and has no `eta`, so its
    radii are not these.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        eta: Keeps weights near zero perturbable.
        stacked: The leaves whose first axis counts layers, as after `nn.scan` or `nnx.vmap`, given
            like a `mask`. The result is that of the same layers kept apart.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.asam(rho=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # 1 minus the slope at w + 0.5
        -2.0
    """
    return sam(rho, ascent=adaptive_ascent(eta=eta, stacked=stacked), **options)
