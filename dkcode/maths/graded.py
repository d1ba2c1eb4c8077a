"""Moments of rows in which some columns dwarf the others, in spread or in offset.

Squaring such columns would round the others away. So their share of the scatter matrix stays
unsquared, as the first rows of a QR factor: C = factorᵀ·factor + scatter.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.linalg
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.maths.moments import Centred, Moments, centred, probed
from dkcode.matrices import Rows, squared_lengths

#: Squares that differ by more than this factor are kept apart, which leaves ten digits.
LARGE = 1e6
#: If all directions but one hold less than this share of the scatter, squaring rounds them away.
DWARFED = 1e-9
# What QR leaves of a column that repeats another, as a share of its length.
_QR_ROUNDING = 4 * np.finfo(float).eps


@dataclass(frozen=True)
class GradedMoments(Moments):
    """`scatter` and `trace` leave out the factor's share."""

    factor: np.ndarray  # independent rows, the longest first
    mean_remainder: np.ndarray  # what rounding took from the mean
    #: About the scatter of one of the small columns.
    small: float
    room: int  # this many columns may count as large, and the factor may have this many rows
    probe: np.ndarray | None

    @property
    def total(self) -> float:
        return self.trace + float(np.vdot(self.factor, self.factor))

    def __add__(self, other: Moments) -> Self:
        other = other if isinstance(other, GradedMoments) else self._as_graded(other)
        if not (self.weight and other.weight):
            return self if self.weight else other  # type: ignore[return-value]
        weight = self.weight + other.weight
        share = other.weight / weight
        gap = (other.mean - self.mean) + (other.mean_remainder - self.mean_remainder)
        move = self.mean_remainder + share * gap
        mean, between = self.mean + move, np.sqrt(self.weight * share) * gap
        small = self.small + other.small
        if 1 in (self.n_rows, other.n_rows):  # a single row has no scatter of its own to go by
            small += _small_scatter(np.square(between), _most_large(between, self.room))
        return replace(
            self,
            n_rows=self.n_rows + other.n_rows,
            weight=weight,
            mean=mean,
            probed_mean=probed(mean, self.probe),
            mean_remainder=(self.mean - mean) + move,
            scatter=self.scatter + other.scatter,
            trace=self.trace + other.trace,
            small=small,
        )._with_factor(self.factor, other.factor, between)

    def __radd__(self, other: Moments) -> Self:
        return self._as_graded(other) + self

    def scaled(self, factor: float) -> Self:
        rows = np.sqrt(factor) * self.factor
        return replace(super().scaled(factor), factor=rows, small=factor * self.small)

    def whole(self) -> Moments:
        scatter = self.scatter + self.factor.T @ probed(self.factor, self.probe)
        return Moments(self.n_rows, self.weight, self.mean, self.probed_mean, scatter, self.total)

    def about_zero(self) -> Self:
        zero = np.zeros_like(self.mean)
        moved = replace(self, mean=zero, mean_remainder=zero, probed_mean=probed(zero, self.probe))
        return moved._with_factor(self.factor, np.sqrt(self.weight) * self.mean)

    def _as_graded(self, plain: Moments) -> Self:
        """Plain moments as graded ones, with an empty factor."""
        no_rows, zeros = self.factor[:0], 0 * self.mean_remainder
        return replace(self, **vars(plain), factor=no_rows, mean_remainder=zeros, small=0.0)

    def _with_factor(self, *parts: np.ndarray) -> Self:
        """Turn these rows into a factor. What is short enough to be squared joins `scatter`."""
        rows = np.vstack(parts)
        # Sorted rows and pivoted columns keep each row's rounding in proportion to that row.
        rows = rows[np.argsort(-squared_lengths(rows), kind="stable")]
        upper, order = scipy.linalg.qr(rows, mode="r", pivoting=True)
        rows = _without_rounding(upper)[:, np.argsort(order)]
        is_long = squared_lengths(rows) > LARGE * self.small
        if self.probe is not None:  # a probe is used where d × d numbers are too many
            is_long[self.room :] = False
        short = rows[~is_long]
        scatter = short.T @ probed(short, self.probe)
        scatter += self.scatter
        trace = self.trace + np.vdot(short, short)
        return replace(self, factor=rows[is_long], scatter=scatter, trace=trace)


def moments_of_rows(
    rows: Rows, weights: np.ndarray, probe: np.ndarray | None, room: int
) -> Moments:
    """Return plain moments, unless they would lose the small columns."""
    block = centred(rows, weights)
    # Large columns are made dense, so sparse rows may have only a few.
    most_large = room if issparse(rows) else _most_large(block.squares, room)
    sizes = block.squares + weights.sum() * np.square(block.mean)
    if has_large_columns(sizes, block.squares, most_large):
        moments: Moments = _graded(block, probe, room, most_large)
    else:
        moments = Moments.of(block, probe)
    may_all_be_large = probe is None and (not issparse(rows) or rows.shape[1] <= room)
    if may_all_be_large and _has_one_direction(moments):
        return _graded(centred(rows, weights), probe, room, None)
    return moments


def factor_of(moments: Moments) -> np.ndarray:
    if isinstance(moments, GradedMoments):
        return moments.factor
    return np.empty((0, len(moments.mean)))


def has_large_columns(sizes: np.ndarray, squares: np.ndarray, most_large: int | None) -> bool:
    """Whether a column's squares about some point dwarf the scatter of the small columns.

    By default, half of the columns may be large.
    """
    if (largest := sizes.max()) <= LARGE * squares.min():
        return False
    if most_large is None:
        most_large = _most_large(squares, tuning.LARGE_COLUMNS)
    return bool(largest > LARGE * _small_scatter(squares, most_large))


def are_graded(squares: np.ndarray) -> bool:
    """Whether any of these columns is large beside any other."""
    return bool(squares.max() > LARGE * _small_scatter(squares, len(squares)))


def _has_one_direction(moments: Moments) -> bool:
    """Whether the columns share something that dwarfs all else, such as a time or a far row."""
    nearly_all = (1 - DWARFED) * moments.trace
    row = moments.scatter[widest := moments.scatter.diagonal().argmax()]
    if moments.n_rows <= 2 or row[widest] >= nearly_all:
        return False
    # At rank one, a row's square is its diagonal entry times the trace. That saves a long read.
    if (
        scipy.linalg.norm(row, check_finite=False)
        < abs(row[widest]) ** 0.5 * (nearly_all / 2) ** 0.5
    ):
        return False
    # Only at rank one is the Frobenius norm as large as its trace.
    return bool(scipy.linalg.norm(moments.scatter.ravel(), check_finite=False) > nearly_all)


def _graded(
    block: Centred, probe: np.ndarray | None, room: int, most_large: int | None
) -> GradedMoments:
    """With no `most_large`, every column that varies counts as large."""
    mean_remainder = block.refine()
    small = 0.0 if most_large is None else _small_scatter(block.squares, most_large)
    large = np.flatnonzero(block.squares > LARGE * small)
    directions, upper = np.linalg.qr(block.columns(large))
    # The small columns' part along the large ones moves from their scatter into the factor.
    factor = block.combined(directions)
    factor[:, large] = 0
    if probe is None:
        scatter = block.scatter(None) - factor.T @ factor
        scatter[:, large] = 0
    else:
        of_small = probe.copy()
        of_small[large] = 0
        scatter = block.scatter(of_small) - factor.T @ (factor @ of_small)
    scatter[large] = 0
    trace = max(np.delete(block.squares, large).sum() - np.vdot(factor, factor), 0.0)
    factor[:, large] = _without_rounding(upper)
    moments = GradedMoments(
        n_rows=int(np.count_nonzero(block.weights)),
        weight=block.weights.sum(),
        mean=block.mean,
        probed_mean=probed(block.mean, probe),
        scatter=scatter,
        trace=trace,
        factor=factor,
        mean_remainder=mean_remainder,
        small=small,
        room=room,
        probe=probe,
    )
    return moments._with_factor(factor) if len(factor) else moments


def _most_large(by_column: np.ndarray, room: int) -> int:
    """Without a limit, one nearly constant column would make all the others large."""
    return max(room, int(np.count_nonzero(by_column)) // 2)


def _small_scatter(squares: np.ndarray, most_large: int) -> float:
    """The largest square once `most_large` are set aside, but at least the least positive one."""
    positive = squares[squares > 0]
    place = max(len(positive) - 1 - most_large, 0)
    return float(np.partition(positive, place)[place]) if len(positive) else 0.0


def _without_rounding(upper: np.ndarray) -> np.ndarray:
    return np.where(np.abs(upper) > _QR_ROUNDING * np.linalg.norm(upper, axis=0), upper, 0)
