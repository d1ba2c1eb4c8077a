"""Measure models' errors on rows, in float64 and in one pass."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dkcode import tuning
from dkcode.matrices import Block, squared_lengths
from dkcode.models.base import Model
from dkcode.runtime import Blocks, Run


@dataclass(frozen=True)
class Tally:
    n_rows: int
    total: float  # of the errors, clipped
    squares: float
    unclipped_total: float
    n_clipped: int
    #: The largest length, and its row.
    farthest: tuple[float, int]

    def __add__(self, other: Self) -> Self:
        sums = {name: value + vars(other)[name] for name, value in vars(self).items()}
        sums["farthest"] = max(self.farthest, other.farthest)
        return type(self)(**sums)

    @property
    def mean(self) -> float:
        return self.total / self.n_rows

    @property
    def variance(self) -> float:
        return max(self.squares - self.total * self.mean, 0) / (self.n_rows - 1)


class Origin(NamedTuple):
    """The mean of a few rows, which are then left out of everything else."""

    point: np.ndarray | float = 0.0
    numbers: tuple[int, ...] = ()
    reach: float = 0.0  # of these rows, from that mean


def draw_origin(blocks: Blocks, run: Run) -> Origin:
    """Pick rows by number alone, and read only the blocks that hold them."""
    size = min(tuning.ORIGIN_ROWS, blocks.n_rows // tuning.ROWS_AN_ORIGIN_ROW)
    if not size or blocks.source.is_sparse:
        return Origin()
    numbers = np.sort(np.random.default_rng(0).choice(blocks.n_rows, size, replace=False))
    which = np.unique(np.searchsorted(blocks.plan.edges, numbers, "right") - 1).tolist()
    rows = np.concatenate(blocks.reduce(partial(_pick, numbers), run, which), dtype=np.float64)
    mean = rows.mean(axis=0)
    return Origin(mean, tuple(numbers.tolist()), float(squared_lengths(rows - mean).max() ** 0.5))


def _places(numbers: Any, block: Block) -> np.ndarray:
    places = np.asarray(numbers, int) - block.start
    return places[(places >= 0) & (places < len(block.weights))]


def _pick(numbers: np.ndarray, block: Block) -> tuple[np.ndarray]:
    return (block.rows[_places(numbers, block)],)


def tally_of(model: Model, kernel: Any, cap: float, origin: Origin, block: Block) -> Tally:
    """Lengths are measured in the `kernel`'s space, or without one from the `origin`."""
    rows, counted = block.rows.astype(np.float64, copy=False), block.weights > 0
    counted[_places(origin.numbers, block)] = False
    errors = model.errors(block._replace(rows=rows))[counted]
    if kernel:
        squares = kernel.diagonal(rows, block.start)
    else:
        squares = squared_lengths(rows - origin.point if origin.numbers else rows)
    squares = np.where(counted, squares, 0)
    row, clipped = int(squares.argmax()), np.minimum(errors, cap)
    farthest = float(np.sqrt(max(squares[row], 0))), block.start + row
    sums = float(clipped.sum()), float(clipped @ clipped), float(errors.sum())
    return Tally(len(errors), *sums, int(np.sum(errors > cap)), farthest)
