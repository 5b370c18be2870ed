"""`monitor=True` and a steered radius: a wrapper that measures an update, and may set its `rho`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents import Climb
from sam_optax._guards.inspection import share_of_work
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import divide, keep_if, scale
from sam_optax._numerics.inner_products import plain_norm
from sam_optax._numerics.mesh_axes import Axes, as_copies_like, batch_mean
from sam_optax._numerics.norms import norms, unevaluated_sum
from sam_optax._params.views import merge, select, without_variables
from sam_optax._state import (
    HeldOutState,
    is_offset,
    method_states,
    with_record,
    without_record,
)
from sam_optax.frame._perturbation import perturb
from sam_optax.frame._steering import AutoRadius, Readings, steer, warmup
from sam_optax.frame._update import Branch, Formula, Info, Inputs, Result


class _MeasuredClimb(NamedTuple):
    """A `Climb`, and what is noted of it at once, so that its trees need not be kept."""

    direction: Tree
    size: jax.Array
    state: optax.OptState
    last_readings: jax.Array  # The last four of the `Readings`.
    first_readings: jax.Array | None  # The first three, if taken on the ascent's own rows.
    gradients: int  # How many the ascent took of its own.


def monitored(
    auto: AutoRadius | None,
    is_unit_ascent: bool,
    branch: Branch,
    formula: Formula,
    inputs: Inputs,
    state: Any,
) -> Result:
    """`branch`, measured and perhaps steered. `is_unit_ascent` says that the ascent is `g/‖g‖`."""
    gradients, longest = inputs.gradients, None
    record: Any
    bare_state, record = without_record(state)
    held = record.steering if isinstance(record.steering, HeldOutState) else None
    steering = held.radius_state if held else record.steering
    if auto:
        share = warmup(auto, state.step, state.radius.dtype)
        radius, longest = share * steering.next_radius, share * steering.max_length
        formula = formula._replace(radius=lambda _: radius)
    on_own_rows = bool(gradients.cheap) and not formula.needs_g
    climb: Any = functools.partial(_measured, formula.climb, longest, is_unit_ascent, on_own_rows)
    result = branch(formula._replace(climb=climb), inputs, bare_state)

    cost, info = 1.0, result.info
    if info:
        found: Any = info.climb
        cheap_cost = 1.0
        if cheap := gradients.cheap:
            cheap_cost = gradients.cheap_cost or share_of_work(cheap, gradients.whole, inputs.w)
        cost += (cheap_cost if on_own_rows else 1) + (bool(cheap) + found.gradients) * cheap_cost
    if info and jax.tree.leaves(info.climb.direction):
        seen = _readings(info, inputs, state.radius.dtype)
        noted = record._replace(
            last_angle=seen.angle(),
            last_growth=divide(seen.g_s, seen.g),
            last_distance=divide(seen.epsilon, seen.weights),
            last_norm=seen.whole,
        )
        is_sound = jnp.isfinite(jnp.stack(seen)).all() & info.is_perturbed
        record = keep_if(is_sound, noted, record)
        if auto:
            is_too_far = info.is_perturbed & (result.state.radius > 0) & ~info.is_finite
            if not on_own_rows:  # A bad batch spoils `g` too.
                is_too_far &= jnp.isfinite(seen.g) & (seen.g > 0)
            if gradients.overflowed:  # That must reach the loss scale.
                is_too_far &= ~gradients.overflowed(result.aux)
            # A radius that the user did not choose must not ruin the weights: `u` is `g`, or zero.
            instead = optax.tree.zeros_like(info.g_s) if info.g is None else info.g
            result = result._replace(u=keep_if(is_too_far, merge(instead, result.u), result.u))
            # The radius is steered as one, even if each shard has reported its own losses.
            angle = batch_mean(held.target_angle, inputs.ascent_axes) if held else auto.angle
            steering = steer(auto, angle, steering, seen, on_own_rows, is_too_far, state.step)
            steering = held._replace(radius_state=steering) if held else steering
            record = record._replace(steering=steering)
        record = as_copies_like(record, state, inputs.axes.params)
    mean = record.mean_gradients
    mean += (cost - mean) / (1 + state.step.astype(mean.dtype))
    return result._replace(state=with_record(result.state, record._replace(mean_gradients=mean)))


def _measured(
    climb: Callable[..., Climb],
    longest: Any,
    is_unit_ascent: bool,
    on_own_rows: bool,
    g: Tree,
    state: Any,
    w: Tree,
    axes: Axes,
    radius: jax.Array,
    grad_fn: Callable,
) -> _MeasuredClimb:
    """`climb`, measured. An ascent's length can jump between steps, so ε̂ is cut to `longest`."""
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
        turned = grad_fn(perturb(w, radius, Climb(direction, size)))
        sides = jnp.append(sizes[0], norms((turned, unevaluated_sum(turned, -1, g)), axes))
        # This changes no value. The whole batch's pass waits, so it need not hold these trees.
        one = 1 + 0 * jnp.isnan(sides.sum() + sizes[3]).astype(sides.dtype)
        direction = scale(one, direction)
    return _MeasuredClimb(direction, size, state, sizes, sides, len(calls))


def _readings(info: Info, inputs: Inputs, dtype: Any) -> Readings:
    """Without the whole batch's `g`, the two gradients compared are those of the ascent's rows."""
    climb: Any = info.climb
    sides, whole = climb.first_readings, info.g_s_norm
    if info.g is not None:
        gap = unevaluated_sum(info.g_s, -1, info.g)
        sides = norms((info.g, info.g_s, gap), inputs.axes.params)
        whole = sides[0]
    sizes = jnp.concatenate([sides, whole[None], climb.last_readings]).astype(dtype)
    # A shard that holds only padding has no ascent, and does not count in the mean.
    counts = jnp.isfinite(climb.last_readings).all() & (climb.last_readings[1] > 0)
    total = batch_mean(jnp.where(counts, jnp.append(sizes, 1), 0), inputs.ascent_axes)
    return Readings(*jax.lax.stop_gradient(divide(total[:-1], total[-1])))


def metrics(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """Scalars for a logger, from a method with `monitor=True` or a steered radius.

    It works inside or outside `jit`, and costs nothing.

    Args:
        opt_state: The optimiser's state, with the method's anywhere inside it.

    Returns:
        A dict. The measured values are those of the last step that took both `g` and `g_s`.
        `momentum_sam` never does, and has the first two keys only. For a plain optimiser the dict
        is empty, so that a baseline can share the loop.

        - `"radius"`: the `rho` of the last perturbation.
        - `"gradients_per_step"`: the mean so far. A cheap ascent counts by its share of the work.
        - `"unperturbed_steps"`: how many took no gradient at `w + ε̂`. For `sam`, those before
            `start_step`, and those whose cheap ascent had a gradient of zero or not finite.
        - `"angle"`: between `g` and `g_s`, in radians. If a cheap ascent has saved the whole
            batch's `g`, both are those of the ascent's own rows.
        - `"growth"`: `‖g_s‖/‖g‖`, likewise.
        - `"relative_radius"`: `‖ε̂‖/‖w‖`, on the perturbed weights that had a gradient.
        - `"gradient_norm"`: the whole batch's `‖g‖`, or its `‖g_s‖` if `g` was not taken.
        - `"target_angle"` and `"reports"`: for `rho="held_out"`, the dial that the reports have
            set, and how many have counted.

    Raises:
        ValueError: If the state holds several methods, or one that measures nothing.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> tx, w = sam_optax.sam(rho=0.5, monitor=True), jnp.array(1.0)
        >>> u, state = tx.update(2 * w, tx.init(w), w, grad_fn=lambda w: 2 * w)
        >>> {name: float(x) for name, x in sam_optax.metrics(state).items()}["growth"]
        1.5
    """
    found = method_states(opt_state)
    if not found:
        return {}
    if len(found) > 1:
        raise ValueError(f"`opt_state` holds {len(found)} methods. Pass the part that holds one.")
    state, record = without_record(without_variables(found[0]))
    if is_offset(state):
        return {"radius": state.radius, "gradients_per_step": jnp.ones_like(state.radius)}
    if record is None:
        raise ValueError('The method measures nothing. Give it `monitor=True` or `rho="auto"`.')
    measures = {
        "radius": state.radius,
        "gradients_per_step": record.mean_gradients,
        "unperturbed_steps": state.step - state.num_second_grads,
        "angle": record.last_angle,
        "growth": record.last_growth,
        "relative_radius": record.last_distance,
        "gradient_norm": record.last_norm,
    }
    if isinstance(held := record.steering, HeldOutState):
        measures |= {"target_angle": held.target_angle, "reports": held.reports}
    return measures
