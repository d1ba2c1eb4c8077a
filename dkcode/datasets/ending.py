"""A checksum of the last rows that a model saw, by which it knows a store that has grown."""

from hashlib import blake2b
from zlib import crc32

import numpy as np
from dask.optimization import cull
from dask.task_spec import Task

from dkcode.io.sources import Source
from dkcode.matrices import Rows, dense
from dkcode.runtime.executor import Work, active_scheduler, unique_name
from dkcode.runtime.progress import Progress

_MOST_ROWS, _LEAST_ROWS, _MOST_VALUES = 256, 4, 2**16
#: With fewer changes from one row to the next, as in padding, other data may end in the same way.
_LEAST_CHANGES = 8
#: The most that a fit decodes for the sake of a later update.
_QUICK_BYTES = 2**26


def is_quick_to_read(rows: Source) -> bool:
    """Whether the last rows cost little. Those of the caller's own lazy array may cost anything."""
    if not (rows.lazy and rows.is_from_place):
        return rows.resident or not rows.lazy
    return (rows.shape[0] - rows.boundaries[-1]) * rows.row_bytes <= _QUICK_BYTES


def checksum_before(rows: Source, stop: int) -> int | None:
    """Of the rows that end at `stop`; or None, if they are too much alike to tell data apart."""
    count = min(max(_MOST_VALUES // rows.shape[1], _LEAST_ROWS), _MOST_ROWS, stop)
    # Rounded, so that a copy in another type or in text is known too. Adding zero mends −0.
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(_read(rows, stop - count, stop), np.float32) + np.float32(0)
    values[np.isnan(values)] = np.inf
    n_changes = np.count_nonzero((values[1:] != values[:-1]).any(axis=1))
    if n_changes < max(min(_LEAST_CHANGES, count // 2), 1):
        return None
    return int.from_bytes(blake2b(values.data, digest_size=6).digest())


def checksum_of_last_row(rows: Source, stop: int) -> int | None:
    """The same, as models of format 1 hold it."""
    values = np.nan_to_num(_read(rows, max(stop - 2, 0), stop).astype(np.float64))
    if not values[-1].any() or np.array_equal(values[0], values[-1]):
        return None
    return crc32(values[-1].tobytes())


def _read(rows: Source, start: int, stop: int) -> Rows:
    (node,), graph = rows.reads([start, stop])
    if rows.resident:
        return dense(node())
    key = unique_name("last-rows")
    graph = cull(graph | {key: Task(key, dense, node)}, [key])[0]
    work = Work(graph, [key], [], Progress("last rows", is_silent=True), 1, "read")
    return active_scheduler().run(work)[0]
