"""Draw a sample in one pass, and shuffle it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter

import numpy as np

from dkcode import threads, tuning
from dkcode.io.checks import NothingToFit
from dkcode.matrices import Block, Rows, dense, stack, taken
from dkcode.runtime import tree, visits
from dkcode.runtime.blocks import Blocks, OnWorkers
from dkcode.runtime.run import Run, ignore
from dkcode.runtime.sample import Drawn, Origin, Sample, SampleOnWorker, Weighted


def draw_sample(blocks: Blocks, run: Run, share: float = 1.0) -> Drawn:
    """Draw about `plan.sample_rows` rows from a share of the blocks, heavy rows more often."""
    run, wanted, which = run.stage("sample"), blocks.plan.sample_rows, sampled_blocks(blocks, share)
    share = blocks.rows_in(which) / blocks.n_rows
    seeds = run.rng.integers(2**63, size=2).tolist()
    draw = partial(_draw, chances_for(wanted / share, blocks), seeds[0])
    origin, is_whole = Origin.of(blocks), share == 1 and wanted >= blocks.n_weighted
    # A checkpoint holds the rows if the client had them, and otherwise only that they were drawn.
    saved, record = run.resume(None)
    if saved:
        return Sample(saved, origin, is_whole)
    reading, record = (run, record) if saved is None else (run.aside(), ignore)
    if run.executor.shares_memory:
        record(held := shuffled(seeds[1], list(blocks.reduce(draw, reading, which))))
        return Sample(held, origin, is_whole)
    workers, parts = OnWorkers(run.executor, run), blocks.keep_sums(draw, reading, which)
    shuffle = partial(visits.with_own_threads, partial(_from_parts, seeds[1], origin, is_whole))
    (kept,) = workers.keep("shuffle", shuffle, [tuple(parts)])
    (shape,) = workers.fetch("shuffle", attrgetter("shape"), [(kept,)])
    record(())
    return SampleOnWorker(kept, shape, is_whole)


def sampled_blocks(blocks: Blocks, share: float) -> Sequence[int]:
    """The blocks from which a sample is drawn: that share, or more if it needs more rows."""
    return blocks.spread(max(share, min(blocks.plan.least_sample / blocks.n_weighted, 1)))


def chances_for(wanted: float, blocks: Blocks) -> Callable[[Block], np.ndarray]:
    """Half of a row's chance follows its weight and half is even, so no few rows take it all."""
    even = 1.0 if wanted >= blocks.n_weighted else wanted / blocks.n_weighted / 2
    return partial(_chances, even, wanted / blocks.total_weight / 2)


def drawn(block: Block, chances: np.ndarray, seed: int) -> Weighted:
    """Pick each row with its chance."""
    chances = np.minimum(chances, 1) * (block.weights > 0)
    (chosen,) = (uniform_numbers(block.start, len(chances), seed) < chances).nonzero()
    rows = block.rows if len(chosen) == len(chances) else taken(block.rows, chosen)
    return Weighted(rows, block.weights[chosen] / chances[chosen])


def uniform_numbers(start: int, n_rows: int, seed: int) -> np.ndarray:
    """A uniform number for each row, the same however the rows are cut into blocks."""
    return np.random.Generator(np.random.PCG64(seed).advance(start)).random(n_rows)


def shuffled(seed: int, pieces: list[Weighted]) -> Weighted:
    """Join the pieces in random order. The list is emptied on the way, to free them."""
    n_rows, rng = sum(len(weights) for _, weights in pieces), np.random.default_rng(seed)
    if not n_rows:
        raise NothingToFit("There is nothing to fit: the rows are all zero, or have no weight.")
    width, dtype = pieces[0].rows.shape[1], pieces[0].rows.dtype
    is_small = n_rows * dtype.itemsize * width <= tuning.MERGED_SAMPLE_BYTES
    if is_small or not isinstance(pieces[0].rows, np.ndarray):
        rows, weights = map(stack, zip(*pieces, strict=True))
        pieces.clear()
        if is_small:
            rows, weights = _merge_equal(rows, weights)
        order = np.argsort(rng.permutation(len(weights)))
        return Weighted(rows[order], weights[order])
    # Dense pieces go straight to their places, which saves a copy.
    rows, weights = np.empty((n_rows, width), dtype), np.empty(n_rows)
    places = rng.permutation(n_rows)
    ends = list(accumulate(len(weights) for _, weights in reversed(pieces)))[::-1]

    def place(index: int) -> None:
        piece, pieces[index] = pieces[index], Weighted(None, weights[:0])
        here = places[ends[index] - len(piece.weights) : ends[index]]
        _as_items(rows)[here], weights[here] = _as_items(piece.rows), piece.weights

    threads.each(place, range(len(pieces)))
    return Weighted(rows, weights)


def _as_items(rows: np.ndarray) -> np.ndarray:
    """Each row as one item, which NumPy moves faster."""
    return np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


def _chances(even: float, per_weight: float, block: Block) -> np.ndarray:
    return even + per_weight * block.weights


def _draw(chances: Callable[[Block], np.ndarray], seed: int, block: Block) -> tuple[Weighted]:
    return (drawn(block, chances(block), seed),)


def _from_parts(
    seed: int, origin: Origin, is_whole: bool, run: Run, *parts: tree.PartialSum
) -> Sample:
    return Sample(shuffled(seed, list(tree.joined(*parts).total())), origin, is_whole)


def _merge_equal(rows: Rows, weights: np.ndarray) -> tuple[Rows, np.ndarray]:
    # Sorted by value, the rows come in an order that no change of units alters.
    values = dense(rows)
    order = np.lexsort(values.T)
    first = np.flatnonzero(np.append(True, np.diff(values[order], axis=0).any(axis=1)))
    return rows[order[first]], np.add.reduceat(weights[order], first)
