"""Sums of landmarks that stand in for the rows of earlier fits, in a kernel's Hilbert space."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dkcode.maths.kernels.calibration import in_float64
from dkcode.maths.kernels.features import Features
from dkcode.maths.kernels.functions import Kernel
from dkcode.maths.statistics import Points
from dkcode.matrices import squared_lengths


@dataclass(frozen=True)
class SpanPoints:
    """Points of the Hilbert space, which keep their meaning under other landmarks and widths."""

    #: Each point holds its coefficient for each landmark.
    mixes: Points
    landmarks: np.ndarray
    #: The weight of the rows nearest to each landmark. So weighted, they are a sample of the rows.
    masses: np.ndarray
    #: The kernel's, when the points were found.
    gamma: float
    origin: np.ndarray

    @classmethod
    def of(cls, found: Points, features: Features, masses: np.ndarray) -> Self:
        """`found` is in the features' coordinates."""
        mixes = replace(found, points=found.points @ features.whitening.T)
        return cls(mixes, features.landmarks, masses, features.kernel.gamma, features.kernel.origin)

    @property
    def weight(self) -> float:
        return self.mixes.weight

    def scaled(self, factor: float) -> Self:
        return replace(self, mixes=self.mixes.scaled(factor), masses=factor * self.masses)

    def projected(self, features: Features) -> Points:
        """Return the points' coordinates in another span. What lies outside it joins the loss."""
        kernel, mixes, weights = in_float64(features.kernel), self.mixes.points, self.mixes.weights
        points = mixes @ kernel.against(features.landmarks)(self.landmarks) @ features.whitening
        gram = self._gram(kernel)
        outside = np.einsum("ij,ij->i", mixes @ gram, mixes) - squared_lengths(points)
        loss = self.mixes.loss
        if kernel.gamma != self.gamma:  # the scatter changes as the distances of neighbours do
            before = self._spacing(self._gram(replace(kernel, gamma=self.gamma)))
            loss *= self._spacing(gram) / before if before > 0 else 1
        return Points(points, weights, loss + max(weights @ outside, 0))

    def _gram(self, kernel: Kernel) -> np.ndarray:
        return kernel.against(self.landmarks)(self.landmarks)

    def _spacing(self, gram: np.ndarray) -> float:
        """The weighted sum of each landmark's squared distance to its nearest neighbour."""
        gaps = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
        np.fill_diagonal(gaps, gaps.max())
        return self.masses @ gaps.min(axis=1)
