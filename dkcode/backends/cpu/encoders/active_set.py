"""Exact codes under bounds, an ℓ1 penalty or an ℓ1 radius, by one active-set method.

The atoms of the *free* set have their best joint coefficients; every other atom rests at zero or at
a bound. The most violating one is freed, and the code moves towards the new optimum, dropping
atoms that hit a bound on the way (Lawson and Hanson; for ℓ1, Osborne, Presnell and Turlach).
It ends when the optimality conditions hold to rounding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from dkcode import tuning
from dkcode.backends.cpu.compiled import helper
from dkcode.backends.cpu.encoders.descent import Descent
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.products import LANES, subtract_rows
from dkcode.backends.cpu.simd import lowest_column

_TOLERANCE = 1e-14  # of the optimality conditions, as a share of the correlations
# An atom in the span of the free ones gets this pivot. The long step that follows runs along
# the null direction until another atom drops out.
_LEAST_PIVOT = 1e-14
# The least relative pivots for an atom of the first guess to be free, and for a sound inverse.
_START_PIVOT, _INVERSE_PIVOT = 1e-8, 1e-6


def bounded_codes(
    correlations: np.ndarray, gram: np.ndarray, lower: float, upper: float, guess: Any = None
) -> np.ndarray:
    """Least squares with coefficients between `lower` ≤ 0 and `upper` ≥ 0. It may fill `guess`."""
    bounds, (n_rows, n_atoms) = (float(lower), float(upper)), correlations.shape
    work = n_rows * tuning.encoding_work(n_atoms, 0)
    codes = Descent(gram, *bounds)(correlations) if guess is None else guess
    return _solve(n_rows, work, codes, correlations, gram, True, 0.0, np.inf, *bounds)


def l1_codes(
    correlations: np.ndarray, gram: np.ndarray, penalty: float = 0.0, radius: float = np.inf
) -> np.ndarray:
    """Minimise ½‖x − yT‖² + penalty·‖y‖₁ within ‖y‖₁ ≤ radius."""
    (n_rows, n_atoms), limits = correlations.shape, (float(penalty), float(radius), -np.inf, np.inf)
    work, codes = n_rows * tuning.encoding_work(n_atoms, 0), np.empty(correlations.shape)
    return _solve(n_rows, work, codes, correlations, gram, False, *limits)


def l1_ball_encoder(gram: np.ndarray, radius: float) -> Callable[[np.ndarray], np.ndarray]:
    """Where the ball holds the least-squares code, one product spares freeing every atom."""
    factor, failed = dpotrf(gram)
    if failed or (factor.diagonal() ** 2 < _INVERSE_PIVOT * gram.diagonal()).any():
        return partial(l1_codes, gram=gram, radius=radius)
    inverse = dtrtri(factor)[0]

    def encode(correlations: np.ndarray) -> np.ndarray:
        codes = correlations @ inverse @ inverse.T
        outside = np.abs(codes).sum(axis=1) > radius
        codes[outside] = l1_codes(correlations[outside], gram, radius=radius)
        return codes

    return encode


# Rows of `work`, with an entry for each free atom. L is the Cholesky factor of their Gram matrix.
_PULL, _SLOPE = 0, 1  # L⁻¹·(correlations with the residual), and L⁻¹·signs: the slope of ‖y‖₁
_SIGN, _INVERSE = 2, 3  # the coefficient's sign, and 1 / L's diagonal
_STEP, _MOVED = 4, 5  # the way to the optimum, and the move that `residual` does not yet reflect


@helper
def _append(
    factor: np.ndarray,
    work: np.ndarray,
    free: np.ndarray,
    size: int,
    gram: np.ndarray,
    atom: int,
    pull: float,
    sign: float,
) -> float:
    """Put `atom` in place `size` of the free set. Return its squared sine with the others."""
    pivot, slope = gram[atom, atom], sign
    for i in range(size):
        value = gram[atom, free[i]]
        for j in range(i):
            value -= factor[i, j] * factor[size, j]
        value *= work[_INVERSE, i]
        factor[size, i] = value
        pivot -= value * value
        pull -= value * work[_PULL, i]
        slope -= value * work[_SLOPE, i]
    factor[size, size] = np.sqrt(max(pivot, _LEAST_PIVOT * gram[atom, atom]))
    inverse = 1 / factor[size, size]
    free[size] = atom
    work[_PULL, size], work[_SLOPE, size] = pull * inverse, slope * inverse
    work[_SIGN, size], work[_INVERSE, size], work[_MOVED, size] = sign, inverse, 0.0
    return pivot / gram[atom, atom]


@helper
def _remove(factor: np.ndarray, work: np.ndarray, free: np.ndarray, size: int, place: int) -> None:
    """Delete a row of the factor, and rotate its columns until it is triangular again."""
    for i in range(place, size - 1):
        free[i] = free[i + 1]
        work[_SIGN, i], work[_MOVED, i] = work[_SIGN, i + 1], work[_MOVED, i + 1]
        for j in range(i + 2):
            factor[i, j] = factor[i + 1, j]
    for i in range(place, size - 1):
        inverse = 1 / np.sqrt(factor[i, i] ** 2 + factor[i, i + 1] ** 2)
        cosine, sine = factor[i, i] * inverse, factor[i, i + 1] * inverse
        work[_INVERSE, i] = inverse
        for j in range(i, size - 1):
            left, right = factor[j, i], factor[j, i + 1]
            factor[j, i] = cosine * left + sine * right
            factor[j, i + 1] = cosine * right - sine * left
        for j in range(_PULL, _SLOPE + 1):
            left, right = work[j, i], work[j, i + 1]
            work[j, i], work[j, i + 1] = cosine * left + sine * right, cosine * right - sine * left


@helper
def _step(factor: np.ndarray, work: np.ndarray, size: int, penalty: float, slack: float) -> float:
    """Find the step to the free set's optimum. Return the penalty that keeps it in the ball."""
    if slack < np.inf:
        along = square = 0.0
        for i in range(size):
            along += work[_PULL, i] * work[_SLOPE, i]
            square += work[_SLOPE, i] ** 2
        penalty = max(penalty, (along - slack) / square)
    for i in range(size):
        work[_STEP, i] = work[_PULL, i] - penalty * work[_SLOPE, i]
    for i in range(size - 1, -1, -1):
        step = work[_STEP, i] * work[_INVERSE, i]
        work[_STEP, i] = step
        for j in range(i):
            work[_STEP, j] -= step * factor[i, j]
    return penalty


@in_parts()
def _solve(
    first: int,
    stop: int,
    out: np.ndarray,
    correlations: np.ndarray,
    gram: np.ndarray,
    has_guess: bool,
    least_penalty: float,
    radius: float,
    lower: float,
    upper: float,
) -> None:
    """`out` may hold a first guess at the codes."""
    codes, correlations = out[first:stop], correlations[first:stop]
    n_rows, n_atoms = correlations.shape
    stops_at_zero = least_penalty > 0 or radius < np.inf
    if not has_guess:
        codes.fill(0)
    factor, work = np.empty((n_atoms, n_atoms + LANES)), np.empty((6, n_atoms + LANES))
    free, residual = np.empty(n_atoms, np.intp), np.empty(n_atoms)
    scores = np.zeros((1, -(-n_atoms // LANES) * LANES))
    # 1 / length for the atoms whose coefficient may rise, or fall, from where it rests; else 0.
    may_rise, may_fall, scales = np.empty(n_atoms), np.empty(n_atoms), np.zeros(n_atoms)
    for atom in range(n_atoms):
        if gram[atom, atom] > 0:
            scales[atom] = 1 / np.sqrt(gram[atom, atom])
    moved = work[_MOVED]

    for row in range(n_rows):
        size, magnitude, penalty = 0, 0.0, least_penalty
        for atom in range(n_atoms):
            residual[atom] = correlations[row, atom]
            magnitude += (residual[atom] * scales[atom]) ** 2
            may_rise[atom] = scales[atom] if codes[row, atom] < upper else 0.0
            may_fall[atom] = scales[atom] if codes[row, atom] > lower else 0.0
        tolerance = _TOLERANCE * np.sqrt(magnitude)
        if has_guess:
            count = 0
            for atom in range(n_atoms):
                free[count], moved[count] = atom, codes[row, atom]
                count += codes[row, atom] != 0
            subtract_rows(residual, gram, free, moved, count)
            n_faults = 0
            for k in range(n_atoms):
                n_faults += max(residual[k] * may_rise[k], -residual[k] * may_fall[k]) > tolerance
            if not n_faults:
                continue
            for i in range(count):
                atom = free[i]
                if lower < codes[row, atom] < upper and (
                    _append(factor, work, free, size, gram, atom, residual[atom], 0.0)
                    > _START_PIVOT
                ):
                    may_rise[atom] = may_fall[atom] = 0.0
                    size += 1

        entered = -1
        for _ in range(20 * n_atoms + 100):  # far more than is needed, in case rounding cycles
            while size:
                slack = radius
                for i in range(size):
                    slack -= abs(codes[row, free[i]])
                penalty = _step(factor, work, size, least_penalty, slack)
                share, blocker, rest = 1.0, -1, 0.0
                for i in range(size):
                    step = work[_STEP, i]
                    bound = upper if step > 0 else lower
                    if stops_at_zero and step * work[_SIGN, i] < 0:
                        bound = 0.0
                    room = abs(bound - codes[row, free[i]])
                    if room < share * abs(step):
                        share, blocker, rest = room / abs(step), i, bound
                for i in range(size):
                    step = share * work[_STEP, i]
                    codes[row, free[i]] = min(max(codes[row, free[i]] + step, lower), upper)
                    moved[i] += step
                    work[_PULL, i] -= share * (work[_PULL, i] - penalty * work[_SLOPE, i])
                if blocker < 0:
                    break
                atom = free[blocker]
                codes[row, atom] = rest
                for k in range(n_atoms):
                    residual[k] -= moved[blocker] * gram[atom, k]
                # An atom that leaves as soon as it enters was freed by rounding, and stays out.
                if atom != entered or moved[blocker] != 0:
                    may_rise[atom] = scales[atom] if rest < upper else 0.0
                    may_fall[atom] = scales[atom] if rest > lower else 0.0
                _remove(factor, work, free, size, blocker)
                size -= 1
            subtract_rows(residual, gram, free, moved, size)
            for i in range(size):
                moved[i] = 0.0
            for k in range(n_atoms):
                rise, fall = (penalty - residual[k]), (penalty + residual[k])
                rise, fall = rise * may_rise[k], fall * may_fall[k]
                scores[0, k] = rise if rise < fall else fall
            entered = lowest_column(scores, 0)
            if not scores[0, entered] < -tolerance:
                break
            pull = residual[entered]
            _append(factor, work, free, size, gram, entered, pull, 1.0 if pull > 0 else -1.0)
            may_rise[entered] = may_fall[entered] = 0.0
            size += 1
