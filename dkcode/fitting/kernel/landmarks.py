"""Learn a kernel's width and landmarks from a sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dkcode import tuning
from dkcode.io.sources import Source
from dkcode.maths.kernels import Features, Kernel, Precomputed, calibrated, choose_landmarks
from dkcode.maths.statistics import WorstRows
from dkcode.matrices import Block
from dkcode.models.kernel import feature_bytes
from dkcode.runtime import (
    Blocks,
    Demand,
    Drawn,
    Observer,
    Origin,
    Run,
    Sample,
    Weighted,
    uniform_numbers,
)

Draw = Callable[[Blocks, Run], Drawn]


class KernelSample(NamedTuple):
    """A sample, and the kernel as calibrated on it."""

    kernel: Kernel
    sample: Drawn
    drawn_from: Blocks
    #: For a stored Gram matrix, the numbers of the sample's rows, and of the columns that it kept.
    numbers: np.ndarray | None
    #: The part of the sample from which most landmarks come.
    common: Weighted


@dataclass(frozen=True)
class KernelSettings:
    """A kernel before it is calibrated, its width if that was given, and the landmarks wanted."""

    kernel: Kernel
    gamma: float | None
    n_landmarks: int

    @property
    def is_stored(self) -> bool:
        return isinstance(self.kernel, Precomputed)

    @property
    def n_candidates(self) -> int:
        return max(tuning.CANDIDATES_A_LANDMARK * self.n_landmarks, tuning.CANDIDATES)

    def demand(self, rows: Source) -> Demand:
        """Of a job that only chooses landmarks."""
        wanted = min(tuning.LANDMARK_SAMPLE_ROWS, rows.shape[0])
        return self.with_landmarks(Demand(1, 8 * self.n_landmarks, wanted_sample=wanted), rows)

    def with_landmarks(self, demand: Demand, rows: Source) -> Demand:
        """Add to a job's demand what choosing landmarks, and using them, takes."""
        n_rows, width = rows.shape
        n_candidates = min(self.n_candidates, n_rows)
        columns = 2 * (self.n_landmarks + (n_candidates if self.is_stored else width))
        rare_bytes = 0 if self.is_stored else 8 * tuning.RARE_ROWS * width
        return replace(
            demand,
            row_work=self.n_landmarks * (self.kernel.entry_work(width) + tuning.FEATURE_OVERHEAD),
            row_bytes=max(demand.row_bytes, 8 * tuning.FIRST_LANDMARKS),
            summary_bytes=max(demand.summary_bytes, rare_bytes),
            task_bytes=demand.task_bytes + feature_bytes(self.kernel, self.n_landmarks, width),
            client_bytes=demand.client_bytes + 8 * n_candidates * columns,
            least_sample=0 if self.is_stored else max(demand.least_sample, n_candidates),
            wanted_sample=0 if self.is_stored else max(demand.wanted_sample, n_candidates),
        )

    def draw(self, blocks: Blocks, run: Run, draw: Draw, may_shift: bool) -> KernelSample:
        sample: Drawn
        if self.is_stored:
            sample, numbers = self._square(blocks, run)
            n_rows = len(sample)
        else:
            sample, numbers = draw(blocks, run), None
            n_rows = max(tuning.CALIBRATION_NUMBERS // sample.shape[1], tuning.CANDIDATES)
        kernel = calibrated(self.kernel, *sample.fetched(n_rows, run), self.gamma, may_shift)
        return KernelSample(kernel, sample, blocks, numbers, sample.fetched(self.n_candidates, run))

    def features(self, drawn: KernelSample, run: Run) -> tuple[Features, Features]:
        """Return the features of the source's rows, and the same for the sample's rows."""
        run = run.stage("find landmarks")
        rows, weights = drawn.common if self.is_stored else self._candidates(drawn, run)
        found = choose_landmarks(drawn.kernel, rows, weights, self.n_landmarks, run.rng)
        if drawn.numbers is None:
            return found, found
        return replace(found, landmarks=drawn.numbers[found.landmarks]), found

    def _candidates(self, drawn: KernelSample, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """Return weighted rows: common ones, and rare ones that a few landmarks fit badly."""
        sample, common = drawn.sample, drawn.common
        if sample.is_whole and len(common.weights) == len(sample):
            return common
        few = choose_landmarks(drawn.kernel, *common, tuning.FIRST_LANDMARKS, run.rng)
        blocks, draw = drawn.drawn_from, partial(_draw_by_error, few, run.next_seed())
        # A sample from only some blocks means that there is no time for a pass.
        if sample.is_whole or run.journal.rows_read < blocks.n_rows:
            rare = sample.visit(partial(_reduce, draw), run)
        else:
            rare = blocks.reduce(draw, run)
        if not len(rare.rows):
            return common
        # In priority sampling, a row stands for its own error or for the lowest priority drawn.
        errors, lowest = few.outside(rare.rows, 0), rare.errors[-1]
        stands_for = np.maximum(rare.weights, lowest / np.where(errors > 0, errors, np.inf))
        scale = blocks.total_weight / common.weights.sum()
        return np.vstack([common.rows, rare.rows]), np.append(scale * common.weights, stands_for)

    def _square(self, blocks: Blocks, run: Run) -> tuple[Sample, np.ndarray | None]:
        # Whole rows of a Gram matrix are too long to hold, so the sample is a square of it.
        weights, rng = blocks.all_weights(run), run.rng
        sizes = weights * np.abs(stored_diagonal(self.kernel, blocks, run.part("sizes")))
        shares = sum(part / (part.sum() or 1) for part in (weights > 0, weights, sizes))
        priorities = shares / (1 - rng.random(len(weights)))
        order = np.argsort(-priorities)
        numbers = rng.permutation(order[: min(self.n_candidates, blocks.n_weighted)])
        bar = priorities[order[len(numbers)]] if len(numbers) < len(order) else 0
        rows = np.empty((len(numbers), len(numbers)), blocks.source.dtype)
        for places, part in blocks.reduce(partial(_square_part, numbers), run.stage("square")):
            rows[places] = part
        weights = weights * np.maximum(bar / np.maximum(shares, 1e-300), 1)
        is_whole = len(numbers) == blocks.n_weighted
        return Sample(Weighted(rows, weights[numbers]), Origin.of(blocks), is_whole), numbers


def stored_diagonal(kernel: Kernel, blocks: Blocks, run: Run) -> np.ndarray:
    return np.concatenate(blocks.reduce(partial(_diagonal, kernel), run.stage("diagonal")))


def _diagonal(kernel: Kernel, block: Block) -> tuple[np.ndarray]:
    return (kernel.diagonal(block.rows, block.start),)


def _draw_by_error(features: Features, seed: int, block: Block) -> WorstRows:
    errors = features.outside(block.rows, block.start)
    priorities = block.weights * errors / (1 - uniform_numbers(block.start, len(errors), seed))
    return WorstRows.among(block.rows, block.weights, priorities, tuning.RARE_ROWS)


def _reduce(draw: Callable[[Block], WorstRows], sample: Sample, run: Run, _: Observer) -> WorstRows:
    return sample.blocks(len(sample) // tuning.RARE_SEARCH_BLOCK_ROWS, run).reduce(draw, run)


def _square_part(numbers: np.ndarray, block: Block) -> tuple[tuple[np.ndarray, np.ndarray]]:
    places = np.flatnonzero((numbers >= block.start) & (numbers < block.start + len(block.rows)))
    return ((places, block.rows[np.ix_(numbers[places] - block.start, numbers)]),)
