"""Passing keywords to optimisers, some of which take none."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from sam_optax._guards.categories import UnusedArgumentWarning, warn
from sam_optax._guards.inspection import traced
from sam_optax._guards.interception import Description, replacing_methods
from sam_optax._guards.jaxprs import reached
from sam_optax._numerics import Tree

# An optimiser ignores the keywords that it does not know, and so would hide a misspelling of these.
_KNOWN = {"ascent_fraction", "microbatches", "microbatch_weight", "axis_name", "refresh"}


def accepted(tx: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that `tx.update` takes, whatever the class of `tx`."""
    taken = inspect.signature(tx.update).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    return {name: x for name, x in keywords.items() if takes_all or name in taken}


def is_used(
    name: str, tx: Any, grads: Tree, state: optax.OptState, params: Tree, keywords: dict[str, Any]
) -> bool:
    """Whether one of the keywords may enter the optimiser's arithmetic. The method is left out."""

    def idle(method: Description) -> optax.GradientTransformationExtraArgs:
        if method.optimizer:
            return method.tx
        return method.tx._replace(update=lambda grads, state, *_, **__: (grads, state))

    def update(value: Tree) -> Any:
        with replacing_methods(idle):
            given = accepted(tx, {**keywords, name: value})
            return jax.tree.leaves(tx.update(grads, state, params, **given))

    program = traced(update, keywords[name])
    return program is None or bool(reached(program.jaxpr, program.jaxpr.invars))


def check_keywords(loss_fn: Callable, args: tuple, keywords: dict[str, Any], usage: str) -> None:
    """Refuses the keywords of a step that would be lost."""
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
    fix = "`step` takes both gradients from `loss_fn`, so leave it out."
    for name in keywords.keys() & {"grad_fn", "ascent_grad_fn"}:
        raise TypeError(f"`{name}` cannot be given: {fix} For a cheap ascent, pass `ascent_args`.")
    # A line search in the chain needs all three.
    if "value_fn" in keywords and not {"value", "grad"} <= keywords.keys():
        warn(UnusedArgumentWarning, f"The method ignores `value_fn`: {fix}")
    for name in keywords.keys() - _KNOWN:
        for meant in difflib.get_close_matches(name, _KNOWN, 1, cutoff=0.8):
            warn(UnusedArgumentWarning, f"`step` only passes `{name}` on. Did you mean `{meant}`?")
