"""The keywords of a step that cut the batch: a cheap ascent, and microbatches."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sam_optax._guards.arguments import check_function, check_integer
from sam_optax._guards.inspection import Gradient
from sam_optax._guards.named_axes import bound_axes
from sam_optax._numerics import Tree, can_be_traced
from sam_optax._numerics.mesh_axes import as_local
from sam_optax._params.views import is_variable
from sam_optax._state import method_states, takes_second_gradients, without_record
from sam_optax._training.loss import Loss
from sam_optax._training.microbatches import Arguments, Weight, accumulated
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
from sam_optax.frame._offset_method import NO_ASCENT


class Cuts(NamedTuple):
    """`step` describes them."""

    ascent_fraction: Fraction | None = None
    ascent_args: Callable[..., Any] | None = None
    microbatches: int | None = None
    microbatch_weight: Weight | None = None


def cut_gradients(
    loss: Loss, w: Tree, state: optax.OptState, args: tuple, cuts: Cuts, model_state: tuple = ()
) -> tuple[Gradient, Gradient | None, float | None]:
    """The whole batch's gradient, and if there is a cheap one, that and its share of the cost."""
    _check(args, *cuts)
    fraction, ascent_args, microbatches, weight = cuts
    if not (methods := method_states(state)):  # A plain optimiser shares the loop as a baseline.
        fraction = ascent_args = None
    elif (fraction or ascent_args) and not takes_second_gradients(methods):
        raise TypeError(NO_ASCENT)
    if fraction == "auto":
        passes = 1 if without_record(methods[0])[1] is None else 2  # Measuring takes one more.
        if passes * count_of_part(args[0], "auto") >= count_examples(args[0]):
            fraction = None
    is_cut = fraction or microbatches or weight
    given = find_batch(loss, w, args) if is_cut else Arguments(args)
    whole = accumulated(loss, w, given, microbatches, weight, model_state)
    if fraction:
        small = given.with_batch(subbatch(given.batch, fraction, methods[0].step))
    elif ascent_args:
        small = given._replace(all=arguments_for_ascent(ascent_args, args))
    else:
        return whole, None, None
    parts = microbatches and _parts_of(small.all, args, microbatches)
    cheap = accumulated(loss, w, small, parts, weight, model_state)
    return whole, cheap, share_of_batch(small.all, args)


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


_MOST_CANDIDATES = 4  # Each doubles the number of traces.


_FIX = (
    "Pass all that holds examples as one batch, as in `loss_fn(params, (x, y))`, and bind any other"
    " array of that length with `functools.partial`."
)


def find_batch(loss: Loss, w: Tree, args: tuple) -> Arguments:
    """The first argument, and those that the loss needs to be as long as it.

    A length proves nothing: BatchNorm may have as many features as the batch has examples. So the
    loss is traced on a batch of twice the length, with each choice of the arguments that could
    belong to it. Labels that stay short do not fit, nor do statistics that grow.
    """
    examples = count_examples(args[0])

    def has_rows(x: Any) -> bool:
        return not is_variable(x) and getattr(x, "shape", ())[:1] == (examples,)

    def trace(places: tuple[int, ...]) -> None:
        short = Arguments(args, places)
        long = jax.tree.map(lambda x: jnp.concatenate([x, x]) if has_rows(x) else x, short.batch)
        loss.evaluate(as_local(w, bound_axes(loss.axis_name)), short.with_batch(long).all, None)

    leaves = [jax.tree.leaves(x, is_leaf=is_variable) for x in args]
    candidates = [i for i in range(1, len(args)) if any(map(has_rows, leaves[i]))]
    if not candidates or examples == 1:
        return Arguments(args, (0, *candidates))
    counts = range(len(candidates) + 1) if len(candidates) <= _MOST_CANDIDATES else ()
    choices = [chosen for n in counts for chosen in itertools.combinations(candidates, n)]
    fitting = [x for x in choices if can_be_traced(functools.partial(trace, (0, *x)))]
    if len(fitting) == 1:
        return Arguments(args, (0, *fitting[0]))
    if choices and not fitting:
        try:
            jax.eval_shape(lambda: trace((0, *candidates)))
        except Exception as error:  # Each library has its own for shapes that do not fit.
            error.add_note(f"The step was trying which arguments of `loss_fn` to cut. {_FIX}")
            raise
    unclear = [i for i in candidates if len({i in chosen for chosen in fitting}) != 1]
    raise ValueError(
        f"The step cannot tell whether to cut {', '.join(f'`args[{i}]`' for i in unclear)} with the"
        f" batch, `args[0]`: the length, {examples}, may be the same by chance. {_FIX}"
    )
