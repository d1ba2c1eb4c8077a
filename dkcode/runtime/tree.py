"""The fixed tree along which summaries add up, computed one subtree at a time.

Any size of subtree gives the same bits, so the size can follow the number of workers.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Self

from dask.task_spec import Task, TaskRef

from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.records import recorded
from dkcode.runtime.executor import Graph, unique_name
from dkcode.runtime.plan import FAN_IN

#: Blocks for each thread in one graph. Fewer leave threads idle; more fill the scheduler.
BLOCKS_A_THREAD = 32


@recorded
class PartialSum(NamedTuple):
    """For each unfinished level, the highest first: its nodes' size, their count and their sum."""

    n_blocks: int = 0
    levels: tuple[tuple[int, int, Any], ...] = ()

    def plus(self, size: int, summary: Any) -> Self:
        """Add the next subtree, which has room for `size` blocks."""
        levels, n_blocks, count = list(self.levels), self.n_blocks + size, 1
        while levels and levels[-1][0] == size:
            _, count, earlier = levels.pop()
            count, summary = count + 1, add_all(earlier, summary)
            if count < FAN_IN:
                break
            size, count = size * FAN_IN, 1
        return type(self)(n_blocks, (*levels, (size, count, summary)))

    def total(self) -> Any:
        sums = [summary for _, _, summary in reversed(self.levels)]
        return reduce(lambda later, earlier: add_all(earlier, later), sums)


def subtrees(which: Sequence[int], done: int, threads: int) -> Iterator[tuple[int, Sequence[int]]]:
    """Yield the size and the blocks of each subtree after the first `done` blocks."""
    while done < len(which):
        size = 1
        while size < BLOCKS_A_THREAD * threads and done % (size * FAN_IN) == 0:
            size *= FAN_IN
        yield size, which[done : done + size]
        done += size


def add_up(graph: Graph, level: list[Hashable], prefix: str, n_tops: int) -> list[Hashable]:
    """Add tasks to the graph until at most `n_tops` sums are left, and return their keys."""
    while len(level) > n_tops:
        name, groups = unique_name(f"{prefix}-add"), in_groups(level)
        level = [(name, index) for index in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            graph[key] = Task(key, add_all, *map(TaskRef, group))
    return level


def in_groups(nodes: Sequence[Any]) -> list[Sequence[Any]]:
    return [nodes[first : first + FAN_IN] for first in range(0, len(nodes), FAN_IN)]


def add_all(*summaries: Any) -> Any:
    with one_blas_thread():
        return reduce(add, summaries)
