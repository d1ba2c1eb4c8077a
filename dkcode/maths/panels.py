"""Products of large matrices, shared among threads by panels of rows.

Sums round by how they are cut, so the cuts follow the shapes and never the threads.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from math import isqrt
from operator import iadd

import numpy as np

from dkcode import threads, tuning
from dkcode.backends.cpu.symmetric import symmetric_share

#: A matrix as runs of its columns. Joining them would copy the largest arrays of a fit.
Runs = Sequence[np.ndarray]


def times(runs: Runs, matrix: np.ndarray, onto: np.ndarray | None = None) -> np.ndarray:
    """Return runs · matrix, plus `onto` if that is given."""
    result = np.empty((len(runs[0]), matrix.shape[1]))
    parts = [np.ascontiguousarray(matrix[columns]) for columns in _columns_of(runs)]

    def fill(rows: slice) -> None:
        own = np.matmul(runs[0][rows], parts[0], out=result[rows])
        for run, part in zip(runs[1:], parts[1:], strict=True):
            own += run[rows] @ part
        if onto is not None:
            own += onto[rows]

    threads.each(fill, panels(len(result), matrix.size))
    return result


def inner(lefts: Runs, rights: Runs) -> np.ndarray:
    """Return leftsᵀ · rights."""
    of_lefts, of_rights = _columns_of(lefts), _columns_of(rights)
    shape = of_lefts[-1].stop, of_rights[-1].stop

    def share(rows: slice) -> np.ndarray:
        result = np.empty(shape)
        for left, down in zip(lefts, of_lefts, strict=True):
            for right, across in zip(rights, of_rights, strict=True):
                np.matmul(left[rows].T, right[rows], out=result[down, across])
        return result

    n_rows = len(lefts[0])
    # The shares are held until all are done, and together must not outgrow the factors.
    cuts = panels(n_rows, shape[0] * shape[1], most=n_rows // max(min(shape), 1))
    return reduce(iadd, threads.each(share, cuts))


def times_symmetric(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return vectors · matrix, for `N_VECTORS` vectors, from the matrix's lower triangle."""
    size = len(matrix)
    count = len(panels(size, 2 * vectors.size))  # its reads double its time
    edges = [isqrt(size**2 * i // count) for i in range(count + 1)]  # of equal areas
    shares = threads.each(lambda ends: symmetric_share(matrix, vectors, *ends), [*pairwise(edges)])
    return reduce(iadd, shares)


def panels(n_rows: int, row_work: int, most: int = tuning.MOST_PANELS) -> list[slice]:
    """A power of two of them, which keeps the usual numbers of threads evenly busy."""
    count = max(min(n_rows * row_work // tuning.PANEL_WORK, most, tuning.MOST_PANELS), 1)
    return threads.even_slices(n_rows, 2 ** (count.bit_length() - 1))


def _columns_of(runs: Runs) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *accumulate(run.shape[1] for run in runs)])]
