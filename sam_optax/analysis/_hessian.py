"""The Hessian's eigenvalues, spectral density, trace and diagonal, from its products."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sam_optax._guards.arguments import check_integer, check_number
from sam_optax._params.views import Mask
from sam_optax.analysis._lanczos import Solver, quadrature
from sam_optax.analysis._objective import BatchWeight, LossFn, Objective
from sam_optax.analysis._vectors import Space, Vector, add_into, random_like


class Eigenpairs(NamedTuple):
    """The top of the Hessian's spectrum.

    Attributes:
        values: The eigenvalues, descending.
        vectors: For each, a pytree like the parameters. Together they are orthonormal.
    """

    values: np.ndarray
    vectors: list[Any]


class SpectralDensity(NamedTuple):
    """The smoothed distribution of the Hessian's eigenvalues.

    Attributes:
        grid: Evenly spaced eigenvalues that cover the spectrum, ascending.
        density: The density at each. It integrates to one.
    """

    grid: np.ndarray
    density: np.ndarray


class TraceEstimate(NamedTuple):
    """A stochastic estimate of the Hessian's trace.

    Attributes:
        estimate: The mean over the random vectors.
        standard_error: The standard error of that mean.
    """

    estimate: float
    standard_error: float


class LayerTraces(NamedTuple):
    """The trace of each leaf's own block of the Hessian.

    Attributes:
        estimate: A pytree like the parameters, with a float for each measured leaf, else `None`.
        standard_error: The same, of the standard errors.
    """

    estimate: Any
    standard_error: Any


def _top(
    objective: Objective,
    key: jax.Array,
    k: int,
    rtol: float,
    atol: float,
    max_products: int,
    show: bool,
) -> tuple[np.ndarray, list[Vector]]:
    check_integer("k", k, 5, least=1)
    check_number("rtol", rtol, 1e-3)
    check_number("atol", atol, 1e-3)
    check_integer("max_products", max_products, 1000, least=1)
    if k > objective.space.size:
        raise ValueError(
            f"`k` is {k}, but the Hessian of {objective.space.size} parameters has only that many "
            "eigenvalues. Lower `k`."
        )
    with objective.products("Hessian eigenvalues", None, show) as hvp:
        return Solver(hvp, objective.space, int(k), rtol, atol, max_products).solve(key)


def hessian_eigenpairs(
    loss_fn: LossFn,
    params: Any,
    key: jax.Array,
    *,
    k: int = 5,
    rtol: float = 1e-3,
    atol: float = 0.0,
    max_products: int = 1000,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> Eigenpairs:
    """Finds the `k` largest eigenvalues of the Hessian and their eigenvectors.

    They are the largest, not the largest in magnitude, and each appears as often as it occurs.
    Restarted Lanczos runs until they converge; a last product then checks each pair. It holds at
    most `3k + 8` parameter-sized vectors, the product's own two among them.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        key: A random key for the starting vectors.
        k: How many pairs, at most the number of parameters.
        rtol: Each pair has `‖Hv − λv‖ ≤ rtol·|λ| + atol`, plus round-off: the search aims for
            `4·eps·‖H‖` and the check allows `256·eps·‖H‖`. That bounds the error of `λ`, which is
            usually far smaller.
        atol: Raise it if the wanted eigenvalues are crowded near zero, and converge slowly.
        max_products: The most Hessian-vector products to spend on the search. Each is one pass
            over `batches`.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches, the same on every pass, to average the loss over.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Raises:
        ValueError: If `k` is above the parameter count.
        RuntimeError: If the search does not converge, or the products are too noisy for `rtol`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):  # The Hessian is diag(2, 6).
        ...     return w[0] ** 2 + 3 * w[1] ** 2
        >>> key = jax.random.key(0)
        >>> values, vectors = analysis.hessian_eigenpairs(loss, jnp.zeros(2), key, k=1)
        >>> round(float(values[0]), 2), [round(abs(x), 2) for x in vectors[0].tolist()]
        (6.0, [0.0, 1.0])
    """
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    values, vectors = _top(objective, key, k, rtol, atol, max_products, progress)
    return Eigenpairs(values, objective.space.directions(vectors))


def hessian_eigenvalues(
    loss_fn: LossFn,
    params: Any,
    key: jax.Array,
    *,
    k: int = 5,
    rtol: float = 1e-3,
    atol: float = 0.0,
    max_products: int = 1000,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> np.ndarray:
    """Finds the `k` largest eigenvalues of the Hessian, descending, each as often as it occurs.

    This is `hessian_eigenpairs` without the eigenvectors, and it raises the same errors.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        key: A random key for the starting vectors.
        k: How many eigenvalues, at most the number of parameters.
        rtol: Each eigenvalue is within `rtol·|λ| + atol` of a true one, plus round-off, and is
            usually far closer.
        atol: Raise it if the wanted eigenvalues are crowded near zero, and converge slowly.
        max_products: The most Hessian-vector products to spend on the search. Each is one pass
            over `batches`.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches, the same on every pass, to average the loss over.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):  # The Hessian is diag(2, 6).
        ...     return w[0] ** 2 + 3 * w[1] ** 2
        >>> values = analysis.hessian_eigenvalues(loss, jnp.zeros(2), jax.random.key(0), k=1)
        >>> round(float(values[0]), 2)
        6.0
    """
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    return _top(objective, key, k, rtol, atol, max_products, progress)[0]


def hessian_density(
    loss_fn: LossFn,
    params: Any,
    key: jax.Array,
    *,
    probes: int = 4,
    depth: int = 64,
    bandwidth: float | None = None,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> SpectralDensity:
    """Estimates the distribution of the Hessian's eigenvalues by stochastic Lanczos quadrature.

    It costs at most `probes · depth` Hessian-vector products. Its memory depends on neither.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        key: A random key for the starting vectors.
        probes: How many random starting vectors to average. More make the peaks' heights surer.
        depth: Lanczos steps from each. More resolve finer detail.
        bandwidth: The standard deviation of the Gaussian that smooths the spectrum. By default
            it is a 200th of the spectrum's width; give one value to compare two models' heights.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches, the same on every pass, to average the loss over.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Raises:
        ValueError: If `bandwidth` is below a millionth of the spectrum's width.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):  # The Hessian is diag(2, 6).
        ...     return w[0] ** 2 + 3 * w[1] ** 2
        >>> grid, density = analysis.hessian_density(loss, jnp.zeros(2), jax.random.key(0))
        >>> round(float(grid @ density / density.sum()), 2)  # the mean eigenvalue
        4.0
    """
    check_integer("probes", probes, 4, least=1)
    check_integer("depth", depth, 64, least=1)
    if bandwidth is not None:
        check_number("bandwidth", bandwidth, 0.1, "a finite number > 0", lambda x: 0 < x < np.inf)
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    space = objective.space
    starts = _signs(space, key, probes)
    if space.size**2 <= probes * depth:
        # Among so few entries, random signs can miss an eigenvector outright. These are exact.
        starts = (space.from_flat(row) for row in np.eye(space.size))
        probes, depth = space.size, probes * depth // space.size
    with objective.products("Hessian density", probes * depth, progress) as hvp:
        rules = [quadrature(hvp, start, depth, space.eps) for start in starts]
    nodes, weights = np.concatenate(rules, axis=1)
    return _smooth(nodes, weights / probes, bandwidth)


def _smooth(nodes: np.ndarray, weights: np.ndarray, bandwidth: float | None) -> SpectralDensity:
    width = np.ptp(nodes)
    if bandwidth is None:  # The other terms serve a spectrum of one point.
        bandwidth = (max(width, 0.01 * np.abs(nodes).max()) or 1.0) / 200
    elif bandwidth < 1e-6 * width:
        raise ValueError(
            f"`bandwidth` is {bandwidth:g}, too fine for a spectrum {width:g} wide. Raise it."
        )
    bandwidth = float(bandwidth)
    # Four points to a bandwidth, so that no peak falls between two of them.
    points = round(4 * width / bandwidth) + 49
    grid = np.linspace(nodes.min() - 6 * bandwidth, nodes.max() + 6 * bandwidth, points)
    density = np.zeros(points)
    for node, weight in zip(nodes, weights, strict=True):
        density += weight * np.exp(-0.5 * ((grid - node) / bandwidth) ** 2)
    return SpectralDensity(grid, density / (bandwidth * np.sqrt(2 * np.pi)))


def _signs(space: Space, key: jax.Array, probes: int) -> Iterator[Vector]:
    return (random_like(space.origin, k, signs=True) for k in jax.random.split(key, int(probes)))


@functools.partial(jax.jit, donate_argnums=0)
def _times(product: Vector, signs: Vector) -> Vector:
    return jax.tree.map(jnp.multiply, product, signs)


def _samples(
    objective: Objective, key: jax.Array, probes: int, name: str, progress: bool
) -> Iterator[Vector]:
    """`v ⊙ Hv` for each of some random vectors `v`. Its mean is the diagonal."""
    with objective.products(name, probes, progress) as hvp:
        for signs in _signs(objective.space, key, probes):
            yield _times(hvp(signs)[0], signs)


def _leaf_sums(objective: Objective, key: jax.Array, probes: int, progress: bool) -> list[Any]:
    """For each measured leaf, its part of `vᵀHv` for every `v`."""

    def sums(sample: Vector) -> list[Any]:
        parts = jax.device_get(jax.tree.map(jnp.sum, sample))
        return [sum(x) if isinstance(x, tuple) else x for x in parts]

    check_integer("probes", probes, 64, least=2)
    rows = map(sums, _samples(objective, key, probes, "Hessian trace", progress))
    return jax.tree.map(lambda *column: np.array(column, np.float64), *rows)


def _mean_and_error(samples: np.ndarray) -> TraceEstimate:
    return TraceEstimate(float(samples.mean()), float(samples.std(ddof=1) / len(samples) ** 0.5))


def hessian_trace(
    loss_fn: LossFn,
    params: Any,
    key: jax.Array,
    *,
    probes: int = 64,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> TraceEstimate:
    """Estimates the Hessian's trace as the mean of `vᵀHv` over vectors `v` of random signs.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        key: A random key for the signs.
        probes: How many vectors, at least two. Each costs one Hessian-vector product, and four
            times as many halve the error.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches, the same on every pass, to average the loss over.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):  # The Hessian is diag(2, 6).
        ...     return w[0] ** 2 + 3 * w[1] ** 2
        >>> analysis.hessian_trace(loss, jnp.zeros(2), jax.random.key(0), probes=4)
        TraceEstimate(estimate=8.0, standard_error=0.0)
    """
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    sums = _leaf_sums(objective, key, probes, progress)
    return _mean_and_error(np.stack(jax.tree.leaves(sums)).sum(axis=0))


def layer_traces(
    loss_fn: LossFn,
    params: Any,
    key: jax.Array,
    *,
    probes: int = 64,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> LayerTraces:
    """Estimates the trace of every leaf's own block of the Hessian, from one set of products.

    With the same key, they add up to `hessian_trace`. A leaf's trace over its size is its mean
    curvature: where that is low, rounding the leaf's weights costs little.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        key: A random key for the signs.
        probes: How many vectors of random signs, at least two. Each costs one Hessian-vector
            product, and four times as many halve the errors.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches, the same on every pass, to average the loss over.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Example:
        >>> import jax
        >>> from sam_optax import analysis
        >>> def loss(p):
        ...     return p["a"] ** 2 + 3 * p["b"] ** 2
        >>> analysis.layer_traces(loss, {"a": 0.0, "b": 0.0}, jax.random.key(0), probes=4).estimate
        {'a': 2.0, 'b': 6.0}
    """
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    sums = _leaf_sums(objective, key, probes, progress)
    found = [(None, None) if x is None else _mean_and_error(x) for x in sums]
    return LayerTraces(*map(objective.space.treedef.unflatten, zip(*found, strict=True)))


def hessian_diagonal(
    loss_fn: LossFn,
    params: Any,
    key: jax.Array,
    *,
    probes: int = 64,
    frozen: Mask = None,
    batches: Iterable[Any] | None = None,
    batch_weight: BatchWeight | None = None,
    progress: bool = True,
) -> Any:
    """Estimates the Hessian's diagonal as the mean of `v ⊙ Hv` over vectors `v` of random signs.

    An entry's standard error is the norm of the rest of its row, over `√probes`. In a network that
    is often larger than the entry, so average over a filter or a layer before you trust it.

    Args:
        loss_fn: `loss_fn(params) -> scalar`, or `loss_fn(params, batch)` with `batches`.
        params: Any pytree.
        key: A random key for the signs.
        probes: How many vectors. Each costs one Hessian-vector product.
        frozen: The leaves to hold fixed, given like a method's `frozen`.
        batches: A re-iterable of batches, the same on every pass, to average the loss over.
        batch_weight: From a batch to its weight in that average. By default, its length.
        progress: Whether long work shows a progress bar.

    Returns:
        A tree like `params`, zero on arrays that are not measured. A complex entry holds the
        curvatures along its real and its imaginary part.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from sam_optax import analysis
        >>> def loss(w):
        ...     return w[0] ** 2 + 3 * w[1] ** 2
        >>> analysis.hessian_diagonal(loss, jnp.zeros(2), jax.random.key(0), probes=4).tolist()
        [2.0, 6.0]
    """
    check_integer("probes", probes, 64, least=1)
    objective = Objective(loss_fn, params, batches, batch_weight, frozen)
    samples = _samples(objective, key, probes, "Hessian diagonal", progress)
    total = functools.reduce(lambda total, sample: add_into(total, [(1, sample)]), samples)
    return objective.space.directions([add_into(total, [], keep=1 / probes)])[0]
