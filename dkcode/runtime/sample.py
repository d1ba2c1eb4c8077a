"""A shuffled sample of the rows, held by this process or by one of a cluster's workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from dask.sizeof import sizeof

from dkcode import tuning
from dkcode.io.sources import in_memory
from dkcode.matrices import Block, Rows, between, entries_a_row
from dkcode.runtime import visits
from dkcode.runtime.blocks import Blocks, OnWorkers
from dkcode.runtime.executor import Kept
from dkcode.runtime.plan import Plan, even_edges
from dkcode.runtime.run import Observer, Run, ignore

RowsOfRows = Callable[[np.ndarray], np.ndarray]


class Weighted(NamedTuple):
    """Rows, with positive weights that undo their chances of being drawn."""

    rows: Rows
    weights: np.ndarray

    def thinned(self, n_rows: int) -> Self:
        """Keep about `n_rows`, heavy rows more often. The rows must be in random order."""
        rows, weights, count = self.rows, self.weights, len(self.weights)
        if n_rows >= count or not np.ptp(weights):
            return type(self)(between(rows, slice(n_rows)), weights[:n_rows])
        chances = np.minimum(n_rows / 2 * (1 / count + weights / weights.sum()), 1)
        kept = np.arange(count) < chances * count  # a row's place is already random
        return type(self)(rows[kept], weights[kept] / chances[kept])


class Origin(NamedTuple):
    """What work on a sample knows of all the rows, and of their plan."""

    width: int
    row_entries: int
    n_weighted: int
    max_tasks: int

    @classmethod
    def of(cls, blocks: Blocks) -> Self:
        rows = blocks.source
        return cls(rows.shape[1], rows.row_entries, blocks.n_weighted, blocks.plan.max_tasks)


class Drawn(ABC):
    """A sample, wherever it lies. It is whole if it has every row that has weight."""

    shape: tuple[int, int]
    is_whole: bool

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def visit[Result](
        self,
        stage: Callable[[Sample, Run, Observer], Result],
        run: Run,
        observe: Observer = ignore,
    ) -> Result:
        """Run a stage where the rows are. It, its states and its result must be portable."""

    @abstractmethod
    def mapped(self, function: RowsOfRows, width: int, run: Run) -> Drawn:
        """Apply a function of dense rows."""

    def fetched(self, n_rows: int, run: Run) -> Weighted:
        """About this many of its rows, in this process."""
        return self.visit(partial(_thinned, n_rows), run)


@dataclass(frozen=True, eq=False)
class Sample(Drawn):
    """Rows in random order, in this process."""

    held: Weighted
    origin: Origin
    is_whole: bool
    #: The sizes to which it was thinned, which tell it from other parts of the same sample.
    lineage: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.held.rows.shape

    @property
    def entries(self) -> int:
        return entries_a_row(self.held.rows)

    @cached_property
    def total_weight(self) -> float:
        return float(self.held.weights.sum())

    def __sizeof__(self) -> int:
        return sizeof(tuple(self.held))

    def visit[Result](
        self, stage: Callable[..., Result], run: Run, observe: Observer = ignore
    ) -> Result:
        return stage(self, run, observe)

    def thinned(self, n_rows: int) -> Self:
        if n_rows >= len(self):
            return self
        return replace(self, held=self.held.thinned(n_rows), lineage=(*self.lineage, n_rows))

    def mapped(self, function: RowsOfRows, width: int, run: Run) -> Self:
        rows = np.empty((len(self), width), self.held.rows.dtype)

        def fill(block: Block) -> int:
            rows[block.start : block.start + len(block.rows)] = function(block.rows)
            return 0

        self.blocks(rows.size // tuning.FEATURE_BLOCK_NUMBERS, run).reduce(fill, run)
        return replace(self, held=Weighted(rows, self.held.weights))

    def blocks(self, n_blocks: int, run: Run) -> Blocks:
        """Cut it evenly."""
        plan = Plan(even_edges(len(self), n_blocks), 0, keep=False, max_tasks=self.origin.max_tasks)
        rows, weights = map(in_memory, self.held)
        blocks = Blocks.cut(rows, weights, plan, run.executor.here())
        return replace(blocks, total_weight=self.total_weight, is_sample=True)

    def for_steps(self, n_batches: int, n_groups: int, row_work: int, run: Run) -> Blocks:
        """Block i is in group i mod `n_groups`. Each step must read one of each group, in order."""
        blocks = self.blocks(n_batches * n_groups, run)
        cut: Hashable = self.lineage, n_batches, n_groups
        work, n_groups = len(self) * row_work // n_batches, min(n_groups, len(blocks))
        executor = run.executor.for_steps(cut, blocks.arguments(), n_groups, work)
        return replace(blocks, executor=executor.limited(self.origin.max_tasks))


@dataclass(frozen=True, eq=False)
class SampleOnWorker(Drawn):
    """The same rows in the same order, so a fit gives the same bits."""

    #: A `Sample`. If its worker dies, dask draws it again.
    kept: Kept
    shape: tuple[int, int]
    is_whole: bool

    def visit[Result](
        self, stage: Callable[..., Result], run: Run, observe: Observer = ignore
    ) -> Result:
        return visits.visit(self.kept, stage, run, observe)

    def mapped(self, function: RowsOfRows, width: int, run: Run) -> Self:
        call = partial(visits.with_own_threads, partial(_mapped, function, width))
        (kept,) = OnWorkers(run.executor, run).keep(run.name, call, [(self.kept,)])
        return replace(self, kept=kept, shape=(len(self), width))


def _thinned(n_rows: int, sample: Sample, *_: Any) -> Weighted:
    return sample.thinned(n_rows).held


def _mapped(function: RowsOfRows, width: int, run: Run, sample: Sample) -> Sample:
    return sample.mapped(function, width, run)
