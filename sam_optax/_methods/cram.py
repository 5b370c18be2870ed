"""CrAM: training for a model that can be compressed afterwards in one shot."""

from collections.abc import Callable
from typing import Unpack

import jax
import optax

from sam_optax import compression, frame


@frame.takes_options
def cram(
    compress: Callable[[frame.Tree, jax.Array], frame.Tree],
    rho: frame.ScalarOrSchedule = 0.05,
    *,
    seed: int = 0,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """CrAM+: keeps the loss low both for the model and for a compressed copy of it.

    `u` is the mean of `g` and the gradient of `L(compress(x))` at `x = w + ε̂`. That gradient flows
    through `compress`. Two gradients a step; no parameter-sized state. The parameters themselves
    stay dense, so call `compress` on them after training.

    Source: Peste et al., "CrAM: A Compression-Aware Minimizer", ICLR 2023. The authors' code
    (IST-DASLab/CrAM) adds the two gradients, and uses `ε̂ = ρ·g`. For their update, pass
    `ascent=unnormalized_ascent()` and put `optax.scale(2)` next in the chain.

    Args:
        compress: `(params, key) → params`: one from `sam_optax.compression`, or your own. It gets
            the whole tree, frozen leaves too, and must keep its structure, shapes and dtypes.
        rho: The radius, or an Optax schedule of the step counted from 0. It cannot be steered.
        seed: On step `t` the key is `jax.random.fold_in(jax.random.key(seed), t)`, on every device.
        ascent: The direction of `ε̂`, as in `perturbation`; by default `g/‖g‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `SAMState`.

    Example:
        >>> import jax, jax.numpy as jnp, sam_optax
        >>> tx = sam_optax.cram(sam_optax.compression.prune(0.5), rho=0.5)
        >>> grad_fn, w = jax.grad(lambda w: (w**2).sum() / 2), jnp.array([[3.0, 4.0]])
        >>> u, state = tx.update(grad_fn(w), tx.init(w), w, grad_fn=grad_fn)
        >>> [round(x, 2) for x in u[0].tolist()]  # the mean of [3, 4] and [0, 4.4]
        [1.5, 4.2]
    """
    frame.check_function("compress", compress, "sam_optax.compression.prune(0.8)")
    frame.check_integer("seed", seed, 0, least=0)
    compressor = compression.chain(compress)

    def through(params: frame.Tree, step: frame.Step) -> frame.Tree:
        key = jax.random.fold_in(jax.random.key(seed), step.count)
        return compressor.in_training(params, key, step.param_axes)

    def combine(g: frame.Tree, g_s: frame.Tree, memory: dict, step: frame.Step) -> tuple:
        return frame.add_scaled(frame.scale(0.5, g), 0.5, g_s), memory

    return frame.method(combine, rho, ascent=ascent, through=through, keeps_nan=True, **options)
