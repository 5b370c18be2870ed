"""`rho="held_out"`: the angle to steer to, from the losses that the loop reports."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sam_optax._guards.arguments import Scalar
from sam_optax._numerics.arithmetic import divide, keep_if
from sam_optax._numerics.tracing import is_traced
from sam_optax._params.views import is_variable, without_variables
from sam_optax._state import HeldOutState, method_states, states_of_kind
from sam_optax.frame._auto_radius import WIDEST_ANGLE

State = TypeVar("State")


def _shares(losses: tuple, first: tuple) -> tuple[jax.Array, jax.Array]:
    """Each loss over its first report. If the training loss has passed zero, it counts as zero."""
    train, held_out = (divide(a - x, jnp.abs(a)) for x, a in zip(losses, first, strict=True))
    unit = jnp.maximum(train, 1)
    return 1 - train / unit, 1 - held_out / unit


def _wanted_angle(train: jax.Array, held_out: jax.Array) -> jax.Array:
    """From each loss as a share of its first report. docs/guides/auto-radius.md has the reasons."""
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
