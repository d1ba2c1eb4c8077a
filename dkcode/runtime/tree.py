"""The fixed tree along which summaries add up.

Any run of blocks can be added up by itself, and the runs then joined in any grouping, with the same
bits. So the runs can follow the number of workers.
"""

import threading
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Self

from dkcode.backends.cpu.blas import one_blas_thread

#: The summaries that one node adds. It shapes the tree, and so the bits of every sum.
FAN_IN = 4


@dataclass(frozen=True)
class Several:
    """The summaries of several reductions that share their reads."""

    summaries: tuple[Any, ...]

    def __add__(self, other: Self) -> Self:
        return type(self)(tuple(map(add, self.summaries, other.summaries, strict=True)))


class PartialSum(NamedTuple):
    """Consecutive blocks of a pass, added up as far as the tree allows without the others."""

    #: The blocks of the pass up to its end.
    n_blocks: int = 0
    #: From left to right, siblings that have been added: their size, their count and their sum.
    levels: tuple[tuple[int, int, Any], ...] = ()

    @classmethod
    def of(cls, place: int, summary: Any) -> Self:
        return cls(place + 1, ((1, 1, summary),))

    def then(self, later: Self) -> Self:
        """Join the blocks that follow."""
        levels, end = list(self.levels), self.n_blocks
        for size, count, summary in later.levels:
            end += size * count
            while count == 1 and levels and _are_first_siblings(*levels[-1][:2], size, end):
                _, count, earlier = levels.pop()
                count, summary = count + 1, _add(earlier, summary)
                if count == FAN_IN:
                    size, count = size * FAN_IN, 1
            levels.append((size, count, summary))
        return type(self)(end, tuple(levels))

    def total(self) -> Any:
        """Of a whole pass."""
        sums = [summary for _, _, summary in reversed(self.levels)]
        return reduce(lambda later, earlier: _add(earlier, later), sums)


def _are_first_siblings(size: int, count: int, next_size: int, end: int) -> bool:
    return size == next_size and (end - size * (count + 1)) % (size * FAN_IN) == 0


def _add(earlier: Any, later: Any) -> Any:
    with one_blas_thread():
        return earlier + later


def joined(*parts: PartialSum) -> PartialSum:
    return reduce(PartialSum.then, parts)


class Collector:
    """Takes summaries from several threads, each of which adds up what it can."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_first: dict[int, PartialSum] = {}
        self._firsts_by_end: dict[int, int] = {}

    def add(self, first: int, summary: Any) -> None:
        part = PartialSum.of(first, summary)
        while True:
            with self._lock:
                if first in self._firsts_by_end:
                    first = self._firsts_by_end.pop(first)
                    pair = self._by_first.pop(first), part
                elif part.n_blocks in self._by_first:
                    pair = part, self._by_first.pop(part.n_blocks)
                    del self._firsts_by_end[pair[1].n_blocks]
                else:
                    self._by_first[first], self._firsts_by_end[part.n_blocks] = part, first
                    return
            part = PartialSum.then(*pair)

    def result(self) -> PartialSum:
        (whole,) = self._by_first.values()
        return whole
