"""Sources made from other sources."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.io.keys import unique_name
from dkcode.io.sources.base import Reads, Source, shaped, spans
from dkcode.io.sources.stored import StoredSource
from dkcode.matrices import Rows, stack, standard

#: From unchecked rows, and the number of the first, to as many new rows.
RowMap = Callable[[Rows, int], Rows]


class _Derived(Source):
    def __init__(self, base: Source, array: np.ndarray, entries: int | None) -> None:
        super().__init__(array, entries)
        self._base, self.lazy, self.passes_spent = base, base.lazy, base.passes_spent
        self.first_row, self.skips_missing = base.first_row, base.skips_missing
        self.files, self.root, self.watches = base.files, base.root, base.watches
        self.is_from_place, self.options = base.is_from_place, base.options
        self.is_remote = base.is_remote

    @property
    def least_rows(self) -> int:
        return self._base.least_rows if self._base.lazy else super().least_rows

    def warn_of_waste(self, n_rows: int) -> None:
        self._base.warn_of_waste(n_rows)


class MappedSource(_Derived):
    """A function of another source's rows. It runs in each read, and takes `scratch_bytes`."""

    def __init__(
        self,
        base: Source,
        function: RowMap,
        width: int | None,
        scratch_bytes: int = 0,
        is_sparse: bool = False,
    ) -> None:
        """With no `width`, the function gives one number a row."""
        array = shaped((base.shape[0], *([] if width is None else [width])), base.dtype)
        super().__init__(base, array, base.row_entries if is_sparse else None)
        self._function, self._scratch_bytes = function, scratch_bytes

    @property
    def boundaries(self) -> Sequence[int]:
        return self._base.boundaries

    def read_bytes(self, n_rows: int) -> int:
        own = n_rows * (self.row_bytes + self._base.bytes_a_row(itemsize=8))
        return self._base.read_bytes(n_rows) + own + self._scratch_bytes

    def reads(self, edges: Sequence[int]) -> Reads:
        nodes, graph = self._base.reads(edges)
        key = unique_name("function")
        tasks = [
            Task(None, _apply, TaskRef(key), self._base.dtype, start, node)
            for start, node in zip(edges[:-1], nodes, strict=True)
        ]
        return Reads(tasks, graph | {key: DataNode(key, self._function)})


class Tail(_Derived):
    """The rows from `start` on."""

    def __init__(self, base: Source, start: int) -> None:
        array = shaped((base.shape[0] - start, *base.shape[1:]), base.array.dtype)
        super().__init__(base, array, base.row_entries if base.is_sparse else None)
        self._start, self.first_row, self.resident = start, base.first_row + start, base.resident

    @property
    def boundaries(self) -> Sequence[int]:
        later = self._base.boundaries[bisect_right(self._base.boundaries, self._start) :]
        if isinstance(later, range) and later.step == 1:
            return range(self.shape[0])
        return [0, *(row - self._start for row in later)]

    def read_bytes(self, n_rows: int) -> int:
        return self._base.read_bytes(n_rows)

    def reads(self, edges: Sequence[int]) -> Reads:
        return self._base.reads([self._start + edge for edge in edges])


class Joined(StoredSource):
    """The rows of several files, one after another."""

    def __init__(self, parts: Sequence[StoredSource], name: str) -> None:
        self._parts = parts
        self.files = [file for part in parts for file in part.files]
        self.is_remote = any(part.is_remote for part in parts)
        self._starts = [0, *accumulate(part.shape[0] for part in parts)]
        dtype = np.result_type(*{part.array.dtype for part in parts})
        super().__init__(name, (self._starts[-1], *parts[0].shape[1:]), dtype)

    @property
    def boundaries(self) -> Sequence[int]:
        step = max(tuning.REQUEST_BYTES // self.row_bytes, 1)  # a list of every row would be large
        return [
            start + row
            for start, part in zip(self._starts, self._parts, strict=False)
            for row in part.boundaries[:: step if len(part.boundaries) == part.shape[0] else 1]
        ]

    def read_bytes(self, n_rows: int) -> int:
        fullest = max(self._parts, key=lambda part: part.shape[0])
        return fullest.read_bytes(n_rows) + n_rows * self.row_bytes

    def slowness(self) -> str | None:
        return next(filter(None, (part.slowness() for part in self._parts)), None)

    def read(self, start: int, stop: int) -> Rows:
        parts = spans(self._starts, start, stop)
        return stack([self._parts[index].read(rows.start, rows.stop) for index, rows in parts])

    def fault_in(self, start: int, stop: int) -> str:
        for index, rows in spans(self._starts, start, stop):
            try:
                self._parts[index].read(rows.start, rows.stop)
            except Exception:
                return f"{self._parts[index].name} may be damaged or cut short"
        return super().fault_in(start, stop)


class Constant(Source):
    """One weight for all rows."""

    def __init__(self, value: float, n_rows: int) -> None:
        super().__init__(shaped((n_rows,), float))
        self._value = value

    def reads(self, edges: Sequence[int]) -> Reads:
        return Reads([Task(None, np.full, b - a, self._value) for a, b in pairwise(edges)], {})


def aged(weights: Source | None, n_rows: int, half_life: float | None) -> Source | None:
    """Halve a row's weight for every `half_life` rows that follow it."""
    if half_life is None:
        return weights
    return MappedSource(weights or Constant(1.0, n_rows), partial(_age, n_rows, half_life), None)


def _age(n_rows: int, half_life: float, weights: np.ndarray, start: int) -> np.ndarray:
    halvings = (n_rows - 1 - start - np.arange(len(weights))) / half_life
    most = tuning.MOST_HALF_LIVES
    return weights * np.where(halvings < most, np.exp2(-np.minimum(halvings, most)), 0)


def _apply(function: RowMap, dtype: np.dtype, start: int, rows: Rows) -> Rows:
    with one_blas_thread():
        return function(standard(rows, dtype), start)
