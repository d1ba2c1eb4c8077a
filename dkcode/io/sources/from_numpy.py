"""Rows from NumPy arrays and memory-mapped files."""

import mmap
import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task

from dkcode import places
from dkcode.io.sources.base import Reads, Source


class ArraySource(Source):
    """A NumPy array."""

    lazy = False
    resident = True

    def reads(self, edges: Sequence[int]) -> Reads:
        return Reads([DataNode(None, self.array[a:b]) for a, b in pairwise(edges)], {})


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
    def __init__(self, view: np.memmap | None, place: tuple[Any, ...] = ()) -> None:
        self._view, self._place = view, place

    def rows(self) -> np.ndarray:
        if self._view is not None:
            return np.asarray(self._view)
        path, *layout = self._place
        if not os.access(path, os.R_OK):
            raise places.unseen_by_worker(path)
        shape, dtype, offset, strides = layout
        return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)

    def __reduce__(self) -> tuple[Any, ...]:
        view: Any = self._view
        if view is None:
            return _Mapped, (None, self._place)
        if view.filename is None or view.mode == "c":  # the file may not hold these values
            return _Mapped, (np.asarray(view),)
        whole = view
        while not isinstance(whole.base, mmap.mmap):
            whole = whole.base
        offset = whole.offset + view.ctypes.data - whole.ctypes.data
        return _Mapped, (None, (str(view.filename), view.shape, view.dtype, offset, view.strides))
