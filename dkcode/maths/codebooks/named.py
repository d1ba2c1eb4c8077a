"""The codebooks of k-means, PCA, NMF, sparse coding and dictionary learning."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import ClassVar

import numpy as np

from dkcode import parameters, tuning
from dkcode.backends.cpu import nearest
from dkcode.backends.cpu.encoders.active_set import bounded_codes, l1_ball_encoder, l1_codes
from dkcode.backends.cpu.encoders.pursuit import pursuit_encoder
from dkcode.backends.cpu.sums import l1_lengths
from dkcode.maths.codebooks.base import Codebook, PreparedCodebook, Summariser, as_float64
from dkcode.maths.encoders import Encoder, Ridge
from dkcode.maths.proximal import ball_encoder
from dkcode.maths.statistics import Statistics

# Up to the first p, and from the second, a ball is that of 1 or of inf to within the duality gap.
_NEARLY_ONE, _NEARLY_INFINITE = 1 + 1e-10, 1e10


@dataclass(frozen=True)
class OneHot(Codebook):
    """Each row is stood for by one atom."""

    mixes_atoms: ClassVar[bool] = False
    momentum: ClassVar[float] = 0.0

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        labels = np.argmin(gram.diagonal() - 2 * correlations, axis=1)
        return (labels[:, None] == np.arange(len(gram))).astype(np.float64)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        return tuning.matching_work(n_atoms, n_entries)

    def scratch_bytes(self, n_atoms: int, width: int) -> int:
        return 8 * (4 * n_atoms * (width + 8) + nearest.TILE_ROWS * (n_atoms + width))

    def summariser(self, atoms: np.ndarray, n_worst: int, sparse: bool) -> Summariser:
        return partial(Statistics.of_matches, nearest.Matcher(atoms), n_worst)

    def recode(self, statistics: Statistics, atoms: np.ndarray, dead: np.ndarray) -> Statistics:
        """As in scikit-learn, the clusters that give up a row move without it."""
        worst = statistics.worst.first(len(dead))
        dead = dead[: len(worst.rows)]
        if not len(dead) or statistics.code_gram.ndim == 2:  # as with a subclass's own codes
            return statistics
        _, _, lost, lost_residuals = nearest.assign(worst.rows, worst.weights, atoms)
        counts, residuals = statistics.usage - lost, statistics.residuals - lost_residuals
        # An atom that gave up all its rows must keep no trace of rounding.
        emptied = lost >= statistics.usage * (1 - 1e-12)
        counts[emptied] = residuals[emptied] = 0
        counts[dead] = worst.weights
        residuals[dead] = worst.weights[:, None] * (worst.rows - atoms[dead].astype(np.float64))
        return replace(statistics, code_gram=counts, residuals=residuals)


@dataclass(frozen=True)
class Linear(PreparedCodebook):
    """Any code."""

    def encoder(self, gram: np.ndarray) -> Encoder:
        # At length one, a short atom is not mistaken for a dependent one.
        scales = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
        ridge = Ridge(scales[:, None] * gram * scales)
        return lambda correlations: ridge.codes(correlations * scales) * scales


@dataclass(frozen=True)
class NonNegative(Codebook):
    """Codes with no negative coefficient."""

    momentum: ClassVar[float] = tuning.NON_NEGATIVE_MOMENTUM
    traps_atoms: ClassVar[bool] = False

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        return bounded_codes(as_float64(correlations), as_float64(gram), 0, np.inf)


@dataclass(frozen=True)
class LpBall(PreparedCodebook):
    """Codes with ‖y‖ₚ ≤ radius, for 1 ≤ p ≤ inf."""

    p: float = 1
    radius: float = 1

    def __post_init__(self) -> None:
        if isinstance(self.p, bool) or not isinstance(self.p, Real) or not self.p >= 1:
            raise ValueError(
                f"p must be a number from 1 to inf, not {self.p!r}. Below 1 the ball is not "
                "convex, so no encoder can promise the best code. For sparser codes than p=1 "
                "gives, use DictionaryLearning with n_nonzero_coefs."
            )
        parameters.non_negative("radius", self.radius)

    def encoder(self, gram: np.ndarray) -> Encoder:
        if self.radius == 0:
            return np.zeros_like
        if self.p <= _NEARLY_ONE:
            return l1_ball_encoder(gram, self.radius)
        if self.p == 2:
            return partial(Ridge(gram).codes, radius=self.radius)
        if self.p >= _NEARLY_INFINITE:
            return _box_encoder(gram, self.radius / len(gram) ** (1 / self.p))
        return ball_encoder(gram, self.p, self.radius)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        is_direct = self.p == 2 or not _NEARLY_ONE < self.p < _NEARLY_INFINITE
        effort = 0 if is_direct else tuning.LP_BALL_EFFORT
        return super().row_work(n_atoms, n_entries) + effort * super().row_work(n_atoms, 0)


def _box_encoder(gram: np.ndarray, bound: float) -> Encoder:
    """Where the box holds the least-squares code, two products spare freeing every atom."""
    least_squares = Linear().encoder(gram)

    def encode(correlations: np.ndarray) -> np.ndarray:
        codes = least_squares(correlations)
        outside = ~(np.abs(codes) <= bound).all(axis=1)
        codes[outside] = bounded_codes(correlations[outside], gram, -bound, bound)
        return codes

    return encode


@dataclass(frozen=True)
class Lasso(Codebook):
    """Any code, at the penalty alpha·‖y‖₁."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        parameters.non_negative("alpha", self.alpha)

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        return l1_codes(as_float64(correlations), as_float64(gram), penalty=self.alpha)

    def penalty(self, codes: np.ndarray) -> np.ndarray:
        return self.alpha * l1_lengths(as_float64(codes))


@dataclass(frozen=True)
class OMP(PreparedCodebook):
    """Codes with at most `n_nonzero_coefs` non-zeros, found by orthogonal matching pursuit."""

    n_nonzero_coefs: int
    is_exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        parameters.integer("n_nonzero_coefs", self.n_nonzero_coefs, 1)

    def encoder(self, gram: np.ndarray) -> Encoder:
        return pursuit_encoder(gram, int(self.n_nonzero_coefs))
