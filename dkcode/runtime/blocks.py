"""Rows as blocks, and passes over them: one task reads each block and works on it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import dask.array as da
import numpy as np
from dask.task_spec import DataNode

from dkcode import threads, tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.io.checks import NothingToFit, check_weights
from dkcode.io.sources import Reads, Source
from dkcode.io.sources.from_dask import has_shuffle
from dkcode.io.watch import Watch, unguarded
from dkcode.matrices import Block, Rows, stack, standard
from dkcode.runtime import tree
from dkcode.runtime.cluster import ClusterExecutor, active_executor
from dkcode.runtime.executor import Executor, Kept
from dkcode.runtime.graphs import Calls, Monitor, lazy_array
from dkcode.runtime.plan import Demand, Plan, even_edges, is_short, make_plan
from dkcode.runtime.run import Run
from dkcode.runtime.tasks import BlockJob, as_tuple

#: Anything that adds with +. Tuples join, so a 1-tuple for each block lists them in order.
Prepare = Callable[[Block], Block] | None
type OfBlock[Summary] = Callable[[Block], Summary]
#: The numbers of some blocks, or None for all.
Which = Sequence[int] | None


@dataclass(frozen=True)
class Blocks:
    """Rows and their weights, cut by a plan, with the executor that can reach them."""

    source: Source
    weights: Source | None
    plan: Plan
    executor: Executor
    #: Applied to every block that is read.
    prepare: Prepare
    #: Of the rows, and of their weights.
    reads: tuple[Reads, Reads]
    #: The sum of the weights, and how many rows have any.
    total_weight: float
    n_weighted: int
    #: A sample's rows were checked when they were drawn, and its rounds are not passes.
    is_sample: bool = False
    #: What the workers hold for `reads`.
    _kept: Sequence[Kept] = ()
    _checked: set[int] = field(default_factory=set, init=False)

    @classmethod
    def cut(
        cls, rows: Source, weights: Source | None, plan: Plan, on: Executor, prepare: Prepare = None
    ) -> Self:
        """Reads nothing. Such blocks can be mapped at once; for passes, call `opened`."""
        reads = _reads(rows, plan), _reads(weights, plan)
        n_rows, executor = rows.shape[0], on.limited(plan.max_tasks)
        return cls(rows, weights, plan, executor, prepare, reads, float(n_rows), n_rows)

    @classmethod
    def planned(
        cls, rows: Source, weights: Source | None, demand: Demand, run: Run, prepare: Prepare = None
    ) -> Self:
        plan = make_plan(rows, weights, demand, run.executor.budget())
        return cls.cut(rows, weights, plan, run.executor, prepare)

    def opened(self, run: Run) -> Self:
        """Add up the weights, and keep the blocks in memory if the plan says so."""
        blocks = self
        if self.weights:
            run.progress.begin("weights", len(self))
            total, count = self.reduce_weights(_weigh, run)
            if not count:
                raise NothingToFit("Every sample_weight is zero; at least one must be above zero.")
            blocks = replace(self, total_weight=float(total), n_weighted=int(count))
        if not (self.plan.keep or has_shuffle(self.reads[0].graph)):
            return blocks
        run.progress.begin("reading", len(self), self.n_rows)
        rows, kept = self._persisted(self.reads[0], run)
        weights, also = self._persisted(self.reads[1], run) if self.weights else (self.reads[1], [])
        return replace(blocks, reads=(rows, weights), _kept=kept + also)

    def recut(self, n_blocks: int, run: Run) -> Blocks:
        """The same rows in even blocks. The job's demand must allow for their size."""
        plan = replace(self.plan, edges=even_edges(self.n_rows, n_blocks))
        return self.cut(self.source, self.weights, plan, self.executor, self.prepare).opened(run)

    def __len__(self) -> int:
        return self.plan.n_blocks

    @property
    def n_rows(self) -> int:
        return self.source.shape[0]

    @property
    def watches(self) -> tuple[Watch, ...]:
        return (*self.source.watches, *(self.weights.watches if self.weights else ()))

    def passes(self, run: Run) -> int:
        """The run's reads of the data so far, rounded up."""
        return self.source.passes_spent + -(-run.journal.rows_read // self.n_rows)

    def rows_in(self, which: Iterable[int]) -> int:
        return sum(self.plan.edges[index + 1] - self.plan.edges[index] for index in which)

    def spread(self, share: float) -> Sequence[int]:
        """List about that share of the blocks, at least one, evenly spaced."""
        count = min(max(round(share * len(self)), 1), len(self))
        return [(2 * place + 1) * len(self) // (2 * count) for place in range(count)]

    def reduce[Summary](
        self, summarise: OfBlock[Summary], run: Run, which: Which = None
    ) -> Summary:
        """Add up the summaries of all blocks, or of those listed, always in the same order."""
        which = self._begin(run, which)
        job = self._job(summarise, checks=not (self.is_sample or self._checked.issuperset(which)))
        summary = self._add_up(job, self.reads, which, run.aside() if self.is_sample else run)
        self._checked.update(which)
        for watch in self.watches:
            watch.check_if_due()
        return summary

    def reduce_each(self, functions: Sequence[OfBlock], run: Run, which: Which = None) -> tuple:
        """Do several reductions from the same reads."""
        return self.reduce(partial(_each, functions), run, which).summaries

    def reduce_weights[Summary](
        self, summarise: Callable[[int, np.ndarray], Summary], run: Run
    ) -> Summary:
        """Add up a function of each block's first row number and weights. No row is read."""
        return self._add_up(summarise, self.reads[1:], range(len(self)), run.aside())

    def all_weights(self, run: Run) -> np.ndarray:
        if not self.weights:
            return np.ones(self.n_rows)
        return np.concatenate(self.reduce_weights(_listed, run))

    def map(self, function: Callable[[Block], Rows], run: Run, meta: Rows) -> da.Array | Rows:
        """Give a result for each row; lazily, unless they are in memory. `meta` is one for none."""
        if self.source.lazy:
            return self.lazily(function, run.progress.title.replace(".", "-"), meta)
        job = partial(as_tuple, self._job(function, checks=True, is_map=True))
        return stack(self._add_up(job, self.reads, self._begin(run, None), run))

    def lazily(self, function: OfBlock, name: str, meta: Rows, sizes: Sequence = ()) -> da.Array:
        """`sizes` says how many rows `function` gives for each block, if not as many as it has."""
        job = self._job(function, checks=True, is_map=True)
        calls = self._calls(job, self.reads, range(len(self)))
        sizes = sizes or np.diff(self.plan.edges).tolist()
        return lazy_array(calls, name, sizes, meta, self.watches, self.plan.max_tasks)

    def keep(self, function: OfBlock, run: Run) -> list[Kept]:
        """Apply `function` to each block, and leave the results where tasks run."""
        calls = self._counted_calls(function, run, None)
        return self.executor.keep(calls, run.monitor(), in_turn=not self._kept)

    def keep_sums(self, summarise: OfBlock, run: Run, which: Which) -> list[Kept]:
        """As `reduce`, but leave the sums in parts on a cluster's workers."""
        assert isinstance(self.executor, ClusterExecutor)
        calls = self._counted_calls(summarise, run, which)
        kept = self.executor.keep_sums(calls, self.plan, run.monitor())
        self._checked.update(range(len(self)) if which is None else which)
        return kept

    def _counted_calls(self, function: OfBlock, run: Run, which: Which) -> Calls:
        which = self._begin(run, which)
        job = self._job(function, checks=not self._checked.issuperset(which))
        run.journal.rows_read += self.rows_in(which)
        return self._calls(job, self.reads, which)

    def arguments(self) -> Sequence[Sequence[Any]]:
        """Of each block's job: its first row's number, and nodes for its rows and their weights."""
        return self._calls(None, self.reads, range(len(self))).arguments

    def _begin(self, run: Run, which: Which) -> Sequence[int]:
        run.clock.check()
        words = f"pass {run.journal.rows_read // self.n_rows + 1}"
        if run.name != "pass":
            words = run.name if self.is_sample else f"{words} ({run.name})"
        if words != run.progress.stage or (self.is_sample and run.progress.share == 1):
            run.progress.begin(words, len(self), self.n_rows)
        return range(len(self)) if which is None else which

    def _job(self, function: OfBlock, checks: bool, is_map: bool = False) -> BlockJob:
        return BlockJob.on(self.source, function, self.prepare, checks=checks, is_map=is_map)

    def _calls(self, job: Any, inputs: Sequence[Reads], which: Sequence[int]) -> Calls:
        arguments = [[self.plan.edges[i], *[reads.nodes[i] for reads in inputs]] for i in which]
        upstream = {key: node for reads in inputs for key, node in reads.graph.items()}
        return Calls(job, arguments, upstream)

    def _add_up(self, job: Any, inputs: Sequence[Reads], which: Sequence[int], run: Run) -> Any:
        """The sum so far is checkpointed after each stretch of blocks."""
        done, record = run.part("pass").resume(tree.PartialSum())
        run.progress.advance(min(done.n_blocks, len(which)))
        if left := which[done.n_blocks :]:
            calls = self._calls(job, inputs, left)._replace(first=done.n_blocks)
            with closing(self.executor.add_up(calls, self.plan, run.monitor())) as stretches:
                for stretch in stretches:
                    run.journal.rows_read += self.rows_in(which[done.n_blocks : stretch.n_blocks])
                    record(done := tree.joined(done, stretch))
        return done.total()

    def _persisted(self, reads: Reads, run: Run) -> tuple[Reads, list[Kept]]:
        calls = Calls(standard, [(node, None) for node in reads.nodes], reads.graph)
        nodes, kept = self.executor.keep_blocks(calls, self.plan, run.stage("read").monitor())
        return Reads(nodes, {}), kept


def mapped(
    function: OfBlock, rows: Source, demand: Demand, prepare: Prepare, meta: Rows, title: str
) -> da.Array | Rows:
    """As `Blocks.map`. A short job is done at once, as planning it would take longer."""
    if is_short(rows, demand):
        job = BlockJob.on(rows, function, prepare, checks=True, is_map=True)
        is_shared = rows.shape[0] * demand.row_work >= tuning.WORK_TO_SHARE
        with one_blas_thread(), threads.using(active_executor().own_threads if is_shared else 1):
            return job(0, rows.array, None)
    with Run(title) as run:
        return Blocks.planned(rows, None, demand, run, prepare).map(function, run, meta)


def _reads(source: Source | None, plan: Plan) -> Reads:
    if not source:
        return Reads([None] * plan.n_blocks, {})
    reads = source.reads(plan.edges)
    return reads._replace(graph=unguarded(reads.graph)) if source.watches else reads


def _each(functions: Sequence[OfBlock], block: Block) -> tree.Several:
    return tree.Several(tuple(function(block) for function in functions))


def _listed(start: int, weights: np.ndarray) -> tuple[np.ndarray]:
    return (standard(weights, float),)


def _weigh(start: int, weights: np.ndarray) -> np.ndarray:
    check_weights(weights, start)
    return np.array([weights.sum(dtype=float), np.count_nonzero(weights)])


class OnWorkers(NamedTuple):
    """Calls a function once for each tuple of arguments, which may be values that were kept."""

    executor: Executor
    run: Run

    def keep(self, stage: str, function: Any, calls: Iterable, in_turn: bool = False) -> list[Kept]:
        return self.executor.keep(Calls(function, list(calls)), self._monitor(stage), in_turn)

    def fetch(self, stage: str, function: Callable[..., Any], calls: Iterable[tuple]) -> list[Any]:
        return self.executor.fetch(Calls(function, list(calls)), self._monitor(stage))

    def put(self, stage: str, values: Iterable[Any]) -> list[Kept]:
        """Send values one by one, as dask warns of a large graph."""
        return [self.keep(stage, same, [(DataNode(None, value),)])[0] for value in values]

    def _monitor(self, stage: str) -> Monitor:
        return self.run.stage(stage).monitor(advances=False)


def same(value: Any) -> Any:
    return value
