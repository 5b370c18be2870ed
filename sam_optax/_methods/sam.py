"""SAM: the gradient at the worst nearby point."""

from typing import Unpack

import optax

from sam_optax import frame


@frame.takes_options
def sam(
    rho: frame.Radius = 0.05,
    *,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """Sharpness-aware minimisation: the gradient at the worst nearby point.

    `u = g_s = ∇L(w + ε̂)` with `ε̂ = ρ · ascent(g)`. Two gradients a step; no parameter-sized state.
    It goes first in a chain, before clipping, weight decay and the optimiser.

    Source: Foret et al., "Sharpness-Aware Minimization for Efficiently Improving Generalization",
    ICLR 2021. The authors' code (google-research/sam) has weight decay inside the loss, where it
    shapes `ε̂`; put it in your loss for the same. `start_step` is from Zhou et al., "Sharpness-Aware
    Minimization Efficiently Selects Flatter Minima Late in Training", ICLR 2025. Their code
    (zzp1012/SAM-in-Late-Phase) restarts momentum at the switch; here the optimiser carries on.

    `update(grads, state, params, ...)`, here and in every method, takes these keywords and leaves
    others to the rest of the chain:

    - `grad_fn(params) -> grads`, or else `value_fn(params) -> scalar`, on the batch and with the
      random key that gave `grads`.
    - `ascent_grad_fn(params) -> grads`: a cheaper gradient from which to make `ε̂`, as on a
      `subbatch`. `grads` may be `None`, and is then taken from `grad_fn` on the steps that need it.
    - `refresh`: whether this step takes the second gradient. `None` leaves it to the method's
      counter. A Python bool decides at trace time and leaves no branch in the program; a traced
      bool is your own rule. Either replaces the counter's rule whole, `start_step` included.
    - `param_axes`: the `shard_map` axes that split the parameters. By default they are read from
      the parameters' types, which needs `check_vma` on. Pass `()` if each shard holds a whole
      model, as in an ensemble.

    If either gradient is not finite, neither is `u`, and the state keeps its last good values. A
    steered radius is the exception: if it may be to blame, `u` stays finite and it starts afresh.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        ascent: The direction of `ε̂`, as in `perturbation`; by default `g/‖g‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import jax.numpy as jnp, optax, sam_optax
        >>> tx, w = optax.chain(sam_optax.sam(rho=0.5), optax.sgd(1.0)), jnp.array(1.0)
        >>> float(sam_optax.step(tx, lambda w: w**2, w, tx.init(w))[0])  # 1 minus the slope at 1.5
        -2.0
    """

    def combine(g: frame.Tree, g_s: frame.Tree, memory: dict, step: frame.Step) -> tuple:
        return g_s, memory

    return frame.method(combine, rho, ascent=ascent, keeps_nan=True, needs_g=False, **options)
