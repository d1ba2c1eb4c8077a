"""The kernels. Each gives tiles of the Gram matrix between rows and a fixed set of points."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.gram_tiles import (
    Runs,
    Sums,
    gaussian_sums,
    gaussian_tiler,
    sum_of_gaps,
    tile_sums,
)
from dkcode.backends.cpu.kernel_loops import mean_row, squared_gaps
from dkcode.backends.cpu.products import Csr
from dkcode.matrices import slices, squared_lengths, unit_rows

#: From rows (m, d) to a C-contiguous tile (m, n_points).
Tiler = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Kernel(ABC):
    """The fields are what a fit learns of its kernel. Each kernel uses those that it needs."""

    gamma: float = 1.0
    #: Subtracted from the rows where that changes no result. Its type is the tiles' precision.
    origin: np.ndarray = field(default_factory=lambda: np.zeros(1))
    #: The error seen in a user's Gram matrix, as a share of its entries. Only a fit needs it.
    noise: float = 0.0
    #: The time for one column of one entry, in float32 multiply-adds.
    effort: ClassVar[int] = 3
    has_width: ClassVar[bool] = False

    @abstractmethod
    def against(self, points: np.ndarray) -> Tiler: ...

    @abstractmethod
    def diagonal(self, rows: np.ndarray, start: int) -> np.ndarray:
        """Return k(x, x) in float64. `start` is the number of the first row."""

    def sums(
        self, points: np.ndarray, rows: np.ndarray, members: Csr, n_clusters: int, runs: Runs
    ) -> Sums:
        """Add up k(rows, points) over the members of each cluster, and over runs of points."""
        (values, clusters, starts), tiler = members, self.against(points)
        down, across = np.zeros((n_clusters, len(points))), np.empty((len(runs[1]) - 1, len(rows)))
        for part in slices(len(rows), tuning.GRAM_TILE_ROWS):
            own = values, clusters, starts[part.start :]
            more, across[:, part] = tile_sums(tiler(rows[part]), own, n_clusters, runs)
            down += more
        return down, across

    def points(self, rows: np.ndarray) -> np.ndarray:
        """Return what stands for these rows in `against`."""
        return rows

    def spread(self, rows: np.ndarray, shares: np.ndarray) -> float:
        """Return the default of 1 / gamma, given weights that sum to one."""
        return shares @ squared_lengths(rows)

    def entry_work(self, width: int) -> int:
        return self.effort * (width + tuning.GRAM_ENTRY_OVERHEAD)


class Linear(Kernel):
    def against(self, points: np.ndarray) -> Tiler:
        columns = self._mapped(points).T
        return lambda rows: self._of_products(self._mapped(rows) @ columns)

    def diagonal(self, rows: np.ndarray, start: int) -> np.ndarray:
        return self._of_products(squared_lengths(self._mapped(rows)))

    def _mapped(self, rows: np.ndarray) -> np.ndarray:
        return np.subtract(rows, self.origin, dtype=np.float64)

    def _of_products(self, products: np.ndarray) -> np.ndarray:
        return products


class Cosine(Linear):
    def _mapped(self, rows: np.ndarray) -> np.ndarray:
        return unit_rows(rows.astype(np.float64))[0]


@dataclass(frozen=True)
class Polynomial(Linear):
    degree: int = 3
    coef0: float = 1.0
    has_width = True

    def _of_products(self, products: np.ndarray) -> np.ndarray:
        base = self.gamma * products + self.coef0
        power = base.copy()
        with np.errstate(over="ignore"):
            for _ in range(self.degree - 1):  # many times faster than pow
                power *= base
        if not np.abs(power).max() < 1e280:  # leaves room for sums
            raise ValueError("The polynomial kernel overflows. Lower gamma or the degree.")
        return power


class Decaying(Kernel):
    """exp(−gamma × a distance)."""

    has_width = True

    def diagonal(self, rows: np.ndarray, start: int) -> np.ndarray:
        return np.ones(len(rows))


class Gaussian(Decaying):
    effort = 1

    def against(self, points: np.ndarray) -> Tiler:
        return gaussian_tiler(points, self.origin, self.gamma)

    def sums(
        self, points: np.ndarray, rows: np.ndarray, members: Csr, n_clusters: int, runs: Runs
    ) -> Sums:
        return gaussian_sums(points, self.origin, self.gamma, rows, members, n_clusters, runs)

    def spread(self, rows: np.ndarray, shares: np.ndarray) -> float:
        return shares @ squared_gaps(rows, mean_row(rows, shares))


class Laplacian(Decaying):
    effort = 8
    _is_relative: ClassVar[bool] = False

    def against(self, points: np.ndarray) -> Tiler:
        return partial(self._tile, np.ascontiguousarray(points.T, np.float64))

    def spread(self, rows: np.ndarray, shares: np.ndarray) -> float:
        few, weights = rows[: tuning.KERNEL_SPREAD_ROWS], shares[: tuning.KERNEL_SPREAD_ROWS]
        weights = weights / weights.sum()
        columns = np.ascontiguousarray(few.T, np.float64)
        return weights @ self._distances(columns, few) @ weights / 2

    def _distances(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return sum_of_gaps(np.ascontiguousarray(rows, np.float64), columns, self._is_relative)

    def _tile(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        tile = self._distances(columns, rows)
        tile *= -self.gamma
        return np.exp(tile, out=tile)


class ChiSquared(Laplacian):
    effort = 24
    _is_relative = True


@dataclass(frozen=True)
class OwnKernel(Kernel):
    """A user's function of two blocks of rows, which it is given in float64."""

    function: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    effort = 8

    def against(self, points: np.ndarray) -> Tiler:
        return partial(self._tile, points)

    def diagonal(self, rows: np.ndarray, start: int) -> np.ndarray:
        parts = (rows[part] for part in slices(len(rows), tuning.KERNEL_DIAGONAL_ROWS))
        return np.concatenate([self._tile(part, part).diagonal().copy() for part in parts])

    def _tile(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        assert self.function is not None
        tile = np.asarray(self.function(rows.astype(np.float64), points.astype(np.float64)))
        if tile.shape != (len(rows), len(points)):
            raise ValueError(
                f"The kernel function must take two blocks of rows and return a matrix. For "
                f"{len(rows)} and {len(points)} rows it returned shape {tile.shape}."
            )
        if not np.isfinite(tile).all():
            raise ValueError("The kernel function returned NaN or infinity.")
        return np.ascontiguousarray(tile, np.float64)


class Precomputed(Kernel):
    """Rows are those of a Gram matrix, and points are numbers of its columns."""

    def against(self, points: np.ndarray) -> Tiler:
        return partial(np.take, indices=points, axis=1)

    def diagonal(self, rows: np.ndarray, start: int) -> np.ndarray:
        return rows.diagonal(start).astype(np.float64)

    def points(self, rows: np.ndarray) -> np.ndarray:
        return np.arange(len(rows))

    def entry_work(self, width: int) -> int:
        return tuning.GRAM_ENTRY_OVERHEAD


KERNELS: dict[str, type[Kernel]] = {
    "rbf": Gaussian,
    "linear": Linear,
    "poly": Polynomial,
    "polynomial": Polynomial,
    "laplacian": Laplacian,
    "cosine": Cosine,
    "chi2": ChiSquared,
    "precomputed": Precomputed,
}
