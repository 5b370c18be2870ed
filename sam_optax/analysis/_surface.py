"""The loss on a random plane, on the plane of a training run, and between two solutions."""

import functools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards import warn
from sam_optax._guards.arguments import check_integer, check_number
from sam_optax._numerics.arithmetic import scalar_dtype
from sam_optax._params.layouts import Channels, Layout, layouts, with_axes
from sam_optax._params.roles import roles
from sam_optax._params.views import Mask
from sam_optax.analysis._objective import (
    BatchWeight,
    LossFn,
    Objective,
    Run,
    progress_bar,
    require_finite,
    value,
)
from sam_optax.analysis._vectors import Space, Vector, combination, joined, norm, random_like

_MOST_POINTS = 1001
_NUMBERS_AT_ONCE = 2**21


class LossSurface(NamedTuple):
    """The loss on a plane: `loss[j, i]` is that at `w + x[i]·d₁ + y[j]·d₂`, as Matplotlib expects.

    Attributes:
        x: Steps along the first direction.
        y: Steps along the second direction.
        loss: The losses, of shape `(len(y), len(x))`.
    """

    x: np.ndarray
    y: np.ndarray
    loss: np.ndarray


class LossLine(NamedTuple):
    """The loss on a line: `loss[i]` is that at `start + t[i]·(end − start)`.

    Attributes:
        t: Positions, with the two solutions at 0 and 1.
        loss: The loss at each.
    """

    t: np.ndarray
    loss: np.ndarray


class TrajectorySurface(NamedTuple):
    """A path of training, and the loss around it.

    Attributes:
        surface: The loss on the plane. The last checkpoint is at (0, 0), and the units are those
            of the parameters.
        path: Each checkpoint's place on the plane, of shape `(checkpoints, 2)`.
        explained_variance: The share of the checkpoints' variance along each of the two axes.
    """

    surface: LossSurface
    path: np.ndarray
    explained_variance: np.ndarray


def _check_grid(points: int) -> None:
    check_integer("points", points, 25, least=2)
    if points > _MOST_POINTS:
        raise ValueError(
            f"`points` is {points:,}, so the grid would take {points**2:,} evaluations of the loss."
            f" The limit is {_MOST_POINTS:,}, and 25 to 51 draw a smooth surface."
        )


def _surface_on(
    objective: Objective, plane: Sequence[Vector], x: np.ndarray, y: np.ndarray, progress: bool
) -> LossSurface:
    steps = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    losses = _losses(objective, plane, steps, [objective.space.origin], progress)
    return LossSurface(x, y, losses.reshape(len(y), len(x)))


def _losses(
    objective: Objective,
    directions: Sequence[Vector],
    steps: np.ndarray,
    solutions: Sequence[Vector],
    progress: bool,
) -> np.ndarray:
    """The loss at each row of `steps`, in one pass. It must be finite at `solutions`."""

    def on_batch(run: Run) -> tuple[list[float], Vector]:
        for solution in solutions:
            require_finite(run(value, solution)[0])
        losses = []
        for step in steps:
            point = combination([(1, objective.space.origin), *zip(step, directions, strict=True)])
            losses.append(float(run(value, point)[0]))
            del point  # Or two would be held at once.
            bar.update()
        return losses, []

    with progress_bar("Loss", objective.batch_count * len(steps), "evaluations", progress) as bar:
        losses, _ = objective.mean(on_batch)
    if failures := np.count_nonzero(~np.isfinite(losses)):
        warn(
            RuntimeWarning,
            f"The loss is not finite at {failures} of {len(steps)} points, which plots leave "
            "blank. Stay closer to the parameters to avoid them.",
        )
    return losses


def _filter_directions(
    space: Space, params: Any, key: jax.Array, axis: Channels, stacked: Mask
) -> list[Vector]:
    """Two random directions, in which each filter moves by its own norm (Li et al., 2018)."""
    pairs = zip(space.origin, roles(params, stacked), strict=True)
    is_matrix = [x is not None and role == "matrix" for x, role in pairs]
    within = [
        _filter_axes(layout, axis, matrix) if x is not None and matrix == any(is_matrix) else None
        for x, layout, matrix in zip(space.origin, layouts(params, stacked), is_matrix, strict=True)
    ]
    noises = (random_like(space.origin, part) for part in jax.random.split(key))
    return [list(map(_normalised, space.origin, noise, within)) for noise in noises]


def _filter_axes(layout: Layout, axis: Channels, is_matrix: bool) -> tuple[int, ...]:
    """The axes that one filter spans. Anything but a matrix is one filter."""
    found: Iterable[int] = range(len(layout.shape))
    if is_matrix:
        given = axis(layout.name, layout.shape) if callable(axis) else None if axis == -1 else axis
        is_flat = sum(size > 1 for size in layout.shape) < 3
        if layout.letters is not None:  # Of matrices, only PyTorch's and Equinox's are turned.
            is_flat = len(layout.shape) == 2 and not layout.name.endswith("weight")
        if given is None and is_flat and not layout.seems_stacked:
            given = -1
        # Each of attention's heads has filters of its own.
        found = with_axes([layout], "filter_axis", given)[0].axes("ik")
    return tuple(i + (layout.stack_axis is not None and i >= layout.stack_axis) for i in found)


@functools.partial(jax.jit, static_argnums=2)
def _normalised(weights: Any, noise: Any, within: tuple[int, ...] | None) -> Any:
    if within is None:  # The leaf stays put.
        return jax.tree.map(lambda x: 0 * x, noise)
    size = functools.partial(jnp.linalg.vector_norm, axis=within, keepdims=True)
    return jax.tree.map(lambda x: x * (size(joined(weights)) / size(joined(noise))), noise)


def loss_surface(
    loss_fn: LossFn,
    params: Any,
    key: jax.Array | None = None,
    *,
    directions: Sequence[Any] | None = None,
    span: float = 1.0,
    points: int = 25,
    filter_axis: Channels = -1,
    stacked: Mask = None,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> LossSurface:
    """Evaluates the loss on a square grid in a plane through `params`.

    With `key`, the plane's two directions are random and filter-normalised: each filter of a
    direction (the weights of one output unit) has the norm of that filter of `params`. Each head
    of Flax's or Keras's attention has filters of its own. Biases and scales stay put, whatever
    their shape, and so do other vectors. If there is no matrix at all, each leaf is one filter. Use
    one key for all the solutions that you compare.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        key: A random key for the directions. Give this or `directions`.
        directions: Two pytrees like `params`, such as the top eigenvectors. They are not rescaled.
        span: The grid runs from `-span` to `span` along each direction.
        points: Grid points along each direction, at most 1,001. An odd number puts one on
            `params`.
        filter_axis: The axis of a kernel that indexes its output units, or a function as for
            `quantize`'s `channel_axis`. With -1, a `weight` and any kernel of more than two axes
            are looked up by name and shape, and such a kernel is refused if that leaves a doubt.
        stacked: The leaves whose first axis counts layers, given like a mask, or with another
            axis's number for True. Each layer has filters of its own, and `filter_axis` counts
            the axes of one layer.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches to average the loss over. It is read once.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Returns:
        The grid and its losses. A loss that is not finite away from `params` stays so, with a
        warning.

    Raises:
        ValueError: If there is not exactly one of `key` and `directions`, or a direction is zero or
            unlike `params`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):
        ...     return w[0] ** 2 + 3 * w[1] ** 2
        >>> surface = analysis.loss_surface(loss, jnp.zeros(2), directions=[*jnp.eye(2)], points=3)
        >>> surface.loss.tolist()
        [[4.0, 3.0, 4.0], [1.0, 0.0, 1.0], [4.0, 3.0, 4.0]]
    """
    check_number("span", span, 1.0, "a finite number > 0", lambda x: 0 < x < np.inf)
    _check_grid(points)
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    space = objective.space
    if key is not None and directions is None:
        plane = _filter_directions(space, params, key, filter_axis, stacked)
    elif key is None and isinstance(directions, Sequence) and len(directions) == 2:
        plane = [space.vector(tree, "Each direction") for tree in directions]
    else:
        raise ValueError(
            "Pass either `key`, for a random plane, or `directions=`, a list of two pytrees like "
            "`params`."
        )
    if not all(map(norm, plane)):
        raise ValueError(
            "A direction is zero, so the surface would be flat along it. Pass `directions=` that "
            "are not zero; a random direction is zero where the weights are."
        )
    axis = np.linspace(-float(span), float(span), int(points))
    return _surface_on(objective, plane, axis, axis.copy(), progress)


def loss_line(
    loss_fn: LossFn,
    start: Any,
    end: Any,
    *,
    margin: float = 0.25,
    points: int = 31,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> LossLine:
    """Evaluates the loss along the straight line through two solutions.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        start: The parameters at `t = 0`. Leaves that are not floating-point come from here.
        end: The parameters at `t = 1`, with the same structure and shapes.
        margin: `t` runs from `-margin` to `1 + margin`, to show both walls of each minimum.
        points: How many evenly spaced values of `t`. With the defaults they include 0 and 1.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches to average the loss over. It is read once.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Returns:
        The positions and their losses. A loss that is not finite away from the two solutions
        stays so, with a warning.

    Raises:
        ValueError: If `end` is unlike `start`, or the loss at either solution is not finite.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):  # There are minima at -1 and 1, and a barrier between them.
        ...     return (w**2 - 1) ** 2
        >>> line = analysis.loss_line(loss, jnp.array(-1.0), jnp.array(1.0), margin=0, points=3)
        >>> line.loss.tolist()
        [0.0, 1.0, 0.0]
    """
    check_number("margin", margin, 0.25)
    check_integer("points", points, 25, least=2)
    objective = Objective(loss_fn, start, batches, batch_weight, frozen)
    origin, target = objective.space.origin, objective.space.vector(end, "`end`")
    across = combination([(1, target), (-1, origin)])
    t = np.linspace(-float(margin), 1 + float(margin), int(points))
    return LossLine(t, _losses(objective, [across], t[:, None], [origin, target], progress))


def _spool(
    checkpoints: Iterable[Any], frozen: Mask, file: IO[bytes], bar: Any
) -> tuple[Any, np.ndarray]:
    """The last checkpoint, and the measured entries of each as a row of a matrix in `file`."""
    space, count = None, 0
    for checkpoint in checkpoints:
        # A generator may go on to change or donate what it has yielded.
        last = jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, checkpoint)
        space = space or Space(last, frozen)
        dtype = scalar_dtype(space.origin)
        for part in jax.tree.leaves(space.vector(last, f"Checkpoint {count}")):
            if not np.isfinite(values := np.asarray(part, dtype)).all():
                raise ValueError(f"Checkpoint {count} is not finite. Leave it out.")
            file.write(values.tobytes())
        count += 1
        bar.update()
    if count < 3:
        raise ValueError(
            f"A plane needs three checkpoints or more, but got {count}. For two, use"
            " `loss_line(loss_fn, first, last)`."
        )
    file.flush()
    return last, np.memmap(file, dtype, "r").reshape(count, -1)


def _centred_blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """The matrix less its mean row, in float64, some columns at a time."""
    width = max(1, _NUMBERS_AT_ONCE // len(rows))
    for start in range(0, rows.shape[1], width):
        block = np.asarray(rows[:, start : start + width], np.float64)
        yield block - block.mean(axis=0)


def _principal_plane(rows: np.ndarray, round_off: float) -> tuple[np.ndarray, ...]:
    """The two unit axes as rows, the path from the last checkpoint, and the variance explained."""
    squares, mixes = np.linalg.eigh(sum(block @ block.T for block in _centred_blocks(rows)))
    lengths, mixes = np.sqrt(squares[:-3:-1].clip(0)), mixes[:, :-3:-1]
    if lengths[1] <= max(1e-6 * lengths[0], round_off * len(rows) ** 0.5):
        raise ValueError(
            "The checkpoints lie on one line, to round-off, so they span no plane. Use"
            " `loss_line(loss_fn, first, last)`."
        )
    mixes = mixes * np.where(mixes[0] > mixes[-1], -1, 1)  # Training runs rightwards and upwards.
    blocks = ((mixes / lengths).T @ block for block in _centred_blocks(rows))
    axes = np.concatenate([block.astype(rows.dtype) for block in blocks], axis=1)
    return axes, (mixes - mixes[-1]) * lengths, lengths**2 / squares.sum()


def trajectory_surface(
    loss_fn: LossFn,
    checkpoints: Iterable[Any],
    *,
    margin: float = 0.25,
    points: int = 25,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> TrajectorySurface:
    """Evaluates the loss on the plane in which a training run moved most, and puts its path there.

    The axes are the checkpoints' first two principal components, and the plane passes through the
    last checkpoint. The others are projected on it, so their own losses are not those of the plane.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        checkpoints: The parameters at three or more moments, in order. They are read once, one at a
            time, so a generator that loads them will do. Their measured entries go to a temporary
            file, in the folder that `TMPDIR` names. Fixed leaves come from the last.
        margin: How far the grid reaches beyond the path, as a share of the path's extent.
        points: Grid points along each axis, at most 1,001.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches to average the loss over. It is read once.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Raises:
        ValueError: If there are fewer than three checkpoints, they lie on one line, or one is not
            finite or unlike the first.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> run = [jnp.array(w) for w in ([2.0, 0.0], [1.0, 1.0], [0.0, 0.0])]
        >>> found = analysis.trajectory_surface(lambda w: w @ w, run, points=5)
        >>> found.explained_variance.round(2).tolist(), found.path[:, 0].round(2).tolist()
        ([0.75, 0.25], [-2.0, -1.0, 0.0])
    """
    check_number("margin", margin, 0.25)
    _check_grid(points)
    if isinstance(checkpoints, Mapping):
        raise TypeError("`checkpoints` must be a list or a generator of trees, not one mapping.")
    with (
        tempfile.TemporaryFile() as file,
        progress_bar("Path", None, "checkpoints", progress) as bar,
    ):
        last, rows = _spool(checkpoints, frozen, file, bar)
        objective = Objective(loss_fn, last, batches, batch_weight, frozen)
        space = objective.space
        axes, path, explained = _principal_plane(rows, space.eps * norm(space.origin))
    plane = [space.from_flat(axis) for axis in axes]
    low, high = path.min(axis=0), path.max(axis=0)
    x, y = np.linspace(low - margin * (high - low), high + margin * (high - low), int(points)).T
    return TrajectorySurface(_surface_on(objective, plane, x, y, progress), path, explained)
