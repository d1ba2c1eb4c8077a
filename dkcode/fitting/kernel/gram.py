"""Each row's sums of Gram entries by cluster, kept on the workers in bands of rows."""

from abc import ABC, abstractmethod
from copy import copy
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from dkcode import tuning
from dkcode.fitting.kernel.landmarks import stored_diagonal
from dkcode.maths.kernels import Kernel, membership, mutual_sums, sums_at
from dkcode.matrices import Block, slices
from dkcode.runtime import Blocks, Kept, OnWorkers, Run, same


class Gram(ABC):
    """Sums are a list with one kept array of shape (K, rows) for each band."""

    #: What stands for each row as a landmark, and its k(x, x).
    points: np.ndarray
    diagonal: np.ndarray
    #: Set by `for_clusters`.
    n_clusters: int

    def __init__(self, blocks: Blocks, kernel: Kernel, run: Run) -> None:
        self.blocks, self.kernel, self._run = blocks, kernel, run
        self.workers, self.weights = OnWorkers(blocks.executor, run), blocks.all_weights(run)
        self.bands = [slice(*ends) for ends in pairwise(blocks.plan.edges)]

    @abstractmethod
    def sweep(self, labels: np.ndarray, run: Run) -> list[Kept]:
        """Return the sums for these labels. `run` may checkpoint a part of them."""

    def gather(self, sums: list[Kept]) -> list[np.ndarray]:
        return self.workers.fetch("save", same, zip(sums))

    def update(self, sums: list[Kept], before: np.ndarray, after: np.ndarray) -> list[Kept]:
        """Return the sums after some labels have changed."""
        return self.sweep(after, self._run.aside())

    def for_clusters(self, n_clusters: int) -> Self:
        """The same rows, without reading them again."""
        other = copy(self)
        other.n_clusters = n_clusters
        return other

    def members(self, labels: np.ndarray, which: slice | np.ndarray = slice(None)) -> csr_array:
        return membership(labels[which], self.weights[which], self.n_clusters)


class ComputedGram(Gram):
    def __init__(self, blocks: Blocks, kernel: Kernel, run: Run) -> None:
        super().__init__(blocks.recut(tuning.n_bands(blocks.n_rows), run), kernel, run)
        self._rows = self.blocks.keep(attrgetter("rows"), run)
        calls = [(rows, 0) for rows in self._rows]
        self.diagonal = np.concatenate(self.workers.fetch("diagonal", kernel.diagonal, calls))
        self.points = np.concatenate(self.workers.fetch("rows", np.asarray, zip(self._rows)))

    def sweep(self, labels: np.ndarray, run: Run) -> list[Kept]:
        """Pair each band with the next, then with the one after, and so on halfway round."""
        members = (self.members(labels, band) for band in self.bands)
        sides = list(zip(self._rows, members, strict=True))
        count, progress, between = len(sides), run.progress, partial(mutual_sums, self.kernel)
        progress.begin("Gram sums", count // 2 + 1)
        saved, observe = run.resume_from_workers(lambda gap: (gap, self.gather(sums)))
        if saved:
            done, sums = saved[0], self.workers.put("sums", saved[1])
        else:
            done, sums = 0, self.workers.keep("gram", partial(_within, self.kernel), sides)
        progress.advance(done + 1)
        for gap in range(done + 1, count // 2 + 1):
            firsts = range(gap if 2 * gap == count else count)
            calls = [(*sides[i], *sides[(i + gap) % count]) for i in firsts]
            pairs = dict(enumerate(self.workers.keep("gram", between, calls)))
            parts = [(sums[i], pairs.get(i), pairs.get((i - gap) % count)) for i in range(count)]
            sums = self.workers.keep("add", _add_sides, parts)
            self.workers.fetch("wait", len, zip(sums))  # so that results do not pile up
            observe(gap)
            progress.advance()
        return sums

    def update(self, sums: list[Kept], before: np.ndarray, after: np.ndarray) -> list[Kept]:
        moved = np.flatnonzero((before != after) & (self.weights > 0))
        if 2 * len(moved) > len(after):
            return self.sweep(after, self._run.aside())
        size = max(tuning.PARCEL_BYTES // (self.points[0].nbytes + 32), 1)
        for some in (moved[part] for part in slices(len(moved), size)):
            change = self.members(after, some) - self.members(before, some)
            add = partial(_add_change, self.kernel, self.points[some], change)
            sums = self.workers.keep("moved", add, zip(self._rows, sums, strict=True))
        return sums


class StoredGram(Gram):
    """Moved rows lie in every chunk, so each change of the labels takes a pass."""

    def __init__(self, blocks: Blocks, kernel: Kernel, run: Run) -> None:
        super().__init__(blocks, kernel, run)
        self.points = np.arange(blocks.n_rows)
        self.diagonal = stored_diagonal(kernel, blocks, run)

    def sweep(self, labels: np.ndarray, run: Run) -> list[Kept]:
        return self.blocks.keep(partial(_stored_sums, self.members(labels)), self._run)


def _stored_sums(members: csr_array, block: Block) -> np.ndarray:
    return members.T @ block.rows.T


def _within(kernel: Kernel, rows: np.ndarray, members: csr_array) -> np.ndarray:
    return np.add(*mutual_sums(kernel, rows, members))


def _add_sides(sums: np.ndarray, as_first: tuple | None, as_second: tuple | None) -> np.ndarray:
    return sums + (as_first[0] if as_first else 0) + (as_second[1] if as_second else 0)


def _add_change(
    kernel: Kernel, moved: np.ndarray, change: csr_array, rows: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    return sums + sums_at(kernel, moved, change, rows)
