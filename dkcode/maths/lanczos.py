"""A few leading eigenpairs from products alone, by block Lanczos with thick restarts.

LAPACK first reduces the whole matrix, on one thread. Threads share the products, and the matrix
need not even be formed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.symmetric import N_VECTORS
from dkcode.maths.panels import times_symmetric

# As shares of the largest eigenvalue: a residual as short as LAPACK's, and a gap that may be none.
_RESIDUAL, _TIE = 1e-15, 1e-11
# Removing an overlap under this leaves vectors orthonormal, as its square is lost in rounding.
_SLIGHT = 1e-9


@dataclass(frozen=True)
class Lanczos:
    """Vectors are rows. A step writes to the basis only beyond the rows that are in use."""

    basis: np.ndarray  # with room for twice the vectors that a restart keeps
    projected: np.ndarray  # the lower triangle of the matrix, within the rows that are in use
    residuals: np.ndarray  # what the last block's images have outside the basis

    @classmethod
    def random(cls, size: int, least_kept: int, block: int, rng: np.random.Generator) -> Self:
        room = 2 * block * -(-least_kept // block)
        return cls(np.zeros((room, size)), np.empty((0, 0)), rng.standard_normal((block, size)))

    @property
    def is_full(self) -> bool:
        return len(self.projected) == len(self.basis)

    @property
    def values(self) -> np.ndarray:
        return np.maximum(self._pairs[0], 0)

    def vectors(self, count: int) -> np.ndarray:
        return self._pairs[1][:count] @ self.basis[: len(self.projected)]

    def errors(self, count: int) -> np.ndarray:
        """The lengths of the leading pairs' residuals. An eigenvalue lies that near each value."""
        scaled = self.residuals / (unit := np.abs(self.residuals).max() or 1)  # no square overflows
        last = self._pairs[1][:count, -len(scaled) :]
        return unit * np.sqrt(np.abs(np.einsum("ij,ij->i", last @ (scaled @ scaled.T), last)))

    def last_product(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the last block, and its images."""
        used, size = self.basis[: len(self.projected)], len(self.residuals)
        return used[-size:], self.projected[-size:] @ used + self.residuals

    def has_converged(self, count: int, tol: float) -> bool:
        values = self.values[:count]
        limits = tol * values + _RESIDUAL * values.max(initial=0)
        return len(values) == count and bool((self.errors(count) <= limits).all())

    def may_miss_copies(self, count: int, tol: float) -> bool:
        """A block finds only as many copies of an eigenvalue as it has vectors."""
        later = self.values[len(self.residuals) - 1 :][:count]
        values = self.values[: len(later)]
        return bool((values - later <= tol * values + _TIE * self.values[0]).any())

    def step(self, times: Callable[[np.ndarray], np.ndarray]) -> Self | None:
        """Multiply one more block by the matrix. Return None if no new block can be found."""
        basis, earlier, size = self.basis, self.projected, len(self.residuals)
        # Rounding aside, the images lie at right angles to the rows before `coupled`.
        coupled = max(len(earlier) - size, 0)
        if self.is_full:
            basis, n_kept, coupled = np.zeros(basis.shape), len(basis) // 2, 0
            basis[:n_kept], earlier = self.vectors(n_kept), np.diag(self._pairs[0][:n_kept])
        start, end = len(earlier), len(earlier) + size
        if (block := _next_block(self.residuals, basis[:start])) is None:
            return None
        basis[start:end], images, projected = block, times(block), np.zeros((end, end))
        projected[:start, :start] = earlier
        projected[start:, coupled:] = along = images @ basis[coupled:end].T
        return type(self)(basis, projected, images - along @ basis[coupled:end])

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Of `projected`, largest first."""
        values, rotation = np.linalg.eigh(self.projected)
        return values[::-1], rotation.T[::-1].copy()


def by_lanczos(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return values, largest first, and vectors as columns; or None where LAPACK must do it."""
    if (size := len(matrix)) < max(tuning.LANCZOS_SIZE, tuning.LANCZOS_COLUMNS_A_PAIR * count):
        return None
    times = partial(times_symmetric, matrix=np.ascontiguousarray(matrix, float))
    state = Lanczos.random(size, count + tuning.LANCZOS_SPARE, N_VECTORS, np.random.default_rng(0))
    for _ in range(size // N_VECTORS):  # any more would take longer than LAPACK
        new = state.step(times)
        if new is None or (new.is_full and new.may_miss_copies(count, 0)):
            return None
        if (state := new).is_full and state.has_converged(count, 0):
            return state.values[:count], state.vectors(count).T
    return None


def _next_block(rows: np.ndarray, basis: np.ndarray) -> np.ndarray | None:
    """Orthonormalise rows against a basis of rows. Where they are only rounding, any will do."""
    for _ in range(3):
        rows = np.linalg.qr(rows.T).Q.T
        overlaps = rows @ basis.T
        rows = rows - overlaps @ basis
        if np.abs(overlaps).max(initial=0) < _SLIGHT:
            return np.ascontiguousarray(rows)
    return None
