"""What a model keeps of the rows that have gone by, whatever their number and order.

A reservoir of weighted rows stands for all of them. Each batch takes one ordinary step. When the
stream has grown or changed, the model is reviewed: trained again on the reservoir. Rows that were
never in the reservoir, or that were dropped for a file, count through sums: the anchor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting.fits import Result
from dkcode.io.sources import Source
from dkcode.maths.kernels import SpanPoints
from dkcode.maths.objectives import SumsOf
from dkcode.maths.statistics import Anchor, Points, Statistics
from dkcode.matrices import Block, dense, extended, stack, taken
from dkcode.models.base import Model
from dkcode.runtime import Blocks, Demand, Run, Several, Weighted
from dkcode.runtime.drawing import chances_for, drawn

# A weight under this is forgotten, before it can underflow.
_LEAST_WEIGHT = 1e-100

Errors = Callable[[Block], np.ndarray]


@dataclass(frozen=True)
class Stream:
    reservoir: Weighted
    #: Whether the reservoir still holds every row that the anchor does not stand for.
    is_whole: bool
    seed: int
    #: Sums over all rows. Each row's loss is as it was met, or as the last review found it.
    weight: float = 0.0
    loss: float = 0.0
    #: The weight and the loss at the last review.
    reviewed: tuple[float, float] = (0.0, 0.0)
    #: The statistics of all rows, for the present atoms.
    memory: Statistics | None = None
    #: For rows that are gone. A scheme that mixes atoms has an `Anchor`, from which the next
    #: batch makes `Points`. k-means has those from the start, and a kernel model `SpanPoints`.
    anchor: Anchor | Points | SpanPoints | None = None
    n_batches: int = 0
    #: `memory.usage` at the last review.
    reviewed_usage: np.ndarray | None = None

    @classmethod
    def after_fit(cls, kept: Weighted, weight: float, loss: float) -> Self:
        return cls(kept, False, 0, weight, loss, (weight, loss))

    def generator(self) -> np.random.Generator:
        """For the next batch, so that a saved model goes on as if it had never been saved."""
        return np.random.default_rng([self.seed, self.n_batches])

    def anchored(self, anchor: Anchor | Points | SpanPoints) -> Self:
        """Drop the reservoir. `anchor` must stand for every row so far."""
        rows, weights = self.reservoir
        none = Weighted(rows[:0].copy(), weights[:0].copy())  # a view would keep the rows alive
        return replace(self, reservoir=none, is_whole=True, anchor=anchor)

    def scaled(self, factor: float) -> Self:
        rows, weights = self.reservoir
        counts = factor * weights > _LEAST_WEIGHT
        anchor = self.anchor and self.anchor.scaled(factor)
        return replace(
            self,
            reservoir=Weighted(rows if counts.all() else rows[counts], factor * weights[counts]),
            weight=factor * self.weight,
            loss=factor * self.loss,
            reviewed=(factor * self.reviewed[0], factor * self.reviewed[1]),
            reviewed_usage=None if self.reviewed_usage is None else factor * self.reviewed_usage,
            memory=self.memory and self.memory.scaled(factor),
            anchor=anchor if anchor and anchor.weight > _LEAST_WEIGHT else None,
        )

    @property
    def needs_review(self) -> bool:
        return self.weight >= (1 + tuning.REVIEW_GROWTH) * self.reviewed[0] or self.has_changed

    @property
    def has_changed(self) -> bool:
        """Whether the mean loss has moved since the last review."""
        return self._has_loss_moved(tuning.REVIEW_RISE)

    def is_steady(self, usage: np.ndarray) -> bool:
        """Whether the rows since the last review are like those before, given all rows' `usage`."""
        then, share = self.reviewed_usage, self.reviewed[0] / self.weight
        if then is None or not (then.any() and (since := usage - then).sum() > 0 and share < 1):
            return False
        n_atoms, n_rows = len(usage), len(self.reservoir.weights)
        n_then = share * n_rows if self.is_whole and not self.anchor else n_rows
        if n_then < tuning.LEAST_STEADY_ROWS:
            return False
        gap = np.abs(since / since.sum() - then / then.sum()).sum() / 2
        if gap > tuning.steady_usage_gap(n_atoms, n_then, max((1 - share) * n_rows, 1)):
            return False
        return not self._has_loss_moved(tuning.REVIEW_RISE + tuning.sampling_bias(n_atoms, n_then))

    @property
    def has_outgrown_review(self) -> bool:
        """For a steady stream, which a review can improve only by knowing more rows."""
        growth = tuning.STEADY_GROWTH if self.is_whole else tuning.STEADY_GROWTH_OF_SAMPLED
        return self.weight >= growth * self.reviewed[0]

    def as_reviewed(self, loss: float, usage: np.ndarray | None = None) -> Self:
        return replace(self, loss=loss, reviewed=(self.weight, loss), reviewed_usage=usage)

    def _has_loss_moved(self, rise: float) -> bool:
        weight, loss = self.reviewed
        then, now = loss / (weight or np.inf), self.loss / self.weight
        return not (1 - tuning.REVIEW_FALL) * then <= now <= (1 + rise) * then

    def with_points(self) -> Weighted:
        """The reservoir's rows, and after them any points that stand for other rows."""
        if not isinstance(self.anchor, Points):
            return self.reservoir
        rows, weights = self.reservoir
        points = self.anchor.points.astype(rows.dtype, copy=False)
        joined = stack([rows, csr_array(points) if issparse(rows) else points])
        return Weighted(joined, np.append(weights, self.anchor.weights))

    def absorb(
        self, blocks: Blocks, size: int, summarise: SumsOf | None, errors: Errors | None, run: Run
    ) -> tuple[Self, Statistics | None]:
        """Read a batch once. Return the stream with it, and its statistics if there is a model."""
        fresh_weight, anchored = blocks.total_weight, self.anchor.weight if self.anchor else 0
        held_weight = max(self.weight + fresh_weight - anchored, fresh_weight)
        is_steady = self.memory and self.is_steady(self.memory.usage)
        wanted = (1 if is_steady else tuning.RESERVOIR_INTAKE) * size * fresh_weight / held_weight
        if self.is_whole and len(self.reservoir.weights) + blocks.n_weighted <= size:
            wanted = blocks.n_weighted
        even, seed, loss = chances_for(wanted, blocks), run.next_seed(), self.loss
        usual = self.loss / self.weight if is_steady else 0.0
        draw = partial(_draw, even, seed, summarise, errors, size, loss, usual, len(blocks))
        pieces, counted, *fresh = blocks.reduce(draw, run).summaries
        joined = map(extended, self.reservoir, zip(*pieces, strict=True), strict=True)
        return replace(
            self,
            reservoir=Weighted(*joined),
            is_whole=self.is_whole and wanted >= blocks.n_weighted,
            weight=self.weight + float(counted),  # preparing a block may take rows' weights away
            n_batches=self.n_batches + 1,
            loss=self.loss + sum(statistics.loss for statistics in fresh),
        ), next(iter(fresh), None)

    def thinned(self, size: int, model: Model, rng: np.random.Generator) -> Self:
        """Bring the reservoir well under `size`, sparing badly fitted rows and small clusters."""
        rows, weights = self.reservoir
        if len(weights) <= size:
            return self
        labels, errors = model.labels_and_errors(Block(rows, weights, 0))
        losses, sizes = weights * errors, np.bincount(labels, weights)
        terms = weights, losses, weights / sizes[labels]
        importance = np.sum([term / (term.sum() or 1) for term in terms], axis=0)
        chances = _chances_for(int(tuning.THINNED_SHARE * size), importance)
        # Even steps through the chances, cluster by cluster, keep each cluster's weight.
        order = np.argsort(labels + rng.random(len(labels)))
        steps = np.floor(np.append(0, np.cumsum(chances[order])) + rng.random())
        kept = np.sort(order[np.diff(steps) > 0])
        reservoir = Weighted(taken(rows, kept), weights[kept] / chances[kept])
        return replace(self, reservoir=reservoir, is_whole=False)


def _draw(
    chances_of: Callable[[Block], np.ndarray],
    seed: int,
    summarise: SumsOf | None,
    errors: Errors | None,
    size: int,
    earlier_loss: float,
    usual_loss: float,
    n_blocks: int,
    block: Block,
) -> Several:
    """Return the rows for the reservoir, the block's weight, and any model's sums.

    `usual_loss` is the mean of a steady stream, and otherwise 0.
    """
    chances = chances_of(block)
    if not (summarise and errors):
        return Several(((drawn(block, chances, seed),), block.weights.sum()))
    fresh = summarise(block)
    # Rows of a new kind must get in at once, however long the stream is.
    per_error = size / (earlier_loss + n_blocks * fresh.loss or 1)
    worst = per_error * fresh.worst.weights[:1] @ fresh.worst.errors[:1]
    is_usual = fresh.loss < tuning.UNUSUAL_BLOCK * usual_loss * fresh.weight
    is_usual = is_usual and fresh.worst.errors.max(initial=0) < tuning.UNUSUAL_ROW * usual_loss
    if not is_usual and chances.min() < 1 and worst > tuning.SURPRISING_ROW * chances.mean():
        chances = chances + per_error * block.weights * errors(block)
    return Several(((drawn(block, chances, seed),), block.weights.sum(), fresh))


def no_rows(rows: Source) -> Weighted:
    return Weighted(rows.like(np.empty((0, rows.shape[1]), rows.dtype)), np.empty(0))


def _chances_for(count: int, importance: np.ndarray) -> np.ndarray:
    """Chances in proportion to the importance, but at most 1, that add up to `count`."""
    ordered = np.sort(importance)[::-1]
    rests = np.cumsum(ordered[::-1])[::-1][:count]
    scales = (count - np.arange(count)) / rests
    return np.minimum(importance * scales[np.argmax(scales * ordered[:count] <= 1)], 1)


class Learner(ABC):
    """What a family of models does with one batch. `earlier` holds the stream before it."""

    def __init__(self, spec: Any, earlier: Result, rows: Source, run: Run) -> None:
        if (n_atoms := spec.n_atoms) and earlier.model and n_atoms != earlier.model.n_atoms:
            raise ValueError(f"K has changed to {n_atoms}. Call fit to start again.")
        self.spec, self.earlier, self.rows, self.run = spec, earlier, rows, run
        #: The most rows that the reservoir keeps.
        self.size = tuning.reservoir_rows(n_atoms, rows.bytes_a_row(rows.dtype.itemsize))

    @abstractmethod
    def demand(self) -> Demand: ...

    @abstractmethod
    def begin(self, blocks: Blocks) -> SumsOf | None:
        """Get ready for the batch. Return what gives a block's sums, if there is a model."""

    @abstractmethod
    def update(self, stream: Stream, fresh: Statistics | None, blocks: Blocks) -> Result:
        """The stream now holds the batch, whose sums are `fresh`."""


@one_blas_thread()
def learn_from_batch(
    kind: type[Learner], spec: Any, earlier: Result, rows: Source, weights: Source | None, run: Run
) -> Result:
    """`partial_fit` for every model with a reservoir: read the batch once, update, and thin."""
    stream = earlier.stream or Stream(no_rows(rows), is_whole=True, seed=run.next_seed())
    stream, rows = _in_common_type(stream, rows)
    run = run.of_fit(stream.generator(), spec.is_verbose).stage("stream")
    learner = kind(spec, replace(earlier, stream=stream), rows, run)
    blocks = Blocks.planned(rows, weights, learner.demand(), run, spec.prepare).opened(run)
    summarise, before = learner.begin(blocks), learner.earlier.stream
    errors = earlier.model.precise().errors if earlier.model else None
    stream, fresh = before.absorb(blocks, learner.size, summarise, errors, run)
    result = learner.update(stream, fresh, blocks)
    if not result.model:
        return result
    stream = result.stream.thinned(learner.size, result.model, run.rng)
    return replace(result, stream=stream, n_passes=blocks.passes(run), is_estimate=True)


def _in_common_type(stream: Stream, rows: Source) -> tuple[Stream, Source]:
    """Batches may take turns at being dense or sparse, and float32 or float64."""
    rows, (kept, weights) = copy(rows), stream.reservoir
    rows.dtype = np.result_type(kept.dtype, rows.dtype)
    kept = rows.like(kept) if rows.is_sparse else dense(kept)
    return replace(stream, reservoir=Weighted(kept.astype(rows.dtype, copy=False), weights)), rows
