"""A few leading eigenpairs of a large matrix, by block Lanczos with thick restarts.

LAPACK first reduces the whole matrix, on one thread. This needs only products, which threads share.
"""

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.symmetric import N_VECTORS
from dkcode.maths.panels import times_symmetric

# As shares of the largest eigenvalue: a residual as short as LAPACK's, and a gap that may be none.
_RESIDUAL, _TIE = 1e-15, 1e-11
# Removing an overlap under this leaves vectors orthonormal, as its square is lost in rounding.
_SLIGHT = 1e-9


def by_lanczos(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return values, largest first, and vectors as columns; or None where LAPACK must do it."""
    size, step = len(matrix), N_VECTORS
    if size < max(tuning.LANCZOS_SIZE, tuning.LANCZOS_COLUMNS_A_PAIR * count):
        return None
    matrix, n_kept = (
        np.ascontiguousarray(matrix, float),
        -(-(count + tuning.LANCZOS_SPARE) // step) * step,
    )
    basis, projected = np.empty((2 * n_kept, size)), np.zeros((2 * n_kept, 2 * n_kept))
    residuals, end, coupled = np.random.default_rng(0).standard_normal((step, size)), 0, 0
    for _ in range(size // step):  # any more would take longer than LAPACK
        if (block := _next_block(residuals, basis[:end])) is None:
            return None
        start, end = end, end + step
        basis[start:end], images = block, times_symmetric(block, matrix)
        # Rounding aside, the images lie at right angles to the rows before `coupled`.
        projected[start:end, coupled:end] = along = images @ basis[coupled:end].T
        residuals, coupled = images - along @ basis[coupled:end], start
        if end < len(basis):
            continue
        values, rotation = np.linalg.eigh(projected)
        values, rotation = values[::-1][:n_kept], rotation.T[::-1][:n_kept].copy()
        # A block finds only as many copies of an eigenvalue as it has vectors.
        if (values[:count] - values[step - 1 :][:count] <= _TIE * values[0]).any():
            return None
        basis[:n_kept] = rotation @ basis
        errors = rotation[:count, start:] @ (residuals / values[0])
        if np.linalg.norm(errors, axis=1).max() <= _RESIDUAL:
            return np.maximum(values[:count], 0), basis[:count].copy().T
        projected, end, coupled = np.diag(np.pad(values, (0, n_kept))), n_kept, 0
    return None


def _next_block(rows: np.ndarray, basis: np.ndarray) -> np.ndarray | None:
    """Orthonormalise rows against a basis of rows. Where they are only rounding, any will do."""
    for _ in range(3):
        rows = np.linalg.qr(rows.T).Q.T
        overlaps = rows @ basis.T
        rows = rows - overlaps @ basis
        if np.abs(overlaps).max(initial=0) < _SLIGHT:
            return np.ascontiguousarray(rows)
    return None
