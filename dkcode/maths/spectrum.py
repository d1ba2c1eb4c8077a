"""The principal components of moments that hold the whole scatter matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dkcode.maths.eigen import are_empty, graded_eigenpairs, leading_eigenpairs, other_directions
from dkcode.maths.graded import LARGE, GradedMoments, are_graded, factor_of
from dkcode.maths.moments import Moments

#: From the leading eigenvalues to the number of components that are asked for.
Count = Callable[[np.ndarray, Moments], int]
#: A difference of sums that is under this share of them is rounding.
NOISE = 1e-13
# The error of a product with a row, as a share of the sum of its terms' sizes.
_PRODUCT_ROUNDING = 2 * np.finfo(float).eps


@dataclass(frozen=True)
class Spectrum:
    """Eigenpairs of the scatter matrix, largest first."""

    moments: Moments
    values: np.ndarray  # (K,)
    vectors: np.ndarray  # (d, K)
    losses: tuple[float, ...]  # the mean loss after each pass
    converged: bool
    #: Whether large columns were kept apart, so that the least values above zero are right too.
    is_graded: bool = False

    @property
    def is_steep(self) -> bool:
        """Whether the mean or the first component dwarfs the last one, or the loss."""
        moments, least = self.moments, self.values[-1]
        if len(self.values) < moments.most_components:
            least = min(least, self.losses[-1] * moments.weight)
        return bool(self.values[0] + moments.weight * (moments.mean @ moments.mean) > LARGE * least)

    @property
    def mean_remainder(self) -> np.ndarray | None:
        """What rounding took from the mean, where large columns make that matter."""
        if not self.is_graded:
            return None
        moments = self.moments
        return moments.mean_remainder if isinstance(moments, GradedMoments) else 0 * moments.mean

    def first(self, count: int) -> Self:
        dropped = float(self.values[count:].sum() / self.moments.weight)
        losses, vectors = tuple(loss + dropped for loss in self.losses), self.vectors[:, :count]
        return replace(self, values=self.values[:count], vectors=vectors, losses=losses)

    def as_graded(self, about_mean: Moments) -> Self:
        """Give no variance to a direction in which large columns cancel down to their rounding."""
        sizes = np.linalg.norm(factor_of(about_mean), axis=0)
        is_real = self.values > np.square(_PRODUCT_ROUNDING * sizes @ np.abs(self.vectors))
        values = np.where(is_real, self.values, 0)
        order = np.argsort(-values, kind="stable")
        return replace(self, values=values[order], vectors=self.vectors[:, order], is_graded=True)


def diagonalise(about_mean: Moments, center: bool, most: int, count: Count) -> Spectrum:
    """Return the leading `count` components, of which there are at most `most`."""
    moments = about_mean if center else about_mean.about_zero()
    spectrum = _ungraded_spectrum(moments.whole(), most, count)
    is_plain = not isinstance(moments, GradedMoments)
    if not spectrum.is_steep or (is_plain and not are_graded(moments.scatter.diagonal())):
        return spectrum
    factor, diagonal = factor_of(moments), np.maximum(moments.scatter.diagonal(), 0)
    # A small column was rounded before its share moved to the factor.
    sizes = np.sqrt(np.minimum(diagonal + np.square(factor).sum(axis=0), diagonal.max()))
    found = graded_eigenpairs(factor, moments.scatter, sizes, len(spectrum.values))
    loss = (found.rest + trace_beyond(moments, moments.scatter)) / moments.weight
    spectrum = Spectrum(moments, found.values, found.vectors, (float(loss),), converged=True)
    return spectrum.as_graded(about_mean)


def mean_loss(moments: Moments, values: np.ndarray) -> float:
    return float(max(moments.total - values.sum(), 0) / moments.weight)


def trace_beyond(moments: Moments, matrix: np.ndarray) -> float:
    """The part of `moments.trace` that the matrix lacks."""
    beyond = moments.trace - np.trace(matrix)
    return beyond if beyond > NOISE * moments.trace else 0.0


def _ungraded_spectrum(moments: Moments, most: int, count: Count) -> Spectrum:
    values, vectors = leading_eigenpairs(moments.scatter, most, lambda found: count(found, moments))
    # Where the rows do not vary, rounding picks the eigenvectors. Pick repeatable ones instead.
    empty = are_empty(values, vectors, np.sqrt(np.abs(moments.scatter.diagonal())))
    if empty.any():
        vectors[:, empty] = other_directions(vectors[:, ~empty], int(empty.sum()))
    return Spectrum(moments, values, vectors, (mean_loss(moments, values),), converged=True)
