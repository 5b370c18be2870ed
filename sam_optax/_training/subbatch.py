"""A part of the batch, for a cheap ascent."""

import math
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards import SetupWarning, warn
from sam_optax._guards.arguments import check_number
from sam_optax._numerics import Tree, is_traced

Fraction: TypeAlias = float | Literal["auto"]


def check_fraction(name: str, value: Any) -> None:
    if isinstance(value, str) and value == "auto":
        return
    check_number(name, value, "1 / 16", 'above 0 and at most 1, or "auto"', lambda x: 0 < x <= 1)
    if is_traced(value):
        raise TypeError(f"`{name}` decides a shape, so it must be a Python number, not traced.")


def count_examples(batch: Tree) -> int:
    lengths = {
        jax.tree_util.keystr(path) or "batch": x.shape[0]
        for path, x in jax.tree.leaves_with_path(batch)
        if getattr(x, "shape", ())
    }
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(
            "`batch` must hold arrays with one and the same number of examples on their leading"
            f" axis, but the lengths are {lengths}. Pass what is no example, such as a key, after"
            " it. Graphs and other batches that have no such axis cannot be cut by rows: for a"
            " cheap ascent give `ascent_args`, a function that returns a smaller batch, and"
            " accumulate with `optax.MultiSteps` after the method."
        )
    return max(lengths.values())


def count_of_part(batch: Tree, fraction: Fraction) -> int:
    """How many examples `subbatch` takes: as many from each device."""
    total, shards = count_examples(batch), count_shards(batch)
    share = min(1, max(1 / 16, 8 / total)) if fraction == "auto" else float(fraction)
    return shards * max(1, round(total * share / shards))


def share_of_batch(small: tuple, args: tuple) -> float:
    """The size of some of a loss's arguments beside the whole batch's, by the first that is cut."""

    def size(tree: Tree) -> int:
        return sum(x.size for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | np.ndarray))

    sizes = zip(map(size, small), map(size, args), strict=True)
    return next((part / whole for part, whole in sizes if 0 < part < whole), 1.0)


def subbatch(batch: Tree, fraction: Fraction, step: int | jax.Array = 0) -> Tree:
    """That share of the examples of every array in `batch`, and at least one.

    They are spread evenly along the leading axis. A batch that is split over devices stays evenly
    split with no communication: the number of examples is then rounded to a multiple of the number
    of devices.

    Args:
        batch: A tree of arrays of one length. Scalars, such as a `jax.random.key`, pass through.
        fraction: A Python number above 0 and at most 1. `"auto"` is a sixteenth, but eight examples
            at least.
        step: The count of steps so far, which may be traced. The rows move with it, so that every
            row has its turn.

    Returns:
        A tree like `batch`.

    Warns:
        SetupWarning: If that is one example, or if the devices make it far more than the share.

    Example:
        >>> import numpy as np, sam_optax
        >>> sam_optax.subbatch({"x": np.arange(8)}, 1 / 4)
        {'x': array([0, 4])}
    """
    check_fraction("fraction", fraction)
    total, count = count_examples(batch), count_of_part(batch, fraction)
    if fraction != "auto":
        _warn_of_count(count, total, float(fraction), count_shards(batch))
    blocks = math.gcd(total, count)
    size = total // blocks
    first = _first_row(step, size)
    rows = (first + np.arange(count // blocks) * total // count) % size

    def take(x: Any) -> Any:
        if not getattr(x, "shape", ()):
            return x
        if is_key(x):  # Older JAX cannot `take` from keys.
            return jax.random.wrap_key_data(
                take(jax.random.key_data(x)), impl=jax.random.key_impl(x)
            )
        # Block by block, so that no example leaves its device.
        by_block = x.reshape(blocks, size, *x.shape[1:])
        if isinstance(x, np.ndarray) and not is_traced(first):
            taken = by_block.take(rows, axis=1)
        elif len(rows) == 1:
            taken = jax.lax.dynamic_slice_in_dim(
                by_block, first, 1, 1, allow_negative_indices=False
            )
        else:
            taken = jnp.take(by_block, rows, axis=1, mode="clip")
        return taken.reshape(count, *x.shape[1:])

    return jax.tree.map(take, batch)


def _first_row(step: Any, size: int) -> Any:
    """By the golden ratio. In a plain cycle, a method that climbs every k-th step sees few rows."""
    golden = 0x9E3779B9
    if not is_traced(step):
        return (int(step) * golden % 2**32 >> 16) * size >> 16
    share = step.astype(jnp.uint32) * np.uint32(golden) >> 16
    return (share * size >> 16).astype(jnp.int32)


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _warn_of_count(count: int, total: int, fraction: float, shards: int) -> None:
    if count == 1 < total:
        why = "Its gradient is very noisy, and zero if the loss compares examples"
        fix = f'Raise the fraction to about {min(1, 8 / total):.2g}, or make it "auto"'
    elif count > 1.5 * fraction * total and shards > 1:
        why = f"It is rounded up to a multiple of the {shards} devices that may split the batch"
        fix = "Put all the examples on the leading axis, or cut them with `ascent_args=`"
    else:
        return
    warn(
        SetupWarning,
        f"A share of {fraction:.3g} of a batch of {total} comes to {count} of its examples, so an"
        f" ascent on it costs {count / total:.2g} gradients. {why}. {fix}.",
    )


def count_shards(batch: Tree) -> int:
    """Into how many parts devices may have split the batch."""
    of_arrays = (_shards(x) for x in jax.tree.leaves(batch) if getattr(x, "shape", ()))
    return math.gcd(count_examples(batch), math.lcm(*of_arrays))


def _shards(x: Any) -> int:
    if not isinstance(x, jax.Array):
        return 1
    if not is_traced(x):
        return x.shape[0] // x.sharding.shard_shape(x.shape)[0]
    mesh = jax.typeof(x).sharding.mesh
    # Types do not say which of a mesh's automatic axes split an array, so allow for them all.
    return explicit_shards(x) * math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def explicit_shards(x: Any) -> int:
    """Into how many parts the explicit axes of a mesh split the leading axis."""
    if not isinstance(x, jax.Array):
        return 1
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(tuple(sharding.spec)[:1]))


def arguments_for_ascent(ascent_args: Any, args: tuple) -> tuple:
    """`ascent_args(*args)` as a tuple. With one argument, it may return that one bare."""
    result = ascent_args(*args)
    structure: Any = jax.tree.structure(result)
    if len(args) == 1 and structure == jax.tree.structure(args[0]):
        return (result,)
    if not isinstance(result, tuple) or len(result) != len(args):
        raise TypeError(
            f"`ascent_args` must return a tuple of the loss's {len(args)} other arguments, as in"
            " `ascent_args=lambda batch, key: (sam_optax.subbatch(batch, 1 / 16), key)`."
        )
    return result
