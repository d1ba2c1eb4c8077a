"""Run task graphs on whichever dask scheduler is active."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef

from dkcode.io.keys import Graph, unique_name
from dkcode.runtime.budget import Budget, configured_limit, machine_memory
from dkcode.runtime.progress import Progress
from dkcode.runtime.workers import Workers


def _nothing(*_: object) -> None:
    return None


class Work(NamedTuple):
    """A graph, and the keys to compute."""

    graph: Graph
    keys: list[Hashable]
    #: Each of these advances `progress` by `blocks_each`.
    counted: Sequence[Hashable]
    progress: Progress
    #: The most tasks that may run at once in the client.
    max_tasks: int
    stage: str
    #: Called often while the work runs. It may raise, to end it.
    poll: Callable[[], None] = _nothing
    blocks_each: float = 1


class LocalScheduler:
    """Tasks run from this process: on threads, unless dask is configured otherwise."""

    shares_memory = True
    dashboard_link = None

    def __init__(self, get: Any = dask.threaded.get) -> None:
        self._get = get
        self.threads = dask.config.get("num_workers", None) or CPU_COUNT

    def budget(self) -> Budget:
        return Budget(configured_limit() or machine_memory(), threads=self.threads)

    def n_threads(self, max_tasks: int) -> int:
        return min(self.threads, max_tasks)

    def run(self, work: Work) -> list[Any]:
        counted = set(work.counted)

        def report(key: Hashable, *_: object) -> None:
            if key in counted:
                work.progress.advance(work.blocks_each)
                work.poll()

        # Passed in, not made active: active callbacks are shared by all threads.
        callbacks = [*Callback.active, (None, None, None, report, None)]
        threads = self.n_threads(work.max_tasks)
        return list(self._get(work.graph, work.keys, num_workers=threads, callbacks=callbacks))

    def run_each(self, works: Iterable[Work]) -> Iterator[list[Any]]:
        return map(self.run, works)

    def keep(self, work: Work, dealt: bool = False) -> list[Any]:
        """Compute the keys, and return graph nodes that stand for the results."""
        return [DataNode(None, value) for value in self.run(work)]

    def release(self) -> None:
        """Results in this process go with their last reference."""


class ClusterScheduler:
    """Tasks run on the workers of a `distributed` client, whose threads the plan has sized."""

    shares_memory = False

    def __init__(self, client: Any) -> None:
        self._client, self._workers = client, Workers(client)
        self._futures: WeakValueDictionary[int, Any] = WeakValueDictionary()

    @property
    def dashboard_link(self) -> str:
        return self._client.dashboard_link

    def budget(self) -> Budget:
        limit, workers = configured_limit(), []
        for worker in self._workers.arrived().values():
            own = worker["memory_limit"] or machine_memory()
            workers.append((min(own, limit or own), worker["nthreads"]))
        return Budget(limit or machine_memory(), tuple(workers))

    def n_threads(self, max_tasks: int) -> int:
        return max(sum(self._workers.threads().values()), 1)

    def run(self, work: Work) -> list[Any]:
        (results,) = self.run_each([work])
        return results

    def run_each(self, works: Iterable[Work]) -> Iterator[list[Any]]:
        """The next graph is always waiting, so no worker idles while one ends."""
        started: list[tuple[Work, list[Any], list[Any]]] = []
        for work in works:
            started.append((work, *self._start(work)))
            if len(started) == 2:
                yield self._finish(*started.pop(0))
        for last in started:
            yield self._finish(*last)

    def keep(self, work: Work, dealt: bool = False) -> list[Any]:
        """With `dealt`, the keys go to the workers in turn, so that any run of them is spread."""
        # Unlike scattered data, computed results are made again if their worker dies.
        workers = sorted(self._workers.threads().items()) if dealt else []
        if len(workers) < 2:
            return self._submit(work, work.graph, work.keys)
        hands = cycle([address] for address, threads in workers for _ in range(threads))
        # Only a wish, and only for these keys: what they depend on may run anywhere.
        places = defaultdict(list, zip(work.keys, hands, strict=False))
        with dask.annotate(workers=places.__getitem__, allow_other_workers=True):
            return self._submit(work, work.graph, work.keys)

    def release(self) -> None:
        """Free the workers at once: a traceback may hold the futures for long."""
        for future in list(self._futures.values()):
            future.release()

    def _submit(self, work: Work, graph: Graph, keys: list[Hashable]) -> list[Any]:
        from distributed import span

        with span(work.progress.title, work.stage):
            futures = list(self._client.get(graph, keys, sync=False)) if keys else []
        self._futures.update((id(future), future) for future in futures)
        return futures

    def _start(self, work: Work) -> tuple[list[Any], list[Any]]:
        # Futures of the counted tasks themselves would hold all their results in memory.
        name = unique_name(f"{work.progress.title}-progress")
        counted = work.counted if work.progress.is_live and len(work.counted) > 8 else ()
        marks = {(name, i): Task((name, i), _nothing, TaskRef(k)) for i, k in enumerate(counted)}
        futures = self._submit(work, work.graph | marks, [*work.keys, *marks])
        return futures[: len(work.keys)], futures[len(work.keys) :]

    def _finish(self, work: Work, results: list[Any], marks: list[Any]) -> list[Any]:
        reported = 0

        def poll() -> None:
            nonlocal reported
            done = sum(mark.done() for mark in marks)
            work.progress.advance((done - reported) * work.blocks_each)
            reported = done
            work.poll()

        values = self._workers.gather(results, poll)
        work.progress.advance((len(work.counted) - reported) * work.blocks_each)
        return values


Scheduler = LocalScheduler | ClusterScheduler


def active_scheduler() -> Scheduler:
    get = get_scheduler() or dask.threaded.get
    owner = getattr(get, "__self__", None)
    return ClusterScheduler(owner) if hasattr(owner, "scheduler_info") else LocalScheduler(get)
