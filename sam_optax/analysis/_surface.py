"""The loss on a plane through a solution, and on the line between two."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards.arguments import check_number
from sam_optax._guards.categories import warn
from sam_optax._params.layouts import Channels
from sam_optax._params.masks import Mask
from sam_optax.analysis._batches import BatchWeight
from sam_optax.analysis._checks import check_count, check_positive
from sam_optax.analysis._filters import filter_directions
from sam_optax.analysis._objective import LossFn, Objective, progress_bar, require_finite
from sam_optax.analysis._vectors import Vector, combination

_MOST_POINTS = 1001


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


def check_grid(points: int) -> None:
    check_count("points", points, minimum=2)
    if points > _MOST_POINTS:
        raise ValueError(
            f"`points` is {points:,}, so the grid would take {points**2:,} evaluations of the loss."
            f" The limit is {_MOST_POINTS:,}, and 25 to 51 draw a smooth surface."
        )


def surface_on(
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
    total, total_weight = np.zeros(len(steps)), 0.0
    length = objective.batches.progress_total(len(steps))
    with progress_bar("Loss", length, "evaluations", progress) as bar:
        for batch in objective:
            for solution in solutions:
                require_finite(batch.value(solution))
            for i, step in enumerate(steps):
                moves = zip(step, directions, strict=True)
                loss = batch.value(combination([(1, objective.space.origin), *moves]))
                total[i] += batch.weight * float(loss)
                bar.update()
            total_weight += batch.weight
    if failures := np.count_nonzero(~np.isfinite(total)):
        warn(
            RuntimeWarning,
            f"The loss is not finite at {failures} of {len(steps)} points, which plots leave "
            "blank. Stay closer to the parameters to avoid them.",
        )
    return total / total_weight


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
    check_positive("span", span, 1.0)
    check_grid(points)
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    space = objective.space
    if key is not None and directions is None:
        plane = filter_directions(space, params, key, filter_axis, stacked)
    elif key is None and isinstance(directions, Sequence) and len(directions) == 2:
        plane = [space.vector(tree, "Each direction") for tree in directions]
    else:
        raise ValueError(
            "Pass either `key`, for a random plane, or `directions=`, a list of two pytrees like "
            "`params`."
        )
    if not all(any(map(jnp.any, direction)) for direction in plane):
        raise ValueError(
            "A direction is zero, so the surface would be flat along it. Pass `directions=` that "
            "are not zero; a random direction is zero where the weights are."
        )
    axis = np.linspace(-float(span), float(span), points)
    return surface_on(objective, plane, axis, axis.copy(), progress)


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
    check_count("points", points, minimum=2)
    objective = Objective(loss_fn, start, batches, batch_weight, frozen)
    origin, target = objective.space.origin, objective.space.vector(end, "`end`")
    across = combination([(1, target), (-1, origin)])
    t = np.linspace(-float(margin), 1 + float(margin), points)
    return LossLine(t, _losses(objective, [across], t[:, None], [origin, target], progress))
