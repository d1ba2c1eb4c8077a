"""Each row's sums of Gram entries by cluster, kept on the workers in bands of rows."""

from abc import ABC, abstractmethod
from copy import copy
from functools import partial
from itertools import pairwise
from math import ceil, sqrt
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from dkcode.fitting.kernel.landmarks import diagonal_of
from dkcode.maths.kernels.functions import Kernel
from dkcode.maths.kernels.gram_sums import membership, mutual_sums, sums_at
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.journal import Journal
from dkcode.runtime.shelf import Kept, same

_MOST_BANDS = 64
# Moved rows are sent in parcels under the size at which dask warns of a large graph.
_PARCEL_BYTES = 2**23


def count_bands(n_rows: int) -> int:
    """A sweep has about the square of this many tasks, so they grow only with the rows."""
    return 1 if n_rows < 2000 else min(2 * ceil(sqrt(n_rows) / 60), _MOST_BANDS)


class Gram(ABC):
    """Sums are a list with one kept array of shape (K, rows) for each band."""

    #: What stands for each row as a landmark, and its k(x, x).
    points: np.ndarray
    diagonal: np.ndarray

    def __init__(self, blocks: Blocks, kernel: Kernel, n_clusters: int) -> None:
        self.blocks, self.kernel, self.n_clusters = blocks, kernel, n_clusters
        self.shelf, self.weights = blocks.shelf(), blocks.all_weights()
        self.bands = [slice(*ends) for ends in pairwise(blocks.plan.edges)]

    @abstractmethod
    def sweep(self, labels: np.ndarray, journal: Journal | None = None) -> list[Kept]:
        """Return the sums for these labels."""

    def gather(self, sums: list[Kept]) -> list[np.ndarray]:
        return self.shelf.fetch("save", same, zip(sums))

    def update(self, sums: list[Kept], before: np.ndarray, after: np.ndarray) -> list[Kept]:
        """Return the sums after some labels have changed."""
        return self.sweep(after)

    def for_clusters(self, n_clusters: int) -> Self:
        """The same rows, without reading them again."""
        other = copy(self)
        other.n_clusters = n_clusters
        return other

    def members(self, labels: np.ndarray, which: slice | np.ndarray = slice(None)) -> csr_array:
        return membership(labels[which], self.weights[which], self.n_clusters)


class ComputedGram(Gram):
    def __init__(self, blocks: Blocks, kernel: Kernel, n_clusters: int) -> None:
        super().__init__(blocks.recut(count_bands(blocks.n_rows)), kernel, n_clusters)
        self._rows = self.blocks.keep(_rows_of)
        calls = [(rows, 0) for rows in self._rows]
        self.diagonal = np.concatenate(self.shelf.fetch("diagonal", kernel.diagonal, calls))
        self.points = np.concatenate(self.shelf.fetch("rows", np.asarray, zip(self._rows)))

    def sweep(self, labels: np.ndarray, journal: Journal | None = None) -> list[Kept]:
        """Pair each band with the next, then with the one after, and so on halfway round."""
        sides = [(rows, self.members(labels, band)) for rows, band in self._banded()]
        count, progress = len(sides), self.blocks.progress
        progress.begin("Gram sums", count // 2 + 1)
        saved, observe = (journal or Journal()).resume_gathered(
            "sweep", lambda gap: (gap, self.gather(sums))
        )
        if saved:
            done, sums = saved[0], self.shelf.put("sums", saved[1])
        else:
            done, sums = 0, self.shelf.keep("gram", partial(_within, self.kernel), sides)
        progress.advance(done + 1)
        for gap in range(done + 1, count // 2 + 1):
            firsts = range(gap if 2 * gap == count else count)
            calls = [(*sides[i], *sides[(i + gap) % count]) for i in firsts]
            pairs = dict(
                enumerate(self.shelf.keep("gram", partial(mutual_sums, self.kernel), calls))
            )
            parts = [(sums[i], pairs.get(i), pairs.get((i - gap) % count)) for i in range(count)]
            sums = self.shelf.keep("add", _add_sides, parts)
            self.shelf.fetch("wait", len, zip(sums))  # so that results do not pile up
            observe(gap)
            progress.advance()
        return sums

    def update(self, sums: list[Kept], before: np.ndarray, after: np.ndarray) -> list[Kept]:
        moved = np.flatnonzero((before != after) & (self.weights > 0))
        if 2 * len(moved) > len(after):
            return self.sweep(after)
        size = max(_PARCEL_BYTES // (self.points[0].nbytes + 32), 1)
        for first in range(0, len(moved), size):
            some = moved[first : first + size]
            change = self.members(after, some) - self.members(before, some)
            add = partial(_add_change, self.kernel, self.points[some], change)
            sums = self.shelf.keep("moved", add, zip(self._rows, sums, strict=True))
        return sums

    def _banded(self) -> zip:
        return zip(self._rows, self.bands, strict=True)


class StoredGram(Gram):
    """Moved rows lie in every chunk, so each change of the labels takes a pass."""

    def __init__(self, blocks: Blocks, kernel: Kernel, n_clusters: int) -> None:
        super().__init__(blocks, kernel, n_clusters)
        self.points = np.arange(blocks.n_rows)
        self.diagonal = np.concatenate(blocks.reduce(partial(diagonal_of, kernel)))

    def sweep(self, labels: np.ndarray, journal: Journal | None = None) -> list[Kept]:
        return self.blocks.keep(partial(_stored_sums, self.members(labels)))


def _rows_of(block: Block) -> np.ndarray:
    return block.rows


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
