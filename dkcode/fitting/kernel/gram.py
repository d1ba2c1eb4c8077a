"""Each row's sums of Gram entries by cluster, kept on the workers in bands of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import attrgetter, getitem
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from dkcode import tuning
from dkcode.fitting.kernel.landmarks import stored_diagonal
from dkcode.maths.kernels import Kernel, membership, mutual_sums, sums_at
from dkcode.matrices import Block, slices
from dkcode.runtime import Blocks, Kept, OnWorkers, Run, pairs, same, usable, visits


@dataclass(frozen=True)
class Gram(ABC):
    """Sums are a list with one kept array of shape (K, rows) for each band."""

    kernel: Kernel
    workers: OnWorkers
    bands: list[slice]
    #: What stands for each row as a landmark, its weight, and its k(x, x).
    points: np.ndarray
    weights: np.ndarray
    diagonal: np.ndarray
    #: The last two, kept for each band.
    sizes: Sequence[Kept]
    n_clusters: int

    @classmethod
    def _of(
        cls, blocks: Blocks, kernel: Kernel, run: Run, points: Any, diagonal: Any, *more: Any
    ) -> Self:
        workers, weights = OnWorkers(blocks.executor, run), blocks.all_weights(run)
        bands = [slice(*ends) for ends in pairwise(blocks.plan.edges)]
        sizes = workers.keep("weights", _pair, [(weights[band], diagonal[band]) for band in bands])
        return cls(kernel, workers, bands, points, weights, diagonal, sizes, 0, *more)

    @abstractmethod
    def sweep(self, labels: np.ndarray, run: Run) -> list[Kept]:
        """Return the sums for these labels. `run` may checkpoint a part of them."""

    def gather(self, sums: list[Kept]) -> list[np.ndarray]:
        return self.workers_for(0).fetch("save", same, zip(sums))

    def update(self, sums: list[Kept], before: np.ndarray, after: np.ndarray) -> list[Kept]:
        """Return the sums after some labels have changed."""
        return self.sweep(after, self.workers.run.aside())

    def workers_for(self, n_sums: int, n_entries: int = 0) -> OnWorkers:
        """For work on this many sums and Gram entries a row. It wakes no thread in vain."""
        most = max(tuning.threads_worth_waking(self._work(n_sums, n_entries)), 1)
        return OnWorkers(self.workers.executor.limited(most), self.workers.run)

    def members(self, labels: np.ndarray, which: slice = slice(None)) -> csr_array:
        return membership(labels[which], self.weights[which], self.n_clusters)

    def _work(self, n_sums: int, n_entries: int) -> int:
        entry_work = self.kernel.entry_work(self.points[0].size)
        return len(self.points) * (n_sums * tuning.SUM_WORK + n_entries * entry_work)


@dataclass(frozen=True)
class ComputedGram(Gram):
    rows: Sequence[Kept]
    #: The most moved rows that one task takes, and the threads that a task's tiles have room for.
    parcel_rows: int
    task_threads: int
    #: The memory that the plan leaves free on each worker of a cluster; 0 without one.
    spare_bytes: int

    @classmethod
    def of(cls, blocks: Blocks, kernel: Kernel, run: Run) -> Self:
        blocks = blocks.recut(tuning.n_bands(blocks.n_rows), run)
        rows = blocks.keep(attrgetter("rows"), run)
        read = partial(_with_diagonal, kernel)
        found = OnWorkers(blocks.executor, run).fetch("rows", read, zip(rows))
        points, diagonal = map(np.concatenate, zip(*found, strict=True))
        parcel_rows = max(tuning.PARCEL_BYTES // (points[0].nbytes + 32), 1)
        task_threads, spare = max(blocks.plan.max_tasks // len(rows), 1), 0
        if not blocks.executor.shares_memory:
            limit, _ = min(blocks.executor.budget().workers)
            spare = max(usable(limit) - usable(blocks.plan.least_limit), 0)
        own = rows, parcel_rows, task_threads, spare
        return cls._of(blocks, kernel, run, points, diagonal, *own)

    def sweep(self, labels: np.ndarray, run: Run) -> list[Kept]:
        members = (self.members(labels, band) for band in self.bands)
        add = partial(self._with_pairs, list(zip(self.rows, members, strict=True)))
        rounds, put = pairs.by_gap(len(self.bands)), partial(self.workers.put, "sums")
        return pairs.sweep(rounds, self._gaps_at_once(), add, [], run, self.gather, put)

    def update(self, sums: list[Kept], before: np.ndarray, after: np.ndarray) -> list[Kept]:
        moved = np.flatnonzero(before != after)
        moved = moved[self.weights[moved] > 0]
        if 2 * len(moved) > len(after):
            return super().update(sums, before, after)
        for some in (moved[part] for part in slices(len(moved), self.parcel_rows)):
            labels, weights = np.array([after[some], before[some]]).T, self.weights[some, None]
            change = membership(labels, weights * [1, -1], self.n_clusters)
            worth = tuning.threads_worth_waking(self._step_work(len(some))) // len(sums)
            n_threads = max(min(worth, self.task_threads), 1)
            add = partial(sums_at, self.kernel, self.points[some], change, n_threads=n_threads)
            workers = self.workers_for(2 * self.n_clusters, tuning.PACKING_ENTRIES + len(some))
            sums = workers.keep("moved", add, zip(self.rows, sums, strict=True))
        return sums

    def suits_one_worker(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Whether a worker has room for every band, and would end this step before the cluster."""
        if self.spare_bytes < 2 * self.points.nbytes + len(after) * (32 * self.n_clusters + 100):
            return False
        return self._step_work(int(np.count_nonzero(before != after))) <= tuning.SHORT_STEP_WORK

    def on_one_worker(self, work: Callable[..., Any], sums: list[Kept]) -> tuple[Any, list[Kept]]:
        """Run `work(gram, sums)` as one task. It returns a result, and sums that stay there."""
        absent: Any = dict.fromkeys(["workers", "points", "weights", "diagonal", "sizes", "rows"])
        task = partial(visits.with_own_threads, partial(_gathered, replace(self, **absent), work))
        (kept,) = self.workers.keep("steps", task, [(*self.rows, *self.sizes, *sums)])
        sums = self.workers.keep("moved", getitem, [(kept, 1 + i) for i in range(len(sums))])
        return self.workers.fetch("labels", getitem, [(kept, 0)])[0], sums

    def _step_work(self, n_moved: int) -> int:
        return self._work(2 * self.n_clusters, tuning.PACKING_ENTRIES + n_moved)

    def _gaps_at_once(self) -> int:
        """The sums are added in the same order, however many these are."""
        n_rows, n_threads = len(self.points), self.workers.executor.n_threads()
        by_work = (
            n_threads * tuning.SWEEP_WORK_A_WAIT // self._work(0, -(-n_rows // len(self.bands)))
        )
        return max(min(by_work, self.spare_bytes // (16 * self.n_clusters * n_rows)), 1)

    def _with_pairs(self, sides: list, sums: list[Kept], which: list[pairs.Pair]) -> list[Kept]:
        between = partial(mutual_sums, self.kernel, n_threads=self.task_threads)
        if sums:  # so that results do not pile up
            self.workers_for(0).fetch("wait", len, zip(sums))
        else:  # the first round pairs each band with itself
            sums = self.workers.keep("gram", partial(_within, between), sides)
        if not (which := [(i, j) for i, j in which if i != j]):
            return sums
        found = self.workers.keep("gram", between, [(*sides[i], *sides[j]) for i, j in which])
        calls = [[own] for own in sums]
        for pair, result in zip(which, found, strict=True):
            for side, band in enumerate(pair):
                calls[band] += [result, side]
        return self.workers_for(4 * self.n_clusters).keep("add", _add_sides, calls)


@dataclass(frozen=True)
class StoredGram(Gram):
    """Moved rows lie in every chunk, so each change of the labels takes a pass."""

    blocks: Blocks

    @classmethod
    def of(cls, blocks: Blocks, kernel: Kernel, run: Run) -> Self:
        diagonal = stored_diagonal(kernel, blocks, run)
        return cls._of(blocks, kernel, run, np.arange(blocks.n_rows), diagonal, blocks)

    def sweep(self, labels: np.ndarray, run: Run) -> list[Kept]:
        return self.blocks.keep(partial(_stored_sums, self.members(labels)), self.workers.run)


def _stored_sums(members: csr_array, block: Block) -> np.ndarray:
    return members.T @ block.rows.T


def _pair(weights: np.ndarray, diagonal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return weights, diagonal


def _with_diagonal(kernel: Kernel, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows, kernel.diagonal(rows, 0)


def _within(between: Callable[..., Any], rows: np.ndarray, members: csr_array) -> np.ndarray:
    return np.add(*between(rows, members))


def _add_sides(sums: np.ndarray, *more: Any) -> np.ndarray:
    """Each pair's result is followed by which of its sides this band is."""
    sums = sums.copy()
    for result, side in zip(more[::2], more[1::2], strict=True):
        sums += result[side]
    return sums


def _gathered(gram: ComputedGram, work: Callable[..., Any], run: Run, *kept: Any) -> tuple:
    rows, sizes, sums = (list(kept[part]) for part in slices(len(kept), len(gram.bands)))
    weights, diagonal = map(np.concatenate, zip(*sizes, strict=True))
    gram = replace(gram, workers=OnWorkers(run.executor, run), rows=rows, sizes=sizes)
    gram = replace(gram, points=np.concatenate(rows), weights=weights, diagonal=diagonal)
    result, sums = work(gram, sums)
    return result, *gram.gather(sums)
