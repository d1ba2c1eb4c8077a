"""Tiles of Gram matrices between rows and a fixed set of points, and sums within them."""

from collections.abc import Callable
from math import log, sqrt

import numpy as np

from dkcode.backends.cpu.compiled import compiled, helper
from dkcode.backends.cpu.products import Csr
from dkcode.backends.cpu.simd import GROUP_ROWS, PANEL_BYTES, exponentiate_row, multiply_panel

#: Rows that stay in the cache while every panel passes by. Tiles are best a multiple of this.
CACHED_ROWS = 8 * GROUP_ROWS
_LARGEST_COORDINATE = 1e15  # float32 can square this
#: Of consecutive points: each one's weight, and where each run of them starts and the last ends.
Runs = tuple[np.ndarray, np.ndarray]
#: Of a tile: membersᵀ·tile (K, points), and each row's weighted sum over each run (runs, rows).
Sums = tuple[np.ndarray, np.ndarray]


def gaussian_tiler(points: np.ndarray, origin: np.ndarray, gamma: float) -> Callable:
    """Return a function from rows to exp(−gamma·‖row − point‖²), in the type of `origin`."""
    packed = _packed(points, origin, gamma)

    def tiler(rows: np.ndarray) -> np.ndarray:
        tile = _gaussian(np.ascontiguousarray(rows), *packed)
        return np.ascontiguousarray(tile[: len(rows), : len(points)])

    return tiler


def gaussian_sums(
    points: np.ndarray,
    origin: np.ndarray,
    gamma: float,
    rows: np.ndarray,
    members: Csr,
    n_clusters: int,
    runs: Runs,
) -> Sums:
    """`tile_sums` of any number of rows, whose entries never leave the cache."""
    packed = _packed(points, origin, gamma)
    return _gaussian_sums(np.ascontiguousarray(rows), *packed, members, n_clusters, runs)


def _packed(points: np.ndarray, origin: np.ndarray, gamma: float) -> tuple[tuple, float]:
    points, scale = np.ascontiguousarray(points), sqrt(gamma / log(2))
    if len(origin) != points.shape[1]:
        origin = np.broadcast_to(origin, points.shape[1]).copy()
    return (points, origin, *_pack(points, origin, scale)), scale


@compiled
def _pack(points: np.ndarray, origin: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return panels of twice the scaled points, and minus their squared lengths."""
    (n_points, width), lanes = points.shape, PANEL_BYTES // origin.itemsize
    panels = np.empty((-(-n_points // lanes), width, lanes), origin.dtype)
    offsets = np.zeros(len(panels) * lanes, origin.dtype)
    scaled = np.empty((lanes, width), origin.dtype)
    for panel in range(len(panels)):
        first = panel * lanes
        scaled[n_points - first :] = 0
        for lane in range(min(lanes, n_points - first)):
            total = 0.0
            for column in range(width):
                value = (
                    np.float64(points[first + lane, column]) - np.float64(origin[column])
                ) * scale
                scaled[lane, column] = min(max(value, -_LARGEST_COORDINATE), _LARGEST_COORDINATE)
                total += np.float64(scaled[lane, column]) ** 2
            offsets[first + lane] = -total
        for column in range(width):
            for lane in range(lanes):
                panels[panel, column, lane] = scaled[lane, column] + scaled[lane, column]
    return panels, offsets


@helper
def _fill(tile: np.ndarray, rows: np.ndarray, packed: tuple, scale: float) -> None:
    """For at most `CACHED_ROWS` rows. The tile has room for whole groups of them."""
    (n_rows, width), (points, origin, panels, offsets) = rows.shape, packed
    farthest = 200.0 if panels.itemsize == 4 else 1e6  # squared, before products cancel
    scaled = np.zeros((n_rows + GROUP_ROWS, width), panels.dtype)
    lengths = np.empty(n_rows, panels.dtype)
    for row in range(n_rows):
        total = 0.0
        for column in range(width):
            value = (np.float64(rows[row, column]) - np.float64(origin[column])) * scale
            scaled[row, column] = value
            total += value * value
        lengths[row] = total
    for first in range(0, len(offsets), panels.shape[2]):
        for row in range(0, n_rows, GROUP_ROWS):
            multiply_panel(scaled, row, panels, offsets, first, tile)
    for row in range(n_rows):
        if lengths[row] > farthest:  # take differences instead
            lengths[row] = 0
            for point in range(len(points)):
                total = 0.0
                for column in range(width):
                    value = np.float64(rows[row, column]) - np.float64(points[point, column])
                    total += value * value
                tile[row, point] = -total * scale * scale
        exponentiate_row(tile, row, lengths[row])


@compiled
def _gaussian(rows: np.ndarray, packed: tuple, scale: float) -> np.ndarray:
    offsets = packed[3]
    tile = np.empty((len(rows) + GROUP_ROWS, len(offsets)), offsets.dtype)
    for start in range(0, len(rows), CACHED_ROWS):
        _fill(tile[start:], rows[start : start + CACHED_ROWS], packed, scale)
    return tile


@compiled
def _gaussian_sums(
    rows: np.ndarray, packed: tuple, scale: float, members: Csr, n_clusters: int, runs: Runs
) -> Sums:
    points, _, _, offsets = packed
    tile = np.empty((CACHED_ROWS, len(offsets)), offsets.dtype)
    sums = np.zeros((n_clusters, len(points))), np.empty((len(runs[1]) - 1, len(rows)))
    for start in range(0, len(rows), CACHED_ROWS):
        some = rows[start : start + CACHED_ROWS]
        _fill(tile, some, packed, scale)
        _add(sums, tile[: len(some)], start, members, runs)
    return sums


@compiled
def tile_sums(tile: np.ndarray, members: Csr, n_clusters: int, runs: Runs) -> Sums:
    sums = np.zeros((n_clusters, tile.shape[1])), np.empty((len(runs[1]) - 1, len(tile)))
    _add(sums, tile, 0, members, runs)
    return sums


@helper
def _add(sums: Sums, tile: np.ndarray, first: int, members: Csr, runs: Runs) -> None:
    """The tile's rows are those from `first` on."""
    (down, across), (values, clusters, starts), (weights, edges) = sums, members, runs
    for row in range(len(tile)):
        for entry in range(starts[first + row], starts[first + row + 1]):
            cluster, value = clusters[entry], values[entry]
            for point in range(down.shape[1]):
                down[cluster, point] += value * tile[row, point]
        for run in range(len(across)):
            total = 0.0
            # Unsigned, so that numba does not look for negative places.
            for place in range(np.uintp(edges[run]), np.uintp(edges[run + 1])):
                total += weights[place] * tile[row, place]
            across[run, first + row] = total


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
