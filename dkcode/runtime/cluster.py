"""Run task graphs on the workers of a `distributed` client."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import dask
from dask.base import get_scheduler
from dask.task_spec import DataNode, Task, TaskRef

from dkcode import threads, tuning
from dkcode.matrices import slices
from dkcode.runtime import tree
from dkcode.runtime.budget import Budget, configured_limit, machine_memory
from dkcode.runtime.executor import Executor, Kept, Stretches
from dkcode.runtime.graphs import Calls, Monitor, Work, runs_of, sums_of, work_of
from dkcode.runtime.plan import Plan
from dkcode.runtime.tasks import as_tuple
from dkcode.runtime.workers import Workers


def active_executor() -> Executor:
    get = get_scheduler() or dask.threaded.get
    owner = getattr(get, "__self__", None)
    return ClusterExecutor(owner) if hasattr(owner, "scheduler_info") else Executor(get)


class _Started(NamedTuple):
    work: Work
    results: list[Any]
    #: The futures that end with the counted tasks, if those are followed.
    marks: list[Any]

    def release(self) -> None:
        """At once: after a wait that timed out, only the garbage collector would."""
        for future in (*self.results, *self.marks):
            future.release()


class ClusterExecutor(Executor):
    shares_memory = False

    def __init__(self, client: Any) -> None:
        super().__init__(client.get)
        self._client, self.workers = client, Workers(client)
        self._futures: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.dashboard_link = client.dashboard_link

    def budget(self) -> Budget:
        limit, workers = configured_limit(), []
        for worker in self.workers.arrived().values():
            own = worker["memory_limit"] or machine_memory()
            workers.append((min(own, limit or own), worker["nthreads"]))
        return Budget(limit or machine_memory(), tuple(workers))

    def n_threads(self) -> int:
        return max(sum(self.workers.threads().values()), 1)

    def limited(self, max_tasks: int) -> Self:
        """The plan has sized each task for the workers' own threads."""
        return self

    def keep(self, calls: Calls, monitor: Monitor, in_turn: bool = False) -> list[Kept]:
        # Unlike scattered data, computed results are made again if their worker dies.
        work = work_of(calls, monitor)
        return self._submit(work, work.keys if in_turn else ())

    def keep_blocks(
        self, calls: Calls, plan: Plan, monitor: Monitor
    ) -> tuple[list[Any], list[Kept]]:
        """Each worker has a stretch of the blocks, and so its share of any evenly spaced ones."""
        least = -(-len(calls.arguments) // plan.blocks_kept_together)
        n_groups = max(tuning.KEPT_GROUPS_A_THREAD * self.n_threads(), least)
        groups = threads.even_slices(len(calls.arguments), n_groups)
        runs = [run for group in groups for run in calls.alike_within(group)]
        work = sums_of(calls._replace(function=partial(as_tuple, calls.function)), runs, 0, monitor)
        kept = self._submit(work, work.keys)
        nodes = [
            Task(None, _pick, TaskRef(key), place)
            for key, count in work.counted.items()
            for place in range(count)
        ]
        return nodes, kept

    def keep_sums(self, calls: Calls, plan: Plan, monitor: Monitor) -> list[Kept]:
        """Wait for the `PartialSum` of each run of calls, and leave them where they are made."""
        started = [self._start(work) for work in self._sums(calls, plan, monitor)]
        for each in started:
            self._wait(each)
        return [result for each in started for result in each.results]

    def add_up(self, calls: Calls, plan: Plan, monitor: Monitor) -> Stretches:
        """The next graph is always waiting, so no worker idles while one ends."""
        started: deque[_Started] = deque()
        try:
            for work in self._sums(calls, plan, monitor):
                started.append(self._start(_joining(work, plan)))
                if len(started) == 2:
                    yield tree.joined(*self._finish(started[0]))
                    started.popleft()
            yield tree.joined(*self._finish(started[0]))
        finally:  # if time has run out, the workers are needed for something else
            for each in started:
                each.release()

    def run(self, work: Work) -> list[Any]:
        return self._finish(self._start(work))

    def release(self) -> None:
        """Free the workers at once: a traceback may hold the futures for long."""
        for future in list(self._futures.values()):
            future.release()

    def _sums(self, calls: Calls, plan: Plan, monitor: Monitor) -> Iterator[Work]:
        """A long pass begins with a task for each thread, so that none waits for the rest.

        Later graphs have enough tasks for dask to hand them out as workers come free.
        """
        n_threads = self.n_threads()
        runs, first = list(runs_of(calls, n_threads, plan.blocks_a_task)), 0
        least_tasks, least_calls = 2 * n_threads + 1, tuning.BLOCKS_A_THREAD * n_threads
        for end, run in enumerate(runs, 1):
            is_full = end - first >= least_tasks and run.stop - runs[first].start >= least_calls
            is_opening = end == n_threads and run.stop >= tuning.BLOCKS_OF_LONG_START
            if end == len(runs) or ((is_full or is_opening) and len(runs) - end >= least_tasks):
                start, is_light = time.monotonic(), _is_light(end - first, plan)
                yield sums_of(calls, runs[first:end], plan.reads_ahead, monitor, is_light)
                if is_opening and end < len(runs):  # a scheduler in this process needs as long
                    time.sleep(min(time.monotonic() - start, tuning.ROLL_CALL_SECONDS))
                first = end

    def _submit(self, work: Work, dealt: Sequence[Hashable] = ()) -> list[Any]:
        """Each thread is asked to take its stretch of the `dealt` keys."""
        from distributed import span

        wishes: dict[str, Any] = {}
        if dealt and len(workers := sorted(self.workers.threads().items())) > 1:
            seats = [[address] for address, count in workers for _ in range(count)]
            places = {key: seats[i * len(seats) // len(dealt)] for i, key in enumerate(dealt)}
            # Only a wish, and only for these keys: what they depend on may run anywhere.
            wishes = {"workers": defaultdict(list, places).__getitem__, "allow_other_workers": True}
        if max(work.counted.values(), default=1) > 1:  # the short tasks must be the last
            ranks = {key: -1 / n_blocks for key, n_blocks in work.counted.items()}
            wishes["priority"] = defaultdict(int, ranks).__getitem__
        if not work.keys:
            return []
        with span(work.monitor.progress.title, work.monitor.stage), dask.annotate(**wishes):
            futures = list(self._client.get(work.graph, work.keys, sync=False, fifo_timeout=0))
        self._futures.update((id(future), future) for future in futures)
        return futures

    def _start(self, work: Work) -> _Started:
        monitor, marks = work.monitor, dict[Hashable, Task]()
        is_shown = monitor.advances and monitor.progress.is_live
        if is_shown and sum(work.counted.values()) > tuning.LEAST_FOLLOWED_BLOCKS:
            # Futures of the counted tasks themselves would hold all their results in memory.
            name = monitor.new_name("progress")
            for index, key in enumerate(work.counted):
                marks[name, index] = Task((name, index), _nothing, TaskRef(key))
        # dask would give a few tasks that need only the model all to the worker that has it.
        is_few = len(work.counted) <= 2 * self.n_threads()
        dealt = [key for key in work.counted if is_few and _needs_only_values(work, key)]
        futures = self._submit(
            work._replace(graph=work.graph | marks, keys=[*work.keys, *marks]), dealt
        )
        return _Started(work, futures[: len(work.keys)], futures[len(work.keys) :])

    def _wait(self, started: _Started) -> None:
        (work, results, marks), reported = started, 0

        def poll() -> None:
            nonlocal reported
            sizes = zip(work.counted.values(), marks, strict=False)
            done = sum(size for size, mark in sizes if mark.done())
            work.monitor.advance(done - reported)
            reported = done
            work.monitor.poll()

        self.workers.wait(results, poll)
        work.monitor.advance(sum(work.counted.values()) - reported)

    def _finish(self, started: _Started) -> list[Any]:
        self._wait(started)
        found = self.workers.gather(started.results, started.work.monitor.poll)
        started.release()
        return found


def _is_light(n_tasks: int, plan: Plan) -> bool:
    """Whether each task's model and sum can pass through the scheduler, which saves round trips."""
    return n_tasks * plan.summary_bytes <= tuning.LIGHT_GRAPH_BYTES


def _joining(work: Work, plan: Plan) -> Work:
    """Add tasks that join the sums on the workers, until few are left for the client."""
    level = work.keys
    while len(level) > 1 and not _is_light(len(level), plan):
        name, groups = work.monitor.new_name("add"), slices(len(level), tree.FAN_IN)
        below, level = level, [(name, index) for index in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            work.graph[key] = Task(key, tree.joined, *map(TaskRef, below[group]))
    return work._replace(keys=level)


def _needs_only_values(work: Work, key: Hashable) -> bool:
    needs = getattr(work.graph.get(key), "dependencies", ())
    return bool(needs) and all(isinstance(work.graph.get(need), DataNode) for need in needs)


def _pick(kept: tree.PartialSum, place: int) -> Any:
    return [result for _, _, results in kept.levels for result in results][place]


def _nothing(result: object) -> None:
    return None
