"""Cluster centres in a kernel's Hilbert space, as weighted sums of landmarks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import issparse

from dkcode.backends.cpu.products import Correlator, transposed_product
from dkcode.maths.kernels.features import Features, as_squared_distances, kernel_tiles
from dkcode.maths.kernels.functions import Kernel
from dkcode.maths.kernels.gram_sums import membership, sums_at
from dkcode.maths.statistics import Statistics, WorstRows
from dkcode.matrices import Rows, squared_lengths


@dataclass(frozen=True)
class Centres:
    kernel: Kernel
    landmarks: np.ndarray
    coefficients: Rows  # (r, K); sparse if each landmark belongs to one cluster
    norms: np.ndarray  # (K,) squared; infinite for an empty cluster

    @classmethod
    def of_atoms(cls, features: Features, atoms: np.ndarray) -> Self:
        """Fold the whitening into the atoms, so that no row has to be whitened."""
        coefficients = features.whitening @ atoms.T
        return cls(features.kernel, features.landmarks, coefficients, squared_lengths(atoms))

    @classmethod
    def at_rows(cls, kernel: Kernel, rows: np.ndarray) -> Self:
        return cls(kernel, rows, np.eye(len(rows)), kernel.diagonal(rows, 0))

    def tiles(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield each tile's slice, kernel values and scores. The coefficients must be dense."""
        correlate = Correlator(self.coefficients.T, sparse=False)
        for part, tile in kernel_tiles(self.kernel, self.landmarks, rows):
            yield part, tile, self.norms - 2 * correlate(tile)[0]

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """Squared distances (m, K), less each row's k(x, x)."""
        if issparse(self.coefficients):
            return self.norms - 2 * sums_at(self.kernel, self.landmarks, self.coefficients, rows).T
        return np.concatenate([scores for _, _, scores in self.tiles(rows)])

    def squared_distances(self, rows: np.ndarray, start: int) -> np.ndarray:
        diagonal = self.kernel.diagonal(rows, start)[:, None]
        return as_squared_distances(diagonal + self.scores(rows), diagonal)

    def as_atoms(self, features: Features) -> np.ndarray:
        """Project the centres into another span, leaving out those of empty clusters."""
        is_used = np.isfinite(self.norms)
        scores = self.scores(features.landmarks)[:, is_used]
        return (self.norms[is_used] - scores).T @ features.whitening / 2


def summarise_in_span(
    features: Features,
    atoms: np.ndarray,
    centres: Centres,
    n_worst: int,
    rows: np.ndarray,
    weights: np.ndarray,
    start: int,
) -> Statistics:
    """The one-hot statistics of the rows' features, with the loss of the whole Hilbert space."""
    diagonal = features.kernel.diagonal(rows, start)
    errors, counts, sums = diagonal.copy(), np.zeros(len(atoms)), np.zeros(atoms.shape)
    for part, tile, scores in centres.tiles(rows):
        labels = scores.argmin(axis=1)
        errors[part] += scores.min(axis=1)
        counts += np.bincount(labels, weights[part], len(atoms))
        sums += transposed_product(membership(labels, weights[part], len(atoms)), tile)
    errors = as_squared_distances(errors, diagonal)
    worst = WorstRows.among(rows, weights, errors, n_worst)
    # No atom can do anything about what lies outside the span.
    inside = features(worst.rows)
    gaps = squared_lengths(inside)[:, None] + centres.norms - 2 * (inside @ atoms.T.astype(float))
    gaps = gaps.min(axis=1)
    gaps[gaps <= 1e-12 * diagonal.max()] = 0  # rounding
    worst = WorstRows.among(inside, worst.weights, gaps, n_worst)
    residuals = sums @ features.whitening - counts[:, None] * atoms
    return Statistics(counts, residuals, weights @ errors, counts.sum(), worst)
