"""Nearly the best codes under bounds, by coordinate descent on many rows at once.

It starts from the least-squares code, cut back to the bounds.
"""

from typing import Any

import numpy as np
from numba.core import cgutils
from scipy.linalg.lapack import dpotrf, dpotri

from dkcode import tuning
from dkcode.backends.cpu.compiled import helper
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
        bounds = float(lower), float(upper)
        self._arguments = squares.copy(), steps, np.ascontiguousarray(first), others, bounds
        self._n_sweeps = tuning.descent_sweeps(condition)
        #: About how many sweeps like the last one it would take to gain all that is left.
        self._slowness = inverse.diagonal().max() or np.inf

    def __call__(self, correlations: np.ndarray) -> np.ndarray:
        """Take a fixed number of sweeps, so that no code depends on the other rows."""
        return self._sweep(correlations, np.zeros(len(correlations)), self._n_sweeps, 0.0)[0]

    def nearly_best(
        self, correlations: np.ndarray, lengths: np.ndarray, slack: float
    ) -> tuple[np.ndarray, ...]:
        """Given the rows' squared lengths too. Also say which codes may be beyond the `slack`."""
        is_slow = self._slowness > tuning.SLOWEST_DESCENT
        n_sweeps = self._n_sweeps * (1 if is_slow else tuning.DESCENT_PATIENCE)
        return self._sweep(correlations, lengths, n_sweeps, slack / self._slowness)

    def _sweep(
        self, correlations: np.ndarray, lengths: np.ndarray, n_sweeps: int, tol: float
    ) -> tuple[np.ndarray, ...]:
        n_rows, n_atoms = correlations.shape
        work = 2 * n_rows * (self._n_sweeps + 2) * n_atoms * (n_atoms + tuning.SPARSE_EFFORT)
        out, limits = (np.empty(correlations.shape), np.empty(n_rows, bool)), (n_sweeps, float(tol))
        return _descend(n_rows, work, out, correlations, lengths, *self._arguments, limits)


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


@helper
def _total(values: np.ndarray) -> float:
    total = 0.0
    for value in values:
        total += value
    return total


@in_parts(_ROWS)
def _descend(
    first_row: int,
    stop: int,
    out: tuple,
    correlations: np.ndarray,
    lengths: np.ndarray,
    squares: np.ndarray,
    steps: np.ndarray,
    first: np.ndarray,
    others: np.ndarray,
    bounds: tuple,
    limits: tuple,
) -> None:
    """A tile stops at a sweep that gains under `tol` of what its least-squares codes lose."""
    (codes, is_far), (lower, upper), (n_sweeps, tol), n_atoms = out, bounds, limits, len(steps)
    targets, zeros = np.empty((n_atoms, _ROWS)), np.zeros((n_atoms, _ROWS))
    tile, wanted, sums = np.zeros((n_atoms, _ROWS)), np.empty(_ROWS), np.empty(_ROWS)
    for start in range(max(first_row, 0), stop, _ROWS):
        size, is_close = min(_ROWS, stop - start), False
        if size < _ROWS:
            targets.fill(0)
        for i in range(size):
            for atom in range(n_atoms):
                targets[atom, i] = steps[atom] * correlations[start + i, atom]
        sums.fill(0)
        for atom in range(n_atoms):
            _mix(first, atom, targets, zeros, wanted)
            for i in range(_ROWS):
                tile[atom, i] = min(max(wanted[i], lower), upper)
                sums[i] += squares[atom] * targets[atom, i] * wanted[i]
        least_gain = tol * (_total(lengths[start : start + size]) - _total(sums))
        for _ in range(n_sweeps):
            sums.fill(0)
            for atom in range(n_atoms):
                _mix(others, atom, tile, targets, wanted)
                for i in range(_ROWS):
                    code = min(max(wanted[i], lower), upper)
                    sums[i] += squares[atom] * (code - tile[atom, i]) ** 2
                    tile[atom, i] = code
            is_close = _total(sums) < least_gain
            if is_close:
                break
        for i in range(size):
            is_far[start + i] = not is_close
            for atom in range(n_atoms):
                codes[start + i, atom] = tile[atom, i]
