"""Weighted means and centred second moments that merge without cancellation."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg.blas import dger
from scipy.sparse import csr_array, issparse

from dkcode.core.compiled import compiled
from dkcode.core.products import product, transposed_product
from dkcode.matrices import Rows, dense, recentred, scaled, squared_lengths
from dkcode.records import recorded


@recorded
@dataclass(frozen=True)
class Moments:
    """With C the scatter matrix about the mean, holds C·P for a probe P, or C itself."""

    n_rows: int  # of positive weight
    weight: float
    mean: np.ndarray  # (d,)
    probed_mean: np.ndarray  # mean·P
    scatter: np.ndarray  # C·P
    trace: float

    @classmethod
    def of(cls, rows: Rows, weights: np.ndarray, probe: np.ndarray | None) -> Self:
        if issparse(rows):
            mean, scatter, trace = _sparse_moments(rows, weights, probe)
        else:
            mean, centred, trace = _centre(rows, weights, np.empty(0))
            # Without a probe both factors are one array, and NumPy computes half the product.
            scatter = centred.T @ (centred if probe is None else centred @ probe)
        probed_mean = mean if probe is None else mean @ probe
        n_rows = int(np.count_nonzero(weights))
        return cls(n_rows, weights.sum(), mean, probed_mean, scatter, trace)

    @classmethod
    def in_float32(
        cls, rows: np.ndarray, weights: np.ndarray, probe: np.ndarray
    ) -> tuple[Self, Self]:
        """Return C from products twice as fast, and C·P in float64, which shows its error."""
        mean, centred, trace = _centre(rows, weights, np.empty(0, np.float32))
        with np.errstate(all="ignore"):
            scatter = (centred.T @ centred).astype(np.float64)
        rough = cls(int(np.count_nonzero(weights)), weights.sum(), mean, mean, scatter, trace)
        probed = _scatter_times(centred, np.ascontiguousarray(probe.T)).T
        return rough, replace(rough, probed_mean=mean @ probe, scatter=np.ascontiguousarray(probed))

    @property
    def most_components(self) -> int:
        """The lesser of the columns and the rows, where a weight of 2 counts a row twice."""
        return min(len(self.mean), round(max(self.weight, self.n_rows)))

    def __add__(self, other: Self) -> Self:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        share = other.weight / weight
        gap, probed_gap = other.mean - self.mean, other.probed_mean - self.probed_mean
        coupling = self.weight * share
        return type(self)(
            self.n_rows + other.n_rows,
            weight,
            self.mean + share * gap,
            self.probed_mean + share * probed_gap,
            _add_outer(self.scatter + other.scatter, coupling * gap, probed_gap),
            self.trace + other.trace + coupling * (gap @ gap),
        )

    def scaled(self, factor: float) -> Self:
        """As if every weight were multiplied by `factor`."""
        sums = {name: factor * getattr(self, name) for name in ("weight", "scatter", "trace")}
        return self if factor == 1 else replace(self, **sums)

    def about_zero(self) -> Self:
        """Return the moments about the origin, for uncentred PCA."""
        return type(self)(
            self.n_rows,
            self.weight,
            np.zeros_like(self.mean),
            np.zeros_like(self.probed_mean),
            _add_outer(self.scatter.copy(), self.weight * self.mean, self.probed_mean),
            self.trace + self.weight * (self.mean @ self.mean),
        )


def _add_outer(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return dger(1.0, right, left, a=matrix.T, overwrite_a=True).T


def _sparse_moments(
    rows: csr_array, weights: np.ndarray, probe: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, float]:
    """Centre after the product: subtracting the mean from the rows would fill them."""
    rows, pivot = recentred(rows, dense(rows[[np.argmax(weights)]])[0])
    total = weights.sum()
    mean = transposed_product(rows, weights[:, None])[:, 0] / (total or 1)
    if probe is None:
        scatter, probed_mean = transposed_product(scaled(rows, weights), rows), mean
    else:
        scatter = transposed_product(rows, weights[:, None] * product(rows, probe))
        probed_mean = mean @ probe
    trace = max(weights @ squared_lengths(rows) - total * (mean @ mean), 0.0)
    return (
        pivot + mean,
        _add_outer(np.ascontiguousarray(scatter), -total * mean, probed_mean),
        trace,
    )


@compiled
def _centre(
    rows: np.ndarray, weights: np.ndarray, like: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mean, √weight · (row − mean) in the type of `like`, and the sum of its squares."""
    n_rows, width = rows.shape
    # Summing about a row of the data makes the mean of a constant column exact.
    pivot = np.argmax(weights)
    mean, total = np.zeros(width), 0.0
    for row in range(n_rows):
        total += weights[row]
        for column in range(width):
            difference = np.float64(rows[row, column]) - np.float64(rows[pivot, column])
            mean[column] += weights[row] * difference
    for column in range(width):
        mean[column] = rows[pivot, column] + (mean[column] / total if total > 0 else 0.0)
    centred, trace = np.empty((n_rows, width), like.dtype), 0.0
    for row in range(n_rows):
        root = np.sqrt(weights[row])
        for column in range(width):
            value = root * (rows[row, column] - mean[column])
            centred[row, column] = value
            trace += value * value
    return mean, centred, trace


@compiled
def _scatter_times(rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    images = np.zeros(vectors.shape)
    for row in range(len(rows)):
        for i in range(len(vectors)):
            along = 0.0
            for column in range(rows.shape[1]):
                along += rows[row, column] * vectors[i, column]
            for column in range(rows.shape[1]):
                images[i, column] += along * rows[row, column]
    return images
