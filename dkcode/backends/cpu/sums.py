"""The arithmetic of a step's sums, shared among threads with the same bits on any number."""

from typing import Any

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.simd import (
    GROUP_ROWS,
    PANEL_BYTES,
    Array,
    Vectors,
    multiply_panel,
    routine,
)

# A panel of this many rows stays in the nearest cache.
_STRETCH_ROWS = 128


def combination(first_factor: float, first: Any, factors: Any, second: Any) -> Any:
    """first_factor · first + factors · second. `factors` is one number, or one for each row."""
    if getattr(first, "ndim", 0) < 2 or first.size < tuning.LEAST_COMPILED_SUM:
        if isinstance(factors, np.ndarray):
            second = factors[:, None] * second
        elif factors != 1:
            second = factors * second
        return (first if first_factor == 1 else first_factor * first) + second
    first, second = np.ascontiguousarray(first), np.ascontiguousarray(second)
    terms = float(first_factor), first, np.full(len(first), factors, np.float64), second
    return _combine(len(first), tuning.ENTRY_WORK * first.size, np.empty(first.shape), *terms)


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """In float64."""
    if first.size < tuning.LEAST_COMPILED_SUM:
        return np.subtract(first, second, dtype=np.float64)
    return combination(1.0, first, -1.0, second)


def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right, summed in the type of `right`, as float64."""
    work = len(left) * right.size * right.itemsize // 4
    if work < tuning.LEAST_COMPILED_PRODUCT:
        return (left.astype(right.dtype, copy=False) @ right).astype(np.float64, copy=False)
    left, right = np.ascontiguousarray(left, right.dtype), np.ascontiguousarray(right)
    n_tiles = -(-right.shape[1] * right.itemsize // PANEL_BYTES) * -(-len(left) // GROUP_ROWS)
    return _times(n_tiles, work, np.empty((len(left), right.shape[1])), left, right)


def transposed_times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """leftᵀ @ right, as float64. A few rows at a time are summed in the type of `right`."""
    work = left.shape[1] * right.size * right.itemsize // 4
    if work < tuning.LEAST_COMPILED_PRODUCT:
        return left.astype(np.float64, copy=False).T @ right
    left, right = np.ascontiguousarray(left, np.float64), np.ascontiguousarray(right)
    out = np.empty((left.shape[1], right.shape[1]))
    return _transposed_times(-(-right[0].nbytes // PANEL_BYTES), work, out, left, right)


def l1_lengths(rows: np.ndarray) -> np.ndarray:
    if rows.size < tuning.LEAST_COMPILED_SUM:
        return np.abs(rows).sum(axis=1)
    return _row_sums(
        len(rows), tuning.SPARSE_EFFORT * rows.size, np.empty(len(rows)), rows, rows, True
    )


def row_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of each row with its like."""
    if first.size < tuning.LEAST_COMPILED_SUM:
        return np.einsum("ij,ij->i", first, second)
    terms = np.ascontiguousarray(first), np.ascontiguousarray(second), False
    return _row_sums(len(first), tuning.SPARSE_EFFORT * first.size, np.empty(len(first)), *terms)


@in_parts()
def _row_sums(
    start: int, stop: int, out: np.ndarray, first: np.ndarray, second: np.ndarray, is_l1: bool
) -> None:
    for row in range(max(start, 0), stop):
        total = 0.0
        for column in range(first.shape[1]):
            total += abs(first[row, column]) if is_l1 else first[row, column] * second[row, column]
        out[row] = total


@in_parts()
def _combine(
    start: int,
    stop: int,
    total: np.ndarray,
    first_factor: float,
    first: np.ndarray,
    factors: np.ndarray,
    second: np.ndarray,
) -> None:
    for row in range(max(start, 0), stop):
        factor = factors[row]
        for column in range(total.shape[1]):
            total[row, column] = first_factor * first[row, column] + factor * second[row, column]


@in_parts()
def _times(start: int, stop: int, out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """Tiles of a group of rows by a panel of columns, numbered down each panel."""
    lanes, n_groups = PANEL_BYTES // right.itemsize, -(-len(left) // GROUP_ROWS)
    panel, zeros = np.zeros((1, len(right), lanes), right.dtype), np.zeros(lanes, right.dtype)
    tile, n_whole = np.empty((GROUP_ROWS, lanes), right.dtype), len(left) // GROUP_ROWS
    last = np.zeros((GROUP_ROWS, len(right)), right.dtype)
    for row in range(n_whole * GROUP_ROWS, len(left)):
        for k in range(len(right)):
            last[row % GROUP_ROWS, k] = left[row, k]
    for number in range(start, stop):
        group, first = number % n_groups, number // n_groups * lanes
        width = min(lanes, right.shape[1] - first)
        for k in range(len(right) if number == start or not group else 0):
            own = right[k, first:]
            for column in range(width):
                panel[0, k, column] = own[column]
        rows = left[group * GROUP_ROWS :] if group < n_whole else last
        multiply_panel(rows, 0, panel, zeros, 0, tile)
        for i in range(min(GROUP_ROWS, len(left) - group * GROUP_ROWS)):
            target = out[group * GROUP_ROWS + i, first:]
            for column in range(width):
                target[column] = tile[i, column]


@in_parts(reads_all=True)
def _transposed_times(
    start: int, stop: int, out: np.ndarray, left: np.ndarray, right: np.ndarray
) -> None:
    """Fill these panels of columns."""
    lanes, (height, width) = PANEL_BYTES // right.itemsize, out.shape
    turned = np.zeros((-(-height // GROUP_ROWS) * GROUP_ROWS, _STRETCH_ROWS), right.dtype)
    panel, zeros = np.zeros((1, _STRETCH_ROWS, lanes), right.dtype), np.zeros(lanes, right.dtype)
    tile = np.empty((len(turned), lanes), right.dtype)
    out[:, start * lanes : stop * lanes] = 0
    for first_row in range(0, len(left), _STRETCH_ROWS):
        own, theirs = left[first_row:][:_STRETCH_ROWS], right[first_row:]
        scale = 1e-290  # which keeps `left` within the range of float32
        for i in range(len(own)):
            for k in range(height):
                scale += abs(own[i, k])
        inverse = 1 / scale
        for k in range(height):
            for i in range(len(own)):
                turned[k, i] = inverse * own[i, k]
            for i in range(len(own), _STRETCH_ROWS):
                turned[k, i] = 0
        for first in range(start * lanes, min(stop * lanes, width), lanes):
            size = min(lanes, width - first)
            for i in range(len(own)):
                _copy_lanes(theirs, i, first, size, panel)
            for k in range(0, height, GROUP_ROWS):
                multiply_panel(turned, k, panel, zeros, 0, tile)
            for k in range(height):
                target = out[k, first:]
                for column in range(size):
                    target[column] += scale * tile[k, column]


@routine()
def _copy_lanes(builder: Any, rows: Array, row: Any, first: Any, size: Any, panel: Array) -> None:
    """Set a row of the panel to `size` columns of that row, and zeros."""
    vectors = Vectors(builder, rows.dtype)
    with builder.if_else(builder.icmp_signed("==", size, size.type(vectors.lanes))) as (whole, cut):
        with whole:
            vectors.store(vectors.load(rows.row(row), first), panel.row(row), size.type(0))
        with cut:
            values = vectors.load_first(rows.row(row), first, size)
            vectors.store(values, panel.row(row), size.type(0))
