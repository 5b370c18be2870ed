"""The layout of every saved state, and how to find one inside an optimiser's.

Later releases must open what users save: so field names, structure and pickle paths stay as here.
"""

import itertools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import divide, scale


class SAMState(NamedTuple):
    """The state of `sam` and of every other method that has no memory of its own.

    Attributes:
        step: How many updates have been made.
        radius: The `rho` of the last second gradient; 0 before the first.
        num_second_grads: How many updates took a second gradient.
        ascent_state: The ascent's own state.
    """

    step: jax.Array
    radius: jax.Array
    num_second_grads: jax.Array
    ascent_state: optax.OptState


class MethodState(NamedTuple):
    """The state of a method that has memory and names no `state_type`.

    Attributes:
        step: How many updates have been made.
        radius: The `rho` of the last second gradient; 0 before the first.
        num_second_grads: How many updates took a second gradient.
        ascent_state: The ascent's own state, which advances on those updates only.
        age: How many updates have been made since the last finite second gradient.
        memory: What the method's rules keep.
    """

    step: jax.Array
    radius: jax.Array
    num_second_grads: jax.Array
    ascent_state: optax.OptState
    age: jax.Array
    memory: Tree


class LookSAMState(NamedTuple):
    """The state of `looksam` and `look_layer_sam`.

    Attributes:
        step: How many updates have been made.
        radius: The `rho` of the last second gradient; 0 before the first.
        num_second_grads: How many updates took a second gradient.
        ascent_state: The ascent's own state, which advances on those updates only.
        g_v: The part of `g_s` orthogonal to `g` at the last good refresh; `None` on leaves that
            are empty or not floating-point.
        g_v_norm: Its norm, or 0 if it is mere round-off and so is not reused.
        angle: The angle between `g` and `g_s` at that refresh, in radians.
        age: How many updates have been made since that refresh.
    """

    step: jax.Array
    radius: jax.Array
    num_second_grads: jax.Array
    ascent_state: optax.OptState
    g_v: Tree
    g_v_norm: jax.Array
    angle: jax.Array
    age: jax.Array


class MomentumSAMState(NamedTuple):
    """The state of `momentum_sam`.

    Attributes:
        step: How many updates have been made.
        radius: How far the loop's parameters sit from `w`, once there is any momentum.
        momentum_grad: `m`, in float32 at least; `None` on leaves that are not perturbed.
        momentum_norm: `‖m‖`.
        inner_state: The wrapped optimiser's state.
    """

    step: jax.Array
    radius: jax.Array
    momentum_grad: Tree
    momentum_norm: jax.Array
    inner_state: optax.OptState

    def way_back(self) -> Tree:
        """`ρ·m/‖m‖`, which leads from the loop's parameters to `w`."""
        return scale(self.radius, divide(self.momentum_grad, self.momentum_norm))


class PerturbationState(NamedTuple):
    """The state of `perturbation`.

    Attributes:
        step: How many updates have been made.
        radius: The `rho` of the last one.
        ascent_state: The ascent's own state.
    """

    step: jax.Array
    radius: jax.Array
    ascent_state: optax.OptState


class RunningMeanState(NamedTuple):
    """The state of `smoothed_ascent` and `friendly_ascent`.

    Attributes:
        mean_grad: The running mean of the gradient, in float32 at least; `None` on leaves that are
            not perturbed.
        started: Whether it has seen a finite gradient yet.
    """

    mean_grad: Tree
    started: jax.Array


class SteeringState(NamedTuple):
    """What `rho="auto"` remembers, in the field `steering` of a `MonitorState`.

    Attributes:
        next_radius: The radius of the next perturbation, but for the warm-up; 0 at first.
        max_length: The limit on `‖ε̂‖` until the next measurement.
        first_norm: Not used. Saved states have it.
        last_probe: The step of the last measurement.
        has_range: Whether a radius has proved too large, after which it rises only slowly.
    """

    next_radius: jax.Array
    max_length: jax.Array
    first_norm: jax.Array
    last_probe: jax.Array
    has_range: jax.Array


class HeldOutState(NamedTuple):
    """What `rho="held_out"` remembers, in the field `steering` of a `MonitorState`."""

    radius_state: SteeringState
    target_angle: jax.Array
    reports: jax.Array
    first_train: jax.Array
    first_held_out: jax.Array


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


# A pickle names each class's module, so it is told of the one that the class was released in.
for _type, _path in {
    HeldOutState: "sam_optax._held_out",
    LookSAMState: "sam_optax._looksam",
    MethodState: "sam_optax.frame",
    MomentumSAMState: "sam_optax._momentum_sam",
    MonitorState: "sam_optax",
    PerturbationState: "sam_optax._perturbation",
    RunningMeanState: "sam_optax._averaged_ascent",
    SAMState: "sam_optax._sam",
    SteeringState: "sam_optax",
}.items():
    _type.__module__ = _path
    if "._" in _path:
        sys.modules[_path] = sys.modules[__name__]

_FRAME_FIELDS = {*MethodState._fields, "inner_state"} - {"memory"}


def make_state(state_type: Any, memory: Tree, **frame_fields: Any) -> Any:
    """`frame_fields` may have more than `state_type` keeps."""
    return with_memory(state_type._make(map(frame_fields.get, state_type._fields)), memory)


def memory_of(state: Any) -> Tree:
    """The field `memory` if there is one, or else a dict of the fields that are not the frame's."""
    fields = {name: x for name, x in state._asdict().items() if name not in _FRAME_FIELDS}
    return fields.get("memory", fields)


def with_memory(state: Any, memory: Tree) -> Any:
    return state._replace(memory=memory) if "memory" in state._fields else state._replace(**memory)


def first_record(dtype: Any, is_steered: bool, target_angle: float | None) -> MonitorState:
    """Only `"held_out"` has a `target_angle`. Each scalar is its own array, to be donated."""
    zeros = (jnp.zeros((), dtype) for _ in itertools.count())
    steering: Any = None
    if is_steered:
        counters = jnp.zeros((), jnp.int32), jnp.array(False)
        steering = SteeringState._make([*itertools.islice(zeros, 3), *counters])
    if target_angle is not None:
        angle, reports = jnp.asarray(target_angle, dtype), jnp.zeros((), jnp.int32)
        steering = HeldOutState(steering, angle, reports, next(zeros), next(zeros))
    return MonitorState._make([*itertools.islice(zeros, 5), steering, None])


def with_record(state: Any, record: MonitorState) -> Any:
    """A monitor has no field of its own: its record lies around the ascent's state."""
    return state._replace(ascent_state=record._replace(inner_ascent_state=state.ascent_state))


def without_record(state: Any) -> tuple[Any, MonitorState | None]:
    """A method's state as it would be with no monitor, and the monitor's record if there is one."""
    if not isinstance(record := getattr(state, "ascent_state", None), MonitorState):
        return state, None
    inner = record.inner_ascent_state
    return state._replace(ascent_state=inner), record._replace(inner_ascent_state=None)


def method_states(state: optax.OptState) -> list[Any]:
    """The outermost states of SAM methods and perturbations inside `state`."""
    return list(filter(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))


def _is_ours(x: Any) -> bool:
    """By its fields, since a user's method may have a class of its own."""
    if isinstance(x, Mapping) and {"step", "radius", "num_second_grads"} <= {*x}:
        # It would pass for a plain optimiser's, so reports would be lost and metrics empty.
        raise TypeError(
            "The method's state has been turned into dicts. After `nnx.split` or `nnx.state`,"
            " merge it and pass the `nnx.Optimizer`. Restore a checkpoint with"
            " `tx.init(params)` as the target."
        )
    fields = set(getattr(x, "_fields", ())) if isinstance(x, tuple) else set()
    return {"step", "radius"} <= fields and ("ascent_state" in fields or is_offset(x))


def is_offset(state: Any) -> bool:
    """Whether it is of a method that keeps the loop's parameters perturbed."""
    return hasattr(state, "way_back")


def takes_second_gradients(state: optax.OptState) -> bool:
    return any(hasattr(own, "num_second_grads") for own in method_states(state))


def states_of_kind(state: optax.OptState, kind: type | tuple[type, ...]) -> list[Any]:
    found = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in found if isinstance(x, kind)]
