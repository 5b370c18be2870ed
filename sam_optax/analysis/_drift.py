"""How fast SAM's gradient and its two parts change during training."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards.arguments import check_integer
from sam_optax._numerics.arithmetic import add_scaled, scale, widen
from sam_optax._numerics.norms import norm, projection, round_off_angle, without_part_along
from sam_optax._params.views import floats
from sam_optax.analysis._vectors import check_concrete

_NAMES = ("g_s", "g_h", "g_v")


class Drift(NamedTuple):
    """How far `g_s`, its part `g_h` along `g`, and its orthogonal part `g_v` moved.

    Both dictionaries have the keys `"g_s"`, `"g_h"` and `"g_v"`. In each array, entry `[i, j]`
    compares step `steps[i]` with step `steps[i] + j + 1`, so the last column is the drift over `k`
    steps. A gradient that was not finite gives NaN or inf, and the cosine of a zero vector is NaN.
    A `g_v` that is mere round-off counts as zero.

    Attributes:
        steps: The first step of each window: 0, k, 2k, …
        distance: The norm of the difference between the two vectors.
        cosine: The cosine of the angle between them.
    """

    steps: np.ndarray
    distance: dict[str, np.ndarray]
    cosine: dict[str, np.ndarray]


@jax.jit
def _split(g: Any, g_s: Any) -> tuple[Any, Any]:
    g_s = widen(g_s)
    size, along = projection(g_s, g)
    g_v = without_part_along(g_s, g, size, along)
    # As in LookSAM, mere round-off is no direction.
    g_v = scale(norm(g_v) > round_off_angle(g) * jnp.abs(along), g_v)
    return add_scaled(g_s, -1.0, g_v), g_v


@jax.jit
def _compare(before: tuple[Any, Any], after: tuple[Any, Any]) -> jax.Array:
    """The distance and the cosine for each of `g_s`, `g_h` and `g_v`."""
    rows = []
    for old, new in zip(*((add_scaled(h, 1.0, v), h, v) for h, v in (before, after)), strict=True):
        size, along = projection(new, old)
        cosine = jnp.where(size > 0, jnp.clip(along / norm(new), -1, 1), jnp.nan)
        rows.append([norm(add_scaled(new, -1.0, old)), cosine])
    return jnp.array(rows).T


class DriftRecorder:
    """Records, during training, how far the parts of SAM's gradient move over 1 to `k` steps.

    LookSAM reuses `g_v`, the part of `g_s` orthogonal to `g`, which is sound as far as `g_v` holds
    still. Like LookSAM, the recorder stores the parts on steps 0, k, 2k, …, and it compares each of
    the next `k` steps with them. It keeps two parameter-sized trees, whatever `k` is.

    Args:
        k: The longest lag to measure.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> recorder, g = analysis.DriftRecorder(k=1), jnp.array([1.0, 0.0])
        >>> recorder.record(g, g_s=jnp.array([1.0, 0.5]))
        >>> recorder.record(g, g_s=jnp.array([1.0, -0.5]))
        >>> recorder.result().cosine["g_v"].round(2).tolist()  # g_v has turned right round
        [[-1.0]]
    """

    def __init__(self, k: int = 5) -> None:
        check_integer("k", k, 5, least=1)
        self._k = int(k)
        self._anchor: tuple[Any, Any] | None = None
        self._comparisons: list[jax.Array] = []

    def record(self, g: Any, g_s: Any) -> None:
        """Takes one step's gradients. Call it on every step, outside `jax.jit`.

        Args:
            g: The gradient at the parameters.
            g_s: The gradient at the perturbed parameters on the same batch: the update of
                `sam_optax.sam`, or the gradient from `sam_optax.value_and_grad`.

        Raises:
            ValueError: If the two differ in structure or shapes, or from earlier steps.
            TypeError: If it is called under `jax.jit`.
        """
        check_concrete("g", (g, g_s))
        g, g_s = floats(g), floats(g_s)
        like = g if self._anchor is None else self._anchor[0]
        if not jax.tree.leaves(g) or not _layout(g) == _layout(g_s) == _layout(like):
            raise ValueError(
                "`g` and `g_s` must be gradients of the same parameters on every step: "
                "floating-point pytrees of one structure and the same shapes."
            )
        parts = _split(g, g_s)
        if self._anchor is not None:
            self._comparisons.append(_compare(self._anchor, parts))
        if len(self._comparisons) % self._k == 0:
            self._anchor = parts

    def result(self) -> Drift:
        """Gives the drift of every window of `k` steps completed so far.

        Raises:
            ValueError: If fewer than `k + 1` steps were recorded.
        """
        k = self._k
        windows = len(self._comparisons) // k
        if windows == 0:
            raise ValueError(f"Drift over {k} steps needs at least {k + 1} calls of `record`.")
        table = np.array(jax.device_get(self._comparisons[: windows * k]), np.float64)
        distance, cosine = table.reshape(windows, k, 2, len(_NAMES)).transpose(2, 3, 0, 1)
        return Drift(
            k * np.arange(windows),
            dict(zip(_NAMES, distance, strict=True)),
            dict(zip(_NAMES, cosine, strict=True)),
        )


def _layout(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(leaf) for leaf in leaves]
