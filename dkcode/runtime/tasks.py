"""What runs inside a task: a read becomes a checked block, and the job is applied to it."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import numpy as np
from dask.task_spec import DataNode, Task

from dkcode import threads
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.io.checks import blanked, check_rows, spread_gaps
from dkcode.io.sources import Source
from dkcode.matrices import Block, Rows, standard
from dkcode.runtime.sealed import Sealed
from dkcode.runtime.tree import Collector, PartialSum

Values = Mapping[Hashable, Any]

# glibc returns freed memory to the system until it has seen one large array freed. Without
# this one, every task would spend a tenth of its time having its scratch arrays zeroed anew.
np.empty(2**23, np.uint8)
# dask's workers have this variable, which stops glibc from learning so.
if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
    _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it would learn
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**26)


@dataclass(frozen=True)
class BlockJob:
    """Takes a block's first row number, its rows and its weights, as they were read."""

    function: Callable[[Block], Any]
    prepare: Callable[[Block], Block] | None
    dtype: np.dtype
    #: Whether to refuse values that no fit can take, and the number that messages give to row 0.
    checks: bool
    first_row: int
    #: Whether a row with a missing value loses its weight, and is not an error.
    skips_missing: bool
    #: Whether the result has a row for each row.
    is_map: bool

    @classmethod
    def on(cls, rows: Source, function: Any, prepare: Any, *, checks: bool, is_map: bool) -> Self:
        checks, skips = checks and rows.is_checked, rows.skips_missing
        return cls(function, prepare, rows.dtype, checks, rows.first_row, skips, is_map)

    def __call__(self, start: int, rows: Rows, weights: np.ndarray | None) -> Any:
        rows, gaps = standard(rows, self.dtype), None
        weights = np.ones(rows.shape[0]) if weights is None else standard(weights, float)
        if self.skips_missing:
            rows, gaps = blanked(rows)
            weights = weights * ~gaps
        if self.checks:
            check_rows(rows, self.first_row + start)
        block = Block(rows, weights, start)
        result = self.function(self.prepare(block) if self.prepare else block)
        return spread_gaps(result, gaps) if self.is_map and gaps is not None else result


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The body of every task."""
    with one_blas_thread():
        return function(*arguments)


def as_tuple(function: Callable[..., Any], *arguments: Any) -> tuple[Any]:
    return (function(*arguments),)


def read(nodes: Sequence[Any], values: Values) -> list[Any]:
    """The arguments of a call, given the results that its nodes need."""
    return [node(values) if isinstance(node, Task | DataNode) else node for node in nodes]


@one_blas_thread()
def add_up(
    job: Callable[..., Any],
    reads: Sequence[Sequence[Any]],
    values: Values,
    first: int,
    reads_ahead: int = 0,
    most: int | None = None,
) -> PartialSum:
    """Add up consecutive blocks, `most` at once. Each thread reads that many ahead."""
    if len(reads) == 1:
        return PartialSum.of(first, job(*read(reads[0], values)))
    collector, n_threads = Collector(), min(threads.available(), most or len(reads))
    with _reading(reads, values, reads_ahead * n_threads) as take:

        def summarise(index: int) -> None:
            collector.add(first + index, job(*take(index)))

        threads.each(summarise, range(len(reads)), most)
    return collector.result()


def add_up_in_task(run: Sealed, job: Callable[..., Any], *needed: Any) -> PartialSum:
    reads, first, reads_ahead, keys = run.opened()
    values = dict(zip(keys, needed, strict=True))
    return add_up(partial(_unless_cancelled, job), reads, values, first, reads_ahead)


def _unless_cancelled(job: Callable[..., Any], *arguments: Any) -> Any:
    """dask cannot stop a task that has begun, and this one may have many blocks to go."""
    from distributed import Reschedule, get_worker

    with suppress(ValueError):  # this is no worker
        worker = get_worker()
        if worker.state.tasks[worker.get_current_task()].state == "cancelled":
            raise Reschedule  # so that it starts anew if it is wanted again
    return job(*arguments)


@contextmanager
def _reading(
    reads: Sequence[Sequence[Any]], values: Values, n_ahead: int
) -> Iterator[Callable[[int], list[Any]]]:
    """Give a function that returns a call's arguments, and starts the reads of the next ones."""
    if not n_ahead:
        yield lambda index: read(reads[index], values)
        return
    readers, lock = _readers(os.getpid()), threading.Lock()
    begun: list[Any] = []

    def take(index: int) -> list[Any]:
        with lock:
            for nodes in reads[len(begun) : index + n_ahead + 1]:
                begun.append(readers.submit(read, nodes, values))
            own, begun[index] = begun[index], None
        return own.result()

    try:
        yield take
    finally:
        for unused in filter(None, begun):
            unused.cancel()


@cache
def _readers(process: int) -> ThreadPoolExecutor:
    """They stay, as threads that come and go cost time, and can freeze dask's profiler."""
    return ThreadPoolExecutor(sys.maxsize, "dkcode-reader")  # the plans limit the reads
