"""What a step sees of the chain around its method, while it is traced."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sam_optax._ascents.masked import perturbed_leaves
from sam_optax._guards.categories import NoMethodWarning, SetupError, warn
from sam_optax._guards.interception import Description, replacing_methods
from sam_optax._guards.known_states import method_states, states_of_kind, takes_second_gradients
from sam_optax._numerics import Tree
from sam_optax._params.masks import apply_mask
from sam_optax._params.views import floats, is_none, others, select
from sam_optax._training.keywords import accepted
from sam_optax.frame._frozen import Frozen, is_numeric

ORDER = "`optax.chain(method, clipping, weight decay, optimizer)`"


def warn_unless_method(state: optax.OptState) -> None:
    if not method_states(state):  # Not an error, so that a baseline can share the loop.
        warn(
            NoMethodWarning,
            "The optimiser holds no SAM method, so this step is taken without SAM. Put one first in"
            " its chain: `optax.chain(sam_optax.sam(rho=0.05), optimizer)`.",
        )


def watched(
    tx: Any, grads: Tree, for_method: dict[str, Any]
) -> optax.GradientTransformationExtraArgs:
    """`tx`, refused unless the very arrays `grads` reach one method, which gets `for_method` too.

    Whatever weight decay there is in the chain, its updates are zero on the leaves that are frozen
    or not floating-point.
    """

    def update(updates: Tree, state: optax.OptState, params: Tree = None, **keywords: Any) -> Any:
        _check_links(tx, state)
        met: list[Description] = []
        returned: list[Tree] = []

        def stand_in(method: Description) -> optax.GradientTransformationExtraArgs:
            def update(received: Tree, *args: Any, **keywords: Any) -> Any:
                # Only the first call is the chain's own: the loss may hold an optimiser too.
                if met:
                    return method.tx.update(received, *args, **keywords)
                met.append(method)
                if not method.optimizer:
                    _check_first(method, received, grads)
                    keywords = for_method | keywords
                u, state = method.tx.update(received, *args, **keywords)
                returned.append(u)
                return u, state

            return method.tx._replace(update=update)

        with replacing_methods(stand_in):
            updates, new_state = tx.update(updates, state, params, **accepted(tx, keywords))
        if met and met[0].optimizer and _is_in_plain_chain(state):
            _check_last(met[0], returned[0], updates, params)
        trained = others(floats(params), _frozen_leaves(met[0], params) if met else None)
        return jax.tree.map(
            _kept_still, select(updates, trained), params, is_leaf=is_none
        ), new_state

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _kept_still(update: Any, w: Tree) -> Tree:
    if update is not None:
        return update
    return jax.tree.map(lambda x: jnp.zeros_like(x) if is_numeric(x) else None, w)


def _check_links(tx: Any, state: optax.OptState) -> None:
    alone = getattr(tx.update, "description", None)
    if len(method_states(state)) > 1:
        raise SetupError(
            "There are two methods or more in the chain, and each undoes the one before. Keep one,"
            " and combine ideas through its `ascent=`."
        )
    if alone and not alone.optimizer:
        raise SetupError(f"Updates go up the gradient: there is no optimiser. Use {ORDER}.")
    if (
        takes_second_gradients(states_of_kind(state, optax.ApplyIfFiniteState))
        and len(optax.tree.get_all_with_path(state, "last_finite")) == 1
    ):
        raise SetupError(
            "Around the method, `optax.apply_if_finite` misses the second gradient. Put it after:"
            " `optax.chain(method, optax.apply_if_finite(optimizer, 10))`."
        )


def _are_same(one: Tree, other: Tree) -> bool:
    return all(map(operator.is_, jax.tree.leaves(one), jax.tree.leaves(other)))


def _check_first(method: Description, received: Tree, grads: Tree) -> None:
    if not _are_same(received, grads):
        raise SetupError(
            f"The gradient is clipped before `{method.name}`, or accumulated around it, or"
            " something else changes the gradient before it. The second gradient replaces the"
            " first, so that is lost."
            f" Put the method first: {ORDER}. To accumulate, use"
            " `optax.chain(method, optax.MultiSteps(optimizer, k))`."
        )


def _is_in_plain_chain(state: optax.OptState) -> bool:
    """A wrapper such as `MultiSteps` makes new arrays of a method's updates, and may do no harm."""
    if type(state) is tuple or isinstance(state, dict):
        return any(map(_is_in_plain_chain, state.values() if isinstance(state, dict) else state))
    return hasattr(state, "way_back")


def _check_last(method: Description, returned: Tree, updates: Tree, params: Tree) -> None:
    perturbed = perturbed_leaves(method.mask, Frozen(method.frozen, params).trained)
    if not _are_same(select(returned, perturbed), select(updates, perturbed)):
        raise SetupError(
            f"Something after `{method.name}` changes its updates, so it loses track of the"
            " unperturbed weights and `eval_params` is wrong. Move that inside:"
            f" `{method.name}(optax.chain(optimizer, that), rho)`."
        )


def _frozen_leaves(method: Description, params: Tree) -> Tree:
    if method.frozen is None:
        return None
    if isinstance(params, optax.LookaheadParams):
        return optax.LookaheadParams(*(_frozen_leaves(method, part) for part in params))
    return floats(apply_mask(method.frozen, params, params, "frozen"))
