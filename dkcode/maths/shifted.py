"""Products of rows less an origin, in float64, for solvers that centre their results afterwards.

The origin lies near the rows, so nothing cancels. It need not be their mean, which takes a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd
from typing import Self

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode import threads, tuning
from dkcode.backends.cpu.centring import column_sums, column_sums_about, subtract_origin
from dkcode.backends.cpu.products import csr_parts, transposed_product
from dkcode.backends.cpu.thin_products import GROUP, strip_times
from dkcode.maths.graded import GradedMoments
from dkcode.matrices import Block, Rows, dense, recentred, stack


@dataclass(frozen=True)
class ColumnSums:
    """Weighted, of the rows less the origin and of their squares."""

    sums: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, origin: np.ndarray, block: Block, start: int = 0, stop: int | None = None) -> Self:
        """Of sparse rows, only for all columns."""
        rows, weights = block.rows, block.weights
        if issparse(rows):
            return cls(*column_sums(csr_parts(_less(rows, origin)), weights, len(origin)))
        return cls(*column_sums_about(rows, origin, weights, start, stop or len(origin)))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.sums + other.sums, self.squares + other.squares)

    def scaled(self, factor: float) -> Self:
        return type(self)(factor * self.sums, factor * self.squares)

    def centred_squares(self, weight: float) -> np.ndarray:
        return np.maximum(self.squares - self.sums * (self.sums / weight), 0)

    def moved(self, step: np.ndarray, weight: float) -> Self:
        """About the origin plus this step."""
        sums = self.sums - weight * step
        return replace(self, sums=sums, squares=self.centred_squares(weight) + sums**2 / weight)

    def moments(self, origin: np.ndarray, weights: np.ndarray, center: bool) -> GradedMoments:
        """With no scatter matrix. Without `center`, the origin must be zero."""
        weight, nothing = weights.sum(), np.empty((len(origin), 0))
        shift = self.sums / weight if center else origin
        return GradedMoments(
            n_rows=int(np.count_nonzero(weights)),
            weight=weight,
            mean=(mean := origin + shift),
            probed_mean=nothing[0],
            scatter=nothing,
            trace=float((self.centred_squares(weight) if center else self.squares).sum()),
            factor=nothing.T,
            mean_remainder=(origin - mean) + shift,
            small=0.0,
            room=0,
            probe=nothing,
        )


def origin_of(center: bool, block: Block) -> np.ndarray:
    """As much of the heaviest row as keeps the rows sparse. Constant columns become zero."""
    if not center:
        return np.zeros(block.rows.shape[1])
    row = dense(block.rows[[np.argmax(block.weights)]])[0].astype(np.float64)
    return recentred(block.rows, row)[1] if issparse(block.rows) else row


def gram_tile(block: Block, origin: np.ndarray, *band: Block) -> np.ndarray:
    """Return the products of the band's rows with the block's, shape (band, block)."""
    own, held = block.rows, [each.rows for each in band]
    if issparse(own):
        across = csr_array(_less(own, origin).T, dtype=np.float64)
        return np.vstack([(_less(rows, origin) @ across).toarray() for rows in held])
    is_tall = len(own) >= tuning.TALL_GRAM_BLOCK

    def share(columns: slice) -> np.ndarray:
        if is_tall:
            return _strip(held, origin, columns) @ _strip([own], origin, columns).T
        vectors = _strip([own], origin, columns, -len(own) % GROUP)
        return np.vstack([strip_times(rows, origin, vectors, columns.start) for rows in held])

    height = sum(map(len, held)) if is_tall else len(own)
    cuts = strips(slice(0, len(origin)), height, is_thin=not is_tall)
    return reduce(iadd, map(share, cuts))[:, : len(own)]


def combined(
    columns: slice, amounts: np.ndarray, origin: np.ndarray, *band: Block
) -> tuple[np.ndarray, ColumnSums]:
    """Within these columns, return amounts · the band's rows, and the band's sums."""
    weights = np.concatenate([block.weights for block in band])
    if issparse(band[0].rows):
        rows, own = stack([block.rows[:, columns] for block in band]), origin[columns]
        found = transposed_product(_less(rows, own), amounts.T).T
        return found, ColumnSums.of(own, Block(rows, weights, 0))
    sums = [ColumnSums.of(origin, block, columns.start, columns.stop) for block in band]
    return mixes(amounts, [block.rows for block in band], origin, columns), reduce(iadd, sums)


def mixes(
    amounts: np.ndarray, band: Sequence[np.ndarray], origin: np.ndarray, columns: slice
) -> np.ndarray:
    """Return amounts · (dense rows − origin), within these columns."""
    found = np.empty((len(amounts), columns.stop - columns.start))

    def fill(strip: slice) -> None:
        own = found[:, strip.start - columns.start : strip.stop - columns.start]
        np.matmul(amounts, _strip(band, origin, strip), out=own)

    threads.each(fill, strips(columns, amounts.shape[1]))
    return found


def strips(columns: slice, n_rows: int, is_thin: bool = False) -> list[slice]:
    """Cut columns, so that a strip of this many rows stays in cache."""
    size = tuning.strip_columns(n_rows, is_thin)
    starts = range(columns.start, columns.stop, size)
    return [slice(start, min(start + size, columns.stop)) for start in starts]


def _strip(
    band: Sequence[np.ndarray], origin: np.ndarray, columns: slice, n_zeros: int = 0
) -> np.ndarray:
    """Some columns of the rows less the origin, followed by rows of zeros."""
    strip, top = np.empty((sum(map(len, band)) + n_zeros, columns.stop - columns.start)), 0
    for rows in band:
        subtract_origin(len(rows), 0, strip[top:], rows, origin, columns.start)
        top += len(rows)
    strip[top:] = 0
    return strip


def _less(rows: Rows, origin: np.ndarray) -> Rows:
    """For sparse rows."""
    if not origin.any():
        return rows
    return rows - csr_array(np.ones((rows.shape[0], 1))) @ csr_array(origin[None])
