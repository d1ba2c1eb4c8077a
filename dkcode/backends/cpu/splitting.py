"""Cut every cluster of dense rows in two, by 2-means."""

import numpy as np

from dkcode.backends.cpu.compiled import compiled


@compiled
def halve(
    rows: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    atoms: np.ndarray,
    normals: np.ndarray,
    n_rounds: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (K, 2) on each side of the cuts, and the means (K, 2, d) of row − atom.

    Cluster k is order[starts[k]:starts[k + 1]], and its first cut is at right angles to normals[k].
    It takes all its rounds in turn, while its rows are in the cache.
    """
    (n_atoms, width), real = atoms.shape, rows.dtype.type
    counts, halves = np.zeros((n_atoms, 2)), np.zeros((n_atoms, 2, width))
    sums, normal = np.empty((2, width), rows.dtype), np.empty(width, rows.dtype)
    for atom in range(n_atoms):
        members, total, cut = order[starts[atom] : starts[atom + 1]], 0.0, 0.0
        for row in members:
            total += weights[row]
        for column in range(width):
            normal[column] = normals[atom, column]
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
    return counts, halves
