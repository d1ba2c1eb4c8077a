"""Spread short steps from the worker that holds a sample, the leader, by direct calls to others.

A round trip through the scheduler would take longer than such a step. The leader has every row, and
any worker's sums have the same bits. So it does for itself whatever is late, and a helper that is
slow, paused, cut off or dead needs no other care.
"""

import asyncio
import time
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from distributed.protocol import pickle, to_serialize

from dkcode import threads, tuning
from dkcode.runtime import tasks, tree
from dkcode.runtime.executor import Executor, Stretches
from dkcode.runtime.graphs import Calls, Monitor
from dkcode.runtime.plan import Plan

# Pairs of a leader's and a helper's address. They outlast a task, as a call may.
_greeted: set[tuple[str, str]] = set()
_unanswered: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class _Request:
    """To add up some blocks of a sample. One without a `cut` says that the fit is over."""

    sample: Hashable
    cut: Hashable = None
    calls: Any = None  # whose arguments are only the blocks' first rows
    #: The arguments of all the helper's blocks, by their first row. They are sent once.
    blocks: Mapping[int, Sequence[Any]] | None = None


class Leader(Executor):
    """The threads of the worker whose task this is, and those of other workers by address."""

    def __init__(self, worker: Any, others: Mapping[str, int], sample: Hashable) -> None:
        super().__init__(n_threads=worker.state.nthreads)
        self._worker, self._sample = worker, sample
        self._others = {address: n for address, n in others.items() if address != worker.address}

    def for_steps(self, cut: Hashable, blocks: Sequence[Any], n_groups: int, work: int) -> Executor:
        seats: list[Any] = [None] * self.own_threads
        seats += [address for address, count in self._others.items() for _ in range(count)]
        shares = threads.even_slices(n_groups, min(len(seats), work // tuning.WORK_A_CALL))
        helpers = []
        for address, seated in groupby(zip(seats, shares, strict=False), lambda pair: pair[0]):
            own = [share for _, share in seated]
            groups = range(own[0].start, own[-1].stop)
            if address:
                held = {nodes[0]: nodes for i, nodes in enumerate(blocks) if i % n_groups in groups}
                request = _Request(self._sample, (cut, groups))
                helpers.append(_Helper(self._worker, address, groups, request, held))
        return _Team(self.own_threads, helpers) if helpers else self.here()

    def dismiss(self) -> None:
        for address in self._others:
            if (self._worker.address, address) in _greeted:
                _Helper(self._worker, address, range(0), _Request(self._sample), {}).ask(None)


class _Helper:
    """Another worker, as its leader sees it. It takes these `groups` of each step."""

    def __init__(
        self, leader: Any, address: str, groups: range, request: _Request, blocks: dict[int, Any]
    ) -> None:
        self._leader, self._link = leader, (leader.address, address)
        self.part, self._request, self._blocks = slice(groups.start, groups.stop), request, blocks
        self._n_misses = self._steps_off = 0

    def ask(self, calls: Calls | None) -> Future[Any]:
        """The answer is false if the helper cannot take the calls."""
        self._steps_off -= 1
        if self._steps_off >= 0 or self._link in _unanswered:
            (refusal := Future[Any]()).set_result(False)
            return refusal
        _unanswered.add(self._link)
        calls = calls and calls._replace(arguments=[nodes[0] for nodes in calls.arguments])
        call = self._call(replace(self._request, calls=calls))
        return asyncio.run_coroutine_threadsafe(call, self._leader.loop.asyncio_loop)

    def answer(self, asked: Future[Any], deadline: float) -> Any:
        """One that is late again and again is asked ever less often."""
        if wait([asked], max(deadline - time.monotonic(), 0)).not_done:
            self._n_misses += 1
            self._steps_off = 2**self._n_misses // 4
        elif asked.result():
            self._n_misses = 0
            return asked.result()
        return None

    async def _call(self, request: _Request) -> Any:
        helper = self._leader.rpc(self._link[1])
        try:
            if self._link not in _greeted:
                await helper.run(function=pickle.dumps(_listen))
                _greeted.add(self._link)
            if (found := await helper.dkcode(request=to_serialize(request))) is None:
                request = replace(request, blocks=self._blocks)
                found = await helper.dkcode(request=to_serialize(request))
            return found and found.sums
        except Exception:  # it has gone, or another has its address now
            _greeted.discard(self._link)
            self._steps_off = tuning.STEPS_WITHOUT_LOST_HELPER
            return False
        finally:
            _unanswered.discard(self._link)


class _Team(Executor):
    def __init__(self, n_threads: int, helpers: list[_Helper]) -> None:
        super().__init__(n_threads=n_threads)
        self._helpers = helpers

    def add_up(self, calls: Calls, plan: Plan, monitor: Monitor) -> Stretches:
        """Waiting for longer than it would take to do the work cannot pay."""
        asked = [helper.ask(calls.part(helper.part)) for helper in self._helpers]
        start = time.monotonic()
        yield from super().add_up(calls.part(slice(0, self._helpers[0].part.start)), plan, monitor)
        deadline = 2 * time.monotonic() - start
        for helper, future in zip(self._helpers, asked, strict=True):
            if sums := helper.answer(future, deadline):
                monitor.advance(helper.part.stop - helper.part.start)
                yield sums
            else:
                yield from super().add_up(calls.part(helper.part), plan, monitor)


# The rest runs on a helper.


@dataclass(frozen=True)
class _Answer:
    sums: tree.PartialSum  # wrapped, as dask would send a tuple part by part


def _listen(dask_worker: Any) -> None:
    dask_worker.handlers.setdefault("dkcode", _Listener(dask_worker).answer)


class _Listener:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        #: By sample: its cut, its blocks, and the timer that drops them if their leader dies.
        self._held: dict[Hashable, tuple[Hashable, Any, Any]] = {}

    async def answer(self, request: _Request) -> Any:
        """Return None to ask for the blocks, and False to refuse."""
        cut, blocks, timer = self._held.pop(request.sample, (None, None, None))
        if timer:
            timer.cancel()
        if request.cut is None or self._worker.status.name != "running":
            return False
        if not (blocks := request.blocks or (blocks if cut == request.cut else None)):
            return None
        loop, answer = asyncio.get_running_loop(), False
        with suppress(Exception):  # the leader will meet it too, and raise it
            add_up = partial(_add_up, request.calls, blocks, self._worker.state.nthreads)
            answer = to_serialize(await loop.run_in_executor(self._worker.executor, add_up))
        timer = loop.call_later(tuning.HELPER_SECONDS, self._held.pop, request.sample, None)
        self._held[request.sample] = request.cut, blocks, timer
        return answer


def _add_up(calls: Calls, blocks: Mapping[int, Any], n_threads: int) -> _Answer:
    reads = [blocks[start] for start in calls.arguments]  # type: ignore[index]
    with threads.using(n_threads):
        return _Answer(tasks.add_up(calls.function, reads, {}, calls.first))
