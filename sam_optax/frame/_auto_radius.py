"""The rule that steers the radius towards an angle. It is this project's own."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from sam_optax._guards.arguments import ScalarOrSchedule, check_integer, check_number
from sam_optax._numerics.arithmetic import divide, keep_if
from sam_optax._state import SteeringState

_FIRST_DISTANCE, _LEAST_DISTANCE = 1e-4, 1e-6  # As shares of ‖w‖.
WIDEST_ANGLE = 1.2
# At one radius, the rows that made ε̂ feel it about this much more than the whole batch does.
_ON_OWN_ROWS = 1.25


@dataclasses.dataclass(frozen=True)
class AutoRadius:
    """The settings of a radius that steers itself. `rho="auto"` means `rho=AutoRadius()`.

    Args:
        angle: The dial: how far `g_s` is to differ from `g`, mostly by its angle, in radians. More
            regularises more.
        max_distance: The limit on `‖ε̂‖/‖w‖`, which holds the radius where the loss is flat.
        warmup_steps: The radius and the angle rise to their full size over this many steps, so that
            a new head can start to learn.

    Example:
        >>> import sam_optax
        >>> strong = sam_optax.sam(rho=sam_optax.AutoRadius(angle=0.6))
    """

    angle: float = 0.05
    max_distance: float = 0.25
    warmup_steps: int = 128

    def __post_init__(self) -> None:
        allowed = f"above 0 and at most {WIDEST_ANGLE}"
        check_number("angle", self.angle, 0.6, allowed, lambda x: 0 < x <= WIDEST_ANGLE)
        check_number(
            "max_distance", self.max_distance, 0.25, "finite and > 0", lambda x: 0 < x < math.inf
        )
        check_integer("warmup_steps", self.warmup_steps, 128, least=0)


Radius: TypeAlias = ScalarOrSchedule | Literal["auto", "held_out"] | AutoRadius


def auto_settings(rho: Any) -> AutoRadius | None:
    if rho is AutoRadius:
        raise TypeError('`rho=AutoRadius` lacks its brackets. Write `AutoRadius()` or `"auto"`.')
    if isinstance(rho, str):
        if rho not in ("auto", "held_out"):
            raise TypeError(
                f'`rho` must be a number, a schedule, "auto" or "held_out", but got {rho!r}.'
            )
        return AutoRadius()
    return rho if isinstance(rho, AutoRadius) else None


def refuse_auto(rho: Any, who: str, why: str) -> None:
    if auto_settings(rho):
        raise TypeError(
            f'{who} cannot take `rho="auto"` or `"held_out"`, since {why}. Give it a number, or use'
            " `optax.chain(sam_optax.sam(rho), optimizer)`."
        )


class Readings(NamedTuple):
    """Norms. The first three are of two gradients on the same rows, and of their difference."""

    g: jax.Array
    g_s: jax.Array
    difference: jax.Array
    whole: jax.Array  # The whole batch's `g`, or its `g_s` if that is all there is.
    g_ascent: jax.Array
    direction: jax.Array
    epsilon: jax.Array
    weights: jax.Array

    def angle(self) -> jax.Array:
        """From the triangle's three sides, in a form that keeps the digits of a small angle."""
        gap, roots = jnp.abs(self.g_s - self.g), jnp.sqrt(self.g) * jnp.sqrt(self.g_s)
        lesser, greater = divide((self.difference - gap, self.difference + gap), roots)
        return 2 * jnp.arcsin(jnp.sqrt(jnp.clip(lesser * greater / 4, 0, 1)))


def warmup(auto: AutoRadius, step: jax.Array, dtype: Any) -> jax.Array:
    return jnp.minimum((step.astype(dtype) + 1) / max(auto.warmup_steps, 1), 1)


def steer(
    auto: AutoRadius,
    angle: Any,
    state: SteeringState,
    seen: Readings,
    is_on_own_rows: bool,
    is_too_far: jax.Array,
    step: jax.Array,
) -> SteeringState:
    """The state after one measurement. docs/guides/auto-radius.md gives the reasons."""
    share = warmup(auto, step, seen.g.dtype)
    noise = jnp.clip(jnp.sqrt(divide(seen.g_ascent, seen.whole)), 1, WIDEST_ANGLE / angle)
    growth = jnp.abs(jnp.log(jnp.maximum(divide(seen.g_s, seen.g), 1e-9)))
    # Round-off alone turns the gradient a little, so the target is never tiny.
    load = (seen.angle() / noise + growth / 3) / (angle * jnp.maximum(share, 0.25))
    load /= _ON_OWN_ROWS if is_on_own_rows else 1
    elapsed = jnp.clip(step - state.last_probe, 1, 5).astype(load.dtype)
    load = jnp.where(state.has_range, jnp.maximum(load, 0.5), jnp.maximum(load, 0.01))
    factor = load ** (-0.1 * elapsed)

    # The state holds the sizes that would be used after the warm-up.
    unit = divide(seen.weights, seen.direction)  # The radius at which ‖ε̂‖ = ‖w‖.
    used = divide(seen.epsilon / share, seen.direction)
    used, most = jnp.where(used > 0, used, _FIRST_DISTANCE * unit), auto.max_distance * unit
    radius = jnp.clip(used * factor, _LEAST_DISTANCE * unit, most)
    max_length = jnp.minimum(2 * radius, most) * seen.direction
    new = state._replace(next_radius=radius, max_length=max_length, last_probe=step)

    is_sound = jnp.isfinite(jnp.stack(seen)).all() & (seen.g > 0) & (unit > 0)
    if is_on_own_rows:  # If these are sound, one failure is more likely a bad example elsewhere.
        is_too_far &= ~jnp.isfinite(seen.g_s) | (step - state.last_probe > 1)
    # From zero, the next step is a plain one, which shows a fault that is not the radius's.
    afresh = state._replace(next_radius=jnp.zeros_like(radius), has_range=jnp.array(True))
    return keep_if(is_too_far, afresh, keep_if(is_sound, new, state))
