"""Rows that a task reads from storage, trying again after a passing fault."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from dkcode import places, tuning
from dkcode.io.causes import cause_of
from dkcode.io.keys import unique_name
from dkcode.io.sources.base import Reads, Source
from dkcode.io.stores import require_visible
from dkcode.matrices import Rows


class StoredSource(Source):
    """A source that is sent to the workers, and so holds no rows and no open file."""

    #: The zarr arrays that it reads. A worker that cannot see them would read only fill values.
    zarr_arrays: Sequence[Any] = ()

    def __init__(
        self, name: str, shape: Sequence[int], dtype: Any, sparse_entries: float | None = None
    ) -> None:
        self.name = name  # as messages give it
        # Not `shaped`, whose values would be filled in when it is pickled.
        outline = SimpleNamespace(shape=tuple(map(int, shape)), dtype=np.dtype(dtype))
        super().__init__(outline, sparse_entries)

    def reads(self, edges: Sequence[int]) -> Reads:
        key = unique_name("store")
        nodes = [Task(None, _read, TaskRef(key), a, b) for a, b in pairwise(edges)]
        return Reads(nodes, {key: DataNode(key, self)})

    @abstractmethod
    def read(self, start: int, stop: int) -> Rows:
        """Read a range of rows."""

    def fault_in(self, start: int, stop: int) -> str:
        """Say where a read that failed went wrong."""
        return "it may be damaged or cut short"


class BadRows(ValueError):
    """The rows were read, but are not a matrix. Trying again would not help."""


def _read(source: StoredSource, start: int, stop: int) -> Rows:
    for pause in (*tuning.READ_RETRY_PAUSES, 0):
        try:
            rows = source.read(start, stop)
            for array in source.zarr_arrays:
                require_visible(array)
            return rows
        except BadRows, MemoryError:
            raise
        except Exception as error:  # codecs and network clients raise their own kinds
            is_missing, cause = isinstance(error, FileNotFoundError), cause_of(error)
            detail = places.shown(str(error) or repr(error))
            time.sleep(pause)
    # Not chained: not every library's errors survive the trip from a worker.
    if is_missing:
        raise places.unseen_by_worker(source.name)
    raise OSError(
        f"Cannot read rows {start} to {stop - 1} of {source.name}; "
        f"{cause.text if cause else source.fault_in(start, stop)}: {detail}"
    )
