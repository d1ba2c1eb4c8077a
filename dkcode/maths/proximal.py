"""The codes of convex codebooks that have no direct encoder, by Douglas-Rachford splitting."""

import warnings
from collections.abc import Callable
from functools import cached_property
from math import frexp

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.encoders.douglas_rachford import Splitting, Steps, are_balanced
from dkcode.backends.cpu.encoders.lp_ball import ball_codes
from dkcode.backends.cpu.products import Correlator
from dkcode.maths.encoders import Encoder, Ridge
from dkcode.matrices import slices

#: Given points, and a step for each.
Prox = Callable[[np.ndarray, np.ndarray], np.ndarray]


def ball_encoder(gram: np.ndarray, p: float, radius: float) -> Encoder:
    """For 1 < p < ∞."""
    scale = _scale_of(gram)
    scaled = scale * gram
    splitting = _splitting(scaled)

    def encode(correlations: np.ndarray) -> np.ndarray:
        codes, have_settled = ball_codes(scale * correlations, scaled, splitting, p, radius)
        if not have_settled:
            _warn_of_unsettled_codes()
        return codes

    return encode


class ProximalEncoder:
    """For any proximal map. The codes of `guess` are kept where one call of it confirms them."""

    def __init__(self, gram: np.ndarray, prox: Prox, guess: Encoder | None) -> None:
        self._prox, self._guess, self._scale = prox, guess, _scale_of(gram)
        self._gram = self._scale * gram
        self._times_gram = Correlator(self._gram, sparse=False)

    def __call__(self, correlations: np.ndarray) -> np.ndarray:
        targets = self._scale * correlations
        guess = self._guess(correlations) if self._guess else self._least_squares(targets)
        codes, is_settled = self._confirm(targets, guess)
        (left,) = (~is_settled).nonzero()
        for part in slices(len(left), max(tuning.SPLITTING_NUMBERS // len(self._gram), 1)):
            codes[left[part]] = self._split(targets[left[part]])
        return codes

    @cached_property
    def _splitting(self) -> Splitting:
        return _splitting(self._gram)

    def _least_squares(self, targets: np.ndarray) -> np.ndarray:
        return self._splitting.least_squares(self._splitting.separate(targets)[0])

    def _confirm(self, targets: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take a proximal gradient step, which leaves the best codes where they are."""
        points, ones = guess + (targets - self._times_gram(guess)[0]), np.ones(len(guess))
        codes = self._prox(points, self._scale * ones)
        return codes, self._are_settled(targets, points, codes, ones)

    def _are_settled(
        self, targets: np.ndarray, points: np.ndarray, codes: np.ndarray, stiffness: np.ndarray
    ) -> np.ndarray:
        return are_balanced(targets, self._times_gram(codes)[0], points, codes, stiffness)

    def _split(self, targets: np.ndarray) -> np.ndarray:
        step, result = Steps(self._splitting, targets), np.empty(targets.shape)
        rows, points = np.arange(len(targets)), np.zeros(targets.shape)
        codes = points
        for count in range(0, tuning.SPLITTING_MOST_STEPS, tuning.SPLITTING_STEPS_A_CHECK):
            for _ in range(tuning.SPLITTING_STEPS_A_CHECK):
                points, stiffness = step(rows, points, codes), step.stiffness[rows]
                codes = self._prox(points, self._scale / stiffness)
            is_settled = self._are_settled(targets, points, codes, stiffness)
            if count >= tuning.SPLITTING_LATE_STEPS:
                is_settled |= self._confirm(targets, codes)[1]
            if is_settled.any():
                result[rows[is_settled]] = codes[is_settled]
                (left,) = (~is_settled).nonzero()
                if not len(left):
                    return result
                rows, targets, points, codes = rows[left], targets[left], points[left], codes[left]
        result[rows] = codes
        _warn_of_unsettled_codes()
        return result


def _scale_of(gram: np.ndarray) -> float:
    """A factor for the objective that brings the trace to about one, with no rounding."""
    return 2.0 ** -frexp(gram.trace())[1]


def _splitting(gram: np.ndarray) -> Splitting:
    ridge = Ridge(gram)
    if not len(ridge.values):  # every atom is zero, but a product needs a column
        return Splitting(np.ones(1), np.zeros((len(gram), 1)))
    return Splitting(ridge.values, ridge.vectors)


def _warn_of_unsettled_codes() -> None:
    warnings.warn(
        f"Some codes had not settled after {tuning.SPLITTING_MOST_STEPS:,} steps. "
        "The atoms may be nearly dependent, or the codebook not convex.",
        RuntimeWarning,
        stacklevel=1,
    )
