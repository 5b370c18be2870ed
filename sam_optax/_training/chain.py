"""One update of the whole chain, which is refused unless its method stands where it must.

A chain's links ignore in silence the keywords that they do not know, so those are checked too.
"""

import difflib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import optax

from sam_optax._guards import NoMethodWarning, SetupError, warn
from sam_optax._numerics import Tree, can_be_traced
from sam_optax._params.views import floats, others, select, with_values, zeros_like
from sam_optax._state import is_offset, method_states, states_of_kind, takes_second_gradients
from sam_optax._training.cuts import Cuts
from sam_optax.frame._gradients import Gradients, no_function

ORDER = "`optax.chain(method, clipping, weight decay, optimizer)`"


def checked_update(
    tx: Any,
    gradients: Gradients,
    updates: Tree,
    state: optax.OptState,
    params: Tree,
    **keywords: Any,
) -> tuple[Tree, optax.OptState]:
    """`tx.update(updates, state, params)`, in which the very arrays sent must reach the method."""
    _check_links(state)
    updates, new_state = update_with(gradients, tx, updates, state, params, keywords)
    reply = gradients.reply
    method = reply.method
    if not method and gradients.whole is not no_function and takes_second_gradients(state):
        raise SetupError(
            "Something around the method replaces the step's `grad_fn`, so the step cannot tell it"
            f" what to do. Put the method first, with nothing around it: {ORDER}."
        )
    if method and not method.wraps_optimizer and not _are_same(reply.received, reply.sent):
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
    return held_still(updates, params, reply.frozen), new_state


def held_still(updates: Tree, params: Tree, frozen: Tree = None) -> Tree:
    """With zeros, whatever the weight decay, on leaves that are frozen or not floating-point."""
    if isinstance(params, optax.LookaheadParams):
        frozen = optax.LookaheadParams(frozen, frozen)
    moving = select(updates, others(floats(params), frozen))
    return with_values(moving, zeros_like(others(params, moving)))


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


_LINE_SEARCHES = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState


def update_with(
    gradients: Gradients, tx: Any, grads: Tree, state: optax.OptState, params: Tree, keywords: dict
) -> tuple[Tree, optax.OptState]:
    """`tx.update`, with `gradients` as its `grad_fn`."""
    keywords = keywords | {"grad_fn": gradients}
    if "value_fn" in keywords and states_of_kind(state, _LINE_SEARCHES):
        # A line search refuses every keyword that its `value_fn` does not name.
        own = functools.partial(keywords["value_fn"], **take_named(keywords["value_fn"], keywords))
        keywords["value_fn"] = lambda point, grad_fn=None: own(point)
    return tx.update(grads, state, params, **accepted(tx, keywords))


def accepted(tx: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that `tx.update` takes, whatever the class of `tx`."""
    taken = inspect.signature(tx.update).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    return {name: x for name, x in keywords.items() if takes_all or name in taken}


class _Useless:
    """Any use of it raises, even a comparison."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError

    __bool__ = __eq__ = __str__ = _refuse


def is_used(
    names: Iterable[str],
    tx: Any,
    grads: Tree,
    state: optax.OptState,
    params: Tree,
    keywords: dict[str, Any],
) -> bool:
    """Whether the optimiser needs any of these keywords, by a trace in which the method is idle."""
    idle = Gradients(lambda _: (grads, None), is_rehearsal=True)
    given = keywords | dict.fromkeys(names, _Useless())
    # `typeof` refuses one that is handed on as it is. Any other fault shows in the real update too.
    return not can_be_traced(
        lambda: jax.tree.map(jax.typeof, update_with(idle, tx, grads, state, params, given))
    )


def refuse_unused(name: str) -> NoReturn:
    near = difflib.get_close_matches(
        name, ["has_aux", "axis_name", "refresh", *Cuts._fields], 1, 0.8
    )
    meant = "".join(f" Did you mean `{x}`?" for x in near)
    raise TypeError(
        f"Neither the step nor the optimiser uses `{name}`.{meant} A method's options, such as"
        " `rho` and `frozen`, are given when it is made. The loss gets its arguments by position,"
        " or from `functools.partial`."
    )


def check_keywords(loss_fn: Callable, args: tuple, keywords: dict[str, Any], usage: str) -> None:
    """Refuses the keywords of a step that are meant for the loss, or that would replace it."""
    if not callable(loss_fn):
        raise TypeError(
            f"`loss_fn` must be a function, as in `{usage}`, but got a {type(loss_fn).__name__}."
        )
    unfilled = [*inspect.signature(loss_fn).parameters][1 + len(args) :] if keywords else []
    if lost := keywords.keys() & unfilled:
        raise TypeError(
            f"Keywords go to the optimiser, so `loss_fn` would not get {sorted(lost)}. Pass them by"
            " position, or bind them with `functools.partial`."
        )
    for name in keywords.keys() & {"grad_fn", "ascent_grad_fn"}:
        raise TypeError(
            f"`{name}` cannot be given: `step` takes both gradients from `loss_fn`, so leave it"
            " out. For a cheap ascent, pass `ascent_args`."
        )


def take_named(function: Callable, keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the keywords that the user's own override names."""
    names = inspect.signature(function).parameters.keys() & keywords.keys()
    return {name: keywords.pop(name) for name in names}
