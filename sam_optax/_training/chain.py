"""One update of the whole chain, which is refused unless its method stands where it must."""

import operator
from typing import Any

import jax
import optax

from sam_optax._guards.categories import NoMethodWarning, SetupError, warn
from sam_optax._numerics import Tree
from sam_optax._params.views import floats, others, select, with_values, zeros_like
from sam_optax._state import is_offset, method_states, states_of_kind, takes_second_gradients
from sam_optax._training.keywords import update_with
from sam_optax.frame._gradients import Gradients

ORDER = "`optax.chain(method, clipping, weight decay, optimizer)`"


def checked_update(
    tx: Any,
    grads: Tree,
    gradients: Gradients,
    updates: Tree,
    state: optax.OptState,
    params: Tree,
    **keywords: Any,
) -> tuple[Tree, optax.OptState]:
    """`tx.update(updates, state, params)`, in which the very arrays `grads` must reach the method.

    Whatever weight decay there is in the chain, the result is zero on the leaves that are frozen or
    not floating-point.
    """
    _check_links(state)
    updates, new_state = update_with(gradients, tx, updates, state, params, keywords)
    reply = gradients.reply
    method, frozen = reply.method, reply.frozen
    if method and not method.wraps_optimizer and not _are_same(reply.received, grads):
        raise SetupError(
            f"The gradient is clipped before `{method.name}`, or accumulated around it, or"
            " something else changes the gradient before it. The second gradient replaces the"
            f" first, so that is lost. Put the method first: {ORDER}. To accumulate, use"
            " `optax.chain(method, optax.MultiSteps(optimizer, k))`."
        )
    for own in _offsets_in_plain_chain(state) if method and method.wraps_optimizer else ():
        perturbed = jax.eval_shape(own.way_back)
        if not _are_same(select(reply.returned, perturbed), select(updates, perturbed)):
            raise SetupError(
                f"Something after `{method.name}` changes its updates, so it loses track of the"
                " unperturbed weights and `eval_params` is wrong. Move that inside:"
                f" `{method.name}(optax.chain(optimizer, that), rho)`."
            )
    if isinstance(params, optax.LookaheadParams):
        frozen = optax.LookaheadParams(frozen, frozen)
    moving = select(updates, others(floats(params), frozen))
    return with_values(moving, zeros_like(others(params, moving))), new_state


def _check_links(state: optax.OptState) -> None:
    methods = method_states(state)
    if len(methods) > 1:
        raise SetupError(
            "There are two methods or more in the chain, and each undoes the one before. Keep one,"
            " and combine ideas through its `ascent=`."
        )
    if methods and methods[0] is state and not is_offset(state):
        raise SetupError(f"Updates go up the gradient: there is no optimiser. Use {ORDER}.")
    guards = states_of_kind(state, optax.ApplyIfFiniteState)
    if (
        guards
        and takes_second_gradients(guards)
        and len(optax.tree.get_all_with_path(state, "last_finite")) == 1
    ):
        raise SetupError(
            "Around the method, `optax.apply_if_finite` misses the second gradient. Put it after:"
            " `optax.chain(method, optax.apply_if_finite(optimizer, 10))`."
        )


def _are_same(one: Tree, other: Tree) -> bool:
    return all(map(operator.is_, jax.tree.leaves(one), jax.tree.leaves(other)))


def _offsets_in_plain_chain(state: optax.OptState) -> list[Any]:
    """A wrapper such as `MultiSteps` makes new arrays of a method's updates, and may do no harm."""
    if type(state) is tuple or isinstance(state, dict):
        links = state.values() if isinstance(state, dict) else state
        return [own for link in links for own in _offsets_in_plain_chain(link)]
    return [state] if is_offset(state) else []


def warn_unless_method(state: optax.OptState) -> None:
    if not method_states(state):  # Not an error, so that a baseline can share the loop.
        warn(
            NoMethodWarning,
            "The optimiser holds no SAM method, so this step is taken without SAM. Put one first in"
            " its chain: `optax.chain(sam_optax.sam(rho=0.05), optimizer)`.",
        )
