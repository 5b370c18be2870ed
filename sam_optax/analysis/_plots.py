"""Matplotlib pictures of the measures."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sam_optax._params.roles import layer_and_name
from sam_optax.analysis._drift import Drift
from sam_optax.analysis._hessian import LayerTraces, SpectralDensity
from sam_optax.analysis._surface import LossLine, LossSurface, TrajectorySurface

_Result = TypeVar("_Result")

_DRIFT_LABELS = {"g_s": "$g_s$", "g_h": "$g_h$ (along $g$)", "g_v": "$g_v$ (orthogonal)"}


def _axes(ax: Axes | None, projection: str | None = None) -> Any:
    if ax is None:
        return plt.figure(figsize=(5, 3.8), layout="constrained").add_subplot(projection=projection)
    if projection == "3d" and ax.name != "3d":
        raise TypeError('A surface needs 3-D axes: make them with projection="3d".')
    return ax


def _named(results: _Result | Mapping[str, _Result]) -> Mapping[Any, _Result]:
    if not isinstance(results, Mapping):
        return {None: results}
    if not results:
        raise ValueError("There is nothing to plot: the mapping is empty.")
    return results


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, got {value!r}.")


def _loss_range(
    surfaces: Iterable[LossSurface], limits: tuple[float, float] | None
) -> tuple[float, float]:
    if limits is not None:
        if not -np.inf < limits[0] < limits[1] < np.inf:
            raise ValueError(f"`limits` must be finite and ascending, (low, high), got {limits}.")
        return limits
    losses = np.ma.masked_invalid(np.concatenate([np.ravel(s.loss) for s in surfaces]))
    low, high = float(losses.min()), float(losses.max())
    return (low, high) if low < high else (low, low + (abs(low) or 1.0))


def _draw_surface(ax: Any, surface: LossSurface, limits: tuple[float, float]) -> None:
    # Matplotlib draws past the z limits, so a surface that leaves them is cut off flat.
    loss = np.where(np.isfinite(surface.loss), np.clip(surface.loss, *limits), np.nan)
    grid = np.meshgrid(surface.x, surface.y)
    ax.plot_surface(*grid, loss, cmap="viridis", vmin=limits[0], vmax=limits[1], linewidth=0)
    ax.set(xlabel="Direction 1", ylabel="Direction 2", zlabel="Loss", zlim=limits)
    for axis, bins in {"x": 2, "y": 2, "z": 4}.items():  # More ticks collide at the corners.
        ax.locator_params(axis, nbins=bins)
    ax.set_box_aspect(None, zoom=0.85)  # Or the z label falls outside the figure.


def _draw_contours(ax: Axes, surface: LossSurface, limits: tuple[float, float]) -> Any:
    levels = MaxNLocator(16).tick_values(*limits)
    loss = np.ma.masked_invalid(surface.loss)
    filled = ax.contourf(surface.x, surface.y, loss, levels, cmap="viridis", extend="both")
    ax.contour(filled, colors="white", linewidths=0.4, linestyles="solid", alpha=0.6)
    ax.plot(0, 0, "+", color="red")
    ax.set(xlabel="Direction 1", ylabel="Direction 2", aspect="equal")
    ax.locator_params(nbins=5)
    return filled


def plot_surface(
    surface: LossSurface, ax: Axes | None = None, *, limits: tuple[float, float] | None = None
) -> Axes:
    """Draws a loss surface in 3-D.

    Args:
        surface: A result of `loss_surface`.
        ax: Axes made with `projection="3d"`. By default, those of a new figure.
        limits: The lowest and highest loss to show. By default, the surface's own.

    Example:
        >>> import numpy as np
        >>> from sam_optax import analysis
        >>> x = np.linspace(-1, 1, 5)
        >>> bowl = analysis.LossSurface(x, x, x**2 + x[:, None] ** 2)  # as from `loss_surface`
        >>> analysis.plot_surface(bowl, limits=(0, 3)).get_zlabel()
        'Loss'
    """
    limits = _loss_range([surface], limits)
    ax = _axes(ax, "3d")
    _draw_surface(ax, surface, limits)
    return ax


def plot_contours(
    surface: LossSurface, ax: Axes | None = None, *, limits: tuple[float, float] | None = None
) -> Axes:
    """Draws a loss surface as contours, with a colour bar and a cross on the solution.

    Args:
        surface: A result of `loss_surface`.
        ax: Where to draw. By default, a new figure.
        limits: The lowest and highest loss to show. By default, the surface's own.

    Example:
        >>> import numpy as np
        >>> from sam_optax import analysis
        >>> x = np.linspace(-1, 1, 5)
        >>> bowl = analysis.LossSurface(x, x, x**2 + x[:, None] ** 2)  # as from `loss_surface`
        >>> analysis.plot_contours(bowl).figure.savefig("contours.png")
    """
    limits = _loss_range([surface], limits)
    ax = _axes(ax)
    ax.figure.colorbar(_draw_contours(ax, surface, limits), ax=ax, label="Loss")
    return ax


def plot_surfaces(
    surfaces: Mapping[str, LossSurface],
    ax: Iterable[Axes] | None = None,
    *,
    kind: Literal["3d", "contours"] = "3d",
    limits: tuple[float, float] | None = None,
) -> list[Axes]:
    """Draws several solutions' loss surfaces side by side, on one scale.

    Args:
        surfaces: Results of `loss_surface`, by title.
        ax: One axes for each surface, 3-D for `kind="3d"`. By default, a new figure's.
        kind: Whether to draw in 3-D or as contours.
        limits: The lowest and highest loss to show. By default, those of all the surfaces.

    Example:
        >>> import numpy as np
        >>> from sam_optax import analysis
        >>> x = np.linspace(-1, 1, 5)
        >>> bowl = analysis.LossSurface(x, x, x**2 + x[:, None] ** 2)  # as from `loss_surface`
        >>> panels = analysis.plot_surfaces({"SGD": bowl, "SAM": bowl._replace(loss=bowl.loss / 4)})
        >>> [panel.get_title() for panel in panels]
        ['SGD', 'SAM']
    """
    _check_choice("kind", kind, "3d", "contours")
    if not isinstance(surfaces, Mapping):
        raise TypeError('`surfaces` must map titles to surfaces, as in {"SGD": surface}.')
    surfaces = _named(surfaces)
    limits = _loss_range(surfaces.values(), limits)
    projection = "3d" if kind == "3d" else None
    if ax is None:
        figure = plt.figure(figsize=(3.8 * len(surfaces) + 0.8, 3.8), layout="constrained")
        ax = figure.subplots(1, len(surfaces), subplot_kw={"projection": projection})
    panels = [_axes(panel, projection) for panel in ([ax] if isinstance(ax, Axes) else ax)]
    if len(panels) != len(surfaces):
        raise ValueError(f"`ax` must hold {len(surfaces)} axes, one a surface, got {len(panels)}.")
    reach = max(np.abs(axis).max() for s in surfaces.values() for axis in (s.x, s.y))
    draw = _draw_surface if kind == "3d" else _draw_contours
    for panel, (title, surface) in zip(panels, surfaces.items(), strict=True):
        drawn = draw(panel, surface, limits)
        panel.set(title=title, xlim=(-reach, reach), ylim=(-reach, reach))
    if kind == "contours":
        panels[0].figure.colorbar(drawn, ax=panels, label="Loss")
    return panels


def plot_trajectory(
    trajectory: TrajectorySurface,
    ax: Axes | None = None,
    *,
    limits: tuple[float, float] | None = None,
) -> Axes:
    """Draws a path of training over the contours of the loss. A cross marks its end.

    Args:
        trajectory: A result of `trajectory_surface`.
        ax: Where to draw. By default, a new figure.
        limits: The lowest and highest loss to show. By default, the surface's own.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> run = [jnp.array(w) for w in ([2.0, 0.0], [1.0, 1.0], [0.0, 0.0])]
        >>> found = analysis.trajectory_surface(lambda w: w @ w, run, points=5)
        >>> analysis.plot_trajectory(found).get_xlabel()
        'Component 1 (75% of the variance)'
    """
    ax = plot_contours(trajectory.surface, ax, limits=limits)
    ax.plot(*trajectory.path.T, ".-", color="orange")
    x, y = (
        f"Component {number} ({share:.0%} of the variance)"
        for number, share in enumerate(trajectory.explained_variance, start=1)
    )
    ax.set(xlabel=x, ylabel=y, aspect="auto")
    return ax


def plot_layer_traces(
    traces: LayerTraces | Mapping[str, LayerTraces],
    ax: Axes | None = None,
    *,
    depth: int | None = None,
) -> Axes:
    """Draws a bar for each layer: the sum of its leaves' traces.

    A whisker is the sum of their standard errors, which the error of the sum cannot exceed.

    Args:
        traces: A result of `layer_traces`, or several by label.
        ax: Where to draw. By default, a new figure.
        depth: How many parts of a leaf's path name its layer. By default, all but the last.

    Example:
        >>> from sam_optax import analysis
        >>> tree = {"body": {"kernel": 2.0, "bias": 1.0}, "head": {"kernel": 4.0}}
        >>> ax = analysis.plot_layer_traces(analysis.LayerTraces(tree, tree))
        >>> [float(bar.get_width()) for bar in ax.patches]
        [3.0, 4.0]
    """
    named = {label: _by_layer(found, depth) for label, found in _named(traces).items()}
    layers = list(dict.fromkeys(layer for sums in named.values() for layer in sums))
    if ax is None:
        height = 1 + len(layers) * (0.12 + 0.08 * len(named))
        ax = plt.figure(figsize=(7, max(height, 2.5)), layout="constrained").add_subplot()
    width = 0.8 / len(named)
    for i, (label, sums) in enumerate(named.items()):
        places = [layers.index(layer) + (i + 0.5) * width - 0.4 for layer in sums]
        estimates, errors = np.transpose(list(sums.values()))
        ax.barh(places, estimates, width, xerr=errors, label=label)
    ax.set_yticks(range(len(layers)), layers)
    ax.set(xlabel="Hessian trace", ylim=(len(layers) - 0.5, -0.5))
    if None not in named:
        ax.legend()
    return ax


def _by_layer(traces: LayerTraces, depth: int | None) -> dict[str, np.ndarray]:
    sums: dict[str, np.ndarray] = {}
    errors = jax.tree.leaves(traces.standard_error)
    for (path, trace), error in zip(
        jax.tree.leaves_with_path(traces.estimate), errors, strict=True
    ):
        layer, name = layer_and_name(path)
        place = "/".join(f"{layer}/{name}".lstrip("/").split("/")[: depth or -1]) or name
        sums[place] = sums.get(place, 0) + np.array([trace, error])
    return sums


def plot_line(lines: LossLine | Mapping[str, LossLine], ax: Axes | None = None) -> Axes:
    """Draws the loss along the line between two solutions.

    Args:
        lines: A result of `loss_line`, or several by label, such as training and test loss.
        ax: Where to draw. By default, a new figure.

    Example:
        >>> import numpy as np
        >>> from sam_optax import analysis
        >>> t = np.linspace(0, 1, 11)
        >>> line = analysis.LossLine(t, t * (1 - t))  # as from `loss_line`
        >>> analysis.plot_line({"Training": line}).get_ylabel()
        'Loss'
    """
    named = _named(lines)
    ax = _axes(ax)
    for label, line in named.items():
        ax.plot(line.t, line.loss, label=label)
    for solution in (0, 1):
        ax.axvline(solution, color="grey", linestyle=":", linewidth=1)
    ax.set(xlabel="Position (0: first solution, 1: second)", ylabel="Loss")
    if None not in named:
        ax.legend()
    return ax


def plot_density(
    densities: SpectralDensity | Mapping[str, SpectralDensity], ax: Axes | None = None
) -> Axes:
    """Draws the Hessian's spectral density on a log scale, where lone large eigenvalues show.

    Args:
        densities: A result of `hessian_density`, or several by label.
        ax: Where to draw. By default, a new figure.

    Example:
        >>> import numpy as np
        >>> from sam_optax import analysis
        >>> grid = np.linspace(-3, 3, 61)
        >>> density = analysis.SpectralDensity(grid, np.exp(-(grid**2)))
        >>> analysis.plot_density(density).get_yscale()
        'log'
    """
    named = _named(densities)
    ax = _axes(ax)
    for label, (grid, density) in named.items():
        ax.semilogy(grid, density, label=label, linewidth=1.2)
    # Gaussian tails run down to nothing, so put the floor a little below the lowest peak.
    peaks = np.concatenate(
        [d[1:-1][(d[1:-1] > d[:-2]) & (d[1:-1] >= d[2:])] for _, d in named.values()]
    )
    ax.set_ylim(max(peaks.min() / 30, peaks.max() * 1e-13), 3 * peaks.max())
    ax.set(xlabel="Hessian eigenvalue", ylabel="Density")
    if None not in named:
        ax.legend()
    return ax


def plot_drift(
    drift: Drift,
    ax: Axes | None = None,
    *,
    measure: Literal["cosine", "distance"] = "cosine",
    against: Literal["step", "lag"] = "step",
) -> Axes:
    """Draws how far `g_s`, `g_h` and `g_v` move.

    Args:
        drift: A result of `DriftRecorder.result`.
        ax: Where to draw. By default, a new figure.
        measure: The cosine between a vector and its later self, or the norm of their difference.
        against: `"step"` shows the drift over `k` steps through training. `"lag"` shows the drift
            over 1 to `k` steps, as the median and quartiles over training: use it to choose `k`.

    Example:
        >>> import jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> recorder = analysis.DriftRecorder(k=2)
        >>> for t in range(5):
        ...     recorder.record(g=jnp.array([1.0, 0.0]), g_s=jnp.array([1.0, 1.0 + t]))
        >>> analysis.plot_drift(recorder.result(), against="lag").get_xlabel()
        'Steps apart'
    """
    _check_choice("measure", measure, "cosine", "distance")
    _check_choice("against", against, "step", "lag")
    ax = _axes(ax)
    series = getattr(drift, measure)
    k = series["g_v"].shape[1]
    for name, label in _DRIFT_LABELS.items():
        # g_s and g_h often coincide; dashes keep both in sight.
        style: dict[str, Any] = {"label": label, "linestyle": "--" if name == "g_h" else "-"}
        if against == "step":
            marker = "." if len(drift.steps) < 30 else None
            ax.plot(drift.steps, series[name][:, -1], marker=marker, linewidth=1.2, **style)
        else:
            lags = np.arange(1, k + 1)
            low, median, high = np.nanpercentile(series[name], [25, 50, 75], axis=0)
            (curve,) = ax.plot(lags, median, marker=".", **style)
            ax.fill_between(lags, low, high, color=curve.get_color(), alpha=0.15, linewidth=0)
    quantity = "Cosine" if measure == "cosine" else "Norm of difference"
    if against == "step":
        ax.set(xlabel="Training step", ylabel=f"{quantity}, {k} step{'s' * (k > 1)} apart")
    else:
        ax.set(xlabel="Steps apart", ylabel=quantity)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.margins(y=0.16)  # Room for the legend above the curves.
    ax.legend(loc="upper center", ncols=3, fontsize="small", columnspacing=0.8, handlelength=1.2)
    return ax
