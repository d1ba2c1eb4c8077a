"""Cut every cluster in two, by 2-means."""

import numpy as np
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.cpu.nearest import Matcher
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.products import Csr, csr_parts
from dkcode.matrices import Rows


def halve(rows: Rows, weights: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (K, 2) on each side of the cuts, and the means (K, 2, d) of row − atom."""
    match, n_atoms, work = Matcher(atoms), len(atoms), tuning.ENTRY_WORK * rows.size
    labels, errors = match(rows, weights)[:2] if issparse(rows) else (match.labels(rows), None)
    order = np.argsort(labels.astype(np.min_scalar_type(n_atoms)), kind="stable")  # a radix sort
    starts = np.append(0, np.bincount(labels, minlength=n_atoms).cumsum())
    out = np.empty((n_atoms, 2)), np.empty((n_atoms, 2, rows.shape[1]))
    shared = weights, (order, starts), atoms, tuning.SPLIT_ROUNDS
    if errors is None:
        return _halve(n_atoms, work, out, rows, *shared)
    work += tuning.ENTRY_WORK * atoms.size
    return _halve_sparse(n_atoms, work, out, csr_parts(rows), errors, *shared)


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


@in_parts()
def _halve_sparse(
    first: int,
    stop: int,
    out: tuple,
    rows: Csr,
    errors: np.ndarray,
    weights: np.ndarray,
    clusters: tuple,
    atoms: np.ndarray,
    n_rounds: int,
) -> None:
    """The same, but the atom is subtracted from each sum, and not from each row."""
    (counts, halves), (order, starts), (values, columns, row_starts) = out, clusters, rows
    normal = np.empty(atoms.shape[1])
    for atom in range(max(first, 0), stop):
        members, centre, means = order[starts[atom] : starts[atom + 1]], atoms[atom], halves[atom]
        farthest, cut = members[0] if len(members) else 0, 0.0
        for row in members:
            farthest = row if errors[row] > errors[farthest] else farthest
        for column in range(len(normal)):
            normal[column] = -centre[column]
        for entry in range(row_starts[farthest], row_starts[farthest + 1]):
            normal[columns[entry]] += values[entry]
        for _ in range(n_rounds):
            means.fill(0)
            counts[atom, 0] = counts[atom, 1] = 0
            for column in range(len(normal)):
                cut += centre[column] * normal[column]
            for row in members:
                along, entries = 0.0, range(row_starts[row], row_starts[row + 1])
                for entry in entries:
                    along += values[entry] * normal[columns[entry]]
                side = int(along > cut)
                counts[atom, side] += weights[row]
                for entry in entries:
                    means[side, columns[entry]] += weights[row] * values[entry]
            if not (counts[atom, 0] and counts[atom, 1]):
                means.fill(0)
                break
            cut = 0.0
            for column in range(len(normal)):
                near = means[0, column] / counts[atom, 0] - centre[column]
                far = means[1, column] / counts[atom, 1] - centre[column]
                means[0, column], means[1, column], normal[column] = near, far, far - near
                cut += (far - near) * (far + near) / 2
