"""GSAM: SAM that also narrows the surrogate gap."""

from typing import Unpack

import optax

from sam_optax import frame


@frame.takes_options
def gsam(
    rho: frame.Radius = 0.05,
    *,
    alpha: frame.ScalarOrSchedule = 0.4,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """Surrogate-gap SAM, which also narrows the gap between `L(w + ε̂)` and `L(w)`.

    `u = g_s − alpha·(g − (⟨g,g_s⟩/‖g_s‖²)·g_s)`. Two gradients a step; no parameter-sized state.

    Source: Zhuang et al., "Surrogate Gap Minimization Improves Sharpness-Aware Training", ICLR
    2022. The authors' code (juntang-zhuang/GSAM) lowers `rho` in step with the learning rate, for
    which pass a schedule. It also projects on each device and then averages, whereas with
    `axis_name` this averages first, like every method here. For their order, pass `axis_name=()`
    and average `u` yourself.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        alpha: The weight of the gap's term, or a schedule. 0 is `sam`.
        ascent: The direction of `ε̂`, as in `perturbation`; by default `g/‖g‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.gsam(rho=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # in one dimension, GSAM is SAM
        -2.0
    """
    frame.check_schedulable("alpha", alpha, 0.4)

    def combine(g: frame.Tree, g_s: frame.Tree, memory: dict, step: frame.Step) -> tuple:
        across, _ = step.orthogonal_part(g, g_s)
        return frame.add_scaled(g_s, -step.value("alpha", alpha), across), memory

    return frame.method(combine, rho, ascent=ascent, keeps_nan=True, **options)
