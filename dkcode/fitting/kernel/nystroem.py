"""k-means in the span of a kernel's landmarks. Only the sample's features are ever held."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dkcode.fitting.kernel.landmarks import KernelSettings, Pilot
from dkcode.fitting.scoring import KMeansSolver
from dkcode.fitting.specs import Score, Settings
from dkcode.fitting.step import Alternation, Scheme
from dkcode.io.sources import ArraySource, Source, shaped
from dkcode.maths.codebooks.one_hot import OneHot
from dkcode.maths.kernels.centres import Centres, summarise_in_span
from dkcode.maths.kernels.features import Features
from dkcode.maths.operators import FreeAtoms
from dkcode.maths.statistics import Statistics
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.sample import Sample

_SCHEME = Scheme(OneHot(), FreeAtoms())


def nystroem_demand(settings: Settings, space: KernelSettings, rows: Source) -> Demand:
    n_rows, n_landmarks = rows.shape[0], space.n_landmarks
    features = ArraySource(shaped((n_rows, n_landmarks), rows.dtype))
    demand = space.with_landmarks(KMeansSolver(_SCHEME, settings).demand(features), rows)
    return replace(
        demand,
        row_bytes=demand.row_bytes + 24 * settings.n_atoms,
        sample_row_bytes=features.row_bytes,
        solver="nystroem" if settings.solver == "auto" else settings.solver,
    )


@dataclass(frozen=True)
class NystroemSolver(KMeansSolver):
    features: Features
    sample: Sample  # of features
    outside: float  # the mean loss outside the landmarks' span

    @classmethod
    def of(
        cls, settings: Settings, space: KernelSettings, pilot: Pilot, rng: np.random.Generator
    ) -> "NystroemSolver":
        features, for_sample = space.features(pilot, rng)
        if not isinstance(settings.init, str):
            settings = replace(settings, init=features(settings.init))
        rows, weights = pilot.common
        outside = np.average(for_sample.outside(rows, 0), weights=weights)
        sample = pilot.sample.mapped(for_sample, len(features.landmarks))
        return cls(_SCHEME, settings, features, sample, float(outside))

    def with_atoms(self, n_atoms: int) -> "NystroemSolver":
        return replace(self, settings=replace(self.settings, n_atoms=n_atoms))

    def start(self, blocks: Blocks, rng: np.random.Generator) -> Centres:
        """Return centres that are trained on the sample alone."""
        first, *_ = self.starts(blocks, lambda: self.sample, rng, lambda state: None)
        return Centres.of_atoms(self.features, first.state.atoms)

    def draw(self, blocks: Blocks, rng: np.random.Generator) -> Sample:
        return self.sample

    def loss_beyond_sample(self) -> float:
        return self.outside

    def _shape(self, rows: Source) -> tuple[int, int]:
        return self.features.whitening.shape

    def alternation(self, blocks: Blocks) -> Alternation:
        return replace(super().alternation(blocks), summariser=self._summariser)

    def _summariser(self, atoms: np.ndarray, n_worst: int) -> Callable[[Block], Statistics]:
        centres = Centres.of_atoms(self.features, atoms)
        return partial(_summarise, self.features, atoms, centres, n_worst)

    def scorer(self, blocks: Blocks, atoms: np.ndarray) -> Callable[[Block], Score]:
        if blocks.is_sample:
            return super().scorer(blocks, atoms)
        centres = Centres.of_atoms(self.features, atoms)
        return partial(score_centres, centres, not blocks.source.lazy)


def first_labels(
    each: list[Settings],
    space: KernelSettings,
    pilot: Pilot,
    blocks: Blocks,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Label all rows for the start of exact fits that differ only in K."""
    if isinstance(init := each[-1].init, str):
        solver = NystroemSolver.of(replace(each[-1], max_iter=None), space, pilot, rng)
        starts = [solver.with_atoms(settings.n_atoms).start(blocks, rng) for settings in each]
    else:
        starts = [Centres.at_rows(pilot.kernel, init)]
    scores = blocks.reduce_each([partial(score_centres, centres, True) for centres in starts])
    return [np.concatenate(score.labels) for score in scores]


def score_centres(centres: Centres, with_labels: bool, block: Block) -> Score:
    distances = centres.squared_distances(block.rows, block.start)
    labels = distances.argmin(axis=1).astype(np.int32)
    counts = np.bincount(labels, block.weights, len(centres.norms))
    loss = block.weights @ distances.min(axis=1)
    return Score(loss, 0.0, counts.sum(), counts, (labels,) * with_labels)


def _summarise(
    features: Features, atoms: np.ndarray, centres: Centres, n_worst: int, block: Block
) -> Statistics:
    return summarise_in_span(features, atoms, centres, n_worst, *block)
