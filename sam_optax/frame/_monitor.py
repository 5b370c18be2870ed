"""`monitor=True` and a steered radius: a wrapper that measures an update, and may set its `rho`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.protocol import Climb
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import divide, keep_if, scale
from sam_optax._numerics.dtypes import scalar_dtype
from sam_optax._numerics.inner_products import plain_norm
from sam_optax._numerics.mesh_axes import Axes, as_copies_like, batch_mean
from sam_optax._numerics.norms import norms, unevaluated_sum
from sam_optax._params.views import displace, merge, select
from sam_optax.frame._auto_radius import AutoRadius, Readings, SteeringState, steer, warmup
from sam_optax.frame._held_out import HeldOutState, before_reports
from sam_optax.frame._metrics import MonitorState
from sam_optax.frame._update import Branch, Formula, Info, Inputs, Result


def first_record(
    w: Tree, auto: AutoRadius | None, is_held_out: bool, ascent_state: optax.OptState
) -> MonitorState:
    zeros = [jnp.zeros((), scalar_dtype(w)) for _ in range(8)]
    steering: Any = auto and SteeringState._make(
        [*zeros[5:], jnp.zeros((), jnp.int32), jnp.array(False)]
    )
    if auto and is_held_out:
        steering = before_reports(steering, auto.angle)
    return MonitorState._make([*zeros[:5], steering, ascent_state])


class _MeasuredClimb(NamedTuple):
    """A `Climb`, and what is noted of it at once, so that its trees need not be kept."""

    direction: Tree
    size: jax.Array
    state: optax.OptState
    sizes: jax.Array  # The norms of the ascent's gradient, of its direction, of ε̂ and of `w`.
    sides: jax.Array | None  # The first three `Readings`, if taken on the ascent's own rows.
    gradients: int  # How many the ascent took of its own.


def monitored(
    auto: AutoRadius | None, cheap_cost: float, is_unit_ascent: bool, inner: Branch
) -> Branch:
    """`inner`, on a state whose `ascent_state` is a `MonitorState`.

    `cheap_cost` is that of one gradient for the ascent. `is_unit_ascent` says that this is `g/‖g‖`.
    """

    def outer(formula: Formula, inputs: Inputs, state: Any) -> Result:
        record, longest = state.ascent_state, None
        held = record.steering if isinstance(record.steering, HeldOutState) else None
        steering = held.radius_state if held else record.steering
        if auto:
            share = warmup(auto, state.step, state.radius.dtype)
            formula = formula._replace(rho=share * steering.next_radius)
            longest = share * steering.max_length
        on_own_rows = inputs.is_cheap and not formula.needs_g
        formula = formula._replace(
            climb=_measuring(formula.climb, longest, is_unit_ascent, on_own_rows)
        )
        result = inner(formula, inputs, state._replace(ascent_state=record.inner_ascent_state))

        cost, info = 1.0, result.info
        if info:
            climb: Any = info.climb
            cost += cheap_cost if on_own_rows else 1
            cost += (inputs.is_cheap + climb.gradients) * cheap_cost
        if info and jax.tree.leaves(info.climb.direction):
            seen = _readings(info, inputs, state.radius.dtype)
            record = _noted(seen, info.is_perturbed, record)
            if auto:
                # The radius is steered as one, even if each shard has reported its own losses.
                angle = batch_mean(held.target_angle, inputs.ascent_axes) if held else auto.angle
                is_too_far = info.is_perturbed & (result.state.radius > 0) & ~info.is_finite
                if not on_own_rows:  # A bad batch spoils `g` too.
                    is_too_far &= jnp.isfinite(seen.g) & (seen.g > 0)
                result = result._replace(u=_fallback(is_too_far, info, result.u))
                steering = steer(auto, angle, steering, seen, on_own_rows, is_too_far, state.step)
                steering = held._replace(radius_state=steering) if held else steering
                record = record._replace(steering=steering)
            record = as_copies_like(record, state, inputs.param_axes)
        mean = record.mean_gradients
        mean += (cost - mean) / (1 + state.step.astype(mean.dtype))
        record = record._replace(mean_gradients=mean, inner_ascent_state=result.state.ascent_state)
        return result._replace(state=result.state._replace(ascent_state=record))

    return outer


def _measuring(
    climb: Callable[..., Climb], longest: Any, is_unit_ascent: bool, on_own_rows: bool
) -> Callable:
    """`climb`, measured. An ascent's length can jump between steps, so ε̂ is cut to `longest`."""

    def measured(
        g: Tree, state: Any, w: Tree, axes: Axes, radius: jax.Array, grad_fn: Callable
    ) -> _MeasuredClimb:
        calls: list[None] = []

        def counted(point: Tree) -> Tree:
            calls.append(None)
            return grad_fn(point)

        direction, size, state = climb(g, state, w, axes, radius, counted)
        sizes = jnp.stack([size, jnp.sign(size)]) if is_unit_ascent else norms([g, direction], axes)
        length = radius * sizes[1]
        if longest is not None and not is_unit_ascent:
            share = jnp.where(length > longest, divide(longest, length), 1)
            direction, length = scale(share, direction), share * length
        # What has no gradient, such as a mask that is kept among the weights, has no say.
        used = jax.tree.map(
            lambda g, w: jnp.where(g == 0, 0, w), select(g, direction), select(w, direction)
        )
        sizes = jnp.append(sizes, jnp.stack([length, plain_norm(used, axes)]))
        sides = None
        if on_own_rows:
            turned = grad_fn(displace(w, scale(radius, direction)))
            sides = jnp.append(sizes[0], norms((turned, unevaluated_sum(turned, -1, g)), axes))
            # This changes no value. The whole batch's pass waits, so it need not hold these trees.
            one = 1 + 0 * jnp.isnan(sides.sum() + sizes[3]).astype(sides.dtype)
            direction = scale(one, direction)
        return _MeasuredClimb(direction, size, state, sizes, sides, len(calls))

    return measured


def _readings(info: Info, inputs: Inputs, dtype: Any) -> Readings:
    """Without the whole batch's `g`, the two gradients compared are those of the ascent's rows."""
    climb: Any = info.climb
    sides, whole = climb.sides, info.g_s_norm
    if info.g is not None:
        gap = unevaluated_sum(info.g_s, -1, info.g)
        sides = norms((info.g, info.g_s, gap), inputs.param_axes)
        whole = sides[0]
    sizes = jnp.concatenate([sides, whole[None], climb.sizes]).astype(dtype)
    # A shard that holds only padding has no ascent, and does not count in the mean.
    counts = jnp.isfinite(climb.sizes).all() & (climb.sizes[1] > 0)
    total = batch_mean(jnp.where(counts, jnp.append(sizes, 1), 0), inputs.ascent_axes)
    return Readings(*jax.lax.stop_gradient(divide(total[:-1], total[-1])))


def _noted(seen: Readings, is_perturbed: Any, record: MonitorState) -> MonitorState:
    new = record._replace(
        last_angle=seen.angle(),
        last_growth=divide(seen.g_s, seen.g),
        last_distance=divide(seen.epsilon, seen.weights),
        last_norm=seen.whole,
    )
    is_sound = jnp.isfinite(jnp.stack(seen)).all() & is_perturbed
    return MonitorState._make([*keep_if(is_sound, new[:4], record[:4]), *record[4:]])


def _fallback(is_too_far: jax.Array, info: Info, u: Tree) -> Tree:
    """A radius that the user did not choose must not ruin the weights: `u` is then `g`, or zero."""
    instead = optax.tree.zeros_like(info.g_s) if info.g is None else info.g
    return keep_if(is_too_far, merge(instead, u), u)
