"""A batch's gradient, accumulated over its parts in the memory of one."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards.named_axes import bound_axes
from sam_optax._numerics import Tree, varying_axes
from sam_optax._numerics.arithmetic import add_scaled, cast_like, is_float, keep_if, nonzero, widen
from sam_optax._numerics.mesh_axes import Axes, as_local, as_varying, batch_mean
from sam_optax._params.views import floats, is_variable
from sam_optax._training.loss import Loss, Outputs
from sam_optax._training.subbatch import count_examples, explicit_shards, is_key

Weight = Callable[..., Any]


class Arguments(NamedTuple):
    """The loss's arguments after the parameters. Those at `places` are the batch."""

    all: tuple
    places: tuple[int, ...] = (0,)

    @property
    def batch(self) -> tuple:
        return tuple(self.all[i] for i in self.places)

    @property
    def others(self) -> tuple:
        return tuple(x for i, x in enumerate(self.all) if i not in self.places)

    def with_batch(self, batch: tuple) -> "Arguments":
        new = dict(zip(self.places, batch, strict=True))
        return self._replace(all=tuple(new.get(i, x) for i, x in enumerate(self.all)))


def accumulated(
    loss: Loss,
    w: Tree,
    args: Arguments,
    microbatches: int | None,
    weight: Weight | None,
    model_state: tuple = (),
) -> Callable[[Tree], tuple[Tree, Outputs]]:
    """From parameters like `w` to the gradient of the parts' weighted mean loss.

    `model_state` has trees that the loss may close over, and whose next values may be in its aux.
    """
    if microbatches is None and weight is None:
        return lambda params: loss.gradient(params, args.all)
    count, batch_axes = microbatches or 1, bound_axes(loss.axis_name)
    size = _size_of_part(args.batch, count)
    shares = _shares(args.batch, count, weight, batch_axes)

    def on_part(params: Tree, index: Any, changes: Any) -> tuple[Tree, Outputs]:
        part = args.with_batch(_part(args.batch, count, index))
        # With one key for all, every part would have the same dropout mask.
        return loss.gradient(
            params, (with_new_keys(part, index) if count > 1 else part).all, changes
        )

    start = None
    if loss.before:  # This pass only shows what changes, and `jit` drops it.
        like = on_part(as_local(w, batch_axes), 0, None)[1].changes
        start = jax.tree.map(
            lambda x, y: as_varying(x, varying_axes(y)),
            cast_like(loss.before(like), like),
            like,
        )

    def gradient(params: Tree) -> tuple[Tree, Outputs]:
        def add_part(carry: Any, index: jax.Array) -> Any:
            (total, changes), share = carry, shares[index]
            grads, new = on_part(params, index, changes)
            # A part of weight 0 may have a loss of 0/0, which a product with 0 would not remove.
            grads, value = jax.tree.map(lambda x: jnp.where(share == 0, 0, x), (grads, new.loss))
            changes = jax.tree.map(functools.partial(_change, share), new.changes, changes)
            return (add_scaled(total, share, grads), changes), (share * widen(value), new.aux)

        zeros = jax.tree.map(jnp.zeros_like, widen(floats(params)))
        zeros = as_varying(zeros, varying_axes(shares))
        (total, changes), (values, aux) = jax.lax.scan(add_part, (zeros, start), jnp.arange(count))
        if microbatches is None:
            aux = jax.tree.map(lambda x: x[0], aux)
        else:
            aux = _with_one_state(aux, (*args.others, *model_state), size, shares)
        return cast_like(total, floats(params)), Outputs(values.sum(), aux, changes)

    return gradient


def _size_of_part(batch: Tree, count: int) -> int:
    size, rest = divmod(examples := count_examples(batch), count)
    if rest:
        raise ValueError(
            f"`microbatches={count}` must divide the batch's {examples} examples. Pad the batch,"
            " and give the padding no weight in the loss and in `microbatch_weight`."
        )
    if size % (shards := math.lcm(*map(explicit_shards, jax.tree.leaves(batch)))):
        raise ValueError(
            f"`microbatches={count}` makes parts of {size} examples, which the {shards} devices"
            f" that split the batch cannot share. Choose one that divides {examples // shards}."
        )
    return size


def _with_one_state(aux: Tree, states: tuple, size: int, shares: jax.Array) -> Tree:
    """The stacked `aux`, in which what is the next value of one of `states` is the parts' mean."""

    def form(tree: Tree, start: int = 0) -> list[tuple]:
        leaves = jax.tree.leaves_with_path(tree)
        return [(jax.tree_util.keystr(at), np.shape(x)[start:], is_float(x)) for at, x in leaves]

    def is_telling(form: list[tuple]) -> bool:
        """Scalars may well be metrics, and a lone array of a part's length its predictions."""
        return any(shape and (path or shape[0] != size) for path, shape, _ in form)

    def is_state(tree: Tree) -> bool:
        return form(tree, 1) in forms

    def mean(x: jax.Array) -> jax.Array:
        if not is_float(x):  # Counters agree between the parts.
            return x[0]
        # Padding has no say, and may have statistics of 0/0. What shards share must stay shared.
        counts = (shares != 0) | ~shares.any() if varying_axes(shares) <= varying_axes(x) else None
        where = None if counts is None else counts.reshape(-1, *[1] * (x.ndim - 1))
        return jnp.nanmean(widen(x), 0, where=where).astype(x.dtype)

    forms = [*filter(is_telling, map(form, _collections(states)))] if jax.tree.leaves(aux) else []
    return jax.tree.map(
        lambda x: jax.tree.map(mean, x) if is_state(x) else x, aux, is_leaf=is_state
    )


def _collections(trees: Any) -> Iterator[Tree]:
    """Each tree and the dicts inside it: of all the variables, a loss may return only some."""
    for tree in trees:
        yield tree
        if isinstance(tree, Mapping):
            yield from _collections(x for x in tree.values() if isinstance(x, Mapping))


def _part(batch: Tree, count: int, index: Any) -> Tree:
    """Every `count`-th example from `index` on, so that none leaves its device."""

    def take(x: Any) -> Any:
        if not getattr(x, "shape", ()):
            return x
        by_part = x.reshape(x.shape[0] // count, count, *x.shape[1:])
        return jax.lax.dynamic_index_in_dim(by_part, index, 1, keepdims=False)

    return jax.tree.map(take, batch)


def _shares(batch: tuple, count: int, weight: Weight | None, batch_axes: Axes) -> jax.Array:
    """Each part's factor. Their sum is 1, or under `axis_name` it is 1 in the mean over shards."""
    if weight is None:
        return jnp.full(count, 1 / count, float)
    try:
        inspect.signature(weight).bind(*batch)
    except TypeError:
        raise TypeError(
            f"`microbatch_weight` is given a part of each argument that holds examples, here"
            f" {len(batch)}. For a loss of `x` and `y`, write `lambda x, y: (y >= 0).sum()`."
        ) from None
    weights = jax.lax.map(lambda index: weight(*_part(batch, count, index)), jnp.arange(count))
    if getattr(weights, "shape", None) != (count,):
        raise ValueError(
            "`microbatch_weight` must give one number for a part of the batch, as"
            ' `lambda part: part["mask"].sum()` does.'
        )
    weights = weights.astype(float)
    return weights / nonzero(batch_mean(weights.sum(), batch_axes))


def _change(share: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """A part of weight 0 leaves statistics alone. Counters, and what shards share, move on."""
    is_statistic = is_float(new) and varying_axes(share) <= varying_axes(new)
    return keep_if(share != 0, new, old) if is_statistic else new


def with_new_keys(args: Arguments, index: Any) -> Arguments:
    """With `index` folded into every key but those of single examples."""

    def fold(tree: Tree) -> Tree:
        return jax.tree.map(lambda x: _folded(x, index), tree, is_leaf=is_variable)

    batch = jax.tree.map(lambda x: x if np.shape(x) else fold(x), args.batch)
    rest = tuple(None if i in args.places else fold(x) for i, x in enumerate(args.all))
    return args._replace(all=rest).with_batch(batch)


def _folded(x: Any, index: Any) -> Any:
    """A key or an array of keys, typed or raw. Anything else stays as it is."""
    if is_variable(x) or not hasattr(x, "dtype"):  # NNX's streams advance by themselves.
        return x
    one = () if is_key(x) else jax.eval_shape(jax.random.PRNGKey, 0).shape
    if one and (x.dtype != jnp.uint32 or x.shape[-1:] != one):
        return x
    return jax.vmap(jax.random.fold_in, (0, None))(x.reshape(-1, *one), index).reshape(x.shape)
