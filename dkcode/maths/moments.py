"""Weighted means and centred second moments that merge without cancellation."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dkcode.backends.cpu.centring import centre, scatter_times
from dkcode.maths.centring import Centred, add_outer, centred
from dkcode.matrices import Rows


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
    def of(cls, rows: Rows, weights: np.ndarray, probe: np.ndarray | None) -> Self:
        return cls.of_centred(centred(rows, weights), probe)

    @classmethod
    def of_centred(cls, rows: Centred, probe: np.ndarray | None) -> Self:
        weights, mean = rows.weights, rows.mean
        n_rows, probed_mean = int(np.count_nonzero(weights)), probed(mean, probe)
        trace = float(rows.squares.sum())
        return cls(n_rows, weights.sum(), mean, probed_mean, rows.scatter(probe), trace)

    @classmethod
    def in_float32(
        cls, rows: np.ndarray, weights: np.ndarray, probe: np.ndarray
    ) -> tuple[Self, Self]:
        """Return C from products twice as fast, and C·P in float64, which shows its error."""
        mean, values, squares = centre(rows, weights, np.empty(0, np.float32))
        with np.errstate(all="ignore"):
            scatter = (values.T @ values).astype(np.float64)
        n_rows, trace = int(np.count_nonzero(weights)), float(squares.sum())
        rough = cls(n_rows, weights.sum(), mean, mean, scatter, trace)
        images = scatter_times(values, np.ascontiguousarray(probe.T)).T
        return rough, replace(rough, probed_mean=mean @ probe, scatter=np.ascontiguousarray(images))

    @property
    def most_components(self) -> int:
        """The lesser of the columns and the rows, where a weight of 2 counts a row twice."""
        return min(len(self.mean), round(max(self.weight, self.n_rows)))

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
            add_outer(self.scatter + other.scatter, coupling * gap, probed_gap),
            self.trace + other.trace + coupling * (gap @ gap),
        )

    def scaled(self, factor: float) -> Self:
        """As if every weight were multiplied by `factor`."""
        sums = {name: factor * getattr(self, name) for name in ("weight", "scatter", "trace")}
        return self if factor == 1 else replace(self, **sums)

    def whole(self) -> "Moments":
        """Return moments whose `scatter` and `trace` stand for all of C, as these already do."""
        return self

    def about_zero(self) -> Self:
        """Return the moments about the origin, for uncentred PCA."""
        return type(self)(
            self.n_rows,
            self.weight,
            np.zeros_like(self.mean),
            np.zeros_like(self.probed_mean),
            add_outer(self.scatter.copy(), self.weight * self.mean, self.probed_mean),
            self.trace + self.weight * (self.mean @ self.mean),
        )


def probed(rows: np.ndarray, probe: np.ndarray | None) -> np.ndarray:
    return rows if probe is None else rows @ probe
