"""A shuffled sample of the rows, drawn in one pass and held in the client's memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dkcode.data.blocks import Block, Blocks
from dkcode.data.plan import Plan
from dkcode.data.scheduler import LocalScheduler
from dkcode.data.sources import in_memory
from dkcode.matrices import Rows, dense, stack

# Up to this many bytes, equal rows are merged, so that weights and repeats give one result.
_MERGED_BYTES = 2**20


@dataclass(frozen=True)
class Sample:
    """Rows in random order, with positive weights that undo their chances of being drawn."""

    rows: Rows
    weights: np.ndarray
    drawn_from: Blocks

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def is_whole(self) -> bool:
        return self.drawn_from.plan.sample_rows >= self.drawn_from.n_weighted

    def thinned(self, n_rows: int) -> Self:
        """Keep about `n_rows`, heavy rows more often. Of equal weights, these are the first."""
        if n_rows >= len(self) or not np.ptp(self.weights):
            return type(self)(self.rows[:n_rows], self.weights[:n_rows], self.drawn_from)
        chances = np.minimum(n_rows / 2 * (1 / len(self) + self.weights / self.weights.sum()), 1)
        kept = np.arange(len(self)) < chances * len(self)  # a row's place is already random
        return type(self)(self.rows[kept], self.weights[kept] / chances[kept], self.drawn_from)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], width: int) -> Self:
        """Apply a function of dense rows on the client's threads."""
        rows = np.empty((len(self), width), self.rows.dtype)

        def fill(block: Block) -> int:
            rows[block.start : block.start + len(block.rows)] = function(block.rows)
            return 0

        self.blocks(rows.size // 2**20).reduce(fill)
        return type(self)(rows, self.weights, self.drawn_from)

    def blocks(self, n_blocks: int) -> Blocks:
        """Cut the sample evenly, to be read by the client's threads."""
        n_blocks = min(max(n_blocks, 1), len(self))
        edges = [len(self) * index // n_blocks for index in range(n_blocks + 1)]
        plan = Plan(edges, 0, keep=False, max_tasks=self.drawn_from.plan.max_tasks)
        rows, weights = in_memory(self.rows), in_memory(self.weights)
        progress = self.drawn_from.progress
        return Blocks(
            rows, weights, plan, LocalScheduler(), progress, label="sample round", is_checked=True
        )


def draw_sample(blocks: Blocks, rng: np.random.Generator) -> Sample:
    """Draw about `plan.sample_rows` rows from the whole source, heavy rows more often."""
    wanted, n_weighted = blocks.plan.sample_rows, blocks.n_weighted
    # Half of a row's chance follows its weight and half is even, so no few rows take it all.
    even = 1.0 if wanted >= n_weighted else wanted / n_weighted / 2
    draw = partial(_draw, even, wanted / blocks.total_weight / 2, int(rng.integers(2**63)))
    pieces = list(blocks.reduce(draw))
    n_rows = sum(len(weights) for _, weights in pieces)
    if not n_rows:
        raise ValueError("There is nothing to fit: the rows are all zero, or have no weight.")
    is_small = n_rows * blocks.source.dtype.itemsize * blocks.width <= _MERGED_BYTES
    if is_small or blocks.source.is_sparse:
        rows, weights = map(stack, zip(*pieces, strict=True))
        pieces.clear()
        if is_small:
            rows, weights = _merge_equal(rows, weights)
        order = np.argsort(rng.permutation(len(weights)))
        return Sample(rows[order], weights[order], blocks)
    # Dense pieces go straight to their places, which saves a copy.
    rows, weights = np.empty((n_rows, blocks.width), blocks.source.dtype), np.empty(n_rows)
    places = rng.permutation(n_rows)
    while pieces:
        piece_rows, piece_weights = pieces.pop()
        here, places = places[: len(piece_rows)], places[len(piece_rows) :]
        rows[here], weights[here] = piece_rows, piece_weights
    return Sample(rows, weights, blocks)


def luck_of(start: int, n_rows: int, seed: int) -> np.ndarray:
    """A uniform number for each row, the same however the rows are cut into blocks."""
    return np.random.Generator(np.random.PCG64(seed).advance(start)).random(n_rows)


def _draw(
    even: float, per_weight: float, seed: int, block: Block
) -> tuple[tuple[Rows, np.ndarray]]:
    chances = np.minimum(even + per_weight * block.weights, 1) * (block.weights > 0)
    drawn = luck_of(block.start, len(chances), seed) < chances
    rows = block.rows if drawn.all() else block.rows[drawn]
    return ((rows, block.weights[drawn] / chances[drawn]),)


def _merge_equal(rows: Rows, weights: np.ndarray) -> tuple[Rows, np.ndarray]:
    # Sorted by value, the rows come in an order that no change of units alters.
    values = dense(rows)
    order = np.lexsort(values.T)
    first = np.flatnonzero(np.append(True, np.diff(values[order], axis=0).any(axis=1)))
    return rows[order[first]], np.add.reduceat(weights[order], first)
