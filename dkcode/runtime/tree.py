"""The fixed tree along which summaries add up, computed one subtree at a time.

Any size of subtree gives the same bits, so the size can follow the number of workers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Self

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread

#: The summaries that one node adds. It shapes the tree, and so the bits of every sum.
FAN_IN = 4


@dataclass(frozen=True)
class Several:
    """The summaries of several reductions that share their reads."""

    summaries: tuple[Any, ...]

    def __add__(self, other: Self) -> Self:
        return type(self)(tuple(map(add, self.summaries, other.summaries)))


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
        while size < tuning.BLOCKS_A_THREAD * threads and done % (size * FAN_IN) == 0:
            size *= FAN_IN
        yield size, which[done : done + size]
        done += size


def in_groups(nodes: Sequence[Any]) -> list[Sequence[Any]]:
    return [nodes[first : first + FAN_IN] for first in range(0, len(nodes), FAN_IN)]


def add_all(*summaries: Any) -> Any:
    with one_blas_thread():
        return reduce(add, summaries)
