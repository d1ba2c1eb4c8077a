"""Rows from SciPy's sparse matrices."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import Task
from scipy.sparse import csr_array

from dkcode.io.sources.base import Reads, Source


class SparseSource(Source):
    """A sparse matrix in memory. Formats other than CSR are converted once."""

    lazy = False
    resident = True

    def __init__(self, array: Any) -> None:
        array = array.tocsr()
        super().__init__(array, sparse_entries=array.nnz / max(array.shape[0], 1))

    def read_bytes(self, n_rows: int) -> int:
        # Rows differ in length, so look at the fullest stretch. Any block lies within five steps.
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
            nodes.append(Task(None, _assemble, *views, self.shape[1]))
        return Reads(nodes, {})


def _assemble(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> csr_array:
    return csr_array((values, columns, starts - starts[0]), shape=(len(starts) - 1, width))
