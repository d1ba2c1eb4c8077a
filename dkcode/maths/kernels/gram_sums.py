"""Sums of Gram entries by cluster, from tiles that are thrown away.

`members` (m, K) is sparse, and holds each row's weight in its cluster's column.
"""

import numpy as np
from scipy.sparse import csr_array

from dkcode import threads, tuning
from dkcode.backends.cpu.gram_tiles import CACHED_ROWS, Sums
from dkcode.backends.cpu.products import csr_parts
from dkcode.maths.kernels.functions import Kernel
from dkcode.matrices import slices

_NO_RUNS = np.empty(0), np.zeros(1, np.intp)


def membership(labels: np.ndarray, weights: np.ndarray, n_clusters: int) -> csr_array:
    """Labels and weights may also have a column for each of a row's clusters."""
    starts = np.arange(len(labels) + 1, dtype=np.int32) * (1 if labels.ndim == 1 else len(labels.T))
    entries = weights.ravel(), labels.astype(np.int32).ravel(), starts
    return csr_array(entries, shape=(len(labels), n_clusters))


def sums_at(
    kernel: Kernel,
    sources: np.ndarray,
    members: csr_array,
    rows: np.ndarray,
    onto: np.ndarray | None = None,
    n_threads: int = 1,
) -> np.ndarray:
    """Return onto + membersᵀ·k(sources, rows), shape (K, m)."""
    parts, n_clusters = csr_parts(members), members.shape[1]
    sums = np.empty((n_clusters, len(rows)))

    def fill(columns: slice) -> None:
        more, _ = kernel.sums(rows[columns], sources, parts, n_clusters, _NO_RUNS)
        np.add(more, 0 if onto is None else onto[:, columns], out=sums[:, columns])

    widening = min(max(tuning.GRAM_TILE_ROWS // len(sources), 1), tuning.GRAM_TILE_MOST_WIDENING)
    threads.each(fill, strips(len(rows), widening), n_threads)
    return sums


def mutual_sums(
    kernel: Kernel,
    rows: np.ndarray,
    members: csr_array,
    others: np.ndarray | None = None,
    other_members: csr_array | None = None,
    n_threads: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums at `rows` over `others`, and the reverse, computing each tile once.

    Without `others`, the two results add up to the sums at `rows` over themselves.
    """
    is_square = others is None
    if others is None or other_members is None:
        others, other_members = rows, members
    # Sorted by cluster, a tile's columns fall into a few runs that are each summed whole.
    order, other_order = (np.argsort(m.indices, kind="stable") for m in (members, other_members))
    rows, parts = rows.take(order, 0), (members.data[order], members.indices[order], members.indptr)
    labels, weights = other_members.indices[other_order], other_members.data[other_order]
    here, there = (np.zeros((members.shape[1], len(side))) for side in (rows, others))

    def strip(columns: slice) -> Sums:
        own, points = labels[columns], others.take(other_order[columns], 0)
        edges = np.concatenate([[0], (own[1:] != own[:-1]).nonzero()[0] + 1, [len(own)]])
        some = rows[: columns.stop] if is_square else rows
        runs = weights[columns], edges
        there[:, columns], across = kernel.sums(points, some, parts, len(there), runs)
        return own[edges[:-1]], across[:, : columns.start] if is_square else across

    # The last strips of a square are the tallest, so they begin first.
    cuts = strips(len(others))[:: -1 if is_square else 1]
    for clusters, across in threads.each(strip, cuts, n_threads):
        for cluster, sums in zip(clusters, across, strict=True):
            here[cluster, : len(sums)] += sums
    return here.take(np.argsort(order), 1), there.take(np.argsort(other_order), 1)


def strips(n_columns: int, widening: int = 1) -> list[slice]:
    """Cut the columns of tiles. Several are an even number, nearly alike, for threads to share."""
    widest, unit = 2 * tuning.GRAM_TILE_ROWS * widening, 2 * CACHED_ROWS  # of whole panels
    count = 1 if n_columns <= widest else 2 * -(-n_columns // (2 * widest))
    return slices(n_columns, min(unit * (n_columns // (count * unit) + 1), widest))
