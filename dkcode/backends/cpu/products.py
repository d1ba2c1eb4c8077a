"""Products with dense or sparse rows. All of them free the GIL."""

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode.backends.cpu.compiled import compiled, helper
from dkcode.backends.cpu.simd import (
    GROUP_ROWS,
    MASK_BITS,
    PANEL_BYTES,
    lowest_bit,
    multiply_panel,
    nonzero_columns,
    pack_panels,
)
from dkcode.matrices import Rows, squared_lengths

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
            self._columns = np.ascontiguousarray(atoms.T, np.float64)
        else:
            self._panels = pack_panels(atoms.astype(np.float64, copy=False))

    def __call__(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return XTᵀ and the rows' squared lengths."""
        if issparse(rows):
            return product(rows, self._columns), squared_lengths(rows)
        correlations, lengths = _correlate(rows, self._panels)
        return np.ascontiguousarray(correlations[: len(rows), : self._n_atoms]), lengths


def product(rows: Rows, matrix: np.ndarray) -> np.ndarray:
    """rows @ matrix; in float64 if the rows are sparse."""
    if not issparse(rows):
        return rows @ matrix
    return _multiply(csr_parts(rows), np.ascontiguousarray(matrix, np.float64))


def transposed_product(rows: Rows, matrix: Rows) -> np.ndarray:
    """rowsᵀ @ matrix, dense and in float64."""
    if issparse(rows) and issparse(matrix):
        shape = rows.shape[1], matrix.shape[1]
        return _multiply_both_sparse(csr_parts(rows), csr_parts(matrix), shape)
    if issparse(matrix):
        return transposed_product(matrix, rows).T
    if issparse(rows):
        return _multiply_transposed(csr_parts(rows), np.ascontiguousarray(matrix), rows.shape[1])
    if matrix.dtype == np.float64:
        return rows.T @ matrix
    # A float32 matrix is multiplied in float32. Scaled by a power of two, the rows stay in range.
    scale = 2.0 ** np.frexp(np.abs(rows).max())[1]
    return scale * ((rows / scale).astype(matrix.dtype, copy=False).T @ matrix).astype(np.float64)


def quadratic_forms(rows: Rows, matrix: np.ndarray) -> np.ndarray:
    """row @ matrix @ row, for each row."""
    if issparse(rows):
        return _quadratic_forms(csr_parts(rows), matrix)
    return np.einsum("ij,ij->i", rows, rows @ matrix)


def csr_parts(rows: csr_array) -> Csr:
    return tuple(map(np.ascontiguousarray, (rows.data, rows.indices, rows.indptr)))


def compress(codes: np.ndarray) -> csr_array:
    """Make dense codes sparse, several times faster than SciPy's own conversion."""
    return csr_array(_compress(np.ascontiguousarray(codes, np.float64)), shape=codes.shape)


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


@compiled
def _correlate(rows: np.ndarray, panels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n_rows, width = rows.shape
    zeros, tile = np.zeros(len(panels) * LANES), np.zeros((TILE_ROWS, width))
    correlations, lengths = np.empty((n_rows + GROUP_ROWS, len(zeros))), np.empty(n_rows)
    for start in range(0, n_rows, TILE_ROWS):
        size = min(TILE_ROWS, n_rows - start)
        for i in range(size):
            total = 0.0
            for column in range(width):
                value = np.float64(rows[start + i, column])
                tile[i, column] = value
                total += value * value
            lengths[start + i] = total
        scores = correlations[start:]
        for first_atom in range(0, len(zeros), LANES):
            for i in range(0, size, GROUP_ROWS):
                multiply_panel(tile, i, panels, zeros, first_atom, scores)
    return correlations, lengths


@compiled
def _multiply(rows: Csr, matrix: np.ndarray) -> np.ndarray:
    values, columns, starts = rows
    result = np.zeros((len(starts) - 1, matrix.shape[1]))
    for row in range(len(result)):
        first, last = starts[row], starts[row + 1]
        subtract_rows(result[row], matrix, columns[first:last], values[first:last], last - first)
        for k in range(matrix.shape[1]):
            result[row, k] = -result[row, k]
    return result


@compiled
def _multiply_transposed(rows: Csr, matrix: np.ndarray, width: int) -> np.ndarray:
    values, columns, starts = rows
    result = np.zeros((width, matrix.shape[1]))
    for row in range(len(matrix)):
        for entry in range(starts[row], starts[row + 1]):
            column, value = columns[entry], np.float64(values[entry])
            for k in range(matrix.shape[1]):
                result[column, k] += value * matrix[row, k]
    return result


@compiled
def _multiply_both_sparse(rows: Csr, others: Csr, shape: tuple[int, int]) -> np.ndarray:
    (values, columns, starts), (other_values, other_columns, other_starts) = rows, others
    result = np.zeros(shape)
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            column, value = columns[entry], np.float64(values[entry])
            for other in range(other_starts[row], other_starts[row + 1]):
                result[column, other_columns[other]] += value * other_values[other]
    return result


@compiled
def _quadratic_forms(rows: Csr, matrix: np.ndarray) -> np.ndarray:
    values, columns, starts = rows
    result = np.zeros(len(starts) - 1)
    for row in range(len(result)):
        for entry in range(starts[row], starts[row + 1]):
            total = 0.0
            for other in range(starts[row], starts[row + 1]):
                total += matrix[columns[entry], columns[other]] * values[other]
            result[row] += values[entry] * total
    return result


@compiled
def _compress(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n_rows, n_atoms = codes.shape
    values, columns = np.empty(codes.size + 1), np.empty(codes.size + 1, np.int32)
    starts, count, whole = np.zeros(n_rows + 1, np.int32), 0, n_atoms - n_atoms % MASK_BITS
    for row in range(n_rows):
        for first in range(0, whole, MASK_BITS):
            bits = nonzero_columns(codes, row, first)
            while bits:
                atom, bits = first + lowest_bit(bits), bits & (bits - 1)
                values[count], columns[count] = codes[row, atom], atom
                count += 1
        for atom in range(whole, n_atoms):
            values[count], columns[count] = codes[row, atom], atom
            count += codes[row, atom] != 0
        starts[row + 1] = count
    return values[:count].copy(), columns[:count].copy(), starts
