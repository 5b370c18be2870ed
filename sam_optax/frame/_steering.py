"""The rules that steer the radius towards an angle, and that angle by held-out data.

They are this project's own. docs/guides/auto-radius.md gives the reasons.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sam_optax._guards.arguments import Scalar, ScalarOrSchedule, check_integer, check_number
from sam_optax._numerics import is_traced
from sam_optax._numerics.arithmetic import divide, keep_if
from sam_optax._params.views import is_variable, without_variables
from sam_optax._state import HeldOutState, SteeringState, method_states, states_of_kind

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
    """The state after one measurement."""
    share = warmup(auto, step, seen.g.dtype)
    allowance = jnp.clip(jnp.sqrt(divide(seen.g_ascent, seen.whole)), 1, WIDEST_ANGLE / angle)
    growth = jnp.abs(jnp.log(jnp.maximum(divide(seen.g_s, seen.g), 1e-9)))
    # The measure over its target. Round-off alone turns the gradient, so that is never tiny.
    excess = (seen.angle() / allowance + growth / 3) / (angle * jnp.maximum(share, 0.25))
    excess /= _ON_OWN_ROWS if is_on_own_rows else 1
    elapsed = jnp.clip(step - state.last_probe, 1, 5).astype(excess.dtype)
    excess = jnp.where(state.has_range, jnp.maximum(excess, 0.5), jnp.maximum(excess, 0.01))
    factor = excess ** (-0.1 * elapsed)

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


State = TypeVar("State")


def _shares(losses: tuple, first: tuple) -> tuple[jax.Array, jax.Array]:
    """Each loss over its first report. If the training loss has passed zero, it counts as zero."""
    train, held_out = (divide(a - x, jnp.abs(a)) for x, a in zip(losses, first, strict=True))
    unit = jnp.maximum(train, 1)
    return 1 - train / unit, 1 - held_out / unit


def _wanted_angle(train: jax.Array, held_out: jax.Array) -> jax.Array:
    """From each loss as a share of its first report."""
    gap = 0.95 * held_out - train  # A twentieth is allowed for the noise of a small sample.
    fall = 1 - train
    angle = jnp.clip(2 * gap, 0, 0.2) + 12 * jnp.maximum(gap - fall / 2, 0)
    # The limit by the fall keeps a wide angle from stalling the run for good.
    return jnp.clip(jnp.minimum(angle, 5 * fall), 0.01, WIDEST_ANGLE)


@jax.jit
def _after_report(state: HeldOutState, train: Scalar, held_out: Scalar) -> HeldOutState:
    losses = optax.tree.cast_like((train, held_out), (state.first_train, state.first_held_out))
    is_first = state.reports == 0
    first = keep_if(is_first, losses, (state.first_train, state.first_held_out))
    wanted = _wanted_angle(*_shares(losses, first))
    angle = jnp.where(is_first, wanted, (state.target_angle + wanted) / 2)
    new = HeldOutState(state.radius_state, angle, state.reports + 1, *first)
    return keep_if(jnp.isfinite(train) & jnp.isfinite(held_out), new, state)


def report_losses(state: State, train: Scalar, held_out: Scalar) -> State:
    """Tells a method with `rho="held_out"` how the model does on data that it does not train on.

    Call it wherever the loop evaluates, from every 50 steps to once an epoch. It is pure, and works
    inside or outside `jit`. A report that is not finite is left out.

    Args:
        state: The optimiser's state, or anything that holds it, such as a `TrainState`. An
            `nnx.Optimizer` is updated in place.
        train: The mean loss on some training examples, computed just as `held_out` is. A few
            hundred are enough; use the same ones each time.
        held_out: The mean loss on examples that are never trained on.

    Returns:
        The new state. With a plain optimiser or another kind of radius, it is the old one.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> state = sam_optax.sam("held_out").init(jnp.ones(2))
        >>> state = sam_optax.report_losses(state, train=2.0, held_out=2.0)
        >>> state = sam_optax.report_losses(state, train=0.5, held_out=2.5)  # It overfits.
        >>> bool(sam_optax.metrics(state)["target_angle"] > 0.5)
        True
    """
    for name, loss in ("train", train), ("held_out", held_out):
        if not (isinstance(loss, int | float) or hasattr(loss, "dtype")) or np.shape(loss):
            raise TypeError(
                f"`{name}` must be one number, the mean loss over examples and devices, but got"
                f" {loss!r}. Call `report_losses(state, train_loss, held_out_loss)`."
            )
    # Through the host, since the losses may be on other devices than the state.
    losses = [x if is_traced(x) else np.asarray(x) for x in (train, held_out)]
    found = states_of_kind(method_states(state), HeldOutState)
    for own in found:
        if is_variable(own.reports):  # NNX keeps each array in a variable.
            new = _after_report(without_variables(own), *losses)
            jax.tree.map(lambda old, x: old.__setitem__(..., x), own, new, is_leaf=is_variable)
    if not found or is_variable(found[0].reports):
        return state

    def is_own(x: Any) -> bool:
        return isinstance(x, HeldOutState)

    return jax.tree.map(
        lambda x: _after_report(x, *losses) if is_own(x) else x, state, is_leaf=is_own
    )
