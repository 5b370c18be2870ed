"""The worst rise of the loss within a ball: the quantity in SAM's objective."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from sam_optax._ascents.dual_norm import check_p, steepest
from sam_optax._guards import PrecisionWarning, warn
from sam_optax._guards.arguments import check_integer, check_number
from sam_optax._numerics.arithmetic import add_scaled, nonzero, scale
from sam_optax._numerics.norms import largest, total
from sam_optax._params.views import Mask
from sam_optax.analysis._objective import (
    BatchWeight,
    LossFn,
    Objective,
    progress_bar,
    require_finite,
    value_and_grad,
)
from sam_optax.analysis._vectors import Vector, add_into, norm, random_like

# The search runs over z in the unit ball, with ε = radius·z. Step lengths are in those units.
_LONGEST_STEP = 16.0

_MARGIN = 64  # A rise of this many round-offs of the loss is right to a few per cent.

Evaluate = Callable[[Vector], tuple[Any, Vector]]


@partial(jax.jit, static_argnames="p")
def _length(z: Vector, p: float) -> jax.Array:
    magnitudes = jax.tree.leaves(jax.tree.map(jnp.abs, z))
    most = largest(magnitudes)
    if p == math.inf:
        return most
    return most * total([(x / nonzero(most)) ** p for x in magnitudes]) ** (1 / p)


@partial(jax.jit, static_argnames="p")
def _project(z: Vector, p: float) -> Vector:
    """Back into the unit ball. For p = 2 and ∞ this is the nearest point; else it is radial."""
    if p == math.inf:
        return jax.tree.map(lambda x: jnp.clip(x, -1, 1), z)
    return scale(1 / jnp.maximum(_length(z, p), 1), z)


@partial(jax.jit, static_argnames="p")
def _step(
    z: Vector, gradient: Vector, previous: Vector, length: float, momentum: float, p: float
) -> tuple[Vector, Vector]:
    """A projected step of steepest ascent in the p-norm, and that step with momentum."""
    direction = steepest(gradient, p, ()).direction
    plain = _project(add_scaled(z, length, direction), p)
    return plain, _project(add_scaled(plain, momentum, add_scaled(plain, -1, previous)), p)


def _ascend(
    evaluate: Evaluate, z: Vector, loss: float, gradient: Vector, p: float, steps: int
) -> float:
    """The highest loss found from `z`. A step that does not raise it is tried again, shorter."""
    length, streak, previous = _LONGEST_STEP, 0, z
    for _ in range(int(steps)):
        plain, trial = _step(z, gradient, previous, length, streak / (streak + 3), p)
        trial_loss, trial_gradient = evaluate(trial)
        if trial_loss > loss:
            z, loss, gradient, previous = trial, trial_loss, trial_gradient, plain
            length, streak = min(1.25 * length, _LONGEST_STEP), streak + 1
        else:
            length, streak = min(length / 2, 0.5) if streak == 0 else length / 2, 0
    return loss


@partial(jax.jit, static_argnames="adaptive")
def _times_radius(z: Vector, origin: Vector, rho: float, adaptive: bool) -> Vector:
    return jax.tree.map(lambda x, w: rho * (jnp.abs(w) if adaptive else 1) * x, z, origin)


def _warn_of_round_off(
    rise: float, loss: float, slope: float, rho: float, blur: float, eps: float
) -> None:
    """`slope` is the rise that the gradient promises, and `blur` the parameters' own round-off."""
    # A small cross-entropy is a difference of numbers near 1, and has their round-off.
    size = max(abs(loss), 1.0 if rise < slope / 2 else 0.0)
    if rho and (rise < _MARGIN * eps * size or rho < 4 * blur):
        warn(
            PrecisionWarning,
            f"The rise {rise:.3g} cannot be told from round-off, with a loss of {loss:.3g} and"
            f" `rho={rho:g}`. Raise `rho`, or measure in float64. At a minimum, a small rise is"
            " about `rho**2 / 2` times the top of `hessian_eigenvalues`.",
        )


def sharpness(
    loss_fn: LossFn,
    params: Any,
    rho: float = 0.05,
    *,
    p: float = 2.0,
    adaptive: bool = False,
    steps: int = 20,
    restarts: int = 2,
    key: jax.Array | None = None,
    per_batch: bool = False,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> float:
    """Finds the largest `L(w + ε) − L(w)` over `‖ε‖_p ≤ rho`, by projected ascent with restarts.

    The first ascent starts with SAM's own step. The restarts begin at random points of the
    sphere, so it also works where the gradient is zero. It is the best rise found, and so a lower
    bound: raise `steps` to see whether it has settled. For `p` near 1 every corner of the ball is a
    local maximum, and the search may settle well below the best. It costs
    `(restarts + 1)·(steps + 1)` gradients, and one more to check that `batches` repeats itself.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        rho: The ball's radius.
        p: The ball's norm, from 1 to `math.inf`.
        adaptive: Bound `‖ε / |w|‖_p` instead, entry by entry, biases included. The result then
            does not change when neighbouring ReLU layers are rescaled against each other.
        steps: Steps in each ascent.
        restarts: Ascents from random points, after the first.
        key: A random key for those points. The default is a fixed one.
        per_batch: Give m-sharpness: each batch has its own worst `ε`, and the rises are averaged.
            `m` is the batch size. This reads `batches` only once.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches, the same on every pass, to average the loss over.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Returns:
        The rise of the loss, zero or more.

    Warns:
        PrecisionWarning: If the rise is near the loss's round-off, or `rho` near the parameters'.

    Raises:
        ValueError: If an option is out of range, `batches` changes between passes, or the loss or
            its gradient is not finite somewhere in the ball.
        TypeError: If the loss casts 16-bit weights back to 16 bits.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):  # The Hessian is diag(2, 6).
        ...     return w[0] ** 2 + 3 * w[1] ** 2
        >>> round(analysis.sharpness(loss, jnp.zeros(2), rho=0.5), 2)  # 3 · 0.5²
        0.75
    """
    check_number("rho", rho, 0.05)
    check_p(p)
    check_integer("steps", steps, 20, least=1)
    check_integer("restarts", restarts, 2, least=0)
    if per_batch and batches is None:
        raise ValueError("`per_batch=True` averages the batches' own maxima: pass `batches=`.")
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    space, p, rho = objective.space, float(p), float(rho)
    origin = space.origin
    times_radius = partial(_times_radius, origin=origin, rho=rho, adaptive=bool(adaptive))
    keys = jax.random.split(jax.random.key(0) if key is None else key, int(restarts))
    length = (restarts + 1) * (steps + 1) * (objective.batch_count if per_batch else 1)

    def search(at: Evaluate) -> tuple[list[float], Vector]:
        def evaluate(
            z: Vector, where: str = "within `rho` of the parameters"
        ) -> tuple[float, Vector]:
            loss, gradient = at(add_into(times_radius(z), [(1, origin)]))
            loss = require_finite(loss, where)
            if not math.isfinite(norm(gradient)):
                raise ValueError(
                    f"The loss is finite but its gradient is not {where}. Look in `loss_fn` for "
                    "a square root or norm at zero, and for overflow."
                )
            bar.update()
            return loss, times_radius(gradient)

        z = jax.tree.map(jnp.zeros_like, origin)
        base, gradient = evaluate(z, "at the given parameters")
        if batches is not None and not per_batch:  # Or noise between passes would pass for a rise.
            objective.check_same_loss(base)
            objective.check_same_loss(at(origin)[0])
        slope = norm(gradient) if p >= 2 else float(_length(gradient, math.inf))
        highest = _ascend(evaluate, z, base, gradient, p, steps)
        for start_key in keys:
            z = _project(add_into(random_like(origin, start_key), [], _LONGEST_STEP), p)
            highest = max(highest, _ascend(evaluate, z, *evaluate(z), p, steps))
        return [abs(base), highest - base, slope], []

    with progress_bar("Sharpness", length, "gradients", progress) as bar:
        if per_batch:
            found, _ = objective.mean(lambda run: search(partial(run, value_and_grad)))
        else:
            found, _ = search(lambda w: objective.mean(lambda run: run(value_and_grad, w)))
    base, rise, slope = map(float, found)
    size = space.size ** (1 / max(p, 2)) if adaptive else float(_length(origin, max(p, 2.0)))
    _warn_of_round_off(rise, base, slope, rho, space.eps * size, space.eps)
    return rise
