"""Accelerated proximal gradient with restarts (Beck and Teboulle; O'Donoghue and Candès)."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dkcode.backends.cpu.encoders.ridge import Ridge

_MOST_STEPS = 20_000
_STEPS_A_CHECK = 8
_STILL = 1e-10
_GAP = 1e-8


class ConvexSet(NamedTuple):
    """A codebook, as this method needs it. Each function works on rows of codes."""

    prox: Callable[[np.ndarray, float], np.ndarray]
    penalty: Callable[[np.ndarray], np.ndarray]
    #: The largest inner product of each direction with a code, which gives a duality gap.
    support: Callable[[np.ndarray], np.ndarray] | None = None


def descend(
    codebook: ConvexSet, gram: np.ndarray, ridge: Ridge, correlations: np.ndarray
) -> np.ndarray:
    step = 1 / (ridge.largest or 1)
    result = _start(codebook, gram, ridge, correlations, step)
    rows, codes, ahead = np.arange(len(result)), result.copy(), result.copy()
    momentum = np.zeros((len(rows), 1))  # steps since the last restart
    for count in range(_MOST_STEPS):
        before = codes
        codes = codebook.prox(ahead + step * (correlations - ahead @ gram), step)
        pushed, advance = codes - ahead, codes - before
        momentum = (momentum + 1) * (_dots(pushed, advance) >= 0)[:, None]
        ahead = codes + momentum / (momentum + 3) * advance
        if count % _STEPS_A_CHECK == 0:
            result[rows] = codes
            left = ~_is_settled(codebook, gram, correlations, codes, pushed / step)
            if not left.any():
                return result
            rows, correlations, codes, ahead, momentum = (
                part[left] for part in (rows, correlations, codes, ahead, momentum)
            )
    warnings.warn(
        f"Some codes had not settled after {_MOST_STEPS:,} steps. "
        "The atoms may be nearly dependent, or the codebook not convex.",
        RuntimeWarning,
        stacklevel=1,
    )
    return result


def _start(
    codebook: ConvexSet, gram: np.ndarray, ridge: Ridge, correlations: np.ndarray, step: float
) -> np.ndarray:
    """The better of two codes: one near zero, and one near the least-squares code."""

    def objective(codes: np.ndarray) -> np.ndarray:
        return _dots(codes, codes @ gram / 2 - correlations) + codebook.penalty(codes)

    near, far = (codebook.prox(y, step) for y in (step * correlations, ridge.codes(correlations)))
    return np.where((objective(far) < objective(near))[:, None], far, near)


def _is_settled(
    codebook: ConvexSet,
    gram: np.ndarray,
    correlations: np.ndarray,
    codes: np.ndarray,
    slope: np.ndarray,
) -> np.ndarray:
    fitted = codes @ gram
    scale = _dots(correlations, correlations) + _dots(fitted, fitted)
    scale += 1e-6 * gram.trace() ** 2 * _dots(codes, codes)  # for a row of zeros
    settled = ~(_dots(slope, slope) > _STILL**2 * scale)
    if codebook.support:
        residual = correlations - fitted
        gap = codebook.support(residual) - _dots(residual, codes)
        settled |= gap <= _GAP * _dots(correlations, codes)
    return settled


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)
