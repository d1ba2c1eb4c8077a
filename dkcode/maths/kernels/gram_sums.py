"""Sums of Gram entries by cluster, from tiles that are thrown away.

`members` (m, K) is sparse, and holds each row's weight in its cluster's column.
"""

import numpy as np
from scipy.sparse import csr_array

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.products import transposed_product
from dkcode.maths.kernels.functions import Kernel

_TILE_ROWS = 528
_TILE_COLUMNS = 2 * _TILE_ROWS


def membership(labels: np.ndarray, weights: np.ndarray, n_clusters: int) -> csr_array:
    starts = np.arange(len(labels) + 1, dtype=np.int32)
    return csr_array((weights, labels.astype(np.int32), starts), shape=(len(labels), n_clusters))


def sums_at(
    kernel: Kernel, sources: np.ndarray, members: csr_array, rows: np.ndarray
) -> np.ndarray:
    """Return membersᵀ·k(sources, rows), shape (K, m)."""
    sums = np.zeros((members.shape[1], len(rows)))
    parts = [(sources[part], members[part]) for part in _slices(len(sources), _TILE_ROWS)]
    # Few sources make short tiles, which may then be wide.
    for columns in _slices(len(rows), _TILE_COLUMNS * min(max(_TILE_ROWS // len(sources), 1), 4)):
        tiler = kernel.against(rows[columns])
        for some, their_members in parts:
            sums[:, columns] += transposed_product(their_members, tiler(some))
    return sums


def mutual_sums(
    kernel: Kernel,
    rows: np.ndarray,
    members: csr_array,
    others: np.ndarray | None = None,
    other_members: csr_array | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums at `rows` over `others`, and the reverse, from one look at each tile.

    Without `others`, the two results add up to the sums at `rows` over themselves.
    """
    is_square = others is None
    if others is None or other_members is None:
        others, other_members = rows, members
    # Sorted by cluster, a tile's columns fall into a few runs that are each summed whole.
    order, other_order = (np.argsort(m.indices, kind="stable") for m in (members, other_members))
    labels, weights = other_members.indices[other_order], other_members.data[other_order]
    parts = [(p, rows[order[p]], members[order[p]]) for p in _slices(len(rows), _TILE_ROWS)]
    here, there = (np.zeros((members.shape[1], len(side))) for side in (rows, others))
    for columns in _slices(len(others), _TILE_COLUMNS):
        tiler = kernel.against(others[other_order[columns]])
        clusters, starts = np.unique(labels[columns], return_index=True)
        for part, some, their_members in parts:
            if is_square and part.start >= columns.stop:
                break
            tile = tiler(some)
            there[:, columns] += transposed_product(their_members, tile)
            if not is_square or part.stop <= columns.start:
                here[clusters, part] += _sum_runs(tile, weights[columns], starts)
    return here[:, np.argsort(order)], there[:, np.argsort(other_order)]


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


@compiled
def _sum_runs(tile: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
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
