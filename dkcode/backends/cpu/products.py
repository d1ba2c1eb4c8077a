"""Products with dense or sparse rows. All of them free the GIL."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode import tuning
from dkcode.backends.cpu.compiled import helper
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.simd import (
    GROUP_ROWS,
    MASK_BITS,
    PANEL_BYTES,
    lowest_bit,
    multiply_panel,
    nonzero_columns,
    pack_panels,
)
from dkcode.backends.cpu.sparse_products import multiply, multiply_transposed, widened
from dkcode.backends.cpu.sums import times, transposed_times
from dkcode.matrices import Rows, entries_a_row

LANES = PANEL_BYTES // 8
#: Rows that stay in the cache while every panel passes by.
TILE_ROWS = 4 * GROUP_ROWS
#: A CSR array as compiled loops take it: its values, their columns, and where each row starts.
Csr = tuple[np.ndarray, ...]


class Correlator:
    """Atoms laid out for float64 products with dense rows, or with sparse ones.

    BLAS rounds by a row's place in the matrix. Where the best code is not unique, as with equal
    atoms, that would let a row's neighbours choose its code.
    """

    def __init__(self, atoms: np.ndarray, sparse: bool) -> None:
        self._n_atoms = len(atoms)
        if sparse:
            self._columns = widened(atoms.T)
        else:
            self._panels = pack_panels(atoms.astype(np.float64, copy=False))

    def __call__(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return XTᵀ and the rows' squared lengths."""
        if issparse(rows):
            return _sparse_product(rows, self._columns, self._n_atoms)
        out = np.empty((len(rows), self._n_atoms)), np.empty(len(rows))
        return _correlate(len(rows), 2 * len(rows) * self._panels.size, out, rows, self._panels)


def products_with(points: np.ndarray, n_wanted: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function rows @ pointsᵀ of float64 rows, of which it will be given that many."""
    if 2 * n_wanted * points.size < tuning.LEAST_SHARED_TABLE:
        return lambda rows: rows @ points.T
    correlate = Correlator(points, sparse=False)
    return lambda rows: correlate(rows)[0]


def product(rows: Rows, matrix: np.ndarray) -> np.ndarray:
    """rows @ matrix; in float64 if the rows are sparse."""
    if not issparse(rows):
        return rows @ matrix
    return _sparse_product(rows, widened(matrix), matrix.shape[1])[0]


def transposed_product(rows: Rows, matrix: Rows) -> np.ndarray:
    """rowsᵀ @ matrix, dense and in float64."""
    if issparse(rows):
        height, width = rows.shape[1], matrix.shape[1]
        parts, work = csr_parts(rows), _sparse_work(rows, entries_a_row(matrix))
        if issparse(matrix):
            out = np.empty((height, width))
            return _multiply_both_sparse(height, work, out, parts, csr_parts(matrix))
        out = np.empty((height, (matrix := widened(matrix)).shape[1]))
        return np.ascontiguousarray(
            multiply_transposed(height, work, out, parts, matrix)[:, :width]
        )
    if issparse(matrix):
        return transposed_product(matrix, rows).T
    return transposed_times(rows, matrix)


def quadratic_forms(rows: Rows, matrix: np.ndarray) -> np.ndarray:
    """row @ matrix @ row, for each row."""
    if issparse(rows):
        out, work = np.empty(rows.shape[0]), _sparse_work(rows, 8 * entries_a_row(rows))
        return _quadratic_forms(len(out), work, out, csr_parts(rows), matrix)
    return np.einsum("ij,ij->i", rows, times(rows, matrix))


def csr_parts(rows: csr_array) -> Csr:
    return tuple(map(np.ascontiguousarray, (rows.data, rows.indices, rows.indptr)))


def compress(codes: np.ndarray) -> csr_array:
    """Make dense codes sparse, several times faster than SciPy's own conversion."""
    codes, starts = np.ascontiguousarray(codes, np.float64), np.zeros(len(codes) + 1, np.int32)
    work, nothing = tuning.SPARSE_EFFORT * codes.size, np.empty(0, np.int32)
    _compress(len(codes), work, (np.empty(0), nothing, starts), codes, False)
    starts.cumsum(out=starts)
    out = np.empty(starts[-1]), np.empty(starts[-1], np.int32), starts
    return csr_array(_compress(len(codes), work, out, codes, True), shape=codes.shape)


def _sparse_product(rows: csr_array, wide: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Also return the rows' squared lengths."""
    out = np.empty((rows.shape[0], width)), np.empty(rows.shape[0])
    return multiply(rows.shape[0], _sparse_work(rows, width), out, csr_parts(rows), wide)


def _sparse_work(rows: csr_array, n_terms: int) -> int:
    """Where each entry multiplies that many others."""
    return len(rows.data) * (tuning.SPARSE_EFFORT * n_terms + tuning.ENTRY_WORK)


@helper
def subtract_rows(
    target: np.ndarray, matrix: np.ndarray, which: np.ndarray, amounts: np.ndarray, count: int
) -> None:
    """target −= Σ amounts[i]·matrix[which[i]], four rows at a time to save loads and stores."""
    width, whole = matrix.shape[1], count - count % 4
    for i in range(0, whole, 4):
        a, b, c, d = which[i], which[i + 1], which[i + 2], which[i + 3]
        p, q, r, s = amounts[i], amounts[i + 1], amounts[i + 2], amounts[i + 3]
        for k in range(width):
            target[k] -= p * matrix[a, k] + q * matrix[b, k] + r * matrix[c, k] + s * matrix[d, k]
    for i in range(whole, count):
        a, p = which[i], amounts[i]
        for k in range(width):
            target[k] -= p * matrix[a, k]


@in_parts(GROUP_ROWS)
def _correlate(start: int, stop: int, out: tuple, rows: np.ndarray, panels: np.ndarray) -> None:
    (correlations, lengths), width = out, rows.shape[1]
    zeros, tile = np.zeros(len(panels) * LANES), np.zeros((TILE_ROWS, width))
    scores = np.empty((TILE_ROWS, len(zeros)))
    for first in range(max(start, 0), stop, TILE_ROWS):
        size = min(TILE_ROWS, stop - first)
        for i in range(size):
            row, total = rows[first + i], 0.0
            for column in range(width):
                value = np.float64(row[column])
                tile[i, column] = value
                total += value * value
            lengths[first + i] = total
        # Whole panels of whole groups go straight to their place.
        is_whole = len(zeros) == correlations.shape[1] and size % GROUP_ROWS == 0
        target = correlations[first:] if is_whole else scores
        for first_atom in range(0, len(zeros), LANES):
            for i in range(0, size, GROUP_ROWS):
                multiply_panel(tile, i, panels, zeros, first_atom, target)
        for i in range(0 if is_whole else size):
            own = correlations[first + i]
            for atom in range(len(own)):
                own[atom] = scores[i, atom]


@in_parts(reads_all=True)
def _multiply_both_sparse(
    start: int, stop: int, result: np.ndarray, rows: Csr, others: Csr
) -> None:
    (values, columns, starts), (other_values, other_columns, other_starts) = rows, others
    result[start:stop].fill(0)
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            column, value = columns[entry], np.float64(values[entry])
            if start <= column < stop:
                for other in range(other_starts[row], other_starts[row + 1]):
                    result[column, other_columns[other]] += value * other_values[other]


@in_parts()
def _quadratic_forms(
    start: int, stop: int, result: np.ndarray, rows: Csr, matrix: np.ndarray
) -> None:
    values, columns, starts = rows
    for row in range(max(start, 0), stop):
        result[row] = 0
        for entry in range(starts[row], starts[row + 1]):
            total = 0.0
            for other in range(starts[row], starts[row + 1]):
                total += matrix[columns[entry], columns[other]] * values[other]
            result[row] += values[entry] * total


@in_parts()
def _compress(start: int, stop: int, out: tuple, codes: np.ndarray, is_counted: bool) -> None:
    """The first time, only put each row's count of entries where the next row's start will be."""
    (values, columns, starts), n_atoms = out, codes.shape[1]
    whole = n_atoms - n_atoms % MASK_BITS
    for row in range(max(start, 0), stop):
        count = starts[row] if is_counted else 0
        for first in range(0, n_atoms, MASK_BITS):
            bits = nonzero_columns(codes, row, first) if first < whole else 0
            for atom in range(whole, n_atoms if first == whole else 0):
                bits |= int(codes[row, atom] != 0) << (atom - whole)
            while bits:
                atom, bits = first + lowest_bit(bits), bits & (bits - 1)
                if is_counted:
                    values[count], columns[count] = codes[row, atom], atom
                count += 1
        if not is_counted:
            starts[row + 1] = count
