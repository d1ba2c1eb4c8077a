"""A shuffled sample of the rows, drawn in one pass and held by the client or by the workers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from dask.task_spec import Task

from dkcode import tuning
from dkcode.io.checks import NothingToFit
from dkcode.io.sources import Reads, Source, in_memory, shaped
from dkcode.matrices import Block, Rows, dense, entries_a_row, stack
from dkcode.runtime.blocks import Blocks, OnWorkers, same
from dkcode.runtime.executor import Executor, Kept
from dkcode.runtime.plan import Plan, even_edges
from dkcode.runtime.run import Run

Result = TypeVar("Result")


class Weighted(NamedTuple):
    """Rows, with positive weights that undo their chances of being drawn."""

    rows: Rows
    weights: np.ndarray

    def thinned(self, n_rows: int) -> Self:
        """Keep about `n_rows`, heavy rows more often. The rows must be in random order."""
        rows, weights, count = self.rows, self.weights, len(self.weights)
        if n_rows >= count or not np.ptp(weights):
            return type(self)(rows[:n_rows], weights[:n_rows])
        chances = np.minimum(n_rows / 2 * (1 / count + weights / weights.sum()), 1)
        kept = np.arange(count) < chances * count  # a row's place is already random
        return type(self)(rows[kept], weights[kept] / chances[kept])


class Sample:
    """Rows in random order, in this process. It is whole if it has every row that has weight."""

    def __init__(self, held: Any, drawn_from: Blocks, is_whole: bool, run: Run) -> None:
        self._held, self.drawn_from, self.is_whole = held, drawn_from, is_whole
        self.shape, self.entries, self.total_weight = self.apply(_facts, run)

    def __len__(self) -> int:
        return self.shape[0]

    def apply(self, function: Callable[[Weighted], Result], run: Run) -> Result:
        """Call `function` where the rows are."""
        return function(self._held)

    def map_then_apply(
        self, each: Callable[[Block], Any], n_blocks: int, then: Callable[..., Result], run: Run
    ) -> Result:
        """Call `each` on even blocks, and `then` on its results and the rows, where those are."""
        return then(self.blocks(n_blocks, run).reduce(lambda b: (each(b),), run), self._held)

    def fetched(self, run: Run) -> Weighted:
        return self.apply(same, run)

    def thinned(self, n_rows: int, run: Run) -> Self:
        if n_rows >= len(self):
            return self
        return self._changed(partial(Weighted.thinned, n_rows=n_rows), run)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], width: int, run: Run) -> Self:
        """Apply a function of dense rows."""
        rows = np.empty((len(self), width), self._held.rows.dtype)

        def fill(block: Block) -> int:
            rows[block.start : block.start + len(block.rows)] = function(block.rows)
            return 0

        self.blocks(rows.size // tuning.FEATURE_BLOCK_NUMBERS, run).reduce(fill, run)
        return self._changed(lambda held: Weighted(rows, held.weights), run)

    def blocks(self, n_blocks: int, run: Run, n_groups: int = 1) -> Blocks:
        """Cut it evenly. Block i is in group i mod `n_groups`, which one worker has."""
        edges = even_edges(len(self), n_blocks)
        rows, weights, executor = self._sources(edges, n_groups, run)
        plan = Plan(edges, sample_rows=0, keep=False, max_tasks=self.drawn_from.plan.max_tasks)
        blocks = Blocks.cut(rows, weights, plan, executor)
        return replace(blocks, total_weight=self.total_weight, is_sample=True)

    def _changed(self, change: Callable[[Weighted], Weighted], run: Run) -> Self:
        return type(self)(change(self._held), self.drawn_from, self.is_whole, run)

    def _sources(self, edges: list[int], n_groups: int, run: Run) -> tuple[Any, Any, Executor]:
        return in_memory(self._held.rows), in_memory(self._held.weights), Executor()


class SampleOnWorkers(Sample):
    """The same rows in the same order, so a fit gives the same bits."""

    def apply(self, function: Callable[[Weighted], Result], run: Run) -> Result:
        workers = OnWorkers(self.drawn_from.executor, run)
        return workers.fetch(run.name, function, [(self._held,)])[0]

    def map_then_apply(
        self, each: Callable[[Block], Any], n_blocks: int, then: Callable[..., Result], run: Run
    ) -> Result:
        return self.apply(partial(_map_then_apply, each, n_blocks, then), run)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], width: int, run: Run) -> Self:
        n_parts = len(self) * width // tuning.FEATURE_BLOCK_NUMBERS
        return self._changed(partial(_map_in_parts, function, n_parts), run)

    def _changed(self, change: Callable[[Weighted], Weighted], run: Run) -> Self:
        (held,) = OnWorkers(self.drawn_from.executor, run).keep("sample", change, [(self._held,)])
        return type(self)(held, self.drawn_from, self.is_whole, run)

    def _sources(self, edges: list[int], n_groups: int, run: Run) -> tuple[Any, Any, Executor]:
        workers, source = OnWorkers(self.drawn_from.executor, run), self.drawn_from.source
        cut = partial(_group, edges, n_groups)
        groups = workers.keep("cut", cut, [(group, self._held) for group in range(n_groups)])
        groups = workers.keep("deal", same, zip(groups), in_turn=True)
        entries = self.entries if source.is_sparse else None
        rows = _InGroups(groups, 0, shaped(self.shape, source.dtype), entries)
        return rows, _InGroups(groups, 1, shaped(self.shape[:1], float), None), workers.executor


class _InGroups(Source):
    """The rows (field 0) or the weights (field 1) of blocks that the workers keep in groups."""

    def __init__(self, groups: list[Kept], field: int, array: Any, entries: int | None) -> None:
        super().__init__(array, entries)
        self._groups, self._field = groups, field

    def reads(self, edges: Sequence[int]) -> Reads:
        places = (divmod(index, len(self._groups)) for index in range(len(edges) - 1))
        return Reads([Task(None, _pick, self._groups[i], at, self._field) for at, i in places], {})


def draw_sample(blocks: Blocks, run: Run, share: float = 1.0, on_workers: bool = False) -> Sample:
    """Draw about `plan.sample_rows` rows from a share of the blocks, heavy rows more often."""
    run, wanted, which = run.stage("sample"), blocks.plan.sample_rows, sampled_blocks(blocks, share)
    share = blocks.rows_in(which) / blocks.n_rows
    seeds = run.rng.integers(2**63, size=2).tolist()
    draw = partial(_draw, chances_for(wanted / share, blocks), seeds[0])
    is_whole = share == 1 and wanted >= blocks.n_weighted
    # A checkpoint holds the rows if the client had them, and otherwise only that they were drawn.
    saved, record = run.resume(None)
    if saved is None and (run.executor.shares_memory or not on_workers):
        record(saved := shuffled(seeds[1], list(blocks.reduce(draw, run, which))))
    if saved:
        return Sample(saved, blocks, is_whole, run)
    pieces = blocks.keep(draw, run if saved is None else run.aside(), which)
    shuffle = partial(_shuffled_pieces, seeds[1])
    (kept,) = OnWorkers(blocks.executor, run).keep("shuffle", shuffle, [tuple(pieces)])
    sample = SampleOnWorkers(kept, blocks, is_whole, run)
    if saved is None:
        record(())
    return sample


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
    chosen = uniform_numbers(block.start, len(chances), seed) < chances
    rows = block.rows if chosen.all() else block.rows[chosen]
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
    while pieces:
        piece_rows, piece_weights = pieces.pop()
        here, places = places[: len(piece_rows)], places[len(piece_rows) :]
        rows[here], weights[here] = piece_rows, piece_weights
    return Weighted(rows, weights)


def _chances(even: float, per_weight: float, block: Block) -> np.ndarray:
    return even + per_weight * block.weights


def _draw(chances: Callable[[Block], np.ndarray], seed: int, block: Block) -> tuple[Weighted]:
    return (drawn(block, chances(block), seed),)


def _shuffled_pieces(seed: int, *pieces: tuple[Weighted]) -> Weighted:
    return shuffled(seed, [piece for (piece,) in pieces])


def _merge_equal(rows: Rows, weights: np.ndarray) -> tuple[Rows, np.ndarray]:
    # Sorted by value, the rows come in an order that no change of units alters.
    values = dense(rows)
    order = np.lexsort(values.T)
    first = np.flatnonzero(np.append(True, np.diff(values[order], axis=0).any(axis=1)))
    return rows[order[first]], np.add.reduceat(weights[order], first)


def _facts(held: Weighted) -> tuple[tuple[int, int], int, float]:
    return held.rows.shape, entries_a_row(held.rows), float(held.weights.sum())


def _map_in_parts(function: Callable[..., np.ndarray], n_parts: int, held: Weighted) -> Weighted:
    edges = even_edges(len(held.weights), n_parts)
    parts = [function(held.rows[start:stop]) for start, stop in pairwise(edges)]
    return Weighted(np.concatenate(parts, dtype=held.rows.dtype), held.weights)


def _map_then_apply(
    each: Callable[[Block], Any], n_blocks: int, function: Callable[..., Result], held: Weighted
) -> Result:
    spans = pairwise(even_edges(len(held.weights), n_blocks))
    return function([each(Block(held.rows[a:b], held.weights[a:b], a)) for a, b in spans], held)


def _group(edges: list[int], n_groups: int, group: int, held: Weighted) -> list[tuple[Rows, Any]]:
    spans = list(pairwise(edges))[group::n_groups]
    return [(held.rows[start:stop], held.weights[start:stop]) for start, stop in spans]


def _pick(group: list[tuple[Rows, Any]], place: int, field: int) -> Rows:
    return group[place][field]
