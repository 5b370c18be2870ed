"""What a training step gives its optimiser: the one implementation behind every `step`."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.arguments import check_function, check_integer
from sam_optax._guards.known_states import method_states, states_of_kind, takes_second_gradients
from sam_optax._guards.named_axes import bound_axes
from sam_optax._numerics import Tree
from sam_optax._numerics.jax_versions import INLINE
from sam_optax._numerics.mesh_axes import AxisName, as_local, batch_mean
from sam_optax._numerics.tracing import is_staging
from sam_optax._params.views import floats, merge, trained_weights
from sam_optax._training.batch import Arguments, find_batch
from sam_optax._training.evaluation import Loss, Outputs
from sam_optax._training.keywords import accepted, is_used, refuse_unused
from sam_optax._training.microbatches import Weight, accumulated
from sam_optax._training.subbatch import (
    Fraction,
    arguments_for_ascent,
    check_fraction,
    count_examples,
    count_of_part,
    count_shards,
    share_of_batch,
    subbatch,
)
from sam_optax.frame._frozen import is_numeric
from sam_optax.frame._gradient_functions import StepGradient
from sam_optax.frame._metrics import MonitorState

_LINE_SEARCHES = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState


class Plan(NamedTuple):
    """Call `tx.update(grads, state, params, **keywords)`, and then read `outputs()`."""

    grads: Tree  # With a cheap ascent, only a stand-in.
    keywords: dict[str, Any]
    for_method: dict[str, Any]  # These are among the keywords, unless a line search refuses them.
    first: Outputs | None  # `None` with a cheap ascent, where the method takes every gradient.
    args: Arguments

    def outputs(self) -> Outputs:
        return self.first or self.for_method["grad_fn"].aux


def plan_step(
    tx: optax.GradientTransformation,
    loss: Loss,
    params: Tree,
    state: optax.OptState,
    args: tuple,
    keywords: dict[str, Any],
    *,
    ascent_fraction: Fraction | None = None,
    ascent_args: Callable[..., Any] | None = None,
    microbatches: int | None = None,
    microbatch_weight: Weight | None = None,
    axis_name: AxisName = None,
    aux_is_from_w: bool = True,
    needs_grads: bool = False,
    model_state: tuple = (),
) -> Plan:
    """`needs_grads` asks for true `grads` even with a cheap ascent. `jit` drops them if unused."""
    _check(args, ascent_fraction, ascent_args, microbatches, microbatch_weight)
    climbs, keywords = takes_second_gradients(state), dict(keywords)
    # A plain optimiser ignores what is meant for a method, so that a baseline can share the loop.
    for_method = {name: keywords.pop(name, None) for name in ("refresh", "param_axes")}
    for_method = {name: x for name, x in for_method.items() if x is not None}
    if (
        method_states(state)
        and not climbs
        and (ascent_fraction or ascent_args or "refresh" in for_method)
    ):
        raise TypeError(
            "`momentum_sam` climbs along its momentum on every step, and has no ascent to cheapen"
            " or to skip. Leave out `ascent_fraction`, `ascent_args` and `refresh`."
        )
    if not climbs:
        ascent_fraction = ascent_args = None
    if ascent_fraction == "auto":
        passes = 2 if states_of_kind(state, MonitorState) else 1  # Measuring takes one more.
        if passes * count_of_part(args[0], "auto") >= count_examples(args[0]):
            ascent_fraction = None
    axes, w = bound_axes(axis_name), trained_weights(params)
    is_cut = ascent_fraction or microbatches or microbatch_weight
    given_args = find_batch(loss, as_local(w, axes), args) if is_cut else Arguments(args)

    def gradient_on(args: Arguments, parts: int | None) -> Callable[[Tree], tuple[Tree, Outputs]]:
        gradient = accumulated(loss, w, args, parts, microbatch_weight, axes, model_state)
        return _traced_once(gradient) if is_staging() else gradient

    whole, cheap = gradient_on(given_args, microbatches), None
    grad_fn = StepGradient(whole)
    grad_fn.aux_is_from_w, grad_fn.only_to_save = aux_is_from_w, ascent_fraction == "auto"
    if ascent_fraction or ascent_args:
        if ascent_fraction:
            count = method_states(state)[0].step
            small = given_args.with_batch(subbatch(given_args.batch, ascent_fraction, count))
        else:
            small = given_args._replace(all=arguments_for_ascent(ascent_args, args))
        cheap = gradient_on(small, microbatches and _parts_of(small.all, args, microbatches))
        grad_fn.ascent_share = share_of_batch(small.all, args)

    def value_fn(point: Tree) -> jax.Array:
        """The shards' mean loss. Its gradient is their mean too, which `pmap` would not make it."""
        fixed = jax.lax.stop_gradient(point)
        view, outputs = whole(as_local(fixed, axes))
        view, value = batch_mean((view, outputs.loss), axes)
        return value + optax.tree.vdot(view, optax.tree.sub(floats(point), floats(fixed))).real

    for_method["grad_fn"] = grad_fn
    if cheap:
        for_method["ascent_grad_fn"] = lambda point: cheap(point)[0]
    if axis_name is not None:
        for_method["axis_name"] = axis_name
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if is_numeric(x) else None, w)
    given = {"value": jnp.zeros(()), "grad": zeros, "value_fn": value_fn, **keywords}
    if not states_of_kind(state, _LINE_SEARCHES):
        given |= for_method
    for name in keywords:
        if not is_used([name], tx, zeros, state, params, given):
            refuse_unused(name)
    stand_ins = {"value", "grad"} - keywords.keys()
    if cheap and not needs_grads and not is_used(stand_ins, tx, zeros, state, params, given):
        return Plan(zeros, accepted(tx, given), for_method, None, given_args)

    view, outputs = whole(as_local(w, axes))
    local, mean = merge(view, zeros), merge(batch_mean(view, axes), zeros)
    given |= {"value": batch_mean(outputs.loss, axes), "grad": mean, **keywords}
    # A method averages for itself, after each shard has made its own perturbation.
    grads = local if method_states(state) else mean
    return Plan(grads, accepted(tx, given), for_method, None if cheap else outputs, given_args)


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


def _parts_of(small: tuple, args: tuple, microbatches: int) -> int | None:
    """Into how few parts the ascent's examples go, if none is to be larger than a microbatch."""
    examples, most = count_examples(small[0]), count_examples(args[0]) // microbatches
    shards = math.gcd(count_shards(small[0]), most)  # Each part is split as the batch is.
    size = max(n for n in range(shards, most + 1, shards) if not examples % n)
    return examples // size if size < examples else None


def _check(args: tuple, fraction: Any, ascent_args: Any, microbatches: Any, weight: Any) -> None:
    if fraction is not None:
        check_fraction("ascent_fraction", fraction)
    if ascent_args is not None:
        check_function("ascent_args", ascent_args, "lambda batch: subbatch(batch, 1 / 16)")
        if fraction is not None:
            raise TypeError("Give `ascent_fraction` or its general form `ascent_args`, not both.")
    if microbatches is not None:
        check_integer("microbatches", microbatches, 4, least=1)
        if not isinstance(microbatches, numbers.Integral):
            raise TypeError("`microbatches` decides a shape, so it must be a Python int.")
    if weight is not None:
        check_function("microbatch_weight", weight, 'lambda part: part["mask"].sum()')
    if not args and any(x is not None for x in (fraction, microbatches, weight)):
        raise TypeError(
            "There is no batch to cut. Pass it to `step` as the loss's first argument after the"
            " parameters, and do not close over it."
        )
