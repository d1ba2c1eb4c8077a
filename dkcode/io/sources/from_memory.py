"""Rows in the client's memory: NumPy arrays, sparse matrices and memory-mapped files."""

import mmap
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task
from scipy.sparse import issparse

from dkcode import places
from dkcode.io.sources.base import Reads, Source
from dkcode.io.sources.raw import RawArray
from dkcode.matrices import csr_rows


def in_memory(array: Any) -> Source:
    return SparseSource(array) if issparse(array) else ArraySource(array)


class ArraySource(Source):
    """A NumPy array."""

    lazy = False
    resident = True

    def reads(self, edges: Sequence[int]) -> Reads:
        return Reads([DataNode(None, self.array[a:b]) for a, b in pairwise(edges)], {})


class SparseSource(Source):
    """A sparse matrix in memory. Formats other than CSR are converted once."""

    lazy = False
    resident = True

    def __init__(self, array: Any) -> None:
        array = array.tocsr()
        super().__init__(array, sparse_entries=array.nnz / max(array.shape[0], 1))

    def read_bytes(self, n_rows: int) -> int:
        # Rows differ in length, so find the fullest five quarter-blocks, which cover any block.
        ends = np.append(self.array.indptr[:: -(-n_rows // 4)], [self.array.nnz] * 5)
        entries = int((ends[5:] - ends[:-5]).max())
        # The rows, a converted copy, and a copy that is scaled or shifted.
        return 3 * entries * (8 + self.array.indices.itemsize) + 8 * n_rows

    def reads(self, edges: Sequence[int]) -> Reads:
        # SciPy copies a slice, so slices are made in the tasks, a few at a time.
        array, nodes = self.array, []
        for start, stop in pairwise(edges):
            starts = array.indptr[start : stop + 1]
            part = slice(starts[0], starts[-1])
            views = array.data[part], array.indices[part], starts
            nodes.append(Task(None, csr_rows, *views, self.shape[1]))
        return Reads(nodes, {})


class MemmapSource(Source):
    """A memory-mapped file. Workers are sent its name, not its rows."""

    resident = True

    def __init__(self, array: np.memmap) -> None:
        super().__init__(array)
        self.files = [str(array.filename)] if array.filename else []

    def reads(self, edges: Sequence[int]) -> Reads:
        views = (_Mapped(self.array[a:b]) for a, b in pairwise(edges))
        return Reads([Task(None, _Mapped.rows, view) for view in views], {})


class _Mapped:
    """Some rows of a memmap. Pickled, they become their place in the file."""

    def __init__(self, view: Any) -> None:
        self._view = view

    def rows(self) -> np.ndarray:
        if not isinstance(self._view, RawArray):
            return np.asarray(self._view)
        if not os.access(self._view.file, os.R_OK):
            raise places.unseen_by_worker(self._view.file)
        return self._view.mapped()

    def __reduce__(self) -> tuple[Any, ...]:
        view = whole = self._view
        if isinstance(view, RawArray):
            return _Mapped, (view,)
        # The file of a copy-on-write map may not hold these values.
        if getattr(view, "filename", None) is None or view.mode == "c":
            return _Mapped, (np.asarray(view),)
        while not isinstance(whole.base, mmap.mmap):
            whole = whole.base
        start = whole.offset + view.ctypes.data - whole.ctypes.data
        return _Mapped, (RawArray(str(view.filename), start, view.shape, view.dtype, view.strides),)
