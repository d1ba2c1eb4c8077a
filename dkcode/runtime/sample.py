"""A shuffled sample of the rows, drawn in one pass and held by the client or by the workers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from dask.task_spec import Task

from dkcode.io.checks import NothingToFit
from dkcode.io.sources import Reads, Source, in_memory, shaped
from dkcode.matrices import Rows, dense, entries_a_row, stack
from dkcode.records import recorded
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.executor import LocalScheduler, Scheduler
from dkcode.runtime.journal import Journal
from dkcode.runtime.plan import Plan, even_edges
from dkcode.runtime.shelf import Kept, same

Result = TypeVar("Result")

# Up to this many bytes, equal rows are merged, so that weights and repeats give one result.
_MERGED_BYTES = 2**20


@recorded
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


class _Facts(NamedTuple):
    shape: tuple[int, int]
    entries: int
    total_weight: float


class Sample:
    """Rows in random order, in this process."""

    def __init__(self, held: Any, drawn_from: Blocks, is_whole: bool) -> None:
        self._held, self.drawn_from, self.is_whole = held, drawn_from, is_whole
        self.shape, self.entries, self.total_weight = self.apply("sample", _facts)

    def __len__(self) -> int:
        return self.shape[0]

    def apply(self, stage: str, function: Callable[[Weighted], Result]) -> Result:
        """Call `function` where the rows are."""
        return function(self._held)

    def apply_after(
        self,
        stage: str,
        each: Callable[[Block], Any],
        n_blocks: int,
        function: Callable[[Sequence[Any], Weighted], Result],
    ) -> Result:
        """Call `each` on even blocks and `function` on its results, all where the rows are."""
        return function(self.blocks(n_blocks).reduce(lambda block: (each(block),)), self._held)

    def here(self) -> Weighted:
        return self.apply("sample", same)

    def thinned(self, n_rows: int) -> Self:
        if n_rows >= len(self):
            return self
        return self._changed(partial(Weighted.thinned, n_rows=n_rows))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], width: int) -> Self:
        """Apply a function of dense rows."""
        rows = np.empty((len(self), width), self._held.rows.dtype)

        def fill(block: Block) -> int:
            rows[block.start : block.start + len(block.rows)] = function(block.rows)
            return 0

        self.blocks(rows.size // 2**20).reduce(fill)
        return self._changed(lambda held: Weighted(rows, held.weights))

    def blocks(self, n_blocks: int, n_lanes: int = 1) -> Blocks:
        """Cut the sample evenly. Blocks whose numbers differ by `n_lanes` are kept together."""
        edges = even_edges(len(self), n_blocks)
        parent, (rows, weights, scheduler) = self.drawn_from, self._sources(edges, n_lanes)
        plan = Plan(edges, 0, keep=False, max_tasks=parent.plan.max_tasks)
        journal = Journal(parent.journal.clock)
        blocks = Blocks(rows, weights, plan, scheduler, parent.progress, journal, is_sample=True)
        blocks.stage, blocks.total_weight = "train on sample", self.total_weight
        return blocks

    def _changed(self, change: Callable[[Weighted], Weighted]) -> Self:
        return type(self)(change(self._held), self.drawn_from, self.is_whole)

    def _sources(self, edges: list[int], n_lanes: int) -> tuple[Source, Source, Scheduler]:
        return in_memory(self._held.rows), in_memory(self._held.weights), LocalScheduler()


class SampleOnWorkers(Sample):
    """The same rows in the same order, so a fit gives the same bits."""

    def apply(self, stage: str, function: Callable[[Weighted], Result]) -> Result:
        return self.drawn_from.shelf().fetch(stage, function, [(self._held,)])[0]

    def apply_after(
        self,
        stage: str,
        each: Callable[[Block], Any],
        n_blocks: int,
        function: Callable[[Sequence[Any], Weighted], Result],
    ) -> Result:
        return self.apply(stage, partial(_apply_after, each, n_blocks, function))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], width: int) -> Self:
        return self._changed(partial(_map_in_parts, function, len(self) * width // 2**20))

    def _changed(self, change: Callable[[Weighted], Weighted]) -> Self:
        (held,) = self.drawn_from.shelf().keep("sample", change, [(self._held,)])
        return type(self)(held, self.drawn_from, self.is_whole)

    def _sources(self, edges: list[int], n_lanes: int) -> tuple[Source, Source, Scheduler]:
        shelf, source = self.drawn_from.shelf(), self.drawn_from.source
        cut = partial(_lane, edges, n_lanes)
        lanes = shelf.keep("cut", cut, [(lane, self._held) for lane in range(n_lanes)])
        lanes = shelf.keep("deal", same, zip(lanes), dealt=True)
        entries = self.entries if source.is_sparse else None
        rows = _InLanes(lanes, 0, shaped(self.shape, source.dtype), entries)
        weights = _InLanes(lanes, 1, shaped(self.shape[:1], float), None)
        return rows, weights, self.drawn_from.scheduler


class _InLanes(Source):
    def __init__(self, lanes: list[Kept], field: int, array: Any, entries: int | None) -> None:
        super().__init__(array, entries)
        self._lanes, self._field = lanes, field

    def reads(self, edges: Sequence[int]) -> Reads:
        places = (divmod(index, len(self._lanes)) for index in range(len(edges) - 1))
        return Reads([Task(None, _pick, self._lanes[i], at, self._field) for at, i in places], {})


def draw_sample(
    blocks: Blocks, rng: np.random.Generator, share: float = 1.0, on_workers: bool = False
) -> Sample:
    """Draw about `plan.sample_rows` rows from a share of the blocks, heavy rows more often."""
    wanted, journal = blocks.plan.sample_rows, blocks.journal
    which = sampled_blocks(blocks, share)
    share = blocks.rows_in(which) / blocks.n_rows
    seeds = rng.integers(2**63, size=2).tolist()
    draw = partial(_draw, chances_for(wanted / share, blocks), seeds[0])
    shuffle, blocks.stage = partial(shuffled, seeds[1]), "draw sample"
    is_whole = share == 1 and wanted >= blocks.n_weighted
    # A checkpoint holds the rows if the client had them, and otherwise only that they were drawn.
    saved: Any
    saved, record = journal.resume("sample", None)
    if saved:
        return Sample(saved, blocks, is_whole)
    if saved is None and (blocks.scheduler.shares_memory or not on_workers):
        record(held := shuffle(list(blocks.reduce(draw, which))))
        return Sample(held, blocks, is_whole)
    before = journal.rows_read
    pieces = blocks.keep(draw, which)
    (kept,) = blocks.shelf().keep("shuffle", partial(_of_pieces, shuffle), [tuple(pieces)])
    sample = SampleOnWorkers(kept, blocks, is_whole)
    if saved is None:
        record(())
    else:
        journal.rows_read = before
    return sample


def sampled_blocks(blocks: Blocks, share: float) -> Sequence[int]:
    """The blocks from which a sample is drawn: that share, or more if it needs more rows."""
    return blocks.spread(max(share, min(blocks.plan.least_sample / blocks.n_weighted, 1)))


def chances_for(wanted: float, blocks: Blocks) -> Callable[[Block], np.ndarray]:
    """Half of a row's chance follows its weight and half is even, so no few rows take it all."""
    even = 1.0 if wanted >= blocks.n_weighted else wanted / blocks.n_weighted / 2
    return partial(_chances, even, wanted / blocks.total_weight / 2)


def drawn(block: Block, chances: np.ndarray, seed: int) -> Weighted:
    chances = np.minimum(chances, 1) * (block.weights > 0)
    chosen = luck_of(block.start, len(chances), seed) < chances
    rows = block.rows if chosen.all() else block.rows[chosen]
    return Weighted(rows, block.weights[chosen] / chances[chosen])


def luck_of(start: int, n_rows: int, seed: int) -> np.ndarray:
    """A uniform number for each row, the same however the rows are cut into blocks."""
    return np.random.Generator(np.random.PCG64(seed).advance(start)).random(n_rows)


def shuffled(seed: int, pieces: list[Weighted]) -> Weighted:
    """Join the pieces in random order. The list is emptied on the way, to free them."""
    n_rows, rng = sum(len(weights) for _, weights in pieces), np.random.default_rng(seed)
    if not n_rows:
        raise NothingToFit("There is nothing to fit: the rows are all zero, or have no weight.")
    width, dtype = pieces[0].rows.shape[1], pieces[0].rows.dtype
    is_small = n_rows * dtype.itemsize * width <= _MERGED_BYTES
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


def _of_pieces(shuffle: Callable[[list[Weighted]], Weighted], *pieces: tuple[Weighted]) -> Weighted:
    return shuffle([piece for (piece,) in pieces])


def _merge_equal(rows: Rows, weights: np.ndarray) -> tuple[Rows, np.ndarray]:
    # Sorted by value, the rows come in an order that no change of units alters.
    values = dense(rows)
    order = np.lexsort(values.T)
    first = np.flatnonzero(np.append(True, np.diff(values[order], axis=0).any(axis=1)))
    return rows[order[first]], np.add.reduceat(weights[order], first)


def _facts(held: Weighted) -> _Facts:
    return _Facts(held.rows.shape, entries_a_row(held.rows), float(held.weights.sum()))


def _map_in_parts(function: Callable[..., np.ndarray], n_parts: int, held: Weighted) -> Weighted:
    edges = even_edges(len(held.weights), n_parts)
    parts = [function(held.rows[start:stop]) for start, stop in pairwise(edges)]
    return Weighted(np.concatenate(parts, dtype=held.rows.dtype), held.weights)


def _apply_after(
    each: Callable[[Block], Any], n_blocks: int, function: Callable[..., Result], held: Weighted
) -> Result:
    spans = pairwise(even_edges(len(held.weights), n_blocks))
    return function([each(Block(held.rows[a:b], held.weights[a:b], a)) for a, b in spans], held)


def _lane(edges: list[int], n_lanes: int, lane: int, held: Weighted) -> list[tuple[Rows, Any]]:
    spans = list(pairwise(edges))[lane::n_lanes]
    return [(held.rows[start:stop], held.weights[start:stop]) for start, stop in spans]


def _pick(lane: list[tuple[Rows, Any]], place: int, field: int) -> Rows:
    return lane[place][field]
