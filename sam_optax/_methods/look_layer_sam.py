"""Look-LayerSAM: LookSAM with a perturbation scaled layer by layer."""

from typing import Any, Unpack

import optax

from sam_optax import frame
from sam_optax._ascents.layerwise import layerwise_ascent
from sam_optax._methods.looksam import looksam


@frame.takes_options
def look_layer_sam(
    rho: frame.Radius,
    *,
    k: int = 5,
    alpha: frame.ScalarOrSchedule | None = None,
    max_ratio: frame.Scalar | None = None,
    g_v_dtype: Any = None,
    stacked: frame.Mask = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """Look-LayerSAM, for very large batches: `looksam` with `layerwise_ascent`.

    `ε̂_l = ρ · min(‖w_l‖/‖g_l‖, max_ratio) · g_l/‖g‖`. `1 + 1/k` gradients a step; one
    parameter-sized tree of state.

    Source: Liu et al., "Towards Efficient and Scalable Sharpness-Aware Minimization", CVPR 2022.
    The form of `ε̂` is that of public third-party code; it was not checked against the paper's text.

    Args:
        rho: The scale of `ε̂`, a schedule, `"auto"` or `"held_out"`. It is not a radius, so SAM's
            values do not carry over.
        k: The period of the second gradient, counted from `start_step`. 1 is `sam`.
        alpha: The strength of reuse. By default it follows the last true SAM step, by a rule that
            is this project's. A number or a schedule gives the paper's algorithm, and 0 is SAM on
            every k-th step alone.
        max_ratio: The cap on `‖w_l‖/‖g_l‖`, or `None` for no cap.
        g_v_dtype: The dtype in which real leaves of `g_v` are kept; by default each parameter's.
            `"bfloat16"` halves the state and has float32's range, which float16 has not.
        stacked: The leaves whose first axis counts layers, as after `nn.scan` or `nnx.vmap`, given
            like a `mask`. The result is that of the same layers kept apart.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `LookSAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.look_layer_sam(rho=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # 1 minus the slope at w + 0.5·‖w‖/‖g‖
        -1.5
    """
    ascent = layerwise_ascent(max_ratio, stacked=stacked)
    return looksam(rho, k=k, alpha=alpha, g_v_dtype=g_v_dtype, ascent=ascent, **options)
