"""Cut every cluster of dense rows in two, by 2-means."""

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.nearest import Matcher
from dkcode.backends.cpu.parts import in_parts


def halve(
    rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (K, 2) on each side of the cuts, and the means (K, 2, d) of row − atom."""
    labels, n_atoms = Matcher(atoms).labels(rows), len(atoms)
    order = np.argsort(labels.astype(np.min_scalar_type(n_atoms)), kind="stable")  # a radix sort
    starts = np.append(0, np.bincount(labels, minlength=n_atoms).cumsum())
    out, n_rounds = (
        (np.empty((n_atoms, 2)), np.empty((n_atoms, 2, rows.shape[1]))),
        tuning.SPLIT_ROUNDS,
    )
    work = tuning.ENTRY_WORK * rows.size
    return _halve(n_atoms, work, out, rows, weights, (order, starts), atoms, n_rounds)


@in_parts()
def _halve(
    first: int,
    stop: int,
    out: tuple,
    rows: np.ndarray,
    weights: np.ndarray,
    clusters: tuple,
    atoms: np.ndarray,
    n_rounds: int,
) -> None:
    """Cluster k is order[starts[k]:starts[k + 1]], and its first cut faces its farthest row.

    It takes all its rounds in turn, while its rows are in the cache.
    """
    (counts, halves), (order, starts) = out, clusters
    width, real = atoms.shape[1], rows.dtype.type
    sums, normal = np.empty((2, width), rows.dtype), np.empty(width, rows.dtype)
    halves[first:stop].fill(0)
    for atom in range(max(first, 0), stop):
        members, total, cut = order[starts[atom] : starts[atom + 1]], 0.0, 0.0
        farthest, most = 0, -1.0
        for row in members:
            square = 0.0
            for column in range(width):
                square += np.float64(rows[row, column] - atoms[atom, column]) ** 2
            total += weights[row]
            if square > most:
                farthest, most = row, square
        for column in range(width):
            normal[column] = rows[farthest, column] - atoms[atom, column]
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
