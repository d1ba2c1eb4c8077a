"""Solvers for the codes in plain NumPy. Each sees only XTᵀ and TTᵀ, and stops row by row."""

import warnings
from collections.abc import Callable

import numpy as np

from dkcode import tuning


class Ridge:
    """Least squares, free or within an ℓ2 ball. Of all the best codes, it gives the shortest."""

    def __init__(self, gram: np.ndarray) -> None:
        values, vectors = np.linalg.eigh(gram)
        #: The Gram matrix's largest eigenvalue.
        self.largest = float(values[-1])
        spanned = values > 4 * len(gram) ** 0.5 * np.finfo(float).eps * self.largest
        self._values, self._vectors = values[spanned], vectors[:, spanned]
        self._vectors[gram.diagonal() == 0] = 0  # so that a zero atom counts as unused

    def codes(self, correlations: np.ndarray, radius: float = np.inf) -> np.ndarray:
        targets = correlations @ self._vectors
        codes = targets / self._values
        rows = np.flatnonzero(np.linalg.norm(codes, axis=1) > radius)
        ridges = np.zeros((len(rows), 1))
        # 1 / ‖y‖ is concave in the ridge, so Newton's steps rise to the root without passing it.
        for _ in range(100):  # a guard: a few are enough
            if not len(rows):
                break
            shifted = self._values + ridges
            trial = targets[rows] / shifted
            lengths = np.linalg.norm(trial, axis=1, keepdims=True)
            trial /= lengths
            codes[rows] = radius * trial
            excess = lengths / radius - 1
            ridges += excess / np.sum(trial**2 / shifted, axis=1, keepdims=True)
            unsettled = excess[:, 0] > 1e-12
            rows, ridges = rows[unsettled], ridges[unsettled]
        return codes @ self._vectors.T


class ProximalGradient:
    """Accelerated proximal gradient with restarts (Beck and Teboulle; O'Donoghue and Candès).

    `support` gives each direction's largest inner product with any code, and so a duality gap.
    """

    def __init__(
        self, gram: np.ndarray, prox: Callable, penalty: Callable, support: Callable | None = None
    ) -> None:
        self._gram, self._ridge = gram, Ridge(gram)
        self._prox, self._penalty, self._support = prox, penalty, support
        self._step = 1 / (self._ridge.largest or 1)

    def __call__(self, correlations: np.ndarray) -> np.ndarray:
        step, result = self._step, self._start(correlations)
        rows, codes, ahead = np.arange(len(result)), result.copy(), result.copy()
        streak = np.zeros((len(rows), 1))  # steps since the last restart
        for count in range(tuning.GRADIENT_MOST_STEPS):
            before = codes
            codes = self._prox(ahead + step * (correlations - ahead @ self._gram), step)
            descent, advance = codes - ahead, codes - before
            streak = np.where(_dots(descent, advance)[:, None] >= 0, streak + 1, 0)
            ahead = codes + streak / (streak + 3) * advance
            if count % tuning.GRADIENT_STEPS_PER_CHECK == 0:
                result[rows] = codes
                left = ~self._is_settled(correlations, codes, descent / step)
                if not left.any():
                    return result
                rows, correlations, codes = rows[left], correlations[left], codes[left]
                ahead, streak = ahead[left], streak[left]
        warnings.warn(
            f"Some codes had not settled after {tuning.GRADIENT_MOST_STEPS:,} steps. "
            "The atoms may be nearly dependent, or the codebook not convex.",
            RuntimeWarning,
            stacklevel=1,
        )
        return result

    def _start(self, correlations: np.ndarray) -> np.ndarray:
        """The better of two codes: one near zero, and one near the least-squares code."""

        def objective(codes: np.ndarray) -> np.ndarray:
            return _dots(codes, codes @ self._gram / 2 - correlations) + self._penalty(codes)

        near = self._prox(self._step * correlations, self._step)
        far = self._prox(self._ridge.codes(correlations), self._step)
        return np.where((objective(far) < objective(near))[:, None], far, near)

    def _is_settled(
        self, correlations: np.ndarray, codes: np.ndarray, slope: np.ndarray
    ) -> np.ndarray:
        fitted = codes @ self._gram
        scale = _dots(correlations, correlations) + _dots(fitted, fitted)
        scale += 1e-6 * self._gram.trace() ** 2 * _dots(codes, codes)  # for a row of zeros
        settled = ~(_dots(slope, slope) > tuning.GRADIENT_FLAT_SLOPE**2 * scale)
        if self._support:
            residual = correlations - fitted
            gap = self._support(residual) - _dots(residual, codes)
            settled |= gap <= tuning.GRADIENT_DUALITY_GAP * _dots(correlations, codes)
        return settled


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)
