"""What a training step gives its optimiser: the one implementation behind every `step`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.inspection import Gradient
from sam_optax._guards.named_axes import bound_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.jax_versions import INLINE
from sam_optax._numerics.mesh_axes import as_local, batch_mean
from sam_optax._numerics.tracing import is_staging
from sam_optax._params.views import floats, merge, trained_weights, zeros_like
from sam_optax._state import method_states
from sam_optax._training.cuts import Cuts, cut_gradients
from sam_optax._training.keywords import is_used, refuse_unused
from sam_optax._training.loss import Loss
from sam_optax.frame._gradients import Gradients, Reply


class Plan(NamedTuple):
    """Call `checked_update`, and then read the `Outputs` in `gradients.reply.aux`."""

    grads: Tree  # With a cheap ascent, only a stand-in.
    gradients: Gradients
    keywords: dict[str, Any]


def plan_step(
    tx: optax.GradientTransformation,
    loss: Loss,
    params: Tree,
    state: optax.OptState,
    args: tuple,
    keywords: dict[str, Any],
    cuts: Cuts,
    *,
    needs_grads: bool = False,
    model_state: tuple = (),
) -> Plan:
    """`needs_grads` asks for true `grads` even with a cheap ascent. `jit` drops them if unused."""
    axes, w, keywords = bound_axes(loss.axis_name), trained_weights(params), dict(keywords)
    whole: Gradient = functools.partial(loss.gradient, args=args)
    cheap = cost = None
    if any(x is not None for x in cuts):
        whole, cheap, cost = cut_gradients(loss, w, state, args, cuts, model_state)
    if is_staging():
        whole, cheap = _traced_once(whole), cheap and _traced_once(cheap)
    reply = Reply()
    gradients = Gradients(
        whole,
        cheap=cheap,
        cheap_cost=cost,
        only_to_save=cuts.ascent_fraction == "auto",
        aux_to=reply if cheap else None,
        aux_is_from_w=True,
        refresh=keywords.pop("refresh", None),
        axis_name=loss.axis_name,
        param_axes=keywords.pop("param_axes", None),
        reply=reply,
    )

    def value_fn(point: Tree) -> jax.Array:
        """The shards' mean loss. Its gradient is their mean too, which `pmap` would not make it."""
        fixed = jax.lax.stop_gradient(point)
        view, outputs = whole(as_local(fixed, axes))
        view, value = batch_mean((view, outputs.loss), axes)
        return value + optax.tree.vdot(view, optax.tree.sub(floats(point), floats(fixed))).real

    # What some optimisers want. Beside a cheap ascent, two of them are zeros unless they are used.
    zeros = zeros_like(w)
    given = {"value": jnp.zeros(()), "grad": zeros, "value_fn": value_fn, **keywords}
    for name in keywords:
        if not is_used([name], tx, zeros, state, params, given):
            refuse_unused(name)
    stand_ins = {"value", "grad"} - keywords.keys()
    if cheap and not needs_grads and not is_used(stand_ins, tx, zeros, state, params, given):
        return Plan(zeros, gradients, given)

    view, outputs = whole(as_local(w, axes))
    local, mean = merge(view, zeros), merge(batch_mean(view, axes), zeros)
    given |= {"value": batch_mean(outputs.loss, axes), "grad": mean, **keywords}
    reply.aux = None if cheap else outputs
    # A method averages for itself, after each shard has made its own perturbation.
    return Plan(local if method_states(state) else mean, gradients, given)


def _traced_once(gradient: Callable[[Tree], Any]) -> Callable[[Tree], Any]:
    """`gradient`, however many passes use it. It leaves no call in the program."""
    rest: list[Any] = []  # The result's structure, and those of its leaves that are not arrays.

    @functools.partial(jax.jit, inline=INLINE)
    def arrays(params: Tree) -> list[jax.Array | None]:
        leaves, structure = jax.tree.flatten(gradient(params))
        rest[:] = structure, [None if isinstance(x, jax.Array) else x for x in leaves]
        return [x if isinstance(x, jax.Array) else None for x in leaves]

    def call(params: Tree) -> Any:
        found = arrays(merge(floats(params), params))  # A weak type would make it trace again.
        leaves = [old if new is None else new for new, old in zip(found, rest[1], strict=True)]
        return jax.tree.unflatten(rest[0], leaves)

    return call
