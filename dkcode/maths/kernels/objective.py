"""k-means with its centres in the span of a kernel's landmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dkcode.maths.kernels.centres import Centres, summarise_in_span
from dkcode.maths.kernels.features import Features
from dkcode.maths.objectives import NearestAtom, Objective
from dkcode.maths.statistics import Score, Statistics
from dkcode.matrices import Block


@dataclass(frozen=True)
class NearestInSpan(NearestAtom):
    """Its atoms are features, and its blocks plain rows, whose features are never held."""

    features: Features
    outside: float  # the mean loss outside the span

    def summariser(
        self, atoms: np.ndarray, n_worst: int, sparse: bool
    ) -> Callable[..., Statistics]:
        centres = Centres.of_atoms(self.features, atoms)
        return partial(_summarise, self.features, atoms, centres, n_worst)

    def scorer(self, atoms: np.ndarray, sparse: bool, with_labels: bool) -> Callable[..., Score]:
        return partial(score_centres, Centres.of_atoms(self.features, atoms), with_labels)

    def space(self, width: int, n_entries: int) -> tuple[int, int]:
        return self.features.whitening.shape

    def on_sample(self) -> tuple[Objective, float]:
        return NearestAtom(self.codebook, self.operators), self.outside


def score_centres(centres: Centres, with_labels: bool, block: Block) -> Score:
    distances = centres.squared_distances(block.rows, block.start)
    labels = distances.argmin(axis=1).astype(np.int32)
    counts = np.bincount(labels, block.weights, len(centres.norms))
    loss = block.weights @ distances.min(axis=1)
    return Score(loss, 0.0, counts.sum(), counts, (labels,) if with_labels else ())


def _summarise(
    features: Features, atoms: np.ndarray, centres: Centres, n_worst: int, block: Block
) -> Statistics:
    return summarise_in_span(features, atoms, centres, n_worst, *block)
