"""A penalty on the gradient's norm: a dial between the base optimiser and SAM."""

from typing import Unpack

import optax

from sam_optax import frame


@frame.takes_options
def gradient_norm_penalty(
    rho: frame.Radius = 0.05,
    *,
    alpha: frame.ScalarOrSchedule = 0.8,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """The gradient of `L(w) + alpha·rho·‖∇L(w)‖`, by a finite difference.

    `u = (1−alpha)·g + alpha·g_s`. Two gradients a step; no parameter-sized state.

    Source: Zhao et al., "Penalizing Gradient Norm for Efficiently Improving Generalization in Deep
    Learning", ICML 2022. This follows the authors' code (zhaoyang-0204/gnp), where `rho` is `r`.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        alpha: The weight of `g_s`, or a schedule. 1 is `sam`, and 0 the base optimiser.
        ascent: The direction of `ε̂`, as in `perturbation`; by default `g/‖g‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.gradient_norm_penalty(rho=0.5, alpha=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # 1 minus a slope between those at w and at w + 0.5
        -1.5
    """
    frame.check_schedulable("alpha", alpha, 0.8)

    def combine(g: frame.Tree, g_s: frame.Tree, memory: dict, step: frame.Step) -> tuple:
        weight = step.value("alpha", alpha)
        return frame.add_scaled(frame.scale(1 - weight, g), weight, g_s), memory

    return frame.method(combine, rho, ascent=ascent, keeps_nan=True, **options)
