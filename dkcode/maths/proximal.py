"""The codes of any convex codebook, from its proximal map."""

import warnings
from collections.abc import Callable
from functools import cached_property
from math import frexp

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.encoders.douglas_rachford import Stepper, balance
from dkcode.backends.cpu.products import Correlator
from dkcode.backends.cpu.sums import row_products
from dkcode.maths.encoders import Ridge
from dkcode.matrices import slices

RowMap = Callable[[np.ndarray], np.ndarray]
#: Given points, a step for each, and codes that may be near the result.
Prox = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class ProximalSolver:
    """Douglas-Rachford splitting, with Anderson's acceleration and a step size for each row.

    `guess` maps XTᵀ to codes, which are kept where one call of `prox` confirms them. By default
    they are those of least squares. `support` gives each direction's largest inner product with
    any code, and so a duality gap.
    """

    def __init__(
        self,
        gram: np.ndarray,
        prox: Prox,
        guess: RowMap | None = None,
        support: RowMap | None = None,
    ) -> None:
        self._prox, self._guess, self._support = prox, guess, support
        # The objective is scaled so that the trace is about one, and no square overflows.
        self._scale = 2.0 ** -frexp(gram.trace())[1]
        self._gram = self._scale * gram
        self._times_gram = Correlator(self._gram, sparse=False)

    def __call__(self, correlations: np.ndarray) -> np.ndarray:
        targets = self._scale * correlations
        guess = self._guess(correlations) if self._guess else self._ridge.codes(targets)
        points, ones = guess + (targets - self._times_gram(guess)[0]), np.ones(len(guess))
        codes = self._prox(points, self._scale * ones, guess)
        (left,) = (~self._is_settled(targets, points, codes, ones)).nonzero()
        for part in slices(len(left), max(tuning.SPLITTING_NUMBERS // len(self._gram), 1)):
            codes[left[part]] = self._split(targets[left[part]])
        return codes

    @cached_property
    def _ridge(self) -> Ridge:
        return Ridge(self._gram)

    def _is_settled(
        self, targets: np.ndarray, points: np.ndarray, codes: np.ndarray, stiffness: np.ndarray
    ) -> np.ndarray:
        found = balance(targets, self._times_gram(codes)[0], points, codes, stiffness)
        is_settled = ~(found.shares > tuning.SETTLED_IMBALANCE**2)
        if self._support:
            gaps = self._support(found.residuals) - found.pulls
            is_settled |= gaps <= tuning.SETTLED_DUALITY_GAP * found.gains
        return is_settled

    def _split(self, targets: np.ndarray) -> np.ndarray:
        values, result = self._ridge.values, np.empty(targets.shape)
        stepper = Stepper(values, self._ridge.vectors, targets)
        rows, codes = np.arange(len(targets)), np.zeros(targets.shape)
        stiffness = np.full(len(rows), tuning.first_stiffness(len(values)))
        least_stiffness = tuning.LEAST_STIFFNESS * values.min(initial=1)
        earlier_points, points = codes, stepper.step(rows, codes, codes, stiffness, 1.0)
        stepper.forget(rows)
        for count in range(1, tuning.SPLITTING_MOST_STEPS):
            earlier_codes, codes = codes, self._prox(points, self._scale / stiffness, codes)
            if count.bit_count() == 1:  # ever more seldom, as the steps converge at any fixed ρ
                moves = points - earlier_points, codes - earlier_codes
                factors = _stiffening(*moves, least_stiffness / stiffness)
                (changed,) = (factors != 1).nonzero()
                own, stiffness = codes[changed], stiffness * factors
                points[changed] = own + (points[changed] - own) / factors[changed, None]
                stepper.forget(rows[changed])
            if count % tuning.SPLITTING_STEPS_A_CHECK == 0:
                is_settled = self._is_settled(targets, points, codes, stiffness)
                result[rows[is_settled]] = codes[is_settled]
                (left,) = (~is_settled).nonzero()
                if not len(left):
                    return result
                if len(left) < len(rows):
                    each = rows, targets, points, codes, stiffness
                    rows, targets, points, codes, stiffness = (a.take(left, 0) for a in each)
            earlier_points = points
            points = stepper.step(rows, points, codes, stiffness, tuning.SPLITTING_RELAXATION)
        result[rows] = codes
        warnings.warn(
            f"Some codes had not settled after {tuning.SPLITTING_MOST_STEPS:,} steps. "
            "The atoms may be nearly dependent, or the codebook not convex.",
            RuntimeWarning,
            stacklevel=1,
        )
        return result


def _stiffening(point_moves: np.ndarray, code_moves: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Return factors for ρ that go half way, in its logarithm, to the penalty's curvature.

    At that ρ a code moves as far as its offset from its point does. The factors are powers of two,
    so that few steps are distinct.
    """
    offset_moves, most = point_moves - code_moves, tuning.STIFFNESS_MOST_FACTOR
    with np.errstate(all="ignore"):
        squares = row_products(offset_moves, offset_moves) / row_products(code_moves, code_moves)
    factors = np.fmin(np.fmax(squares**0.25, np.maximum(least, 1 / most)), most)
    return np.exp2(np.rint(np.log2(factors)))
