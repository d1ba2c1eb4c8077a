"""Rows from dask arrays."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.task_spec import Alias, DataNode, Task, TaskRef
from scipy.sparse import csr_array, hstack, issparse

from dkcode.io import stores
from dkcode.io.fetching import is_remote
from dkcode.io.sources.base import Reads, Source, spans, unmasked
from dkcode.matrices import Rows, slices, stack


class DaskSource(Source):
    """A dask array. The last task of each chunk runs inside the task that uses it.

    A band is a row of chunks.
    """

    def __init__(self, array: da.Array, sparse_entries: float | None = None) -> None:
        if not (isinstance(array._meta, np.ndarray) or issparse(array._meta)):
            raise TypeError(
                "The chunks of a dask array must be NumPy arrays or SciPy sparse matrices, "
                f"not {type(array._meta).__name__}."
            )
        array = stores.with_opened_stores(array)
        self._stores = list(stores.arrays_behind(array.dask))
        self.files = stores.files_of(self._stores)
        sources = stores.arrays_behind(array.dask, Source)  # of a lazy result
        self.is_remote = any(map(is_remote, self._stores)) or any(
            source.is_remote for source in sources
        )
        for store in self._stores:
            stores.require_complete(store)
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
            self.passes_spent = 1
        if issparse(array._meta) and sparse_entries is None:
            sparse_entries = _entries_a_row(array)
        super().__init__(array, sparse_entries)
        self._starts = [0, *accumulate(array.chunks[0])]
        self._tallest = max(array.chunks[0])

    @property
    def boundaries(self) -> Sequence[int]:
        return self._starts[:-1]

    def read_bytes(self, n_rows: int) -> int:
        # The chunks, a temporary copy in making them, and the joined rows. Sparse rows vary.
        n_bytes = (2 * max(n_rows, self._tallest) + n_rows) * self.row_bytes
        return 2 * n_bytes if self.is_sparse else n_bytes

    def reads(self, edges: Sequence[int]) -> Reads:
        keys = self.array.__dask_keys__()
        graph = dict(self.array.__dask_optimize__(self.array.__dask_graph__(), keys))
        blocks = [spans(self._starts, start, stop) for start, stop in pairwise(edges)]
        uses = Counter(band for block in blocks for band, _ in block)
        heights = self.array.chunks[0]

        def chunk(key: Any, band: int) -> Any:
            node = graph.get(key)  # a persisted chunk is only on the cluster
            while isinstance(node, Alias) and node.target != key and node.target in graph:
                key, node = node.target, graph[node.target]
            if uses[band] > 1 or not isinstance(node, Task | DataNode):
                return TaskRef(key)
            # An output of a shuffle lies on one worker, so it must be a task of its own.
            return TaskRef(key) if has_shuffle(node.dependencies) else node

        def read(block: list[tuple[int, slice]], to_confirm: list[zarr.Array]) -> Task:
            """As few nodes as may be, as each costs the client time in every pass."""
            bands = [keys[band] if len(self.shape) > 1 else [keys[band]] for band, _ in block]
            cuts = [(rows, (heights[band], *self.shape[1:])) for band, rows in block]
            chunks = [
                chunk(key, band) for (band, _), own in zip(block, bands, strict=True) for key in own
            ]
            return Task(None, _join, self.is_sparse, cuts, to_confirm, *chunks)

        return Reads(
            list(map(read, blocks, stores.shares_to_confirm(self._stores), strict=False)), graph
        )


def has_shuffle(keys: Iterable[Hashable]) -> bool:
    """Whether a P2P rechunk or shuffle is among these tasks. Any part of one costs the whole."""
    return any(isinstance(key, str) and key.startswith("shuffle-barrier-") for key in keys)


def _entries_a_row(array: da.Array) -> float:
    """Judge a sparse array by the fullest of its first, middle and last bands."""
    bands = np.flatnonzero(array.chunks[0])
    if not len(bands):
        return 0
    bands = np.unique(bands[[0, len(bands) // 2, -1]])
    counts = [
        array.blocks[band].map_blocks(_count, chunks=(1, 1), meta=np.empty((0, 0))).sum()
        / array.chunks[0][band]
        for band in bands.tolist()
    ]
    # One at a time, as nothing is known yet of the memory that each takes.
    return max(float(count.compute()) for count in counts)


def _count(chunk: Any) -> np.ndarray:
    return np.full((1, 1), float(chunk.size))


def _join_columns(is_sparse: bool, rows: slice, shape: tuple[int, ...], *chunks: Any) -> Rows:
    found = (chunks[0].shape[0], *([sum(c.shape[-1] for c in chunks)] * (chunks[0].ndim - 1)))
    if found != shape:
        raise ValueError(f"The dask array declares a chunk of shape {shape}, but gave {found}.")
    if is_sparse:
        return hstack([csr_array(chunk)[rows] for chunk in chunks], format="csr")
    if any(map(issparse, chunks)):
        raise ValueError(
            "The dask array declares dense chunks, but gave a sparse one. "
            "Build it with meta=scipy.sparse.csr_array((0, 0), dtype=...)."
        )
    parts = [unmasked(chunk[rows]) for chunk in chunks]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _join(is_sparse: bool, cuts: list[Any], read_from: list[zarr.Array], *chunks: Any) -> Rows:
    """For each band, `cuts` has the rows that are wanted and its shape."""
    for store in read_from:
        stores.require_visible(store)
    bands = (chunks[part] for part in slices(len(chunks), len(chunks) // len(cuts)))
    return stack(
        [_join_columns(is_sparse, *cut, *own) for cut, own in zip(cuts, bands, strict=True)]
    )
