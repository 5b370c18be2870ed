"""What `monitor=True` and `rho="auto"` measure, and `metrics`, which reads it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.auto_radius import AutoRadius, Readings, SteeringState, steer, warmup
from sam_optax._ascents.perturber import Perturbation
from sam_optax._guards.known_states import method_states
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import divide, keep_if, scale
from sam_optax._numerics.dtypes import scalar_dtype
from sam_optax._numerics.inner_products import Blend
from sam_optax._numerics.mesh_axes import as_copies_like, batch_mean
from sam_optax._numerics.norms import norm, norms
from sam_optax._numerics.tracing import branch
from sam_optax._params.views import is_variable
from sam_optax.frame._call import Call


class MonitorState(NamedTuple):
    """The `ascent_state` of a method that has `monitor=True` or `rho="auto"`. See `metrics`.

    Attributes:
        last_angle: The angle between `g` and `g_s` at the last finite measurement.
        last_growth: `‖g_s‖/‖g‖` there.
        last_distance: `‖ε̂‖/‖w‖` there.
        last_norm: `‖g‖` there.
        mean_gradients: The mean cost of a step so far.
        steering: A `SteeringState`, or `None` if `rho` is given.
        inner_ascent_state: The ascent's own state.
    """

    last_angle: jax.Array
    last_growth: jax.Array
    last_distance: jax.Array
    last_norm: jax.Array
    mean_gradients: jax.Array
    steering: SteeringState | None
    inner_ascent_state: optax.OptState


def is_probe_step(step: Any) -> Any:
    """Whether a monitored method with a cheap ascent takes the whole batch's `g` on this step.

    That is so on every sixteenth step, and on steps 1, 2, 4 and 8. Pass the result to `update` as a
    static `probe=`, and the step has no branch.

    Args:
        step: How many second gradients have been taken: for `sam`, the step counted from 0.

    Returns:
        A bool, of Python's if `step` is a Python int.

    Example:
        >>> import sam_optax
        >>> [t for t in range(40) if sam_optax.is_probe_step(t)]
        [0, 1, 2, 4, 8, 16, 32]
    """
    return (step % 16 == 0) | (step & (step - 1) == 0)


def init_monitor(w: Tree, auto: AutoRadius | None, ascent_state: optax.OptState) -> MonitorState:
    def zeros(count: int) -> list[jax.Array]:
        return [jnp.zeros((), scalar_dtype(w)) for _ in range(count)]

    steering = auto and SteeringState._make([*zeros(3), jnp.zeros((), jnp.int32), jnp.array(False)])
    return MonitorState._make([*zeros(5), steering, ascent_state])


def split_off_record(state: Any) -> tuple[Any, MonitorState | None]:
    """A method's state as it would be with no monitor, and the monitor's own."""
    if not isinstance(record := state.ascent_state, MonitorState):
        return state, None
    bare = state._replace(ascent_state=record.inner_ascent_state)
    return bare, record._replace(inner_ascent_state=None)


class Monitor:
    """One update's measurements. With no `record` it does nothing."""

    def __init__(self, call: Call, record: MonitorState | None, auto: AutoRadius | None) -> None:
        self._call, self._auto, self.record = call, auto, record

    def radius(self, given: jax.Array) -> jax.Array:
        steering = self.record and self.record.steering
        return self._warmed(steering.next_radius) if steering else given

    def _warmed(self, size: jax.Array) -> jax.Array:
        assert self._auto is not None
        return size * warmup(self._auto, self._call.state.step, size.dtype)

    def limited(self, climb: Perturbation) -> Perturbation:
        """For an ascent whose length can jump from one step to the next."""
        if not (self.record and self.record.steering):
            return climb
        length = norm(climb.epsilon, self._call.param_axes)
        most = self._warmed(self.record.steering.max_length)
        share = jnp.where(length > most, divide(most, length), 1)
        return climb._replace(epsilon=scale(share, climb.epsilon), share=share)

    def _if(self, due: Any, count: int, measure: Callable[[], jax.Array]) -> jax.Array:
        """`count` sizes if `due`, or else zeros."""
        call, dtype = self._call, self._call.state.radius.dtype

        def typed(sizes: jax.Array) -> jax.Array:
            return as_copies_like(sizes.astype(dtype), call.state, call.param_axes)

        return branch(due, lambda: typed(measure()), lambda: typed(jnp.zeros(count)))

    def ascent_sizes(
        self, due: Any, g_ascent: Tree, climb: Perturbation, radius: jax.Array
    ) -> jax.Array | None:
        """Taken before the second gradient, so that these trees need not be kept."""
        if self.record is None or not jax.tree.leaves(climb.weights):
            return None

        def measure() -> jax.Array:
            sizes = norms([g_ascent, climb.direction, climb.weights], self._call.param_axes)
            sizes = jnp.append(sizes, climb.share * radius * sizes[1])
            return batch_mean(sizes, self._call.batch_axes)

        return self._if(due, 4, measure)

    def measured(
        self, due: Any, ascent_sizes: jax.Array | None, g: Callable[[], Tree], g_s: Tree, state: Any
    ) -> MonitorState | None:
        """The record after a step with a second gradient."""
        record = self.record
        if record is None or ascent_sizes is None:
            return record

        def measure() -> jax.Array:
            first = g()
            return norms([first, g_s, Blend((g_s, first), (None, -1.0))], self._call.param_axes)

        sizes = jnp.concatenate([self._if(due, 3, measure), ascent_sizes])
        seen = Readings(*jax.lax.stop_gradient(sizes))
        new = record._replace(
            last_angle=seen.angle(),
            last_growth=divide(seen.g_s, seen.g),
            last_distance=divide(seen.epsilon, seen.weights),
            last_norm=seen.g,
        )
        new = keep_if(due & jnp.isfinite(sizes).all(), new, record)
        if self._auto and record.steering:
            # Where no measurement is due, `g` reads zero, which steers nothing.
            new = new._replace(steering=steer(self._auto, record.steering, seen, state.step))
        return new

    def stored(self, record: MonitorState | None, state: Any, cost: Callable[[], Any]) -> Any:
        """`state` with `record` in it, and this step's cost counted."""
        if record is None:
            return state
        mean = record.mean_gradients
        mean += (jnp.asarray(cost(), mean.dtype) - mean) / (1 + state.step.astype(mean.dtype))
        record = record._replace(mean_gradients=mean, inner_ascent_state=state.ascent_state)
        return state._replace(ascent_state=record)


def metrics(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """Scalars for a logger, from a method with `monitor=True` or `rho="auto"`.

    It works inside or outside `jit`, and costs nothing.

    Args:
        opt_state: The optimiser's state, with the method's anywhere inside it.

    Returns:
        A dict. The measured values are those of the last step that took both `g` and `g_s`.
        `momentum_sam` never does, and has the first two keys only.

        - `"radius"`: the `rho` of the last perturbation.
        - `"gradients_per_step"`: the mean so far. A cheap ascent counts by its share of the work.
        - `"angle"`: between `g` and `g_s`, in radians.
        - `"growth"`: `‖g_s‖/‖g‖`.
        - `"relative_radius"`: `‖ε̂‖/‖w‖`, on the perturbed leaves.
        - `"gradient_norm"`: `‖g‖`.

    Raises:
        ValueError: If the state does not hold exactly one method, or that one measures nothing.

    Example:
        >>> import jax.numpy as jnp, sam_optax
        >>> tx, w = sam_optax.sam(rho=0.5, monitor=True), jnp.array(1.0)
        >>> u, state = tx.update(2 * w, tx.init(w), w, grad_fn=lambda w: 2 * w)
        >>> {name: float(x) for name, x in sam_optax.metrics(state).items()}["growth"]
        1.5
    """
    found = method_states(opt_state)
    if len(found) != 1:
        raise ValueError(
            f"`opt_state` must hold one SAM method's state, but holds {len(found)}. Pass the whole"
            " optimiser's state: in Flax, `state.opt_state` or `optimizer.opt_state`."
        )
    # NNX wraps each array in a variable.
    state = jax.tree.map(lambda x: x[...], found[0], is_leaf=is_variable)
    if hasattr(state, "way_back"):
        return {"radius": state.radius, "gradients_per_step": jnp.ones_like(state.radius)}
    if not isinstance(record := state.ascent_state, MonitorState):
        raise ValueError('The method measures nothing. Give it `monitor=True` or `rho="auto"`.')
    return {
        "radius": state.radius,
        "gradients_per_step": record.mean_gradients,
        "angle": record.last_angle,
        "growth": record.last_growth,
        "relative_radius": record.last_distance,
        "gradient_norm": record.last_norm,
    }
