"""Measure and draw the sharpness of a minimum, and the drift that LookSAM relies on.

Every measure takes `loss_fn(params) -> scalar`. With `batches=`, a re-iterable, it takes
`loss_fn(params, batch) -> scalar` and averages it over the data set, one batch at a time. A
batch's length is that of its arrays' first axis. Call the measures outside `jax.jit`: they compile
what they need. They raise `TypeError` for a one-shot iterator or a loss that is not a scalar, and
`ValueError` if `batches` is empty, or the loss or a derivative in use is not finite at `params`.

`params` is any pytree. Floating-point leaves are measured, in float32 at least; a complex entry
counts as two real ones; all other leaves are held fixed, and so are those that `frozen=` selects.

A `loss_fn` that is itself a `jax.jit` is compiled once, and any other once in each call.

Every `plot_` function returns the axes that it drew on.
"""

from importlib.util import find_spec as _find_spec

if _missing := [name for name in ("matplotlib", "tqdm") if _find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"sam_optax.analysis needs {', '.join(_missing)}. In a clone of sam_optax, run: "
        'pip install ".[analysis]"',
        name=_missing[0],
    )

from sam_optax.analysis._drift import Drift, DriftRecorder
from sam_optax.analysis._hessian import (
    Eigenpairs,
    LayerTraces,
    SpectralDensity,
    TraceEstimate,
    hessian_density,
    hessian_diagonal,
    hessian_eigenpairs,
    hessian_eigenvalues,
    hessian_trace,
    layer_traces,
)
from sam_optax.analysis._plots import (
    plot_contours,
    plot_density,
    plot_drift,
    plot_layer_traces,
    plot_line,
    plot_surface,
    plot_surfaces,
    plot_trajectory,
)
from sam_optax.analysis._sharpness import sharpness
from sam_optax.analysis._surface import (
    LossLine,
    LossSurface,
    TrajectorySurface,
    loss_line,
    loss_surface,
    trajectory_surface,
)

__all__ = [
    "Drift",
    "DriftRecorder",
    "Eigenpairs",
    "LayerTraces",
    "LossLine",
    "LossSurface",
    "SpectralDensity",
    "TraceEstimate",
    "TrajectorySurface",
    "hessian_density",
    "hessian_diagonal",
    "hessian_eigenpairs",
    "hessian_eigenvalues",
    "hessian_trace",
    "layer_traces",
    "loss_line",
    "loss_surface",
    "plot_contours",
    "plot_density",
    "plot_drift",
    "plot_layer_traces",
    "plot_line",
    "plot_surface",
    "plot_surfaces",
    "plot_trajectory",
    "sharpness",
    "trajectory_surface",
]
