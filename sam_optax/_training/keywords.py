"""Passing keywords down a chain, whose links ignore in silence those that they do not know."""

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import optax

from sam_optax._numerics import Tree
from sam_optax._state import states_of_kind
from sam_optax._training.cuts import Cuts
from sam_optax.frame._gradients import Gradients, Reply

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
    reply: Reply | None = None,
) -> bool:
    """Whether the optimiser needs any of these keywords, by a trace in which the method is idle."""
    idle = Gradients(lambda _: (grads, None), is_rehearsal=True, reply=reply or Reply())
    given = keywords | dict.fromkeys(names, _Useless())
    try:
        jax.eval_shape(lambda: update_with(idle, tx, grads, state, params, given))
    except Exception:  # If the fault lies elsewhere, the real update raises it again.
        return True
    return False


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
