"""LookSAM: the second gradient every k-th step, and its orthogonal part reused in between."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from sam_optax import frame
from sam_optax._state import LookSAMState

# The rule for `alpha=None`, chosen by experiment.
_SHARE, _CAP, _FRESH_STEPS = 0.75, 0.5, 6


@frame.takes_options
def looksam(
    rho: frame.Radius = 0.05,
    *,
    k: int = 5,
    alpha: frame.ScalarOrSchedule | None = None,
    g_v_dtype: Any = None,
    ascent: optax.GradientTransformation | None = None,
    **options: Unpack[frame.Options],
) -> optax.GradientTransformationExtraArgs:
    """LookSAM: most of SAM's effect for a second gradient on one step in `k`.

    On steps 0, k, 2k, … `u = g_s`, and the state keeps `g_v = g_s − (⟨g,g_s⟩/‖g‖²)·g`. On the
    others `u = g + alpha·(‖g‖/‖g_v‖)·g_v`. `1 + 1/k` gradients a step; one parameter-sized tree of
    state. `update` is as in `sam`. Passing it `refresh=(step % k == 0)` as a static argument of the
    jitted step is fastest: do so for convolutions on CPU, and under `vmap` over models.

    A `g_v` that is round-off is not reused, and `g_v_norm` is then 0. That is so if the angle
    between `g` and `g_s` is under 4e-6 for float32 gradients, 0.002 for float16 and 0.016 for
    bfloat16. Rounding inside the model, as with bfloat16 compute, cannot be told from signal.

    Source: Liu et al., "Towards Efficient and Scalable Sharpness-Aware Minimization", CVPR 2022.
    The projection and the norms are over the whole tree; rollovd/LookSAM takes them leaf by leaf,
    which is another algorithm.

    Args:
        rho: The radius, an Optax schedule of the step counted from 0, `"auto"` or `"held_out"`.
        k: The period of the second gradient, counted from `start_step`. 1 is `sam`.
        alpha: The strength of reuse. By default it follows the last true SAM step, by a rule that
            is this project's. A number or a schedule gives the paper's algorithm, and 0 is SAM on
            every k-th step alone.
        g_v_dtype: The dtype in which real leaves of `g_v` are kept; by default each parameter's.
            `"bfloat16"` halves the state and has float32's range, which float16 has not.
        ascent: The direction of `ε̂`, as in `perturbation`; by default `g/‖g‖`.
        **options: The options that all methods share.

    Returns:
        A transformation from `g` to `u`, with a `LookSAMState`.

    Example:
        >>> import optax, sam_optax
        >>> tx = optax.chain(sam_optax.looksam(rho=0.5, k=5), optax.sgd(1.0))
        >>> w, _, _ = sam_optax.step(tx, lambda w: w**2, 1.0, tx.init(1.0))
        >>> round(float(w), 2)  # the first step is SAM's
        -2.0
    """
    frame.check_integer("k", k, 5, least=1)
    if alpha is not None:
        frame.check_schedulable("alpha", alpha, 0.3)
    _check_dtype(g_v_dtype)

    def init(w: frame.Tree) -> dict:
        def zeros(x: jax.Array) -> jax.Array:
            return jnp.zeros_like(
                x, g_v_dtype if g_v_dtype and not jnp.iscomplexobj(x) else x.dtype
            )

        dtype = frame.scalar_dtype(w)
        return {
            "g_v": jax.tree.map(zeros, w),
            "g_v_norm": jnp.zeros((), dtype),
            "angle": jnp.zeros((), dtype),
        }

    def combine(g: frame.Tree, g_s: frame.Tree, memory: dict, step: frame.Step) -> tuple:
        g_v, along = step.orthogonal_part(g_s, g)
        g_v = jax.tree.map(_as_stored, g_v, memory["g_v"])
        across = step.norm(g_v)
        # Reuse scales g_v up to the size of g, which would turn round-off into noise.
        is_signal = (across > step.round_off_angle() * jnp.abs(along)) & (step.radius != 0)
        angle = jnp.arctan2(across, along)
        return g_s, {"g_v": g_v, "g_v_norm": jnp.where(is_signal, across, 0), "angle": angle}

    def reuse(g: frame.Tree, memory: dict, step: frame.Step) -> tuple:
        strength = (
            _calibrated(memory["angle"], step.age) if alpha is None else step.value("alpha", alpha)
        )
        length = jnp.where(memory["g_v_norm"] > 0, strength * step.norm(g), 0)
        return frame.add_scaled(g, length, frame.divide(memory["g_v"], memory["g_v_norm"])), memory

    return frame.method(
        combine,
        rho,
        ascent=ascent,
        init=init,
        reuse=reuse,
        period=k,
        state_type=LookSAMState,
        keeps_nan=True,
        **options,
    )


def _calibrated(angle: jax.Array, age: Any) -> jax.Array:
    """The strength of a reuse step: `min(0.75·|tan angle|, 0.5) · min(1, √(6/age))`.

    `|tan angle|` is the strength that the last true SAM step had. SAM draws a new `g_v` on each
    step, whereas a reused one pushes the same way every time: so it gets a share of that strength,
    capped for large radii, and fading over long periods.
    """
    strength = jnp.minimum(_SHARE * jnp.abs(jnp.tan(angle)), _CAP)
    return strength * jnp.sqrt(_FRESH_STEPS / jnp.maximum(age, _FRESH_STEPS).astype(angle.dtype))


def _as_stored(new: jax.Array, stored: jax.Array) -> jax.Array:
    """`new` in the dtype of `stored`, kept from overflowing if that has a smaller range."""
    limit = float(jnp.finfo(stored.dtype).max)
    new = jnp.clip(new, -limit, limit) if limit < float(jnp.finfo(new.dtype).max) else new
    return new.astype(stored.dtype)


def _check_dtype(g_v_dtype: Any) -> None:
    message = (
        "`g_v_dtype` must be None or a real floating-point dtype of 16 bits or more, such as"
        " `g_v_dtype='bfloat16'` (which also passes through `optax.inject_hyperparams`), but got"
        f" {g_v_dtype!r}."
    )
    if g_v_dtype is None:
        return
    try:
        dtype = jnp.dtype(g_v_dtype) if isinstance(g_v_dtype, str | type | jnp.dtype) else bool
    except TypeError as error:
        raise TypeError(message) from error
    if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize < 2:
        raise TypeError(message)
