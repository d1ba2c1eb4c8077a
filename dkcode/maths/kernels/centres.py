"""Cluster centres in a kernel's Hilbert space, as weighted sums of landmarks; and their loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.sparse import issparse

from dkcode.backends.cpu.products import Correlator, transposed_product
from dkcode.maths.kernels.features import Features, as_squared_distances, kernel_tiles
from dkcode.maths.kernels.functions import Kernel
from dkcode.maths.kernels.gram_sums import membership, sums_at
from dkcode.maths.objectives import NearestAtom, Objective, ScoreOf, SumsOf
from dkcode.maths.statistics import Score, Statistics, WorstRows
from dkcode.matrices import Block, Rows, squared_lengths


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


def _summarise(
    features: Features, atoms: np.ndarray, centres: Centres, n_worst: int, block: Block
) -> Statistics:
    """The one-hot statistics of the rows' features, with the loss of the whole Hilbert space."""
    rows, weights, start = block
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


@dataclass(frozen=True)
class NearestInSpan(NearestAtom):
    """Its atoms are features, and its blocks plain rows, whose features are never held."""

    features: Features
    outside: float  # the mean loss outside the span

    def summariser(self, atoms: np.ndarray, n_worst: int, sparse: bool) -> SumsOf:
        centres = Centres.of_atoms(self.features, atoms)
        return partial(_summarise, self.features, atoms, centres, n_worst)

    def scorer(self, atoms: np.ndarray, sparse: bool, with_labels: bool) -> ScoreOf:
        return partial(score_centres, Centres.of_atoms(self.features, atoms), with_labels)

    def space(self, width: int, n_entries: int) -> tuple[int, int]:
        return self.features.whitening.shape

    def on_sample(self) -> tuple[Objective, float]:
        return NearestAtom(self.codebook, self.operators), self.outside


def score_centres(centres: Centres, with_labels: bool, block: Block) -> Score:
    distances = centres.squared_distances(block.rows, block.start)
    labels = distances.argmin(axis=1).astype(np.int32)
    counts = np.bincount(labels, block.weights, len(centres.norms))
    loss = block.weights @ distances.min(axis=1)
    return Score(loss, 0.0, counts.sum(), counts, (labels,) if with_labels else ())
