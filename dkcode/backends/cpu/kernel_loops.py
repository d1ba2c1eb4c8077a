"""The short loops of kernel fits, which as NumPy calls would each hold the GIL."""

import numpy as np

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.products import subtract_rows

_CACHED_COLUMNS = 512  # whose best scores so far stay in the first cache


@compiled
def cluster_means(sums: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the clusters' weights, and under them the mean of their own rows' `sums` (K, rows)."""
    found, shares = np.zeros((2, len(sums))), np.zeros(len(labels))
    for row in range(len(labels)):
        found[0, labels[row]] += weights[row]
    for row in range(len(labels)):  # apart, as a weight times a sum could overflow
        if weights[row] > 0:
            shares[row] = weights[row] / found[0, labels[row]]
    for row in range(len(labels)):
        found[1, labels[row]] += shares[row] * sums[labels[row], row]
    return found


@compiled
def nearest_means(
    sums: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    diagonal: np.ndarray,
    counts: np.ndarray,
    norms: np.ndarray,
    rounding: float,
    negligible: float,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each row's nearest mean, its squared distance to that, and the loss of `labels`.

    A row stays unless it gains more than `rounding`, and adds no loss that is `negligible`. Both
    are shares of squared lengths.
    """
    factors, loss = np.where(counts > 0, 2 / counts, 0.0), 0.0
    nearest, distances = np.zeros(len(labels), np.int32), np.full(len(labels), np.inf)
    for start in range(0, len(labels), _CACHED_COLUMNS):
        part = slice(start, start + _CACHED_COLUMNS)
        best, lowest = nearest[part], distances[part]
        for cluster in range(len(sums)):
            own, norm, factor = sums[cluster, part], norms[cluster], factors[cluster]
            for i in range(len(own)):
                score, so_far = norm - factor * own[i], lowest[i]
                best[i] = cluster if score < so_far else best[i]
                lowest[i] = score if score < so_far else so_far
        for row in range(start, start + len(best)):
            label, length = labels[row], diagonal[row]
            if counts[label] > 0:
                score = norms[label] - factors[label] * sums[label, row]
                if distances[row] + rounding * abs(length + norms[label]) >= score:
                    nearest[row] = label
                # Summed row by row, the rounding of one far row cannot swamp the rest.
                if length + score > negligible * abs(length):
                    loss += weights[row] * (length + score)
            distances[row] += length
    return nearest, distances, loss


@compiled
def squared_gaps(rows: np.ndarray, point: np.ndarray) -> np.ndarray:
    """‖row − point‖² for each row. The point is in float64."""
    gaps = np.empty(len(rows))
    for row in range(len(rows)):
        total = 0.0
        for column in range(len(point)):
            total += (rows[row, column] - point[column]) ** 2
        gaps[row] = total
    return gaps


@compiled
def mean_row(rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """In float64, and exact in a column that does not vary."""
    first, shift = rows[0].astype(np.float64), np.zeros(rows.shape[1])
    for row in range(len(rows)):
        share = shares[row]
        for column in range(len(first)):
            shift[column] += share * (rows[row, column] - first[column])
    return first + shift


@compiled
def eliminate(gram: np.ndarray, least: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Eliminate, in turn, each row whose pivot exceeds `least`. Return those, and their factor."""
    left, factor = gram.copy(), np.zeros(gram.shape)
    taken, count = np.empty(len(gram), np.intp), 0
    for i in range(len(gram)):
        if left[i, i] > least[i] and count < most:
            column = left[:, i] / np.sqrt(left[i, i])
            for row in range(i, len(gram)):
                factor[row, count] = share = column[row]
                for other in range(len(gram)):
                    left[row, other] -= share * column[other]
            taken[count], count = i, count + 1
    return taken[:count], factor[taken[:count], :count]


@compiled
def solve_lower(triangle: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return triangle⁻¹·sides, and the squared length of each of its columns."""
    solved, squares = np.empty(sides.shape), np.zeros(sides.shape[1])
    for row in range(len(solved)):
        own = sides[row].copy()
        subtract_rows(own, solved, np.arange(row), triangle[row], row)
        pivot = triangle[row, row]
        for column in range(len(own)):
            solved[row, column] = value = own[column] / pivot
            squares[column] += value * value
    return solved, squares
