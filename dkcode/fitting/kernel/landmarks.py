"""Learn a kernel's width and landmarks from a sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dkcode.io.sources import Source
from dkcode.maths.kernels.calibration import calibrated
from dkcode.maths.kernels.features import TILE_ENTRIES, Features, choose_landmarks
from dkcode.maths.kernels.functions import Kernel, Precomputed
from dkcode.maths.statistics import WorstRows
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.sample import Sample, Weighted, luck_of

_SCOUTS = 32
_RARE_ROWS = 256

Draw = Callable[[Blocks, np.random.Generator], Sample]


class Pilot(NamedTuple):
    """A sample, and the kernel as calibrated on it."""

    kernel: Kernel
    sample: Sample
    #: For a stored Gram matrix, the numbers of the sample's rows, and of the columns that it kept.
    numbers: np.ndarray | None
    #: The part of the sample from which most landmarks come.
    common: Weighted


@dataclass(frozen=True)
class KernelSettings:
    """The checked parameters of a kernel; the estimators describe them."""

    kernel: Kernel
    gamma: float | None
    n_landmarks: int

    @property
    def is_stored(self) -> bool:
        return isinstance(self.kernel, Precomputed)

    @property
    def n_candidates(self) -> int:
        return max(4 * self.n_landmarks, 2048)

    def scratch_bytes(self, width: int) -> int:
        """The memory that a task takes to compute features, whatever the number of rows."""
        points = 1 if self.is_stored else 4 * width
        return 8 * (5 * TILE_ENTRIES + self.n_landmarks * (2 * self.n_landmarks + points))

    def with_landmarks(self, demand: Demand, rows: Source) -> Demand:
        """Add to a job's demand what choosing landmarks, and using them, takes."""
        n_rows, width = rows.shape
        n_candidates = min(self.n_candidates, n_rows)
        columns = 2 * (self.n_landmarks + (n_candidates if self.is_stored else width))
        return replace(
            demand,
            row_work=self.n_landmarks * (self.kernel.entry_work(width) + 64),
            row_bytes=max(demand.row_bytes, 8 * _SCOUTS),
            summary_bytes=max(
                demand.summary_bytes, 0 if self.is_stored else 8 * _RARE_ROWS * width
            ),
            task_bytes=demand.task_bytes + self.scratch_bytes(width),
            client_bytes=demand.client_bytes + 8 * n_candidates * columns,
            least_sample=0 if self.is_stored else max(demand.least_sample, n_candidates),
            wanted_sample=0 if self.is_stored else max(demand.wanted_sample, n_candidates),
        )

    def pilot(self, blocks: Blocks, rng: np.random.Generator, draw: Draw, may_shift: bool) -> Pilot:
        sample, numbers = self._square(blocks, rng) if self.is_stored else (draw(blocks, rng), None)
        seen = sample if self.is_stored else sample.thinned(max(2**22 // blocks.width, 2048))
        kernel = calibrated(self.kernel, *seen.here(), self.gamma, may_shift)
        return Pilot(kernel, sample, numbers, sample.thinned(self.n_candidates).here())

    def features(self, pilot: Pilot, rng: np.random.Generator) -> tuple[Features, Features]:
        """Return the features of the source's rows, and the same for the sample's rows."""
        rows, weights = pilot.common if self.is_stored else self._pool(pilot, rng)
        found = choose_landmarks(pilot.kernel, rows, weights, self.n_landmarks, rng)
        if pilot.numbers is None:
            return found, found
        return replace(found, landmarks=pilot.numbers[found.landmarks]), found

    def _pool(self, pilot: Pilot, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return weighted candidates: common rows, and rare ones that a few landmarks fit badly."""
        sample, common = pilot.sample, pilot.common
        if sample.is_whole and len(common.weights) == len(sample):
            return common.rows, common.weights
        few = choose_landmarks(pilot.kernel, common.rows, common.weights, _SCOUTS, rng)
        # A sample from only some blocks means that there is no time for a pass.
        blocks = sample.drawn_from
        if sample.is_whole or blocks.journal.rows_read < blocks.n_rows:
            blocks = sample.blocks(len(sample) // 2**13)
        blocks.stage = "find landmarks"
        rare = blocks.reduce(partial(_draw_by_error, few, int(rng.integers(2**63))))
        if not len(rare.rows):
            return common.rows, common.weights
        # In priority sampling, a row stands for its own error or for the lowest priority drawn.
        errors = few.outside(rare.rows, 0)
        stands_for = np.maximum(
            rare.weights, rare.errors[-1] / np.where(errors > 0, errors, np.inf)
        )
        scale = sample.drawn_from.total_weight / common.weights.sum()
        return np.vstack([common.rows, rare.rows]), np.append(scale * common.weights, stands_for)

    def _square(self, blocks: Blocks, rng: np.random.Generator) -> tuple[Sample, np.ndarray | None]:
        # Whole rows of a Gram matrix are too long to hold, so the sample is a square of it.
        weights = blocks.all_weights()
        sizes = weights * np.abs(np.concatenate(blocks.reduce(partial(diagonal_of, self.kernel))))
        shares = sum(part / (part.sum() or 1) for part in (weights > 0, weights, sizes))
        priorities = shares / (1 - rng.random(len(weights)))
        order = np.argsort(-priorities)
        numbers = rng.permutation(order[: min(self.n_candidates, blocks.n_weighted)])
        bar = priorities[order[len(numbers)]] if len(numbers) < len(order) else 0
        rows = np.empty((len(numbers), len(numbers)), blocks.source.dtype)
        for places, part in blocks.reduce(partial(_square_part, numbers)):
            rows[places] = part
        weights = weights * np.maximum(bar / np.maximum(shares, 1e-300), 1)
        is_whole = len(numbers) == blocks.n_weighted
        return Sample(Weighted(rows, weights[numbers]), blocks, is_whole), numbers


def diagonal_of(kernel: Kernel, block: Block) -> tuple[np.ndarray]:
    return (kernel.diagonal(block.rows, block.start),)


def _draw_by_error(features: Features, seed: int, block: Block) -> WorstRows:
    errors = features.outside(block.rows, block.start)
    priorities = block.weights * errors / (1 - luck_of(block.start, len(errors), seed))
    return WorstRows.among(block.rows, block.weights, priorities, _RARE_ROWS)


def _square_part(numbers: np.ndarray, block: Block) -> tuple[tuple[np.ndarray, np.ndarray]]:
    places = np.flatnonzero((numbers >= block.start) & (numbers < block.start + len(block.rows)))
    return ((places, block.rows[np.ix_(numbers[places] - block.start, numbers)]),)
