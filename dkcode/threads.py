"""Share work among this process's threads, for some microseconds a thread.

A step of a minibatch takes less time than a task graph, or a few futures, would cost. Code may use
as many threads as its caller has given it: one, unless it runs within `using`.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import numpy as np


class _Allowance(threading.local):
    #: This thread's share, and all the threads of the work that it is a part of.
    count = total = 1


_allowance = _Allowance()


def available() -> int:
    return _allowance.count


class using:
    """Let the code within use this many threads, its own included."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __enter__(self) -> None:
        self._before = _allowance.count, _allowance.total
        _allowance.count = _allowance.total = self._count
        _pool.grow_to(self._count - 1)

    def __exit__(self, *_: object) -> None:
        _allowance.count, _allowance.total = self._before


def each[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], most: int | None = None
) -> list[Result]:
    """Map in order, `most` items at once. Threads to spare go to the items' own work."""
    count = min(_allowance.count, len(items), most or len(items))
    if count < 2:
        return [function(item) for item in items]
    job = _Job(function, items, (_allowance.count // count, _allowance.total))
    for _ in range(count - 1):
        _pool.invite(partial(copy_context().run, job.take_items, BaseException))
    job.take_items(Exception)  # an interruption does not wait for the other threads
    return job.results()


def stand_by(wait: Callable[[int, np.ndarray], None], most: int) -> None:
    """Have idle threads run `wait`, unless they do already, to serve a back end without the GIL.

    Each is given its rank, and a cell with the number of threads that `each` is waiting for. It
    must return when that is above its rank, and soon after its work has ended.
    """
    n_busy = _allowance.total // _allowance.count
    ranks = range(n_busy - 1, min(_allowance.total, n_busy * (most + 1)) - 1)
    if not _pool.standing.issuperset(ranks):
        _pool.seat(wait, {*ranks} - _pool.standing)


def even_slices(length: int, count: int) -> list[slice]:
    """That many, or as nearly as leaves none empty; and at least one."""
    if (count := min(count, length)) < 2:
        return [slice(0, length)]
    return [slice(*ends) for ends in pairwise([length * i // count for i in range(count + 1)])]


class _Job:
    """Its caller takes items too, so it ends even if every thread of the pool is busy."""

    def __init__(
        self, function: Callable[[Any], Any], items: Sequence[Any], allowed: tuple[int, int]
    ) -> None:
        self._function, self._allowed = function, allowed
        self._untaken, self._results = enumerate(items), [None] * len(items)
        self._errors: dict[int, BaseException] = {}
        self._ended: SimpleQueue[None] = SimpleQueue()

    def take_items(self, caught: type[BaseException]) -> None:
        before = _allowance.count, _allowance.total
        _allowance.count, _allowance.total = self._allowed
        try:
            for index, item in self._untaken:
                try:
                    if index < min(self._errors, default=index + 1):
                        self._results[index] = self._function(item)
                except caught as error:
                    self._errors[index] = error
                self._ended.put(None)
        finally:
            _allowance.count, _allowance.total = before
            for _ in self._untaken:  # after an interruption, leave nothing for the others
                pass

    def results(self) -> list[Any]:
        for _ in self._results:
            self._ended.get()
        if self._errors:
            raise self._errors[min(self._errors)]  # as one thread would
        return self._results


class _Pool:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._size, self._n_wanted = 0, np.zeros((1, 1), np.int64)
        self._invitations: list[Callable[[], None]] = []
        #: The ranks of the threads that stand by.
        self.standing: set[int] = set()

    def grow_to(self, size: int) -> None:
        while self._size < size:
            self._size += 1
            threading.Thread(target=self._serve, name="dkcode", daemon=True).start()

    def invite(self, work: Callable[[], None]) -> None:
        self._invitations.append(work)
        self._n_wanted[0, 0] = len(self._invitations)
        self._queue.put(self._accept)

    def seat(self, wait: Callable[[int, np.ndarray], None], ranks: set[int]) -> None:
        self.standing |= ranks
        for rank in ranks:
            self._queue.put(partial(self._stand, wait, rank))

    def _accept(self) -> None:
        work = self._invitations.pop(0)
        self._n_wanted[0, 0] = len(self._invitations)
        work()

    def _stand(self, wait: Callable[[int, np.ndarray], None], rank: int) -> None:
        try:
            wait(rank, self._n_wanted)
        finally:
            self.standing.discard(rank)

    def _serve(self) -> None:
        while True:
            self._queue.get()()


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=partial(_Pool.__init__, _pool))
