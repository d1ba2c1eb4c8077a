"""Rows as blocks: one task reads and summarises each, and the results add up along a tree."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, Self, TypeVar

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from dkcode.backends.cpu.blas import on_one_blas_thread
from dkcode.io.checks import NothingToFit, check_weights
from dkcode.io.sources import Reads, Source
from dkcode.io.sources.from_dask import has_shuffle
from dkcode.io.watch import Watch, guarding, unguarded
from dkcode.matrices import Rows, stack, standard
from dkcode.records import recorded
from dkcode.runtime import tree
from dkcode.runtime.executor import Graph, Scheduler, Work, active_scheduler, unique_name
from dkcode.runtime.journal import Journal
from dkcode.runtime.plan import FAN_IN, Demand, Plan, even_edges
from dkcode.runtime.progress import Progress
from dkcode.runtime.shelf import Kept, Shelf
from dkcode.runtime.tasks import Block, BlockJob, reading_ahead

Summary = TypeVar("Summary")

#: Annotates a lazy result with how many of its tasks fit in the budget at once.
MAX_TASKS = "dkcode_max_tasks"


@recorded
@dataclass(frozen=True)
class Several:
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
        journal: Journal,
        prepare: Callable[[Block], Block] | None = None,
        is_sample: bool = False,
    ) -> None:
        self.source, self.plan, self.progress, self.journal = rows, plan, progress, journal
        self.n_rows, self.width = rows.shape
        self.scheduler, self._prepare, self.is_sample = scheduler, prepare, is_sample
        self._rows = _reads(rows, plan)
        self._weights = _reads(weights, plan) if weights else Reads([None] * len(self), {})
        self.watches = (*rows.watches, *(weights.watches if weights else ()))
        self._weight_source = weights
        self._to_keep = plan.keep or has_shuffle(self._rows.graph)
        self._unchecked = set(() if is_sample else range(len(self)))
        self.is_weighted = weights is not None
        self._shown = 0, ""
        #: Says what the reads are for, on the progress bar and the dashboard.
        self.stage = "pass"
        #: The blocks in the order of their use, if a step reads only some of them.
        self.turns: Sequence[int] = ()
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
        journal: Journal | None = None,
    ) -> Self:
        """Plan a job on the active scheduler. `prepare` is applied to every block read."""
        scheduler, journal = active_scheduler(), journal or Journal()
        plan = journal.plan(rows, weights, demand, scheduler.budget())
        progress.attach(scheduler)
        blocks = cls(rows, weights, plan, scheduler, progress, journal, prepare)
        if weights:
            blocks._weigh()
        return blocks

    def __len__(self) -> int:
        return len(self.plan.edges) - 1

    @property
    def passes(self) -> int:
        """The fit's reads of the data so far, rounded up."""
        return self.source.passes_spent + -(-self.journal.rows_read // self.n_rows)

    def rows_in(self, which: Iterable[int]) -> int:
        return sum(self.plan.edges[index + 1] - self.plan.edges[index] for index in which)

    def spread(self, share: float) -> Sequence[int]:
        """List about that share of the blocks, at least one, evenly spaced."""
        count = min(max(round(share * len(self)), 1), len(self))
        return [(2 * place + 1) * len(self) // (2 * count) for place in range(count)]

    def reduce(
        self, summarise: Callable[[Block], Summary], which: Sequence[int] | None = None
    ) -> Summary:
        """Add up the summaries of all blocks, or of those listed, always in the same order."""
        return self._reduce(partial(self._job, summarise), which)

    def reduce_each(
        self, functions: Sequence[Callable[[Block], Summary]], which: Sequence[int] | None = None
    ) -> tuple[Summary, ...]:
        """Do several reductions from the same reads."""
        return self.reduce(partial(_each, functions), which).summaries

    def map(self, function: Callable[[Block], Rows], name: str, meta: Rows) -> da.Array | Rows:
        """Apply `function` to each block; lazily, unless the source is in memory.

        `meta` is a result for no rows.
        """
        if self.source.lazy:
            return self.lazily(function, name, meta, np.diff(self.plan.edges).tolist())
        job = self._job(function, check=True, is_map=True)
        return stack(self._reduce(lambda check: partial(_alone, job), None))

    def lazily(
        self, function: Callable[[Block], Rows], name: str, meta: Rows, sizes: Sequence[int]
    ) -> da.Array:
        """`sizes` says how many rows `function` gives for each block."""
        name, zeros = unique_name(name), (0,) * (meta.ndim - 1)
        keys: dict[int, Hashable] = {index: (name, index, *zeros) for index in range(len(self))}
        job = self._job(function, check=True, is_map=True)
        layer = MaterializedLayer(
            self._graph(job, keys, self._rows, self._weights, watches=self.watches),
            annotations={MAX_TASKS: self.plan.max_tasks},
        )
        chunks = (tuple(sizes), *((size,) for size in meta.shape[1:]))
        return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=meta)

    def keep(
        self, function: Callable[[Block], Any], which: Sequence[int] | None = None
    ) -> list[Kept]:
        """Apply `function` to each block, and leave the results where tasks run."""
        which, name = self._begin(which), unique_name(self._prefix)
        keys: dict[int, Hashable] = {index: (name, index) for index in which}
        job = self._job(function, check=bool(self._unchecked))
        self.journal.rows_read += self.rows_in(which)
        graph = self._graph(job, keys, self._rows, self._weights)
        return self.scheduler.keep(self._work(graph, list(keys.values())))

    def shelf(self) -> Shelf:
        return Shelf(self.scheduler, self.plan.max_tasks, self.progress.title, self.journal.clock)

    def recut(self, n_blocks: int) -> Self:
        """Return the same rows in even blocks. The job's demand must allow for their size."""
        edges = even_edges(self.n_rows, n_blocks)
        plan, sources = replace(self.plan, edges=edges), (self.source, self._weight_source)
        return type(self)(
            *sources, plan, self.scheduler, self.progress, self.journal, self._prepare
        )

    def all_weights(self) -> np.ndarray:
        """Gather every row's weight, without reading the rows."""
        if not self._weight_source:
            return np.ones(self.n_rows)
        return np.concatenate(self.reduce_weights(_listed))

    def reduce_weights(self, summarise: Callable[[int, np.ndarray], Summary]) -> Summary:
        """Add up a function of each block's first row number and weights. No row is read."""
        return self._add_up(summarise, range(len(self)), Journal(), self._weights)

    def n_threads(self) -> int:
        return self.scheduler.n_threads(self.plan.max_tasks)

    @property
    def _prefix(self) -> str:
        return f"{self.progress.title}-{self.stage.replace(' ', '-')}"

    def _begin(self, which: Sequence[int] | None) -> Sequence[int]:
        self.journal.clock.check()
        if self._to_keep:
            self._keep()
        which = range(len(self)) if which is None else which
        number = self.journal.rows_read // self.n_rows + 1
        if self._shown != (number, self.stage):
            self._shown, unit = (number, self.stage), "round" if self.is_sample else "pass"
            words = f"{unit} {number}" + f" ({self.stage})" * (self.stage != "pass")
            self.progress.begin(words, len(self), self.n_rows)
        return which

    def _reduce(self, job_with: Callable[[bool], Any], which: Sequence[int] | None) -> Any:
        which = self._begin(which)
        job = job_with(not self._unchecked.isdisjoint(which))
        summary = self._add_up(job, which, self.journal, self._rows, self._weights)
        self._unchecked.difference_update(which)
        for watch in self.watches:
            watch.check_if_due()
        return summary

    def _job(self, function: Callable[[Block], Any], check: bool, is_map: bool = False) -> BlockJob:
        return BlockJob.on(self.source, function, self._prepare, check, is_map)

    def _graph(
        self,
        job: Callable[..., Any],
        keys: dict[Any, Hashable],
        *inputs: Reads,
        watches: Sequence[Watch] = (),
    ) -> Graph:
        """`keys` names a task for each block, or for each tuple of blocks."""

        def arguments(index: int) -> list[Any]:
            return [self.plan.edges[index], *(reads.nodes[index] for reads in inputs)]

        # The job holds the model. As one node it is sent once, and survives a worker's death.
        model = unique_name(f"{self.progress.title}-model")
        graph: Graph = {model: guarding(model, job, watches)}
        for part, key in keys.items():
            if isinstance(part, tuple):
                graph[key] = reading_ahead(key, TaskRef(model), list(map(arguments, part)))
            else:
                graph[key] = Task(key, on_one_blas_thread, TaskRef(model), *arguments(part))
        return _with_upstream(graph, *inputs)

    def _add_up(
        self, job: Callable[..., Any], which: Sequence[int], journal: Journal, *inputs: Reads
    ) -> Any:
        done, record = journal.resume("pass", tree.PartialSum())
        self.progress.advance(min(done.n_blocks, len(which)))
        threads = self.n_threads()
        parts = list(tree.subtrees(which, done.n_blocks, threads))
        results: Iterable[list[Any]]
        if len(which) == len(parts) == 1 and self.scheduler.shares_memory:
            results = [self._run_alone(job, which[0], inputs)]
        else:
            works = (self._subtree(job, blocks, threads, inputs) for _, blocks in parts)
            results = self.scheduler.run_each(works)
        for (size, blocks), tops in zip(parts, results, strict=True):
            journal.rows_read += self.rows_in(blocks)
            record(done := done.plus(size, tree.add_all(*tops)))
        return done.total()

    def _run_alone(self, job: Callable[..., Any], index: int, inputs: Sequence[Reads]) -> list[Any]:
        if any(reads.graph for reads in inputs):
            return self.scheduler.run(self._subtree(job, [index], 1, inputs))
        # Small fits take hundreds of steps that are each cheaper than building a graph.
        nodes = [reads.nodes[index] for reads in inputs]
        summary = Task(None, on_one_blas_thread, job, self.plan.edges[index], *nodes)()
        self.progress.advance()
        return [summary]

    def _subtree(
        self, job: Callable[..., Any], which: Sequence[int], threads: int, inputs: Sequence[Reads]
    ) -> Work:
        name = unique_name(self._prefix)
        # With few tasks for each thread, some threads would wait for the last of them.
        reads_ahead = self.plan.reads_ahead and len(which) >= 4 * FAN_IN * threads
        parts: Any = map(tuple, tree.in_groups(which)) if reads_ahead else which
        keys: dict[Any, Hashable] = {part: (name, place) for place, part in enumerate(parts)}
        graph, leaves = self._graph(job, keys, *inputs), list(keys.values())
        # Where results need not travel, the last sum is cheaper here than in a task.
        n_tops = FAN_IN if self.scheduler.shares_memory else 1
        work = self._work(graph, tree.add_up(graph, leaves, self.progress.title, n_tops))
        return work._replace(counted=leaves, blocks_each=len(which) / len(leaves))

    def _work(self, graph: Graph, keys: list[Hashable]) -> Work:
        poll = self.journal.clock.check
        return Work(graph, keys, keys, self.progress, self.plan.max_tasks, self.stage, poll)

    def _weigh(self) -> None:
        self.progress.begin("weights", len(self))
        total, count = self.reduce_weights(_weigh)
        if not count:
            raise NothingToFit("Every sample_weight is zero; at least one must be above zero.")
        self.total_weight, self.n_weighted = float(total), int(count)

    def _keep(self) -> None:
        def kept(reads: Reads) -> Reads:
            name = unique_name(f"{self.progress.title}-read")
            order = self.turns or range(len(self))
            graph: Graph = {
                (name, i): Task((name, i), standard, reads.nodes[i], None) for i in order
            }
            self.progress.begin("reading", len(self), self.n_rows)
            work = self._work(_with_upstream(graph, reads), list(graph))._replace(stage="read")
            nodes = dict(zip(order, self.scheduler.keep(work, bool(self.turns)), strict=True))
            return Reads([nodes[index] for index in range(len(self))], {})

        self._rows, self._to_keep = kept(self._rows), False
        if self._weight_source:
            self._weights = kept(self._weights)


def _reads(source: Source, plan: Plan) -> Reads:
    reads = source.reads(plan.edges)
    return reads._replace(graph=unguarded(reads.graph)) if source.watches else reads


def _with_upstream(graph: Graph, *inputs: Reads) -> Graph:
    upstream = {key: node for reads in inputs for key, node in reads.graph.items()}
    return cull(upstream | graph, list(graph))[0] if upstream else graph


def _each(functions: Sequence[Callable[[Block], Any]], block: Block) -> Several:
    return Several(tuple(function(block) for function in functions))


def _alone(job: Callable[..., Summary], *arguments: Any) -> tuple[Summary]:
    return (job(*arguments),)


def _listed(start: int, weights: np.ndarray) -> tuple[np.ndarray]:
    return (standard(weights, float),)


def _weigh(start: int, weights: np.ndarray) -> np.ndarray:
    check_weights(weights, start)
    return np.array([weights.sum(dtype=float), np.count_nonzero(weights)])
