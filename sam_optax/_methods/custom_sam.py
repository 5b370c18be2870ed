"""SAM with the user's own rule for combining the two gradients."""

from collections.abc import Callable
from typing import Unpack

import optax

from sam_optax import frame


@frame.takes_options
def custom_sam(
    rule: Callable[[frame.Tree, frame.Tree], frame.Tree],
    rho: frame.Radius = 0.05,
    *,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """A method of your own: `u = rule(g, g_s)`, with everything else as in `sam`.

    For a method that keeps state, use `sam_optax.frame.method`.

    Args:
        rule: Gets both gradients, averaged over `axis_name`, in float32 at least, with `None` in
            place of leaves that are not floating-point. It returns a tree like them.
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        ascent: The direction of `ε̂`, as in `perturbation`; by default `g/‖g‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.custom_sam(lambda g, g_s: g_s - g, rho=0.5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # 1 plus the slope at w, less that at w + 0.5
        0.0
    """
    frame.check_function("rule", rule, "lambda g, g_s: g_s")

    def combine(g: frame.Tree, g_s: frame.Tree, memory: dict, step: frame.Step) -> tuple:
        return rule(g, g_s), memory

    return frame.method(combine, rho, ascent=ascent, **options)
