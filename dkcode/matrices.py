"""Rows, and the few operations that are spelled differently for dense and for sparse ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

#: A C-contiguous NumPy array, or a CSR array with sorted columns and no repeated entry.
type Rows = Any


class Block(NamedTuple):
    """Consecutive rows, from row `start` on. Tasks share them, so none may write to them."""

    rows: Rows  # float32 or float64
    weights: np.ndarray  # float64
    start: int


def standard(rows: Any, dtype: Any) -> Rows:
    """Bring any matrix into the form of `Rows`, copying only if need be."""
    if type(rows) is np.ndarray and rows.dtype == dtype and rows.flags.carray:
        return rows  # as is usual, and found far sooner
    if not issparse(rows):
        return np.require(rows, dtype, ["C", "A"])
    rows = csr_array(rows, dtype=dtype)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def dense(rows: Rows) -> np.ndarray:
    return rows.toarray() if issparse(rows) else rows


def stack(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return vstack(parts, format="csr") if issparse(parts[0]) else np.concatenate(parts)


class _Room(np.ndarray):
    """An array that is filled from its start, so far up to `n_used` rows."""

    n_used = 0


def extended(rows: Rows, parts: Sequence[Rows]) -> Rows:
    """As `stack`, with room to spare, so that the next call seldom copies the first rows again."""
    if issparse(rows):
        return stack([rows, *parts])
    room, n_rows = rows.base, len(rows) + sum(map(len, parts))
    # Another holder of these rows may have put its own after them.
    if not (isinstance(room, _Room) and room.n_used == len(rows) and n_rows <= len(room)):
        room = _Room((n_rows + n_rows // 3, *rows.shape[1:]), rows.dtype)
        room[: len(rows)] = rows
    room.n_used = n_rows
    np.concatenate(parts, out=room[len(rows) : n_rows])
    return np.ndarray((n_rows, *rows.shape[1:]), rows.dtype, room)


def taken(rows: Rows, numbers: np.ndarray) -> Rows:
    return rows[numbers] if issparse(rows) else rows.take(numbers, axis=0)  # twice as fast


def between(rows: Rows, part: slice) -> Rows:
    """`rows[part]`. SciPy's own would look at every entry's column."""
    if not issparse(rows):
        return rows[part]
    start, stop, _ = part.indices(rows.shape[0])
    starts = rows.indptr[start : stop + 1]
    own = slice(starts[0], starts[-1])
    return csr_rows(rows.data[own], rows.indices[own], starts, rows.shape[1])


def csr_rows(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> csr_array:
    """Some rows of a CSR matrix, from slices of its three arrays."""
    return csr_array((values, columns, starts - starts[0]), shape=(len(starts) - 1, width))


def slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def entries(rows: Rows) -> np.ndarray:
    """The stored values, row after row."""
    return rows.data if issparse(rows) else rows.reshape(-1)


def entries_a_row(rows: Rows) -> int:
    return max(-(-rows.size // max(rows.shape[0], 1)), 1)


def place_of_entry(rows: Rows, index: int) -> tuple[int, int]:
    if issparse(rows):
        return int(np.searchsorted(rows.indptr, index, "right")) - 1, int(rows.indices[index])
    return divmod(int(index), rows.shape[1])


def for_entries(rows: csr_array, by_row: np.ndarray) -> np.ndarray:
    """Repeat a value of each row for each of its stored entries."""
    return np.repeat(by_row, np.diff(rows.indptr))


def with_entries(rows: csr_array, values: np.ndarray) -> csr_array:
    return csr_array((values, rows.indices, rows.indptr), shape=rows.shape)


def scaled(rows: Rows, factors: np.ndarray) -> Rows:
    if issparse(rows):
        return with_entries(rows, rows.data * for_entries(rows, factors))
    return rows * factors[:, None]


def recentred(rows: Rows, origin: np.ndarray) -> tuple[Rows, np.ndarray]:
    """Subtract as much of `origin` as keeps the rows sparse, and return that part too.

    Only a nearly full column can lie so far from zero that products with it cancel.
    """
    if not issparse(rows):
        return rows - origin, origin
    n_rows, width = rows.shape
    probe = rows[:: -(-n_rows // 128)]
    is_full = np.bincount(probe.indices, minlength=width) > 0.9 * probe.shape[0]
    taken = np.where(is_full, origin, 0).astype(np.float64)
    if taken.any():
        rows = rows - csr_array(np.ones((n_rows, 1))) @ csr_array(taken[None])
    return rows, taken


def squared_lengths(rows: Rows) -> np.ndarray:
    if issparse(rows):
        return with_entries(rows, np.square(rows.data, dtype=np.float64)).sum(axis=1)
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)


def unit_rows(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Return rows scaled to length one, and which were not zero. Zero rows stay zero."""
    lengths = np.sqrt(squared_lengths(rows))
    has_direction = lengths > 0
    lengths[~has_direction] = 1
    if issparse(rows):
        return scaled(rows, 1 / lengths).astype(rows.dtype), has_direction
    units = np.empty_like(rows)
    np.divide(rows, lengths[:, None], out=units, casting="same_kind")
    return units, has_direction
