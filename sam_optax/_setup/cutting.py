"""Whether a loss gives the same gradient once its batch is cut."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards.categories import SetupError
from sam_optax._numerics import Tree
from sam_optax._numerics.arithmetic import add_scaled
from sam_optax._numerics.dtypes import is_float
from sam_optax._numerics.norms import norm
from sam_optax._training.cuts import find_batch
from sam_optax._training.loss import Loss
from sam_optax._training.microbatches import Weight, accumulated, with_new_keys
from sam_optax._training.subbatch import count_examples

_ROUND_OFF = 0.05  # As a share of the gradient. It allows for bfloat16.


def check_cutting(
    loss: Loss, w: Tree, args: tuple, parts: int | None, weight: Weight | None, compiled: Callable
) -> None:
    """Compares the whole batch's gradient with the shuffled batch's, and with that of its `parts`.

    Dropout changes the gradient too, so only what goes well beyond a change of keys counts.
    """

    @compiled
    def whole(w: Tree, rows: jax.Array, draw: int) -> tuple[Tree, jax.Array, list]:
        given = find_batch(loss, w, args)
        given = given.with_batch(jax.tree.map(lambda x: _reordered(x, rows), given.batch))
        g, outputs = loss.gradient(w, with_new_keys(given, draw).all)
        return g, outputs.loss, [*filter(is_float, jax.tree.leaves(outputs.aux))]

    @compiled
    def in_parts(w: Tree) -> tuple[Tree, jax.Array, list]:
        g, outputs = accumulated(loss, w, find_batch(loss, w, args), parts, weight)(w)
        return g, outputs.loss, [*filter(is_float, jax.tree.leaves(outputs.aux))]

    def distance(other: Tree) -> float:
        return float(norm(add_scaled(other, -1, g), ()) / norm(g, ()))

    rows = np.arange(count_examples(args[0]))
    g, value, aux = whole(w, rows, 0)
    allowed = _ROUND_OFF + 2 * max(distance(whole(w, rows, draw)[0]) for draw in (1, 2, 3))
    if (off := distance(whole(w, np.random.default_rng(0).permutation(rows), 0)[0])) > allowed:
        raise SetupError(
            f"Shuffling the batch's rows changes the gradient by {off:.0%}, so they cannot be cut"
            " apart. The leading axis must be the examples, and no row may refer to another, as"
            " mixup's partners do: mix before the step, or cut the batch yourself with"
            " `ascent_args`. If the loss draws random numbers, pass their key as an argument."
        )
    if (parts or 1) == 1:  # An ascent needs no more than the direction.
        return
    cut, cut_value, cut_aux = in_parts(w)
    is_sum = norm(g, ()) > 1.4 * norm(cut, ()) and abs(value) > 1.4 * abs(cut_value)
    # BatchNorm sees each part alone, by design. Its aux does not shrink with the batch.
    has_statistics = any(
        x.ndim and x.shape in (y.shape, y.shape[1:]) for x, y in zip(aux, cut_aux, strict=True)
    )
    if is_sum or (distance(cut) > allowed and not has_statistics):
        raise SetupError(
            f"With `microbatches={parts}` the gradient is {distance(cut):.0%} off the true one."
            " The loss must be a mean over the examples, and not a sum or a comparison of them. If"
            " it divides by a count of tokens, give that count as `microbatch_weight`."
        )


def _reordered(x: Any, rows: jax.Array) -> Any:
    if not getattr(x, "shape", ()):
        return x
    x = jnp.asarray(x)
    sharding = jax.typeof(x).sharding
    return x.at[rows].get(out_sharding=sharding if sharding.mesh.explicit_axes else None)
