"""The kernels. Each gives tiles of the Gram matrix between rows and a fixed set of points."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import numpy as np

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.simd import GROUP_ROWS, exponentiate_row, multiply_panel, pack_panels
from dkcode.matrices import squared_lengths, unit_rows

#: From rows (m, d) to a C-contiguous tile (m, n_points).
Tiler = Callable[[np.ndarray], np.ndarray]

_CACHED_ROWS = 8 * GROUP_ROWS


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

    def points(self, rows: np.ndarray) -> np.ndarray:
        """Return what stands for these rows in `against`."""
        return rows

    def spread(self, rows: np.ndarray, shares: np.ndarray) -> float:
        """Return the default of 1 / gamma, given weights that sum to one."""
        return shares @ squared_lengths(rows)

    def entry_work(self, width: int) -> int:
        return self.effort * (width + 32)


class Linear(Kernel):
    def against(self, points: np.ndarray) -> Tiler:
        return partial(self._tile, self._mapped(points).T)

    def diagonal(self, rows: np.ndarray, start: int) -> np.ndarray:
        return self._of_products(squared_lengths(self._mapped(rows)))

    def _tile(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._of_products(self._mapped(rows) @ columns)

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
        if not np.abs(power).max() < 1e280:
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
        scale = np.sqrt(self.gamma * np.log2(np.e))
        scaled = np.subtract(points, self.origin, dtype=np.float64) * scale
        scaled = np.clip(scaled, -1e15, 1e15, out=scaled).astype(self._dtype)
        panels = pack_panels(2 * scaled)
        offsets = np.zeros(len(panels) * panels.shape[2], self._dtype)
        offsets[: len(points)] = -squared_lengths(scaled)
        return partial(self._tile, scale, panels, offsets, np.ascontiguousarray(points))

    def spread(self, rows: np.ndarray, shares: np.ndarray) -> float:
        centred = np.subtract(rows, rows[0], dtype=np.float64)
        centred -= shares @ centred
        return shares @ squared_lengths(centred)

    @property
    def _dtype(self) -> np.dtype:
        return self.origin.dtype

    def _tile(
        self,
        scale: float,
        panels: np.ndarray,
        offsets: np.ndarray,
        points: np.ndarray,
        rows: np.ndarray,
    ) -> np.ndarray:
        origin = np.broadcast_to(self.origin, rows.shape[1]).copy()
        tile = _gaussian(np.ascontiguousarray(rows), origin, scale, panels, offsets, points)
        return np.ascontiguousarray(tile[: len(rows), : len(points)])


class Laplacian(Decaying):
    effort = 8
    _is_relative: ClassVar[bool] = False

    def against(self, points: np.ndarray) -> Tiler:
        return partial(self._tile, np.ascontiguousarray(points.T, np.float64))

    def spread(self, rows: np.ndarray, shares: np.ndarray) -> float:
        few, weights = rows[:512], shares[:512] / shares[:512].sum()
        columns = np.ascontiguousarray(few.T, np.float64)
        return weights @ self._distances(columns, few) @ weights / 2

    def _distances(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return _sum_of_gaps(np.ascontiguousarray(rows, np.float64), columns, self._is_relative)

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
        parts = (rows[first : first + 128] for first in range(0, len(rows), 128))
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
        return 32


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


@compiled
def _gaussian(
    rows: np.ndarray,
    origin: np.ndarray,
    scale: float,
    panels: np.ndarray,
    offsets: np.ndarray,
    points: np.ndarray,
) -> np.ndarray:
    n_rows, width = rows.shape
    farthest = 200.0 if panels.itemsize == 4 else 1e6
    n_padded = -(-n_rows // GROUP_ROWS) * GROUP_ROWS
    scaled, lengths = np.zeros((n_padded, width), panels.dtype), np.empty(n_rows, panels.dtype)
    tile = np.empty((n_padded, len(offsets)), panels.dtype)
    for start in range(0, n_rows, _CACHED_ROWS):
        stop = min(start + _CACHED_ROWS, n_rows)
        for row in range(start, stop):
            total = 0.0
            for column in range(width):
                value = (np.float64(rows[row, column]) - np.float64(origin[column])) * scale
                scaled[row, column] = value
                total += value * value
            lengths[row] = total
        for first in range(0, len(offsets), panels.shape[2]):
            for row in range(start, stop, GROUP_ROWS):
                multiply_panel(scaled, row, panels, offsets, first, tile)
        for row in range(start, stop):
            if lengths[row] > farthest:  # products would cancel, so take differences
                lengths[row] = 0
                for point in range(len(points)):
                    total = 0.0
                    for column in range(width):
                        value = np.float64(rows[row, column]) - np.float64(points[point, column])
                        total += value * value
                    tile[row, point] = -total * scale * scale
            exponentiate_row(tile, row, lengths[row])
    return tile


@compiled
def _sum_of_gaps(rows: np.ndarray, columns: np.ndarray, is_relative: bool) -> np.ndarray:
    """Σ |x − y|, or if relative, Σ (x − y)² / (x + y)."""
    tile = np.zeros((len(rows), columns.shape[1]))
    for row in range(len(rows)):
        for column in range(len(columns)):
            value = rows[row, column]
            if is_relative:
                for point in range(columns.shape[1]):
                    other = columns[column, point]
                    tile[row, point] += (value - other) ** 2 / (value + other + 1e-300)
            else:
                for point in range(columns.shape[1]):
                    tile[row, point] += abs(value - columns[column, point])
    return tile
