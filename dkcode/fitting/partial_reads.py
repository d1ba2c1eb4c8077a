"""Under a budget in passes or in seconds: how much to read, and the loss of the rest.

In an ordered store, the blocks that training read say nothing of the others.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from math import isfinite
from operator import add

import numpy as np

from dkcode import tuning
from dkcode.matrices import Block
from dkcode.runtime import Blocks, Run, even_edges

# Multiples of this fall evenly between 0 and 1, and in step with nothing.
_GOLDEN = (5**0.5 - 1) / 2

#: Gives a block's weighted sums.
Measure = Callable[[Block], np.ndarray]


def mean_of_all(
    blocks: Blocks, known_blocks: Sequence[int], known: np.ndarray, measure: Measure, run: Run
) -> np.ndarray:
    """Estimate means over all rows, given those over the rows of `known_blocks`."""
    others = sorted(set(range(len(blocks))).difference(known_blocks))
    if not others:
        return known
    chosen = _choose(others, round(len(blocks) * run.journal.rows_read / blocks.n_rows))
    aside = run.aside().stage("estimate")  # the checkpoint may stand within another stage
    sums = blocks.reduce(partial(_in_pieces, measure, len(chosen)), aside, chosen)
    run.journal.rows_read += blocks.rows_in(chosen)
    if not sums[-1]:
        return known
    share = blocks.rows_in(others) / blocks.n_rows
    return (1 - share) * known + share * sums[:-1] / sums[-1]


def _choose(among: Sequence[int], n_read: int) -> list[int]:
    """One from each of some equal stretches. Even steps would keep pace with training's own."""
    count = max(min(n_read, len(among) // 2), tuning.LEAST_ESTIMATE_BLOCKS)
    count = min(count, tuning.MOST_ESTIMATE_BLOCKS, len(among))
    stretches = enumerate(pairwise(even_edges(len(among), count)))
    return [among[start + _offset(place, stop - start)] for place, (start, stop) in stretches]


def _in_pieces(measure: Measure, n_blocks: int, block: Block) -> np.ndarray:
    """Return the sums and last the weight, from pieces that stand for the whole block."""
    n_rows, sums = len(block.weights), []
    is_whole = n_rows <= tuning.ESTIMATE_ROWS // n_blocks
    n_pieces = 1 if is_whole else tuning.ESTIMATE_PIECES // n_blocks
    for place, (start, stop) in enumerate(pairwise(even_edges(n_rows, n_pieces))):
        size = min(tuning.ESTIMATE_ROWS // (n_blocks * n_pieces), stop - start)
        first = start + _offset(place, stop - start - size + 1)
        rows = slice(first, first + size)
        weights = block.weights[rows] * ((stop - start) / size)
        piece = Block(block.rows[rows], weights, block.start + first)
        sums.append(np.append(measure(piece), weights.sum()))
    return reduce(add, sums)


def _offset(place: int, size: int) -> int:
    return int((0.5 + place * _GOLDEN) % 1 * size)


def share_to_read(blocks: Blocks, most: float, of_time: float, run: Run) -> float:
    """At most the share `most` of the blocks, and within the share `of_time` of the time left."""
    if blocks.weights:  # the weight may all lie in the blocks that would be left out
        return 1.0
    is_timed, least = isfinite(run.clock.seconds_left), tuning.LEAST_TIMED_BLOCKS / len(blocks)

    def affordable(run: Run) -> float:
        if not is_timed or least >= 1 or blocks.source.resident:
            return most
        which, start = blocks.spread(blocks.executor.n_threads() / len(blocks)), time.monotonic()
        blocks.reduce(lambda block: 0, run, which)
        seconds = (time.monotonic() - start) * len(blocks) / len(which)
        return min(most, max(of_time * run.clock.seconds_left / seconds, least))

    share = run.part("share").once(affordable)
    if share < most and not is_timed:
        raise ValueError(
            "The checkpoint is of another fit: under max_time, it read only a part of the data. "
            "Delete it to start again."
        )
    return share
