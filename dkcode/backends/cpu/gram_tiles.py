"""Tiles of Gram matrices between rows and a fixed set of points, and sums within them."""

from collections.abc import Callable

import numpy as np

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.simd import (
    GROUP_ROWS,
    exponentiate_row,
    multiply_panel,
    pack_panels,
    padded,
)
from dkcode.matrices import squared_lengths

#: Rows that stay in the cache while every panel passes by. Tiles are best a multiple of this.
CACHED_ROWS = 8 * GROUP_ROWS
_LARGEST_COORDINATE = 1e15  # float32 can square this


def gaussian_tiler(points: np.ndarray, origin: np.ndarray, gamma: float) -> Callable:
    """Return a function from rows to exp(−gamma·‖row − point‖²), in the type of `origin`."""
    scale = np.sqrt(gamma * np.log2(np.e))
    scaled = np.subtract(points, origin, dtype=np.float64) * scale
    scaled = scaled.clip(-_LARGEST_COORDINATE, _LARGEST_COORDINATE, out=scaled).astype(origin.dtype)
    panels, points = pack_panels(2 * scaled), np.ascontiguousarray(points)
    offsets = padded(-squared_lengths(scaled), origin.dtype, panels.shape[2])
    origin = np.broadcast_to(origin, points.shape[1]).copy()

    def tiler(rows: np.ndarray) -> np.ndarray:
        tile = _gaussian(np.ascontiguousarray(rows), origin, scale, panels, offsets, points)
        return np.ascontiguousarray(tile[: len(rows), : len(points)])

    return tiler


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
    farthest = 200.0 if panels.itemsize == 4 else 1e6  # squared, before products cancel
    n_padded = -(-n_rows // GROUP_ROWS) * GROUP_ROWS
    scaled, lengths = np.zeros((n_padded, width), panels.dtype), np.empty(n_rows, panels.dtype)
    tile = np.empty((n_padded, len(offsets)), panels.dtype)
    for start in range(0, n_rows, CACHED_ROWS):
        stop = min(start + CACHED_ROWS, n_rows)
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
            if lengths[row] > farthest:  # take differences instead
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
def sum_of_gaps(rows: np.ndarray, columns: np.ndarray, is_relative: bool) -> np.ndarray:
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


@compiled
def sum_runs(tile: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Weighted sums of each row over the runs of columns that begin at `starts`, transposed."""
    sums = np.empty((len(starts), len(tile)))
    for row in range(len(tile)):
        for run in range(len(starts)):
            stop = starts[run + 1] if run + 1 < len(starts) else len(weights)
            values, factors = tile[row, starts[run] : stop], weights[starts[run] : stop]
            total = 0.0
            for i in range(len(values)):
                total += factors[i] * values[i]
            sums[run, row] = total
    return sums
