"""Weighted means and centred second moments that merge without cancellation."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg.blas import dger
from scipy.sparse import csr_array, issparse

from dkcode.backends.cpu.centring import centre, column_sums, scatter_times
from dkcode.backends.cpu.products import csr_parts, transposed_product
from dkcode.backends.cpu.sparse_scatter import sparse_scatter, sparse_scatter_times
from dkcode.matrices import Rows, dense, recentred, scaled


class DenseCentred:
    def __init__(self, rows: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights
        self.mean, self._values, self.squares = centre(rows, weights, np.empty(0))

    def refine(self) -> np.ndarray:
        """Centre on the true mean, and return what rounding took from `mean`."""
        roots = np.sqrt(self.weights)
        rest = roots @ self._values / self.weights.sum()
        self._values = add_outer(self._values, roots, -rest)
        self.squares = np.einsum("ij,ij->j", self._values, self._values)
        return rest

    def scatter(self, probe: np.ndarray | None) -> np.ndarray:
        # Without a probe both factors are one array, and NumPy computes half the product.
        return self._values.T @ (self._values if probe is None else self._values @ probe)

    def columns(self, which: np.ndarray) -> np.ndarray:
        return self._values[:, which]

    def combined(self, amounts: np.ndarray) -> np.ndarray:
        """Return amountsᵀ @ the centred rows."""
        return amounts.T @ self._values


class SparseCentred:
    """Centres after each product: subtracting the mean from the rows would fill them."""

    def __init__(self, rows: csr_array, weights: np.ndarray) -> None:
        self.weights, self._total = weights, weights.sum()
        self._rows, self._pivot = recentred(rows, dense(rows[[np.argmax(weights)]])[0])
        sums, squares = column_sums(csr_parts(self._rows), weights, rows.shape[1])
        self._shift = sums / (self._total or 1)
        self.mean = self._pivot + self._shift
        self.squares = np.maximum(squares - sums * self._shift, 0)

    def refine(self) -> np.ndarray:
        return (self._pivot - self.mean) + self._shift

    def scatter(self, probe: np.ndarray | None) -> np.ndarray:
        rows, weights, shift = csr_parts(self._rows), self.weights, self._shift
        if probe is None:
            raw = sparse_scatter(rows, weights, len(shift))
        else:
            raw = sparse_scatter_times(rows, weights, np.ascontiguousarray(probe))
        return add_outer(raw, -self._total * shift, probed(shift, probe))

    def columns(self, which: np.ndarray) -> np.ndarray:
        return scaled(dense(self._rows[:, which]) - self._shift[which], np.sqrt(self.weights))

    def combined(self, amounts: np.ndarray) -> np.ndarray:
        amounts = scaled(amounts, np.sqrt(self.weights))
        raw = transposed_product(self._rows, amounts).T
        return raw - np.outer(amounts.sum(axis=0), self._shift)


#: Each has `weights`, `mean`, and `squares`: the diagonal of the scatter matrix.
Centred = DenseCentred | SparseCentred


def centred(rows: Rows, weights: np.ndarray) -> Centred:
    return SparseCentred(rows, weights) if issparse(rows) else DenseCentred(rows, weights)


def add_outer(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return matrix + left·rightᵀ, in the place of `matrix`."""
    return dger(1.0, right, left, a=matrix.T, overwrite_a=True).T


@dataclass(frozen=True)
class Moments:
    """Holds the scatter matrix C about the mean, or only C·P for a thin matrix P, the probe."""

    n_rows: int  # of positive weight
    weight: float
    mean: np.ndarray  # (d,)
    probed_mean: np.ndarray  # mean·P
    scatter: np.ndarray  # C·P
    trace: float

    @classmethod
    def of(cls, rows: Centred, probe: np.ndarray | None) -> Self:
        weights, mean = rows.weights, rows.mean
        n_rows, probed_mean = int(np.count_nonzero(weights)), probed(mean, probe)
        trace = float(rows.squares.sum())
        return cls(n_rows, weights.sum(), mean, probed_mean, rows.scatter(probe), trace)

    @classmethod
    def in_float32(
        cls, rows: np.ndarray, weights: np.ndarray, probe: np.ndarray
    ) -> tuple[Self, Self]:
        """Return C from products twice as fast, and C·P in float64, which shows its error.

        C stays in float32 until it is added to another, which saves a copy.
        """
        mean, values, squares = centre(rows, weights, np.empty(0, np.float32))
        with np.errstate(all="ignore"):
            scatter = values.T @ values
        n_rows, trace = int(np.count_nonzero(weights)), float(squares.sum())
        rough = cls(n_rows, weights.sum(), mean, mean, scatter, trace)
        images = scatter_times(values, np.ascontiguousarray(probe.T)).T
        return rough, replace(rough, probed_mean=mean @ probe, scatter=np.ascontiguousarray(images))

    @property
    def most_components(self) -> int:
        return most_components(self.n_rows, self.weight, len(self.mean))

    @property
    def total(self) -> float:
        """The trace of all of C."""
        return self.trace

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
            add_outer(np.add(self.scatter, other.scatter, dtype=float), coupling * gap, probed_gap),
            self.trace + other.trace + coupling * (gap @ gap),
        )

    def scaled(self, factor: float) -> Self:
        """As if every weight were multiplied by `factor`."""
        sums = {name: factor * getattr(self, name) for name in ("weight", "scatter", "trace")}
        return self if factor == 1 else replace(self, **sums)

    def whole(self) -> Moments:
        """Return moments whose `scatter` and `trace` stand for all of C, as these already do."""
        return self

    def about_zero(self) -> Moments:
        """Return the moments about the origin, for uncentred PCA."""
        mean, probed_mean, weight = self.mean, self.probed_mean, self.weight
        scatter = add_outer(self.scatter.copy(), weight * mean, probed_mean)
        zeros = np.zeros_like(mean), np.zeros_like(probed_mean)
        return Moments(self.n_rows, weight, *zeros, scatter, self.trace + weight * (mean @ mean))


def most_components(n_rows: int, weight: float, width: int) -> int:
    """The lesser of the columns and the rows, where a weight of 2 counts a row twice."""
    return min(width, round(max(weight, n_rows)))


def probed(rows: np.ndarray, probe: np.ndarray | None) -> np.ndarray:
    return rows if probe is None else rows @ probe
