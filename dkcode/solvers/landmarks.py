"""Learn a kernel's width and landmarks from a sample."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dkcode.core.kernels.calibration import calibrated
from dkcode.core.kernels.features import TILE_ENTRIES, Features, choose_landmarks
from dkcode.core.kernels.functions import Kernel, Precomputed
from dkcode.data.blocks import Block, Blocks
from dkcode.data.plan import Demand
from dkcode.data.sampling import Sample, draw_sample
from dkcode.data.sources import Source


class Pilot(NamedTuple):
    """A sample, and the kernel as calibrated on it."""

    kernel: Kernel
    sample: Sample
    #: For a stored Gram matrix, the numbers of the sample's rows, and of the columns that it kept.
    numbers: np.ndarray | None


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
            task_bytes=demand.task_bytes + self.scratch_bytes(width),
            client_bytes=demand.client_bytes + 8 * n_candidates * columns,
            least_sample=0 if self.is_stored else max(demand.least_sample, n_candidates),
            wanted_sample=0 if self.is_stored else max(demand.wanted_sample, n_candidates),
        )

    def pilot(self, blocks: Blocks, rng: np.random.Generator, may_shift: bool) -> Pilot:
        sample, numbers = self._sample(blocks, rng)
        seen = sample if self.is_stored else sample.thinned(max(2**22 // blocks.width, 2048))
        kernel = calibrated(self.kernel, seen.rows, seen.weights, self.gamma, may_shift)
        return Pilot(kernel, sample, numbers)

    def features(self, pilot: Pilot, rng: np.random.Generator) -> tuple[Features, Features]:
        """Return the features of the source's rows, and the same for the sample's rows."""
        pool = pilot.sample if self.is_stored else pilot.sample.thinned(self.n_candidates)
        found = choose_landmarks(pilot.kernel, pool.rows, pool.weights, self.n_landmarks, rng)
        if pilot.numbers is None:
            return found, found
        return replace(found, landmarks=pilot.numbers[found.landmarks]), found

    def _sample(self, blocks: Blocks, rng: np.random.Generator) -> tuple[Sample, np.ndarray | None]:
        if not self.is_stored:
            return draw_sample(blocks, rng), None
        # Whole rows of a Gram matrix are too long to hold, so the sample is a square of it.
        weights = blocks.all_weights()
        numbers = rng.permutation(np.flatnonzero(weights))[: self.n_candidates]
        rows = np.empty((len(numbers), len(numbers)), blocks.source.dtype)
        for places, part in blocks.reduce(partial(_square_part, numbers)):
            rows[places] = part
        return Sample(rows, weights[numbers], blocks), numbers


def _square_part(numbers: np.ndarray, block: Block) -> tuple[tuple[np.ndarray, np.ndarray]]:
    places = np.flatnonzero((numbers >= block.start) & (numbers < block.start + len(block.rows)))
    return ((places, block.rows[np.ix_(numbers[places] - block.start, numbers)]),)
