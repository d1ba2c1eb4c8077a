"""Rows as blocks: one task reads and summarises each, and the results add up along a tree."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, Self, TypeVar

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef

from dkcode.data.blas import on_one_blas_thread, one_blas_thread
from dkcode.data.checks import check_rows, check_weights
from dkcode.data.plan import FAN_IN, Demand, Plan, make_plan
from dkcode.data.progress import Progress
from dkcode.data.scheduler import Graph, Scheduler, active_scheduler, unique_name
from dkcode.data.shelf import Kept, Shelf
from dkcode.data.sources import Reads, Source
from dkcode.matrices import Rows, stack, standard

Summary = TypeVar("Summary")

#: Annotates a lazy result with how many of its tasks fit in the budget at once.
MAX_TASKS = "dkcode_max_tasks"


class Block(NamedTuple):
    """Consecutive rows. Tasks share these arrays, so nothing may write to them."""

    rows: Rows  # float32 or float64
    weights: np.ndarray  # float64
    start: int


@dataclass(frozen=True)
class _Several:
    summaries: tuple[Any, ...]

    def __add__(self, other: Self) -> Self:
        return type(self)(tuple(map(add, self.summaries, other.summaries)))


class Blocks:
    """A source cut up by a plan, on the scheduler that will read it."""

    def __init__(
        self,
        rows: Source,
        weights: Source | None,
        plan: Plan,
        scheduler: Scheduler,
        progress: Progress,
        prepare: Callable[[Block], Block] | None = None,
        label: str = "pass",
        is_checked: bool = False,
    ) -> None:
        self.source, self.plan, self.progress = rows, plan, progress
        self.n_rows, self.width = rows.shape
        self._scheduler, self._prepare, self._label = scheduler, prepare, label
        self._rows = rows.reads(plan.edges)
        self._weights = weights.reads(plan.edges) if weights else Reads([None] * len(self), {})
        self._weight_source, self._to_keep = weights, plan.keep
        self._earlier_passes = rows.passes_spent
        self._blocks_read, self._unchecked = 0, set(() if is_checked else range(len(self)))
        #: The sum of the weights, and how many rows have any.
        self.total_weight, self.n_weighted = float(self.n_rows), self.n_rows

    @classmethod
    def open(
        cls,
        rows: Source,
        weights: Source | None,
        demand: Demand,
        progress: Progress,
        prepare: Callable[[Block], Block] | None = None,
    ) -> Self:
        """Plan a job on the active scheduler. `prepare` is applied to every block read."""
        scheduler = active_scheduler()
        plan = make_plan(rows, weights, demand, scheduler.budget())
        blocks = cls(rows, weights, plan, scheduler, progress, prepare)
        if weights:
            blocks._weigh()
        return blocks

    def __len__(self) -> int:
        return len(self.plan.edges) - 1

    @property
    def passes(self) -> int:
        """Reads of the data so far."""
        return self._earlier_passes + -(-self._blocks_read // len(self))

    def reduce(
        self, summarise: Callable[[Block], Summary], which: Sequence[int] | None = None
    ) -> Summary:
        """Add up the summaries of all blocks, or of those listed, always in the same order."""
        if self._to_keep:
            self._keep()
        which = range(len(self)) if which is None else which
        if self._blocks_read % len(self) == 0:
            self.progress.begin(f"{self._label} {self.passes + 1}", len(self))
        job = self._job(summarise, check=not self._unchecked.isdisjoint(which))
        summary = self._add_up(self._label, job, which, self._rows, self._weights)
        self._blocks_read += len(which)
        self._unchecked.difference_update(which)
        return summary

    def reduce_each(
        self, functions: Sequence[Callable[[Block], Summary]], which: Sequence[int] | None = None
    ) -> tuple[Summary, ...]:
        """Do several reductions from the same reads."""
        return self.reduce(partial(_each, functions), which).summaries

    def map(self, function: Callable[[Block], Rows], name: str, meta: Rows) -> da.Array | Rows:
        """Apply `function` to each block; lazily, unless the source is in memory.

        `meta` is a result for no rows.
        """
        if not self.source.lazy:
            return stack(self.reduce(partial(_alone, function)))
        return self.lazily(function, name, meta, np.diff(self.plan.edges).tolist())

    def lazily(
        self, function: Callable[[Block], Rows], name: str, meta: Rows, sizes: Sequence[int]
    ) -> da.Array:
        """`sizes` says how many rows `function` gives for each block."""
        name, zeros = unique_name(name), (0,) * (meta.ndim - 1)
        keys: dict[int, Hashable] = {index: (name, index, *zeros) for index in range(len(self))}
        graph = self._graph(self._job(function, check=True), keys, self._rows, self._weights)
        layer = MaterializedLayer(graph, annotations={MAX_TASKS: self.plan.max_tasks})
        chunks = (tuple(sizes), *((size,) for size in meta.shape[1:]))
        return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=meta)

    def keep(self, function: Callable[[Block], Any]) -> list[Kept]:
        """Apply `function` to each block, and leave the results where tasks run."""
        if self._to_keep:
            self._keep()
        name = unique_name(f"{self.progress.title}-{self._label}")
        keys: dict[int, Hashable] = {index: (name, index) for index in range(len(self))}
        job = self._job(function, check=bool(self._unchecked))
        self.progress.begin(f"{self._label} {self.passes + 1}", len(self))
        self._blocks_read += len(self)
        graph = self._graph(job, keys, self._rows, self._weights)
        return self._scheduler.keep(graph, list(keys.values()), self.progress, self.plan.max_tasks)

    def shelf(self) -> Shelf:
        return Shelf(self._scheduler, self.plan.max_tasks, self.progress.title)

    def recut(self, n_blocks: int) -> Self:
        """Return the same rows in even blocks. The job's demand must allow for their size."""
        edges = sorted({self.n_rows * index // n_blocks for index in range(n_blocks + 1)})
        plan, sources = replace(self.plan, edges=edges), (self.source, self._weight_source)
        blocks = type(self)(*sources, plan, self._scheduler, self.progress, self._prepare)
        blocks._earlier_passes = self.passes
        return blocks

    def all_weights(self) -> np.ndarray:
        """Gather every row's weight, without reading the rows."""
        if not self._weight_source:
            return np.ones(self.n_rows)
        return np.concatenate(self._add_up("weigh", _listed, range(len(self)), self._weights))

    def n_threads(self) -> int:
        workers = self._scheduler.budget().workers
        local = min(getattr(self._scheduler, "threads", 1), self.plan.max_tasks)
        return sum(threads for _, threads in workers) or local

    def _job(self, function: Callable[[Block], Any], check: bool) -> Callable[..., Any]:
        return partial(_apply, function, self._prepare, self.source.dtype, check)

    def _graph(self, job: Callable[..., Any], keys: dict[int, Hashable], *inputs: Reads) -> Graph:
        # The job holds the model. As one node it is sent once, and survives a worker's death.
        model = unique_name("model")
        graph: Graph = {model: DataNode(model, job)}
        for index, key in keys.items():
            nodes = [reads.nodes[index] for reads in inputs]
            graph[key] = Task(
                key, on_one_blas_thread, TaskRef(model), self.plan.edges[index], *nodes
            )
        return _with_upstream(graph, *inputs)

    def _add_up(
        self, stage: str, job: Callable[..., Any], which: Sequence[int], *inputs: Reads
    ) -> Any:
        if len(which) == 1 and self._scheduler.shares_memory and not any(r.graph for r in inputs):
            # Small fits take hundreds of steps that are each cheaper than building a graph.
            nodes = [reads.nodes[which[0]] for reads in inputs]
            summary = Task(None, on_one_blas_thread, job, self.plan.edges[which[0]], *nodes)()
            self.progress.advance()
            return summary
        name = unique_name(f"{self.progress.title}-{stage}")
        keys: dict[int, Hashable] = {index: (name, index) for index in which}
        graph = self._graph(job, keys, *inputs)
        level = leaves = list(keys.values())
        # Where results need not travel, the last sum is cheaper here than in a task.
        while len(level) > (FAN_IN if self._scheduler.shares_memory else 1):
            name = unique_name("add")
            groups = [level[first : first + FAN_IN] for first in range(0, len(level), FAN_IN)]
            level = [(name, index) for index in range(len(groups))]
            for key, group in zip(level, groups, strict=True):
                graph[key] = Task(key, _add, *map(TaskRef, group))
        return _add(*self._scheduler.run(graph, level, leaves, self.progress, self.plan.max_tasks))

    def _weigh(self) -> None:
        self.progress.begin("weights", len(self))
        total, count = self._add_up("weigh", _weigh, range(len(self)), self._weights)
        if not count:
            raise ValueError("Every sample_weight is zero; at least one must be above zero.")
        self.total_weight, self.n_weighted = float(total), int(count)

    def _keep(self) -> None:
        def kept(reads: Reads) -> Reads:
            name = unique_name("read")
            graph: Graph = {
                (name, index): Task((name, index), standard, node, None)
                for index, node in enumerate(reads.nodes)
            }
            self.progress.begin("reading", len(self))
            nodes = self._scheduler.keep(
                _with_upstream(graph, reads), list(graph), self.progress, self.plan.max_tasks
            )
            return Reads(nodes, {})

        self._rows, self._to_keep = kept(self._rows), False
        if self._weight_source:
            self._weights = kept(self._weights)


def _with_upstream(graph: Graph, *inputs: Reads) -> Graph:
    upstream = {key: node for reads in inputs for key, node in reads.graph.items()}
    return cull(upstream | graph, list(graph))[0] if upstream else graph


def _add(*summaries: Any) -> Any:
    with one_blas_thread():
        return reduce(add, summaries)


def _apply(
    function: Callable[[Block], Summary],
    prepare: Callable[[Block], Block] | None,
    dtype: np.dtype,
    check: bool,
    start: int,
    rows: Rows,
    weights: np.ndarray | None,
) -> Summary:
    rows = standard(rows, dtype)
    if check:
        check_rows(rows, start)
    weights = np.ones(rows.shape[0]) if weights is None else standard(weights, float)
    block = Block(rows, weights, start)
    return function(prepare(block) if prepare else block)


def _each(functions: Sequence[Callable[[Block], Any]], block: Block) -> _Several:
    return _Several(tuple(function(block) for function in functions))


def _alone(function: Callable[[Block], Summary], block: Block) -> tuple[Summary]:
    return (function(block),)


def _listed(start: int, weights: np.ndarray) -> tuple[np.ndarray]:
    return (standard(weights, float),)


def _weigh(start: int, weights: np.ndarray) -> np.ndarray:
    check_weights(weights, start)
    return np.array([weights.sum(dtype=float), np.count_nonzero(weights)])
