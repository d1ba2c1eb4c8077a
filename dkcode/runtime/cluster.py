"""Run task graphs on the workers of a `distributed` client."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import cycle
from typing import Any, Self
from weakref import WeakValueDictionary

import dask
from dask.base import get_scheduler
from dask.task_spec import Task, TaskRef

from dkcode import tuning
from dkcode.io.keys import Graph
from dkcode.runtime.budget import Budget, configured_limit, machine_memory
from dkcode.runtime.executor import Calls, Executor, Kept, Monitor, Work, work_of
from dkcode.runtime.workers import Workers


def active_executor() -> Executor:
    get = get_scheduler() or dask.threaded.get
    owner = getattr(get, "__self__", None)
    return ClusterExecutor(owner) if hasattr(owner, "scheduler_info") else Executor(get)


class ClusterExecutor(Executor):
    shares_memory = False

    def __init__(self, client: Any) -> None:
        self._client, self._workers = client, Workers(client)
        self._futures: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.dashboard_link = client.dashboard_link

    def budget(self) -> Budget:
        limit, workers = configured_limit(), []
        for worker in self._workers.arrived().values():
            own = worker["memory_limit"] or machine_memory()
            workers.append((min(own, limit or own), worker["nthreads"]))
        return Budget(limit or machine_memory(), tuple(workers))

    def n_threads(self) -> int:
        return max(sum(self._workers.threads().values()), 1)

    def limited(self, max_tasks: int) -> Self:
        """The plan has sized each task for the workers' own threads."""
        return self

    def keep(self, calls: Calls, monitor: Monitor, in_turn: bool = False) -> list[Kept]:
        # Unlike scattered data, computed results are made again if their worker dies.
        work = work_of(calls, monitor)
        workers = sorted(self._workers.threads().items()) if in_turn else []
        if len(workers) < 2:
            return self._submit(work.graph, work.keys, monitor)
        turns = cycle([address] for address, threads in workers for _ in range(threads))
        # Only a wish, and only for these keys: what they depend on may run anywhere.
        places = defaultdict(list, zip(work.keys, turns, strict=False))
        with dask.annotate(workers=places.__getitem__, allow_other_workers=True):
            return self._submit(work.graph, work.keys, monitor)

    def add_up(self, subtrees: Iterable[Calls], monitor: Monitor, read_ahead: bool) -> Iterator:
        """The next graph is always waiting, so no worker idles while one ends."""
        started = []
        for calls in subtrees:
            started.append(self._start(self._sum(calls, monitor, read_ahead, 1)))
            if len(started) == 2:
                yield self._finish(*started.pop(0))[0]
        for last in started:
            yield self._finish(*last)[0]

    def run(self, work: Work) -> list[Any]:
        return self._finish(*self._start(work))

    def release(self) -> None:
        """Free the workers at once: a traceback may hold the futures for long."""
        for future in list(self._futures.values()):
            future.release()

    def _submit(self, graph: Graph, keys: list[Hashable], monitor: Monitor) -> list[Any]:
        from distributed import span

        with span(monitor.progress.title, monitor.stage):
            futures = list(self._client.get(graph, keys, sync=False)) if keys else []
        self._futures.update((id(future), future) for future in futures)
        return futures

    def _start(self, work: Work) -> tuple[Work, list[Any], list[Any]]:
        """Return the work, the futures of its keys, and one that marks each counted task's end."""
        monitor, marks = work.monitor, dict[Hashable, Task]()
        is_shown = monitor.advances and monitor.progress.is_live
        if is_shown and len(work.counted) > tuning.LEAST_FOLLOWED_TASKS:
            # Futures of the counted tasks themselves would hold all their results in memory.
            name = monitor.new_name("progress")
            for index, key in enumerate(work.counted):
                marks[name, index] = Task((name, index), _nothing, TaskRef(key))
        futures = self._submit(work.graph | marks, [*work.keys, *marks], monitor)
        return work, futures[: len(work.keys)], futures[len(work.keys) :]

    def _finish(self, work: Work, results: list[Any], marks: list[Any]) -> list[Any]:
        reported = 0

        def poll() -> None:
            nonlocal reported
            done = sum(mark.done() for mark in marks)
            work.advance(done - reported)
            reported = done
            work.monitor.poll()

        values = self._workers.gather(results, poll)
        work.advance(len(work.counted) - reported)
        return values


def _nothing(result: object) -> None:
    return None
