"""The loops behind the mean and the scatter of a block."""

import numpy as np

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.products import Csr


@compiled
def centre(
    rows: np.ndarray, weights: np.ndarray, like: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, √weight · (row − mean) in the type of `like`, and its squares by column."""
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
    values, squares = np.empty((n_rows, width), like.dtype), np.zeros(width)
    for row in range(n_rows):
        root = np.sqrt(weights[row])
        for column in range(width):
            value = root * (rows[row, column] - mean[column])
            values[row, column] = value
            squares[column] += value * value
    return mean, values, squares


@compiled
def column_sums(rows: Csr, weights: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted sums of each column's entries, and of their squares."""
    values, columns, starts = rows
    sums, squares = np.zeros(width), np.zeros(width)
    for row in range(len(weights)):
        for entry in range(starts[row], starts[row + 1]):
            value = np.float64(values[entry])
            sums[columns[entry]] += weights[row] * value
            squares[columns[entry]] += weights[row] * value * value
    return sums, squares


@compiled
def column_sums_about(
    rows: np.ndarray, origin: np.ndarray, weights: np.ndarray, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """The same for these columns of dense rows − origin."""
    sums, squares, centre = np.zeros(stop - start), np.zeros(stop - start), origin[start:stop]
    for row in range(len(rows)):
        own, weight = rows[row, start:stop], weights[row]
        for column in range(len(own)):
            value = np.float64(own[column]) - centre[column]
            sums[column] += weight * value
            squares[column] += weight * value * value
    return sums, squares


@in_parts()
def subtract_origin(
    start: int, stop: int, out: np.ndarray, rows: np.ndarray, origin: np.ndarray, left: int
) -> None:
    """Fill `out` with rows − origin, from the column `left` on."""
    centre = origin[left:]
    for row in range(max(start, 0), stop):
        own, target = rows[row, left:], out[row]
        for column in range(len(target)):
            target[column] = np.float64(own[column]) - centre[column]


@compiled
def scatter_times(rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return vectors @ rowsᵀ @ rows, summed in float64."""
    images = np.zeros(vectors.shape)
    for row in range(len(rows)):
        for i in range(len(vectors)):
            along = 0.0
            for column in range(rows.shape[1]):
                along += rows[row, column] * vectors[i, column]
            for column in range(rows.shape[1]):
                images[i, column] += along * rows[row, column]
    return images
