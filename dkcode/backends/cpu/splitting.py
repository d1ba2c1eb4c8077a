"""Cut every cluster of dense rows in two, by 2-means."""

import numpy as np

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.parts import in_parts


@compiled
def by_cluster(labels: np.ndarray, errors: np.ndarray, n_atoms: int) -> tuple:
    """Return the rows in the order of their labels, where each label starts, and its worst row."""
    starts, worst = np.zeros(n_atoms + 1, np.intp), np.full(n_atoms, -1)
    for row, label in enumerate(labels):
        starts[label + 1] += 1
        if worst[label] < 0 or errors[row] > errors[worst[label]]:
            worst[label] = row
    for atom in range(n_atoms):
        starts[atom + 1] += starts[atom]
    order, ends = np.empty(len(labels), np.intp), starts.copy()
    for row, label in enumerate(labels):
        order[ends[label]] = row
        ends[label] += 1
    return order, starts, worst


@in_parts()
def halve(
    first: int,
    stop: int,
    out: tuple,
    rows: np.ndarray,
    weights: np.ndarray,
    clusters: tuple,
    atoms: np.ndarray,
    n_rounds: int,
) -> None:
    """Set the weights (K, 2) on each side of the cuts, and the means (K, 2, d) of row − atom.

    `clusters` is from `by_cluster`. A cluster's first cut faces its worst row, and it takes all its
    rounds in turn, while its rows are in the cache.
    """
    (counts, halves), (order, starts, worst) = out, clusters
    width, real = atoms.shape[1], rows.dtype.type
    sums, normal = np.empty((2, width), rows.dtype), np.empty(width, rows.dtype)
    halves[first:stop].fill(0)
    for atom in range(max(first, 0), stop):
        members, total, cut = order[starts[atom] : starts[atom + 1]], 0.0, 0.0
        for row in members:
            total += weights[row]
        for column in range(width):
            normal[column] = rows[worst[atom], column] - atoms[atom, column]
        for _ in range(n_rounds):
            sums.fill(0)
            counts[atom, 0] = counts[atom, 1] = 0
            for row in members:
                along = real(0)
                for column in range(width):
                    along += (rows[row, column] - atoms[atom, column]) * normal[column]
                side, share = int(along > cut), real(weights[row] / total)
                counts[atom, side] += weights[row]
                for column in range(width):
                    sums[side, column] += share * (rows[row, column] - atoms[atom, column])
            if not (counts[atom, 0] and counts[atom, 1]):
                break
            near_scale, far_scale, cut = total / counts[atom, 0], total / counts[atom, 1], 0.0
            for column in range(width):
                near, far = near_scale * sums[0, column], far_scale * sums[1, column]
                halves[atom, 0, column], halves[atom, 1, column] = near, far
                normal[column] = far - near
                cut += (far - near) * (far + near) / 2
