"""Nearly the best codes under bounds, by coordinate descent on many rows at once.

It starts from the least-squares code, cut back to the bounds. So its error is a share of what the
bounds add to the loss, however small that is.
"""

from typing import Any

import numpy as np
from numba.core import cgutils
from scipy.linalg.lapack import dpotrf, dpotri

from dkcode import tuning
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.simd import PANEL_BYTES, Array, Vectors, routine

_ROWS = PANEL_BYTES // 2  # eight registers of float64
# Beyond this condition number, the least-squares code is a worse start than zero.
_SINGULAR = 1e8


class Descent:
    """Gives codes between `lower` ≤ 0 and `upper` ≥ 0, from XTᵀ."""

    def __init__(self, gram: np.ndarray, lower: float, upper: float) -> None:
        squares = gram.diagonal()
        scales = 1 / np.sqrt(np.where(squares > 0, squares, np.inf))
        inverse, condition = _inverse(scales[:, None] * gram * scales)
        steps = scales * scales
        # Both act on the correlations times the steps.
        first = scales[:, None] * inverse * np.sqrt(np.maximum(squares, 0))
        others = -steps[:, None] * gram
        np.fill_diagonal(others, 0)
        n_sweeps, bounds = tuning.descent_sweeps(condition), (float(lower), float(upper))
        self._arguments = steps, np.ascontiguousarray(first), others, bounds, n_sweeps
        self._row_work = 2 * (n_sweeps + 2) * len(gram) * (len(gram) + tuning.SPARSE_EFFORT)
        #: Whether its codes lose barely more than the best ones.
        self.is_close = condition <= tuning.DESCENT_CONDITION

    def __call__(self, correlations: np.ndarray) -> np.ndarray:
        n_rows, codes = len(correlations), np.empty(correlations.shape)
        return _descend(n_rows, n_rows * self._row_work, codes, correlations, *self._arguments)


def _inverse(gram: np.ndarray) -> tuple[np.ndarray, float]:
    """Also return about the condition number. Dependent atoms give zeros and infinity."""
    factor, failed = dpotrf(gram)
    if not failed:
        upper = dpotri(factor)[0]
        inverse = upper + np.triu(upper, 1).T
        if (condition := np.abs(gram).sum(axis=0).max() * inverse.diagonal().max()) < _SINGULAR:
            return inverse, float(condition)
    return np.zeros(gram.shape), np.inf


@routine()
def _mix(builder: Any, amounts: Array, atom: Any, tile: Array, onto: Array, out: Array) -> None:
    """Set `out` to onto[atom] + amounts[atom] @ tile."""
    vectors, start = Vectors(builder, tile.dtype, _ROWS), atom.type(0)
    total, own = (
        cgutils.alloca_once_value(builder, vectors.load(onto.row(atom), start)),
        amounts.row(atom),
    )
    with cgutils.for_range(builder, amounts.width) as loop:
        amount, codes = vectors.splat_at(own, loop.index), vectors.load(tile.row(loop.index), start)
        builder.store(vectors.multiply_add(amount, codes, builder.load(total)), total)
    vectors.store(builder.load(total), out.data, start)


@in_parts(_ROWS)
def _descend(
    first_row: int,
    stop: int,
    codes: np.ndarray,
    correlations: np.ndarray,
    steps: np.ndarray,
    first: np.ndarray,
    others: np.ndarray,
    bounds: tuple,
    n_sweeps: int,
) -> None:
    (lower, upper), n_atoms = bounds, len(steps)
    targets, zeros = np.zeros((n_atoms, _ROWS)), np.zeros((n_atoms, _ROWS))
    tile, wanted = np.empty((n_atoms, _ROWS)), np.empty(_ROWS)
    for start in range(max(first_row, 0), stop, _ROWS):
        size = min(_ROWS, stop - start)
        for i in range(size):
            for atom in range(n_atoms):
                targets[atom, i] = steps[atom] * correlations[start + i, atom]
        for sweep in range(n_sweeps + 1):
            for atom in range(n_atoms):
                if sweep:
                    _mix(others, atom, tile, targets, wanted)
                else:
                    _mix(first, atom, targets, zeros, wanted)
                for i in range(_ROWS):
                    tile[atom, i] = min(max(wanted[i], lower), upper)
        for i in range(size):
            for atom in range(n_atoms):
                codes[start + i, atom] = tile[atom, i]
