"""Lanczos's method, for the largest eigenpairs of a symmetric operator and for its spectrum.

SciPy's solver needs flat vectors on the host, and JAX's and matfree's need an operator that can be
traced, which a pass over a data loader cannot.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sam_optax.analysis._objective import Matvec
from sam_optax.analysis._vectors import (
    Space,
    Vector,
    add_into,
    combination,
    dots,
    norm,
    random_like,
)

# Round-off in units of eps·‖H‖: what the search aims for, and what a real product may then show.
_AIM, _SLACK = 4, 256
# The most products spent after convergence to rule out a larger eigenvalue. A crowd can need many.
_PATIENCE = 40


def _orthonormalise(vector: Vector, basis: Sequence[Vector]) -> tuple[Vector, float]:
    """The unit part of `vector` orthogonal to `basis`, and its length: 0 if there is none."""
    for _ in range(3):
        overlaps = dots(vector, basis)
        if basis:
            vector = add_into(vector, list(zip(-overlaps, basis, strict=True)))
        # If most of the vector has cancelled, the rest has round-off along the basis.
        if (length := norm(vector)) > np.linalg.norm(overlaps):
            return add_into(vector, [], keep=1 / length), length
    return vector, 0.0


def quadrature(matvec: Matvec, start: Vector, depth: int, eps: float) -> np.ndarray:
    """Nodes and weights of the Gauss rule for the spectrum as `start` sees it.

    Only two vectors are kept. Lost orthogonality then repeats a node, but the copies share its
    weight, so the rule stays right and memory does not grow with `depth`.
    """
    diagonal: list[float] = []
    couplings: list[float] = []
    recent = [_orthonormalise(start, [])[0]]
    while len(diagonal) < depth:
        product, curvature = matvec(recent[0])
        known = zip([-curvature, *(-x for x in couplings[-1:])], recent, strict=True)
        following, coupling = _orthonormalise(add_into(product, list(known)), recent)
        diagonal.append(curvature)
        # Past a coupling of round-off size, the vectors are noise.
        if coupling <= 8 * eps * np.abs([*diagonal, *couplings]).max():
            break
        couplings.append(coupling)
        recent = [following, recent[0]]
    nodes, rotation = np.linalg.eigh(
        np.diag(diagonal) + np.diag(couplings[: len(diagonal) - 1], -1)
    )
    return np.array([nodes, rotation[0] ** 2])


class Solver:
    """The largest eigenpairs, by thick-restart Lanczos with locking.

    One run sees each distinct eigenvalue once. So converged vectors are locked, and a new run
    starts from a random vector orthogonal to them, until a run shows that nothing larger is left.
    It holds at most `2k + 6` vectors, and `k + 2` more while it restarts.
    """

    def __init__(
        self, matvec: Matvec, space: Space, k: int, rtol: float, atol: float, max_products: int
    ) -> None:
        self.matvec, self.space, self.k = matvec, space, k
        self.rtol, self.atol, self.max_products = rtol, atol, max_products
        self.values, self.vectors = np.empty(0), list[Vector]()  # The locked pairs, descending.
        self.products, self.spectral_radius = 0, 0.0

    def solve(self, key: jax.Array) -> tuple[np.ndarray, list[Vector]]:
        for run in itertools.count():
            ceiling = self._run(random_like(self.space.origin, jax.random.fold_in(key, run)))
            lowest = self.values[-1]
            is_whole = self.k == self.space.size or ceiling <= lowest + self._tolerance(lowest)
            if len(self.values) == self.k and is_whole:
                break
            self._check_budget(self.values)
        self._verify()
        return self.values, self.vectors

    def _tolerance(self, values: np.ndarray | float, round_off: int = _AIM) -> Any:
        unit = self.space.eps * self.spectral_radius
        return self.rtol * np.abs(values) + self.atol + round_off * unit

    def _run(self, following: Vector) -> float:
        """Locks what a start adds to the top k. Returns the largest eigenvalue that it saw."""
        locked, basis = len(self.values), list[Vector]()
        following, _ = _orthonormalise(following, self.vectors)
        projected, couplings = np.empty((0, 0)), np.empty(0)
        dropped, lengths, spent = list[float](), list[float](), 0
        while True:
            product, curvature = self.matvec(following)
            self.products += 1
            basis.append(following)
            projected = np.pad(projected, (0, 1))
            projected[-1] = projected[:, -1] = np.append(couplings, curvature)
            known = [(-x, vector) for x, vector in zip(projected[-1], basis, strict=True) if x]
            following, length = _orthonormalise(add_into(product, known), self.vectors + basis)
            if locked + len(basis) == self.space.size:
                length = 0.0
            lengths.append(length)

            values, rotation = (x[..., ::-1] for x in np.linalg.eigh(projected))
            self.spectral_radius = max(self.spectral_radius, np.abs(values).max())
            candidates = np.append(self.values, values)
            best = np.argsort(-candidates, kind="stable")[: self.k]
            wanted = max(1, int(np.count_nonzero(best >= locked)))
            # A Ritz pair's coupling to the next Lanczos vector is also its residual.
            couplings = np.append(np.zeros(len(basis) - 1), length)
            error = np.abs(couplings @ rotation[:, :wanted]).max()

            # A locked vector's error reaches all later ones: hence the margin, and the minimum.
            has_converged = error <= self._tolerance(candidates[best]).min() / 4
            spent += has_converged
            bar = candidates[best][-1] + self._tolerance(candidates[best][-1])
            if len(best) == self.k and values[0] <= bar:  # No further run would follow.
                is_sure = self._nothing_hides_above(bar, [*dropped, *values], lengths)
                if is_sure and locked == self.k and best.max() < locked:
                    return float(values[0])
                has_converged &= is_sure or spent > _PATIENCE or self.products >= self.max_products
            if has_converged:
                found = self.vectors + _rotated(basis, rotation[:, :wanted])
                self.values, self.vectors = candidates[best], [found[i] for i in best]
                return float(values[0])
            self._check_budget(candidates[best])
            if locked + len(basis) >= 2 * self.k + 5:
                kept = min(wanted + 2, len(basis) - 2)
                basis = _rotated(basis, rotation[:, :kept])
                dropped.extend(values[kept:])
                projected, couplings = np.diag(values[:kept]), couplings @ rotation[:, :kept]

    def _nothing_hides_above(self, bar: float, roots: list[float], lengths: list[float]) -> bool:
        """Whether an eigenvalue above `bar` would have shown by now, for all but 1 start in 1,000.

        The next Lanczos vector is `Π(H − root)·start / Π length`, and has unit length. That bounds
        the start's part along any such eigenvector, which is typically `1/√size`.
        """
        if not lengths[-1] or bar <= max(roots):
            return not lengths[-1]
        bound = np.log(lengths).sum() - np.log(bar - np.array(roots)).sum()
        return bound <= np.log(1e-3 / self.space.size**0.5)

    def _check_budget(self, estimates: np.ndarray) -> None:
        if self.products >= self.max_products:
            raise RuntimeError(
                f"Lanczos did not converge in {self.products} Hessian-vector products; its "
                f"estimates so far are {estimates}. Raise `max_products`, `rtol` or, for "
                "eigenvalues near zero, `atol`; or lower `k`."
            )

    def _verify(self) -> None:
        """Lanczos's own error estimates hold only if every product was of the same matrix."""
        for value, vector in zip(self.values, self.vectors, strict=True):
            residual = norm(add_into(self.matvec(vector)[0], [(-value, vector)]))
            if not residual <= (tolerance := self._tolerance(value, _SLACK)):
                raise RuntimeError(
                    f"The eigenvalue {value:.6g} has the residual {residual:.3g}, above the "
                    f"tolerance {tolerance:.3g}: the Hessian-vector products are "
                    "noisy. Make `batches` give the same data on every pass (no augmentation, no "
                    "dropped remainder) and make the model compute in float32, or raise `rtol`."
                )


def _rotated(basis: list[Vector], rotation: np.ndarray) -> list[Vector]:
    return [combination(list(zip(column, basis, strict=True))) for column in rotation.T]
