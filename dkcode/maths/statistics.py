"""The small sums from which atoms are updated."""

from dataclasses import dataclass, replace
from math import isqrt
from operator import add
from typing import Any, Self

import numpy as np

from dkcode.backends.cpu.sums import combination, times
from dkcode.matrices import Rows, dense


@dataclass(frozen=True)
class WorstRows:
    """The `limit` worst-fitted rows, worst first. Sums alone cannot replace a dead atom."""

    rows: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    limit: int
    #: Only for a picture, which names its rows, and shows some even if all fit exactly.
    numbers: Any = None

    @classmethod
    def among(
        cls, rows: Rows, weights: np.ndarray, errors: np.ndarray, limit: int, numbers: Any = None
    ) -> Self:
        """Rows without weight never count as worst; nor, without `numbers`, those with no error."""
        # A few rows set a bar that rules out most of the others.
        step = max(isqrt(len(errors) // (16 * limit + 1)), 1)
        few = errors[::step] * (weights[::step] > 0)
        few.sort()
        bar = few[-limit] if 0 < limit <= len(few) else 0
        (chosen,) = (errors >= bar if bar or numbers is not None else errors > 0).nonzero()
        chosen = chosen[weights[chosen] > 0]
        chosen = chosen[(-errors[chosen]).argsort(kind="stable")[:limit]]
        numbers = None if numbers is None else numbers[chosen]
        return cls(dense(rows[chosen]), weights[chosen], errors[chosen], limit, numbers)

    def __add__(self, other: Self) -> Self:
        if not len(self.rows):
            return other
        if not len(other.rows):
            return self
        return self.among(
            np.concatenate([self.rows, other.rows]),
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.errors, other.errors]),
            other.limit,
            None if other.numbers is None else np.append(self.numbers, other.numbers),
        )

    def first(self, count: int) -> Self:
        return type(self)(self.rows[:count], self.weights[:count], self.errors[:count], self.limit)


@dataclass(frozen=True)
class Statistics:
    """Weighted float64 sums over rows X with codes Y, for the atoms T that gave the codes.

    Holding Yᵀ(X − YT), not YᵀX, keeps them exact far from the origin.
    """

    code_gram: np.ndarray  # YᵀY: (K, K), or only the diagonal (K,) if codes never overlap
    residuals: np.ndarray  # Yᵀ(X − YT): (K, d)
    loss: float  # squared errors, and twice the penalties if the codebook has any
    weight: float
    worst: WorstRows
    penalty: float = 0.0

    @classmethod
    def of_matches(cls, match: Any, n_worst: int, rows: Rows, weights: np.ndarray) -> Self:
        """For one-hot codes, given a back end's matcher."""
        _, errors, counts, residuals = match(rows, weights)
        worst = WorstRows.among(rows, weights, errors, n_worst)
        return cls(counts, residuals, np.dot(weights, errors), counts.sum(), worst)

    @property
    def usage(self) -> np.ndarray:
        return self.code_gram if self.code_gram.ndim == 1 else self.code_gram.diagonal()

    @property
    def mean_loss(self) -> float:
        return self.loss / self.weight

    def __add__(self, other: Self) -> Self:
        return self._combined(1.0, other, 1.0, self.worst + other.worst)

    def _combined(self, own_factor: float, other: Self, factor: float, worst: WorstRows) -> Self:
        theirs = vars(other)
        sums = {
            name: combination(own_factor, own, factor, theirs[name])
            for name, own in vars(self).items()
            if name != "worst"
        }
        return type(self)(worst=worst, **sums)

    def scaled(self, factor: float) -> Self:
        """As if every weight were multiplied by `factor`. The worst rows are left out."""
        sums = {name: factor * value for name, value in vars(self).items() if name != "worst"}
        return type(self)(worst=self.worst.first(0), **sums)

    def blended(self, new: Self, rate: float) -> Self:
        """Return (1 − rate)·self + rate·new, with the new worst rows."""
        return self._combined(1 - rate, new, rate, new.worst)

    def of_atoms(self, chosen: np.ndarray) -> Self:
        """Leave out the atoms that are not `chosen`, which no code may use."""
        code_gram = self.code_gram[np.ix_(*[chosen] * self.code_gram.ndim)]
        return replace(self, code_gram=code_gram, residuals=self.residuals[chosen])

    def absorbed(self, shift: np.ndarray) -> np.ndarray:
        """Return YᵀY·shift: what the residuals lose when the atoms move by `shift`."""
        if self.code_gram.ndim == 1:
            return self.code_gram[:, None] * shift
        return times(self.code_gram, shift.astype(np.float64, copy=False))

    def after(self, shift: np.ndarray) -> Self:
        """Restate the residuals for moved atoms. The loss stays as it was measured."""
        if self.code_gram.ndim == 1:
            residuals = combination(1.0, self.residuals, -self.code_gram, shift)
        else:
            residuals = combination(1.0, self.residuals, -1.0, self.absorbed(shift))
        return type(self)(**vars(self) | {"residuals": residuals})


@dataclass(frozen=True)
class Score:
    """How well atoms fit rows, in weighted sums."""

    loss: float  # unlike that of `Statistics`, without the penalty
    penalty: float
    weight: float
    usage: np.ndarray  # (K,) the squares of each atom's coefficients
    labels: tuple[np.ndarray, ...] = ()  # by block, if they were asked for
    #: From `totals_of`, which tell the loss of the mean alone; or 0 if they are not known.
    totals: np.ndarray | float = 0.0
    residuals: np.ndarray | float = 0.0  # as in `Statistics`, where a stream will need them

    @classmethod
    def of(cls, sums: Statistics) -> Self:
        loss = sums.loss - 2 * sums.penalty
        return cls(loss, sums.penalty, sums.weight, sums.usage, residuals=sums.residuals)

    @property
    def total(self) -> float:
        """What a fit minimises, on the scale of `Statistics.loss`."""
        return self.loss + 2 * self.penalty

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, vars(self).values(), vars(other).values(), strict=True))


def totals_of(rows: Rows, weights: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """The sums of the weights, of the rows' squared lengths, and then of the rows."""
    return np.hstack([weights.sum(), np.dot(weights, squares), weights @ rows])


@dataclass(frozen=True)
class Anchor:
    """Stands for rows that a stream no longer holds, by the sums of their codes Y.

    The atoms T were fitted to those rows, so Yᵀ(X − YT) is taken as zero. With other atoms T₂, the
    same codes then lose ‖Y(T₂ − T)‖² more.
    """

    atoms: np.ndarray
    code_gram: np.ndarray  # YᵀY
    loss: float
    weight: float
    penalty: float

    @classmethod
    def of(cls, atoms: np.ndarray, sums: Statistics) -> Self:
        return cls(atoms, sums.code_gram, sums.loss, sums.weight, sums.penalty)

    def scaled(self, factor: float) -> Self:
        return _times(factor, self, ("code_gram", "loss", "weight", "penalty"))

    def at(self, atoms: np.ndarray) -> Statistics:
        """The statistics for other atoms, with the codes held fixed."""
        shift = np.subtract(atoms, self.atoms, dtype=np.float64)
        none = WorstRows(atoms[:0], np.empty(0), np.empty(0), 0)
        still = Statistics(self.code_gram, 0 * shift, self.loss, self.weight, none, self.penalty)
        moved = still.after(shift)
        return replace(moved, loss=self.loss - np.vdot(moved.residuals, shift))


@dataclass(frozen=True)
class Points:
    """Stands for rows that a stream no longer holds, by weighted points. None is such a row."""

    points: np.ndarray
    weights: np.ndarray
    #: What the rows add to any model's loss beyond the points: for means, the scatter about them.
    loss: float
    #: As in `Statistics`, the loss includes this twice.
    penalty: float = 0.0

    @property
    def weight(self) -> float:
        return float(self.weights.sum())

    def scaled(self, factor: float) -> Self:
        return _times(factor, self, ("weights", "loss", "penalty"))


def _times(factor: float, sums: Any, names: tuple[str, ...]) -> Any:
    return replace(sums, **{name: factor * getattr(sums, name) for name in names})
