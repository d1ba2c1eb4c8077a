"""Run calls of a function on this process's threads."""

import threading
from collections.abc import Callable, Generator, Hashable, Sequence
from copy import copy
from typing import Any

import dask
import dask.threaded
from dask.callbacks import Callback
from dask.local import get_sync
from dask.system import CPU_COUNT
from dask.task_spec import DataNode

from dkcode import threads, tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.matrices import slices
from dkcode.runtime import tasks, tree
from dkcode.runtime.budget import Budget, configured_limit, free_memory, machine_memory
from dkcode.runtime.graphs import Calls, Monitor, Work, runs_of, sums_of, work_of
from dkcode.runtime.plan import Plan

#: A result that stays where tasks run. It can be an argument of later calls.
Kept = Any
Stretches = Generator[tree.PartialSum]


class Executor:
    """Tasks run from this process: on threads, unless dask is configured otherwise."""

    shares_memory = True
    dashboard_link: str | None = None

    def __init__(self, get: Any = dask.threaded.get, n_threads: int | None = None) -> None:
        self._get = get
        #: Of this process, and how many of them may each hold a block.
        self.own_threads = self._max_tasks = n_threads or (1 if get is get_sync else _configured())

    def budget(self) -> Budget:
        return Budget(
            configured_limit() or machine_memory(), threads=self._max_tasks, free=free_memory
        )

    def n_threads(self) -> int:
        return self._max_tasks

    def limited(self, max_tasks: int) -> Executor:
        """Run no more tasks at once in the client than its memory holds."""
        if max_tasks >= self._max_tasks:
            return self
        other = copy(self)
        other._max_tasks = max_tasks
        return other

    def for_steps(self, cut: Hashable, blocks: Sequence[Any], n_groups: int, work: int) -> Executor:
        """For many steps of this much work on a sample here. `blocks` has each one's arguments."""
        return self.here()

    def here(self) -> Executor:
        """For rows that lie in this process."""
        return Executor(n_threads=self.own_threads)

    def fetch(self, calls: Calls, monitor: Monitor) -> list[Any]:
        """Return the result of each call."""
        if (values := self._values_without_graph(calls)) is None:
            return self.run(work_of(calls, monitor))
        function = _followed(calls.function, monitor)

        def call(nodes: Sequence[Any]) -> Any:
            return function(*tasks.read(nodes, values))

        with one_blas_thread(), threads.using(self.own_threads):
            return threads.each(call, calls.arguments, self._max_tasks)

    def keep(self, calls: Calls, monitor: Monitor, in_turn: bool = False) -> list[Kept]:
        """Leave the results where they are made. `in_turn` deals them out to the workers."""
        return [DataNode(None, value) for value in self.fetch(calls, monitor)]

    def keep_blocks(
        self, calls: Calls, plan: Plan, monitor: Monitor
    ) -> tuple[list[Any], list[Kept]]:
        """For later passes. Return a node for each result, and what must be held meanwhile."""
        return self.keep(calls, monitor), []

    def add_up(self, calls: Calls, plan: Plan, monitor: Monitor) -> Stretches:
        """Yield the sums of the calls' results, one stretch after another."""
        values, most = self._values_without_graph(calls), self._max_tasks
        for stretch in slices(len(calls.arguments), tuning.BLOCKS_A_THREAD * most):
            part = calls.part(stretch)
            if values is None:  # its tasks are short, as only their ends are seen
                runs = list(runs_of(part, most, tree.FAN_IN))
                yield tree.joined(*self.run(sums_of(part, runs, plan.reads_ahead, monitor)))
                continue
            job, reads = _followed(calls.function, monitor), part.arguments
            with threads.using(self.own_threads):
                total = tasks.add_up(job, reads, values, part.first, plan.reads_ahead, most)
            yield total

    def run(self, work: Work) -> list[Any]:
        def report(key: Hashable, *_: object) -> None:
            if key in work.counted:
                work.monitor.advance(work.counted[key])
                work.monitor.poll()

        # Passed in, not made active: active callbacks are shared by all threads.
        callbacks = [*Callback.active, (None, None, None, report, None)]
        found = self._get(work.graph, work.keys, num_workers=self._max_tasks, callbacks=callbacks)
        return list(found)

    def release(self) -> None:
        """Results in this process go with their last reference."""

    def _values_without_graph(self, calls: Calls) -> dict[Hashable, Any] | None:
        """Calls that wait for nothing are a plain map, unless dask's diagnostics are watching."""
        is_plain = self._get in (dask.threaded.get, get_sync) and not Callback.active
        return calls.values() if is_plain else None


def _configured() -> int:
    pool = dask.config.get("pool", None)
    return dask.config.get("num_workers", None) or getattr(pool, "_max_workers", CPU_COUNT)


def _followed(function: Callable[..., Any], monitor: Monitor) -> Callable[..., Any]:
    """Only the calling thread draws: in a notebook, another's output may go to another cell."""
    caller = threading.get_ident()

    def followed(*arguments: Any) -> Any:
        result = function(*arguments)
        monitor.advance(1, draws=threading.get_ident() == caller)
        monitor.poll()
        return result

    return followed
