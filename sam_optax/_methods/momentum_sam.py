"""Momentum-SAM: sharpness-aware training with one gradient a step."""

from typing import Unpack

import jax.numpy as jnp
import optax

from sam_optax import frame
from sam_optax._state import MomentumSAMState


@frame.takes_options
def momentum_sam(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
    rho: frame.ScalarOrSchedule,
    *,
    decay: frame.Scalar = 0.9,
    **options: Unpack[frame.BasicOptions],
) -> optax.GradientTransformationExtraArgs:
    """Momentum-SAM: the perturbation comes from momentum, so no second gradient is needed.

    The loop's parameters sit at `w − ρ·m/‖m‖`, with `m ← decay·m + g` from `m = 0`, while
    `optimizer` and its weight decay see `w`. **Evaluate and export `eval_params(state, params)`**;
    checkpoint the loop's parameters together with the state. One gradient a step; one
    parameter-sized tree of state.

    It wraps the whole optimiser, since a later transformation that changed its updates would lose
    track of `w`. For the same reason it takes no `ascent`. `optax.apply_if_finite` may go inside
    or around it; `m` keeps its last good value either way.

    Source: Becker et al., "Momentum-SAM: Sharpness Aware Minimization without Computational
    Overhead", 2024. This follows the AdamW version of the authors' code (MarlonBecker/MSAM), where
    `m` is of the gradient alone. Their SGD version adds weight decay, taken at the perturbed point,
    to `m`.

    Args:
        optimizer: The optimiser, with any clipping, weight decay and `optax.MultiSteps`.
        rho: The radius, or a schedule; step `t` leaves the parameters at the distance `rho(t)`.
        decay: The weight of the past in `m`.
        **options: The options that all methods share.

    Returns:
        A complete optimiser, with a `MomentumSAMState`. Its `update` needs `params`, but no
        `grad_fn`.

    Example:
        >>> import jax, jax.numpy as jnp, optax, sam_optax
        >>> tx, w = sam_optax.momentum_sam(optax.sgd(0.25), rho=0.125), jnp.array(1.0)
        >>> update, state = tx.update(jax.grad(lambda w: w**2)(w), tx.init(w), w)
        >>> float(w + update), float(sam_optax.eval_params(state, w + update))
        (0.375, 0.5)
    """
    frame.check_number("decay", decay, 0.9, "a number from 0 to 1", lambda x: 0 <= x <= 1)

    def init(w: frame.Tree) -> dict:
        size = jnp.zeros((), frame.scalar_dtype(w))
        return {"momentum_grad": optax.tree.zeros_like(w), "momentum_norm": size}

    def advance(g: frame.Tree, memory: dict, step: frame.Step) -> dict:
        m, size = step.add_and_norm(g, decay, memory["momentum_grad"])
        return {"momentum_grad": m, "momentum_norm": size}

    return frame.offset_method(
        optimizer, rho, init=init, advance=advance, state_type=MomentumSAMState, **options
    )
