"""What runs inside a task: a read becomes a checked block, and the job is applied to it."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.io.checks import blanked, check_rows, spread_gaps
from dkcode.io.sources import Source
from dkcode.matrices import Block, Rows, standard
from dkcode.runtime.tree import add_all

# glibc returns freed memory to the system until it has seen one large array freed. Without
# this one, every task would spend a tenth of its time having its scratch arrays zeroed anew.
np.empty(2**23, np.uint8)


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


def reading_ahead(key: Hashable, job: Any, arguments: Sequence[Sequence[Any]]) -> Task:
    """One task that adds up several blocks, and reads each while it works on the one before."""
    reads = [Task(None, _together, *nodes) for nodes in arguments]
    needed = list(frozenset().union(*(read.dependencies for read in reads)))
    return Task(key, partial(_in_turn, needed), job, DataNode(None, reads), *map(TaskRef, needed))


def _together(*values: Any) -> tuple[Any, ...]:
    return values


def _in_turn(keys: list[Hashable], job: Callable[..., Any], reads: list[Task], *values: Any) -> Any:
    inputs, total = dict(zip(keys, values, strict=True)), None
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(reads[0], inputs)
        for following in [*reads[1:], None]:
            arguments = coming.result()
            if following:
                coming = reader.submit(following, inputs)
            summary = call(job, *arguments)
            total = summary if total is None else add_all(total, summary)
    return total
