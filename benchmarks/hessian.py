"""Time and memory of the Hessian's measures, beside their products alone and two rival solvers.

Each row runs in a fresh process, so that its peak memory is its own.
"""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy.sparse import linalg

from benchmarks.common import timing
from benchmarks.common.data import Examples, digits
from benchmarks.common.memory import peak_bytes
from benchmarks.common.models import MLP
from benchmarks.common.processes import isolated
from benchmarks.common.saving import RESULTS, save
from benchmarks.common.tables import markdown
from sam_optax import analysis

PUBLISHED = RESULTS / "hessian.json"
WIDTHS = {"2.5M": 1545, "25M": 4963}
TRAINING_STEPS, RTOL = 32, 1e-3


class Problem:
    """An MLP on the digits. As `batches`, it counts the passes over them: one for each product."""

    def __init__(self, width: int) -> None:
        self.model, self.examples = MLP((width, width)), jax.device_put(digits().train)
        self.params = jax.jit(self.model.init)(jax.random.key(0), self.examples.inputs)
        descend = jax.jit(lambda p, b: optax.tree.add_scale(p, -0.05, jax.grad(self.loss)(p, b)))
        for step in range(TRAINING_STEPS):
            batch = self.examples.take(slice(step, None, TRAINING_STEPS))
            self.params = jax.block_until_ready(descend(self.params, batch))
        self._product = jax.jit(
            lambda p, v, b: jax.jvp(lambda p: jax.grad(self.loss)(p, b), (p,), (v,))[1]
        )
        self.products = 0

    def loss(self, params: Any, batch: Examples) -> jax.Array:
        logits = self.model.apply(params, batch.inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

    def __iter__(self) -> Any:
        self.products += 1
        yield self.examples

    def product(self, vector: Any) -> Any:
        return jax.block_until_ready(self._product(self.params, vector, *self))

    def start(self) -> Any:
        draw = np.random.default_rng(1).standard_normal
        return jax.tree.map(lambda w: jnp.asarray(draw(w.shape, np.float32)), self.params)


def ours(measure: Callable, problem: Problem, **options: Any) -> Any:
    key = jax.random.key(1)
    return measure(problem.loss, problem.params, key, batches=problem, progress=False, **options)


@functools.partial(jax.jit, donate_argnums=0)
def _power_step(product: Any, vector: Any) -> tuple[Any, jax.Array, jax.Array]:
    value = sum(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a * b), product, vector)))
    residual = optax.tree.norm(optax.tree.add_scale(product, -value, vector))
    return optax.tree.scale(1 / optax.tree.norm(product), product), jnp.asarray(value), residual


def power_iteration(problem: Problem) -> list[float]:
    vector = problem.start()
    while True:
        vector, value, residual = _power_step(problem.product(vector), vector)
        if residual <= RTOL * abs(value):
            return [float(value)]


def eigsh(problem: Problem, k: int) -> np.ndarray:
    start, unravel = ravel_pytree(problem.start())

    def matvec(vector: np.ndarray) -> np.ndarray:
        return np.asarray(ravel_pytree(problem.product(unravel(jnp.asarray(vector))))[0])

    operator = linalg.LinearOperator((len(start),) * 2, matvec, dtype=np.float32)
    return linalg.eigsh(operator, k, which="LA", v0=start, tol=RTOL, return_eigenvectors=False)


SOLVERS: dict[str, Callable[[Problem], Any]] = {
    "top 1": functools.partial(ours, analysis.hessian_eigenvalues, k=1),
    "top 1, power iteration": power_iteration,
    "top 1, SciPy's `eigsh`": functools.partial(eigsh, k=1),
    "top 5": functools.partial(ours, analysis.hessian_eigenvalues, k=5),
    "top 5, SciPy's `eigsh`": functools.partial(eigsh, k=5),
    "trace, 8 vectors": functools.partial(ours, analysis.hessian_trace, probes=8),
    "density, 12 steps": functools.partial(ours, analysis.hessian_density, probes=1, depth=12),
}


def measure(width: int, solver: str) -> dict[str, Any]:
    def time_products(count: int) -> list[float]:
        vector = jax.tree.map(jnp.copy, problem.params)
        return [*timing.interleave({"": lambda: problem.product(vector)}, count, warm_up=False)[""]]

    def on_event(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiling.append(duration_secs)

    problem, compiling = Problem(width), list[float]()
    peak_bytes()
    seconds_alone, product_bytes = time_products(3)[1:], peak_bytes()
    jax.monitoring.register_event_duration_secs_listener(on_event)
    problem.products, start = 0, time.perf_counter()
    result = SOLVERS[solver](problem)
    seconds, extra_bytes = time.perf_counter() - start, peak_bytes() - product_bytes
    return {
        "eigenvalues": sorted(map(float, result), reverse=True) if "top" in solver else None,
        "products": problem.products,
        "seconds": seconds,
        "compile_seconds": sum(compiling),
        "seconds_per_product": statistics.median(seconds_alone + time_products(2)),
        "extra_vectors": extra_bytes / sum(x.nbytes for x in jax.tree.leaves(problem.params)),
        "device": timing.device_description(),
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    def row(name: str, case: dict[str, Any]) -> list[str]:
        alone = case["products"] * case["seconds_per_product"]
        return [
            *name.split(": "),
            f"{case['eigenvalues'][0]:.4f}" if case["eigenvalues"] else "",
            str(case["products"]),
            f"{case['seconds']:.1f} ({case['compile_seconds']:.1f})",
            f"{(case['seconds'] - case['compile_seconds']) / alone:.2f}",
            f"{case['extra_vectors']:.1f}",
        ]

    header = "Parameters|Measure|Largest|Products|Seconds (compiling)|× the products|Extra vectors"
    return markdown(header.split("|"), [row(*item) for item in results.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=WIDTHS, default=["2.5M"])
    parser.add_argument("--results", type=Path, default=PUBLISHED, help="a JSON file to resume")
    arguments = parser.parse_args()
    path = arguments.results
    results = json.loads(path.read_text()) if path.exists() else {}
    for case in arguments.cases:
        for solver in SOLVERS:
            if (name := f"{case}: {solver}") not in results:
                results[name] = isolated(measure, WIDTHS[case], solver)
                save(path, f"{json.dumps(results, indent=2)}\n".encode())
    print(table(results))


if __name__ == "__main__":
    main()
