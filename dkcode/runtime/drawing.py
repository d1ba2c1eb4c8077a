"""Draw a sample in one pass, and shuffle it."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode import threads, tuning
from dkcode.io.checks import NothingToFit
from dkcode.matrices import Block, Rows, dense, for_entries, stack, taken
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
    origin = origin._replace(max_tasks=sys.maxsize)  # the plan has room for all a worker's threads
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
    if n_rows * dtype.itemsize * width <= tuning.MERGED_SAMPLE_BYTES:
        merged, weights = _merge_equal(*map(stack, zip(*pieces, strict=True)))
        order = np.argsort(rng.permutation(len(weights)))
        return Weighted(merged[order], weights[order])
    # Each piece goes straight to its places, which saves a copy.
    order, sizes = rng.permutation(n_rows), [len(weights) for _, weights in pieces]
    is_sparse, weights = issparse(pieces[0].rows), np.empty(n_rows)
    places = np.split(order, np.cumsum(sizes)[:-1])
    rows: Any = _room_for_sparse(pieces, order) if is_sparse else np.empty((n_rows, width), dtype)

    def place(index: int) -> None:
        (own, weights[places[index]]), pieces[index] = pieces[index], Weighted(None, weights[:0])
        if is_sparse:
            shifts = rows.indptr[places[index]] - own.indptr[:-1]
            here = for_entries(own, shifts) + np.arange(own.nnz, dtype=shifts.dtype)
            rows.data[here], rows.indices[here] = own.data, own.indices
        else:
            _as_items(rows)[places[index]] = _as_items(own)

    threads.each(place, range(len(pieces)))
    return Weighted(rows, weights)


def _room_for_sparse(pieces: list[Weighted], order: np.ndarray) -> csr_array:
    """A matrix whose rows have their lengths, and whose entries are yet to be filled in."""
    first, starts = pieces[0].rows, np.zeros(len(order) + 1, np.int64)
    starts[1:][order] = np.concatenate([np.diff(rows.indptr) for rows, _ in pieces])
    n_entries = starts.cumsum(out=starts)[-1]
    kind = np.int32 if max(n_entries, first.shape[1]) < 2**31 else np.int64
    parts = np.empty(n_entries, first.dtype), np.zeros(n_entries, kind), starts.astype(kind)
    return csr_array(parts, shape=(len(order), first.shape[1]))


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
    order = _order_by_value(values)
    first = np.flatnonzero(np.append(True, np.diff(values[order], axis=0).any(axis=1)))
    return rows[order[first]], np.add.reduceat(weights[order], first)


def _order_by_value(rows: np.ndarray) -> np.ndarray:
    """That of `np.lexsort(rows.T)`, which would sort every column. Text stops at a difference."""
    bits = (rows[:, ::-1] + rows.dtype.type(0)).view(f"i{rows.itemsize}")  # adding zero mends −0
    rising = np.where(bits < 0, ~bits, bits | np.iinfo(bits.dtype).min)
    text = rising.astype(bits.dtype.newbyteorder(">"), order="C").view(f"S{rows[0].nbytes}")
    return text[:, 0].argsort(kind="stable")
