"""The small sums from which atoms are updated."""

from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, Self

import numpy as np

from dkcode.matrices import Rows, dense
from dkcode.records import recorded


@recorded
@dataclass(frozen=True)
class WorstRows:
    """The `limit` worst-fitted rows, worst first. Sums alone cannot replace a dead atom."""

    rows: np.ndarray
    weights: np.ndarray
    errors: np.ndarray
    limit: int

    @classmethod
    def among(cls, rows: Rows, weights: np.ndarray, errors: np.ndarray, limit: int) -> Self:
        """Rows without weight, or with no error, never count as worst."""
        # A few rows set a bar that rules out most of the others.
        step = max(isqrt(len(errors) // (16 * limit + 1)), 1)
        few = np.sort(errors[::step] * (weights[::step] > 0))
        bar = few[-limit] if 0 < limit <= len(few) else 0
        chosen = np.flatnonzero(errors >= bar if bar else errors > 0)
        chosen = chosen[weights[chosen] > 0]
        chosen = chosen[np.argsort(-errors[chosen], kind="stable")[:limit]]
        return cls(dense(rows[chosen]), weights[chosen], errors[chosen], limit)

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
        )

    def first(self, count: int) -> Self:
        return replace(
            self, rows=self.rows[:count], weights=self.weights[:count], errors=self.errors[:count]
        )


@recorded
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

    @property
    def usage(self) -> np.ndarray:
        return self.code_gram if self.code_gram.ndim == 1 else self.code_gram.diagonal()

    @property
    def mean_loss(self) -> float:
        return self.loss / self.weight

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.code_gram + other.code_gram,
            self.residuals + other.residuals,
            self.loss + other.loss,
            self.weight + other.weight,
            self.worst + other.worst,
            self.penalty + other.penalty,
        )

    def scaled(self, factor: float) -> Self:
        """As if every weight were multiplied by `factor`. The worst rows are left out."""
        sums = ("code_gram", "residuals", "loss", "weight", "penalty")
        return replace(_times(factor, self, sums), worst=self.worst.first(0))

    def blended(self, new: Self, rate: float) -> Self:
        """Return (1 − rate)·self + rate·new, with the new worst rows."""
        return replace(self.scaled(1 - rate) + new.scaled(rate), worst=new.worst)

    def of_atoms(self, chosen: np.ndarray) -> Self:
        """Leave out the atoms that are not `chosen`, which no code may use."""
        code_gram = self.code_gram[np.ix_(*[chosen] * self.code_gram.ndim)]
        return replace(self, code_gram=code_gram, residuals=self.residuals[chosen])

    def absorbed(self, shift: np.ndarray) -> np.ndarray:
        """Return YᵀY·shift: what the residuals lose when the atoms move by `shift`."""
        if self.code_gram.ndim == 1:
            return self.code_gram[:, None] * shift
        return self.code_gram @ shift

    def after(self, shift: np.ndarray) -> Self:
        """Restate the residuals for moved atoms. The loss stays as it was measured."""
        return replace(self, residuals=self.residuals - self.absorbed(shift))


@recorded
@dataclass(frozen=True)
class Anchor:
    """The sums of rows that are gone, for the atoms T that were fitted to them."""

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


@recorded
@dataclass(frozen=True)
class Points:
    """Weighted points that stand for rows that are gone. None of them is such a row."""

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
