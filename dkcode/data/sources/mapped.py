"""Rows that are a function of another source's rows."""

from collections.abc import Callable, Sequence

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from dkcode.data.blas import on_one_blas_thread
from dkcode.data.checks import check_rows
from dkcode.data.scheduler import unique_name
from dkcode.data.sources.base import Reads, Source
from dkcode.matrices import standard

#: From rows, and the number of the first, to as many new rows.
RowMap = Callable[[np.ndarray, int], np.ndarray]


class MappedSource(Source):
    """The function runs inside each read, and takes `scratch_bytes` besides its result."""

    def __init__(self, base: Source, function: RowMap, width: int, scratch_bytes: int) -> None:
        super().__init__(np.broadcast_to(np.zeros(1, base.dtype), (base.shape[0], width)))
        self.lazy = base.lazy
        self._base, self._function, self._scratch_bytes = base, function, scratch_bytes

    @property
    def boundaries(self) -> Sequence[int]:
        return self._base.boundaries

    def read_bytes(self, n_rows: int) -> int:
        own = n_rows * (self.row_bytes + self._base.bytes_a_row(8))
        return self._base.read_bytes(n_rows) + own + self._scratch_bytes

    def reads(self, edges: Sequence[int]) -> Reads:
        nodes, graph = self._base.reads(edges)
        key = unique_name("features")
        tasks = [
            Task(None, _apply, TaskRef(key), self.dtype, start, node)
            for start, node in zip(edges[:-1], nodes, strict=True)
        ]
        return Reads(tasks, graph | {key: DataNode(key, self._function)})


def _apply(function: RowMap, dtype: np.dtype, start: int, rows: np.ndarray) -> np.ndarray:
    rows = standard(rows, dtype)
    on_one_blas_thread(check_rows, rows, start)
    return on_one_blas_thread(function, rows, start)
