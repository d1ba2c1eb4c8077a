"""Turn calls of a function into task graphs."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from inspect import isfunction
from itertools import groupby
from typing import Any, NamedTuple, Self

import dask.array as da
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef

from dkcode import tuning
from dkcode.io.keys import Graph, unique_name
from dkcode.io.watch import Watch, guarding
from dkcode.runtime.progress import Progress
from dkcode.runtime.sealed import Sealed
from dkcode.runtime.tasks import add_up_in_task, call

#: Annotates a lazy result with how many of its tasks fit in the budget at once.
MAX_TASKS = "dkcode_max_tasks"


class Calls(NamedTuple):
    """A function, and the arguments of each call: values, or nodes that `upstream` completes."""

    function: Callable[..., Any]
    arguments: Sequence[Sequence[Any]]
    upstream: Graph | None = None
    #: The place of the first call in its pass.
    first: int = 0

    def part(self, which: slice) -> Self:
        return self._replace(arguments=self.arguments[which], first=self.first + which.start)

    def values(self) -> dict[Hashable, Any] | None:
        """What `upstream` holds, unless some of it must be computed."""
        nodes = self.upstream or {}
        if all(isinstance(node, DataNode) for node in nodes.values()):
            return {key: node() for key, node in nodes.items()}
        return None

    def needs(self, index: int) -> frozenset[Hashable]:
        needs: frozenset[Hashable] = frozenset()
        for node in self.arguments[index]:
            if isinstance(node, Task):
                needs |= node.dependencies
        return needs

    def alike_within(self, which: slice) -> Iterator[slice]:
        """Cut where the needs change, or one task would wait for many results at once."""
        for _, alike in groupby(range(len(self.arguments))[which], self.needs):
            indices = list(alike)
            yield slice(indices[0], indices[-1] + 1)


class Monitor(NamedTuple):
    """Names a stage's tasks and follows them. `poll` is called often, and may raise to end them."""

    progress: Progress
    stage: str
    poll: Callable[[], None]
    advances: bool

    def new_name(self, stage: str = "") -> str:
        return unique_name(f"{self.progress.title}-{stage or self.stage}".replace(" ", "-"))

    def advance(self, n_blocks: int, draws: bool = True) -> None:
        if self.advances:
            self.progress.advance(n_blocks, draws)


class Work(NamedTuple):
    """A graph, the keys to compute, and the blocks that some of its tasks stand for."""

    graph: Graph
    keys: list[Hashable]
    counted: Mapping[Hashable, int]
    monitor: Monitor


def lazy_array(
    calls: Calls, name: str, sizes: Sequence[int], meta: Any, watches: Sequence[Watch], most: int
) -> da.Array:
    """Each call gives a chunk, of as many rows as its size. `most` of them may run at once."""
    model, name, zeros = unique_name(f"{name}-model"), unique_name(name), (0,) * (meta.ndim - 1)
    keys: list[Hashable] = [(name, index, *zeros) for index in range(len(sizes))]
    graph = _task_a_call(calls, keys, model, watches)
    layer = MaterializedLayer(graph, annotations={MAX_TASKS: most})
    chunks = (tuple(sizes), *((size,) for size in meta.shape[1:]))
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=meta)


def work_of(calls: Calls, monitor: Monitor) -> Work:
    """A task for each call."""
    name = monitor.new_name()
    keys: list[Hashable] = [(name, index) for index in range(len(calls.arguments))]
    graph = _task_a_call(calls, keys, monitor.new_name("model"), ())
    return Work(graph, keys, dict.fromkeys(keys, 1), monitor)


def runs_of(calls: Calls, n_threads: int, longest: int) -> Iterator[slice]:
    """Cut calls into those of each task. The first are long, and the last even out the threads."""
    start, count = 0, len(calls.arguments)
    shortest = tuning.shortest_task(count, n_threads)
    if not calls.needs(0).issubset(calls.upstream or ()):  # kept results decide where tasks run
        shortest = count
    while start < count:
        wanted = min(max((count - start) // (2 * n_threads), shortest), longest)
        size = 1  # a power of two that divides its place, so that the task has little to return
        while 2 * size <= wanted and (calls.first + start) % (2 * size) == 0:
            size *= 2
        yield from calls.alike_within(slice(start, start + size))
        start += size


def sums_of(
    calls: Calls, runs: Sequence[slice], reads_ahead: int, monitor: Monitor, inline: bool = False
) -> Work:
    """A task for each run of calls, which gives their `PartialSum`.

    With `inline`, each task has its own copy of the function and of plain values, and so can start
    at once on any worker.
    """
    name, model = monitor.new_name(), monitor.new_name("model")
    graph: Graph = {}
    upstream = ChainMap[Hashable, Any](
        {model: DataNode(model, calls.function)}, calls.upstream or {}
    )
    counted, arrays = dict[Hashable, int](), dict[Any, Any]()

    def value_of(key: Hashable) -> Any:
        node = upstream.get(key)
        return DataNode(None, node()) if inline and isinstance(node, DataNode) else TaskRef(key)

    for index, run in enumerate(runs):
        key, part, needs = (name, index), calls.part(run), list(calls.needs(run.start))
        reads = Sealed((part.arguments, part.first, reads_ahead, needs), arrays)
        graph[key] = Task(key, add_up_in_task, reads, *map(value_of, [model, *needs]))
        counted[key] = len(part.arguments)
    return Work(_needed(graph, upstream), list(counted), counted, monitor)


def _task_a_call(calls: Calls, keys: list[Hashable], model: str, watches: Sequence[Watch]) -> Graph:
    function: Any = calls.function
    graph: Graph = {}
    # Any other callable may hold the model. As one node it is sent once, and outlives a worker.
    if watches or not isfunction(function):
        graph[model], function = guarding(model, function, watches), TaskRef(model)
    for key, arguments in zip(keys, calls.arguments, strict=True):
        graph[key] = Task(key, call, function, *arguments)
    return _needed(graph, calls.upstream or {})


def _needed(graph: Graph, upstream: Any) -> Graph:
    """Add what its tasks need, at a cost that does not grow with the rest of `upstream`."""
    return cull(ChainMap(graph, upstream), list(graph))[0] if upstream else graph
