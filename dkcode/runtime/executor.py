"""Turn calls of a function into task graphs, and run them on this process's threads."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from inspect import isfunction
from typing import Any, NamedTuple

import dask
import dask.array as da
import dask.threaded
import psutil
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef

from dkcode import tuning
from dkcode.io.keys import Graph, unique_name
from dkcode.io.watch import Watch, guarding
from dkcode.runtime import tree
from dkcode.runtime.budget import Budget, configured_limit, machine_memory
from dkcode.runtime.progress import Progress
from dkcode.runtime.tasks import call, reading_ahead

#: A result that stays where tasks run. It can be an argument of later calls.
Kept = Any
#: Annotates a lazy result with how many of its tasks fit in the budget at once.
MAX_TASKS = "dkcode_max_tasks"


class Calls(NamedTuple):
    """A function, and the arguments of each call: values, or nodes that `upstream` completes."""

    function: Callable[..., Any]
    arguments: Sequence[Sequence[Any]]
    upstream: Graph | None = None


class Monitor(NamedTuple):
    """Names a stage's tasks and follows them. `poll` is called often, and may raise to end them."""

    progress: Progress
    stage: str
    poll: Callable[[], None]
    advances: bool

    def new_name(self, stage: str = "") -> str:
        return unique_name(f"{self.progress.title}-{stage or self.stage}".replace(" ", "-"))


class Work(NamedTuple):
    """A graph, and the keys to compute. Each `counted` key stands for `blocks_each` blocks."""

    graph: Graph
    keys: list[Hashable]
    counted: Sequence[Hashable]
    monitor: Monitor
    blocks_each: float = 1

    def advance(self, n_tasks: int) -> None:
        if self.monitor.advances:
            self.monitor.progress.advance(n_tasks * self.blocks_each)


class Executor:
    """Tasks run from this process: on threads, unless dask is configured otherwise."""

    shares_memory = True
    dashboard_link: str | None = None

    def __init__(self, get: Any = dask.threaded.get, threads: int | None = None) -> None:
        self._get, self._threads = get, threads or dask.config.get("num_workers", None) or CPU_COUNT

    def budget(self) -> Budget:
        limit, free = configured_limit() or machine_memory(), psutil.virtual_memory().available
        return Budget(limit, threads=self._threads, free=free)

    def n_threads(self) -> int:
        return self._threads

    def limited(self, max_tasks: int) -> "Executor":
        """Run no more tasks at once in the client than its memory holds."""
        return Executor(self._get, min(self._threads, max_tasks))

    def fetch(self, calls: Calls, monitor: Monitor) -> list[Any]:
        """Return the result of each call."""
        return self.run(work_of(calls, monitor))

    def keep(self, calls: Calls, monitor: Monitor, in_turn: bool = False) -> list[Kept]:
        """Leave the results where they are made. `in_turn` deals them out to the workers."""
        return [DataNode(None, value) for value in self.fetch(calls, monitor)]

    def add_up(self, subtrees: Iterable[Calls], monitor: Monitor, read_ahead: bool) -> Iterator:
        """Yield the sum of each subtree's results."""
        for calls in subtrees:
            if len(calls.arguments) == 1 and not calls.upstream:
                # Small fits take hundreds of steps that are each cheaper than building a graph.
                read = [a() if isinstance(a, Task | DataNode) else a for a in calls.arguments[0]]
                total = call(calls.function, *read)
                monitor.progress.advance()
                yield total
            else:  # results need not travel, so the last sum is cheaper here than in a task
                yield tree.add_all(*self.run(self._sum(calls, monitor, read_ahead, tree.FAN_IN)))

    def run(self, work: Work) -> list[Any]:
        counted = set(work.counted)

        def report(key: Hashable, *_: object) -> None:
            if key in counted:
                work.advance(1)
                work.monitor.poll()

        # Passed in, not made active: active callbacks are shared by all threads.
        callbacks = [*Callback.active, (None, None, None, report, None)]
        found = self._get(work.graph, work.keys, num_workers=self._threads, callbacks=callbacks)
        return list(found)

    def release(self) -> None:
        """Results in this process go with their last reference."""

    def _sum(self, calls: Calls, monitor: Monitor, read_ahead: bool, n_tops: int) -> Work:
        """The calls, and tasks that add their results until at most `n_tops` sums are left."""
        least = tuning.TASKS_TO_READ_AHEAD * tree.FAN_IN * self.n_threads()
        work = work_of(calls, monitor, read_ahead and len(calls.arguments) >= least)
        level = work.keys
        while len(level) > n_tops:
            name, groups = monitor.new_name("add"), tree.in_groups(level)
            level = [(name, index) for index in range(len(groups))]
            for key, group in zip(level, groups, strict=True):
                work.graph[key] = Task(key, tree.add_all, *map(TaskRef, group))
        return work._replace(keys=level, blocks_each=len(calls.arguments) / len(work.keys))


def lazy_array(
    calls: Calls, name: str, sizes: Sequence[int], meta: Any, watches: Sequence[Watch], most: int
) -> da.Array:
    """Each call gives a chunk, of as many rows as its size. `most` of them may run at once."""
    model, name, zeros = unique_name(f"{name}-model"), unique_name(name), (0,) * (meta.ndim - 1)
    keys: list[Hashable] = [(name, index, *zeros) for index in range(len(sizes))]
    graph = _graph(calls, keys, model, watches)
    layer = MaterializedLayer(graph, annotations={MAX_TASKS: most})
    chunks = (tuple(sizes), *((size,) for size in meta.shape[1:]))
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=meta)


def work_of(calls: Calls, monitor: Monitor, reads_ahead: bool = False) -> Work:
    """A task for each call; or for each group of them, to read one while it works on another."""
    if reads_ahead:
        calls = calls._replace(arguments=tree.in_groups(calls.arguments))
    name = monitor.new_name()
    keys: list[Hashable] = [(name, index) for index in range(len(calls.arguments))]
    graph = _graph(calls, keys, monitor.new_name("model"), (), reads_ahead)
    return Work(graph, keys, keys, monitor)


def _graph(
    calls: Calls, keys: list[Hashable], model: str, watches: Sequence[Watch], grouped: bool = False
) -> Graph:
    function: Any = calls.function
    graph: Graph = {}
    # Any other callable may hold the model. As one node it is sent once, and outlives a worker.
    if watches or not isfunction(function):
        graph[model], function = guarding(model, function, watches), TaskRef(model)
    for key, arguments in zip(keys, calls.arguments, strict=True):
        if grouped:
            graph[key] = reading_ahead(key, function, arguments)
        else:
            graph[key] = Task(key, call, function, *arguments)
    return cull(calls.upstream | graph, list(graph))[0] if calls.upstream else graph
