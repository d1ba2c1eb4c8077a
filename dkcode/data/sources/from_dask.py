"""Rows from dask arrays."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from dkcode.data import stores
from dkcode.data.sources.base import Reads, Source, unmasked


class DaskSource(Source):
    """A dask array. The last task of each chunk runs inside the task that uses it."""

    def __init__(self, array: da.Array) -> None:
        if not isinstance(array._meta, np.ndarray):
            raise TypeError("The chunks of a dask array must be dense NumPy arrays, not sparse.")
        self._stores = list(stores.arrays_behind(array.dask))
        for store in self._stores:
            stores.require_complete(store)
        if np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
            self.passes_spent = 1
        super().__init__(array)
        self._starts = [0, *accumulate(array.chunks[0])]
        self._tallest = max(array.chunks[0])

    @property
    def boundaries(self) -> Sequence[int]:
        return self._starts[:-1]

    def read_bytes(self, n_rows: int) -> int:
        # The chunks, a temporary copy in making them, and the joined rows.
        return (2 * max(n_rows, self._tallest) + n_rows) * self.row_bytes

    def reads(self, edges: Sequence[int]) -> Reads:
        keys = self.array.__dask_keys__()
        graph = dict(self.array.__dask_optimize__(self.array.__dask_graph__(), keys))
        starts = self._starts
        spans = [
            range(bisect_right(starts, a) - 1, bisect_left(starts, b)) for a, b in pairwise(edges)
        ]
        uses = Counter(band for span in spans for band in span)

        def chunk(key: Any, band: int) -> Any:
            node = graph.get(key)  # a persisted chunk is only on the cluster
            while isinstance(node, Alias) and node.target != key and node.target in graph:
                key, node = node.target, graph[node.target]
            return node if uses[band] == 1 and isinstance(node, Task | DataNode) else TaskRef(key)

        nodes, to_confirm = [], stores.shares_to_confirm(self._stores)
        for (start, stop), span in zip(pairwise(edges), spans, strict=True):
            bands = [
                Task(
                    None,
                    _join_columns,
                    slice(max(start - starts[band], 0), stop - starts[band]),
                    (starts[band + 1] - starts[band], *self.shape[1:]),
                    *(
                        chunk(key, band)
                        for key in (keys[band] if len(self.shape) > 1 else [keys[band]])
                    ),
                )
                for band in span
                if starts[band + 1] > starts[band]
            ]
            nodes.append(Task(None, _join_rows, List(*bands), next(to_confirm)))
        return Reads(nodes, graph)


def _join_columns(rows: slice, shape: tuple[int, ...], *chunks: np.ndarray) -> np.ndarray:
    found = (len(chunks[0]), *([sum(chunk.shape[-1] for chunk in chunks)] * (chunks[0].ndim - 1)))
    if found != shape:
        raise ValueError(f"The dask array declares a chunk of shape {shape}, but gave {found}.")
    parts = [unmasked(chunk[rows]) for chunk in chunks]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _join_rows(bands: list[np.ndarray], read_from: list[zarr.Array]) -> np.ndarray:
    for store in read_from:
        stores.require_visible(store)
    return bands[0] if len(bands) == 1 else np.concatenate(bands)
