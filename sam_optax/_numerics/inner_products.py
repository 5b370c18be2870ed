"""Inner products of whole trees, in one pass, that neither overflow nor underflow.

A product's range is twice its factors', so a sum that is out of range is replaced by that of the
trees magnified or shrunk by a power of two. Only elementwise operations and sums are used: `vdot`
and `ravel` would gather sharded leaves, and an accelerator runs `vdot` at reduced precision.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sam_optax._numerics import Tree, varying_axes
from sam_optax._numerics.arithmetic import add_scaled, flush_subnormal, scalar_dtype, widen
from sam_optax._numerics.many_leaves import sum_leaf_by_leaf, sum_together
from sam_optax._numerics.mesh_axes import Axes, as_varying, may_be_split, splitting_axes

Leaves = list[jax.Array]
# Which two of some trees make each inner product.
Pairs = tuple[tuple[int, int], ...]


class Sum(NamedTuple):
    """`first + factor · second`, left unevaluated so that measuring it does not store it."""

    first: Leaves
    factor: Any
    second: Leaves


def evaluated(tree: Leaves | Sum) -> Leaves:
    if not isinstance(tree, Sum):
        return widen(tree)
    factors = jax.lax.optimization_barrier([tree.factor] * len(tree.first))  # As for the scales.
    return [*map(add_scaled, tree.first, factors, tree.second)]


def inner_products(
    trees: Sequence[Leaves | Sum],
    pairs: Pairs,
    param_axes: Axes,
    scales: Sequence[Any] = (None,),
    add: Any = sum_leaf_by_leaf,
) -> jax.Array:
    """Plain sums: a row for each pair, and a column for each scale that multiplies the trees."""
    leaves, dtype = [*map(evaluated, trees)], scalar_dtype(trees)

    # Behind the barrier, XLA does not merge a scale with itself. Each use gets a copy of its own,
    # since a CPU would store a broadcast that two of them share.
    uses = 4 * sum(len(leaves[i]) for i, _ in pairs)
    copies = iter(jax.lax.optimization_barrier([list(scales)] * uses))

    def terms(x: jax.Array, y: jax.Array) -> Leaves:
        a, b = (
            [z if s is None else s * z for s in next(copies)]
            for z in (x.astype(dtype), y.astype(dtype))
        )
        return [u * v for u, v in zip(a, a if x is y else b, strict=True)]

    by_split: dict[Axes, list[list]] = defaultdict(lambda: [[] for _ in pairs])
    for row, (i, j) in enumerate(pairs):
        for x, y in zip(leaves[i], leaves[j], strict=True):
            reals = [(x.real, y.real), (x.imag, y.imag)] if jnp.iscomplexobj(x) else [(x, y)]
            by_split[param_axes and splitting_axes(x, param_axes)][row] += reals
    tables, nothing = [], [(jnp.zeros(()), jnp.zeros(()))]
    for split, rows in by_split.items():
        table = add([row or nothing for row in rows], terms)
        tables.append(jax.lax.psum(table, split) if split else table)
    return sum(tables[1:], tables[0])


@functools.partial(jax.jit, static_argnums=1)
def plain_norm(tree: Tree, param_axes: Axes) -> jax.Array:
    """A constant for differentiation, of a tree whose squares are in range. It needs no loop."""
    if not (leaves := jax.lax.stop_gradient(jax.tree.leaves(tree))):
        return jnp.zeros(())
    squares = functools.partial(inner_products, [leaves], ((0, 0),), param_axes)
    add = sum_leaf_by_leaf if may_be_split(leaves) else sum_together
    return jnp.sqrt(jax.lax.platform_dependent(cpu=squares, default=lambda: squares(add=add))[0, 0])


def _is_faint(sums: jax.Array) -> jax.Array:
    """Whether terms that underflow could matter to sums of this size."""
    return jnp.abs(sums) < 2.0 ** -int(0.35 * jnp.finfo(sums.dtype).maxexp)


def _until_in_range(
    trees: Sequence[Leaves | Sum], pairs: Pairs, param_axes: Axes, scales: jax.Array
) -> jax.Array:
    """A CPU makes a pass for each scale, so it takes the others only if the first does not do."""
    done, table = jnp.zeros((), jnp.int32), jnp.zeros((len(pairs), len(scales)), scales.dtype)
    columns = jnp.arange(len(scales))[None]
    if sum(x.size for x in jax.tree.leaves(trees)) > 2**20:
        # A sum with no scale is several times quicker, but it is compiled in addition.
        trees = jax.lax.optimization_barrier(trees)
        done, table = done + 1, jnp.where(columns == 0, inner_products(trees, pairs, param_axes), 0)

    def is_needed(carry: Any) -> jax.Array:
        done, plain = carry[0], carry[1][:, 0]
        return (done < len(scales)) & (_is_faint(plain) | ~jnp.isfinite(plain)).any()

    def one_more(carry: Any) -> Any:
        done, table = carry
        one = jnp.sign(scales[done])  # Or XLA would evaluate a `Sum` before the loop, and store it.
        tied = [x._replace(factor=one * x.factor) if isinstance(x, Sum) else x for x in trees]
        sums = inner_products(tied, pairs, param_axes, [scales[done]])
        return done + 1, jnp.where(columns == done, sums, table)

    start = done, table
    if jax.sharding.get_abstract_mesh().manual_axes:
        differing = {axis for x in jax.tree.leaves(trees) for axis in varying_axes(x)}
        start = as_varying(start, differing - set(param_axes))
    return jax.lax.while_loop(is_needed, one_more, start)[1]


@functools.partial(jax.jit, static_argnums=(1, 2))
def signed_roots(trees: Sequence[Leaves | Sum], pairs: Pairs, param_axes: Axes) -> jax.Array:
    """`sign(p)·√|p|` for each pair's real inner product `p`; zero where that is subnormal.

    The root has the range of the entries themselves, and it is not finite if an entry is not.
    """
    dtype = scalar_dtype(trees)
    shift = 2.0 ** int(0.65 * jnp.finfo(dtype).maxexp)
    up, down = jnp.asarray(shift, dtype), jnp.asarray(1 / shift, dtype)
    add = sum_leaf_by_leaf if may_be_split(trees) else sum_together
    with jax.debug_nans(False), jax.debug_infs(False):  # The sums that are not used may overflow.
        plain, magnified, shrunk = jax.lax.platform_dependent(
            cpu=lambda: _until_in_range(trees, pairs, param_axes, jnp.stack([up * down, up, down])),
            # An accelerator takes all three in one pass, and so needs no loop.
            default=lambda: inner_products(trees, pairs, param_axes, [None, up, down], add),
        ).T
        cases = [~jnp.isfinite(plain), _is_faint(plain) & jnp.isfinite(magnified)]
        best = jnp.where(cases[0], shrunk, jnp.where(cases[1], magnified, plain))
    undo = jnp.where(cases[0], up, jnp.where(cases[1], down, 1))
    return flush_subnormal(jnp.sign(best) * jnp.sqrt(jnp.abs(best)) * undo)
