"""Sums of Gram entries by cluster, from tiles that are thrown away.

`members` (m, K) is sparse, and holds each row's weight in its cluster's column.
"""

import numpy as np
from scipy.sparse import csr_array

from dkcode import tuning
from dkcode.backends.cpu.gram_tiles import sum_runs
from dkcode.backends.cpu.products import transposed_product
from dkcode.maths.kernels.functions import Kernel
from dkcode.matrices import slices


def membership(labels: np.ndarray, weights: np.ndarray, n_clusters: int) -> csr_array:
    starts = np.arange(len(labels) + 1, dtype=np.int32)
    return csr_array((weights, labels.astype(np.int32), starts), shape=(len(labels), n_clusters))


def sums_at(
    kernel: Kernel, sources: np.ndarray, members: csr_array, rows: np.ndarray
) -> np.ndarray:
    """Return membersᵀ·k(sources, rows), shape (K, m)."""
    sums = np.zeros((members.shape[1], len(rows)))
    height = tuning.GRAM_TILE_ROWS
    width = 2 * height * min(max(height // len(sources), 1), tuning.GRAM_TILE_MOST_WIDENING)
    parts = [(sources[part], members[part]) for part in slices(len(sources), height)]
    for columns in slices(len(rows), width):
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
    """Return the sums at `rows` over `others`, and the reverse, computing each tile once.

    Without `others`, the two results add up to the sums at `rows` over themselves.
    """
    is_square = others is None
    if others is None or other_members is None:
        others, other_members = rows, members
    # Sorted by cluster, a tile's columns fall into a few runs that are each summed whole.
    order, other_order = (np.argsort(m.indices, kind="stable") for m in (members, other_members))
    labels, weights = other_members.indices[other_order], other_members.data[other_order]
    height = tuning.GRAM_TILE_ROWS
    parts = [(p, rows[order[p]], members[order[p]]) for p in slices(len(rows), height)]
    here, there = (np.zeros((members.shape[1], len(side))) for side in (rows, others))
    for columns in slices(len(others), 2 * height):  # whole parts, so that none straddles an edge
        tiler = kernel.against(others[other_order[columns]])
        clusters, starts = np.unique(labels[columns], return_index=True)
        for part, some, their_members in parts:
            if is_square and part.start >= columns.stop:
                break
            tile = tiler(some)
            there[:, columns] += transposed_product(their_members, tile)
            if not is_square or part.stop <= columns.start:
                here[clusters, part] += sum_runs(tile, weights[columns], starts)
    return here[:, np.argsort(order)], there[:, np.argsort(other_order)]
