"""What a monitored method records, and `metrics`, which reads it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.known_states import method_states
from sam_optax.frame._auto_radius import SteeringState
from sam_optax.frame._held_out import HeldOutState, without_variables


class MonitorState(NamedTuple):
    """The `ascent_state` of a method that has `monitor=True` or a steered radius. See `metrics`.

    Attributes:
        last_angle: The angle between `g` and `g_s` at the last finite measurement.
        last_growth: `‖g_s‖/‖g‖` there.
        last_distance: `‖ε̂‖/‖w‖` there.
        last_norm: The norm of the whole batch's gradient there.
        mean_gradients: The mean cost of a step so far.
        steering: A `SteeringState` for `"auto"`, one with the reports around it for `"held_out"`,
            or else `None`.
        inner_ascent_state: The ascent's own state.
    """

    last_angle: jax.Array
    last_growth: jax.Array
    last_distance: jax.Array
    last_norm: jax.Array
    mean_gradients: jax.Array
    steering: SteeringState | HeldOutState | None
    inner_ascent_state: optax.OptState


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
    state = without_variables(found[0])
    if hasattr(state, "way_back"):
        return {"radius": state.radius, "gradients_per_step": jnp.ones_like(state.radius)}
    if not isinstance(record := state.ascent_state, MonitorState):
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
