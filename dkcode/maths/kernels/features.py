"""Nyström features: coordinates in the span of a few well-chosen rows, the landmarks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg.lapack import dtrtri

from dkcode import threads, tuning
from dkcode.backends.cpu.gram_tiles import CACHED_ROWS
from dkcode.backends.cpu.kernel_loops import eliminate, solve_lower
from dkcode.maths.kernels.calibration import SLACK, in_float64, not_a_kernel
from dkcode.maths.kernels.functions import Kernel, Tiler
from dkcode.matrices import slices, squared_lengths

#: A squared distance under this share of k(x, x) is rounding.
NEGLIGIBLE = 1e-13
# By a tile's item size: a row with less than this share outside the span adds only rounding.
_LEAST_PIVOT = {4: 2e-6, 8: 1e-10}


@dataclass(frozen=True)
class Features:
    """z(x) = k(x, landmarks)·whitening, so that z(x)·z(y) approximates k(x, y) from below."""

    kernel: Kernel
    landmarks: np.ndarray
    whitening: np.ndarray  # (r, r), float64

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        features = np.empty((len(rows), len(self.whitening)), rows.dtype)
        for part, tile in self._tiles(rows):
            features[part] = tile
        return features

    def with_outside(self, rows: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, and each row's squared distance to the landmarks' span."""
        features = np.empty((len(rows), len(self.whitening)), rows.dtype)
        diagonal, inside = self.kernel.diagonal(rows, start), np.empty(len(rows))
        for part, tile in self._tiles(rows):
            # Rounding to the rows' type could change a length by more than lies outside.
            features[part], inside[part] = tile, squared_lengths(tile)
        return features, as_squared_distances(diagonal - inside, diagonal)

    def outside(self, rows: np.ndarray, start: int) -> np.ndarray:
        return self.with_outside(rows, start)[1]

    def _tiles(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        whitening = self.whitening.astype(self.kernel.origin.dtype, copy=False)
        for part, tile in kernel_tiles(self.kernel, self.landmarks, rows):
            yield part, tile @ whitening


def kernel_tiles(
    kernel: Kernel, points: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    size = max(tuning.FEATURE_TILE_ENTRIES // len(points) // CACHED_ROWS, 1)
    tiler = kernel.against(points)
    return ((part, tiler(rows[part])) for part in slices(len(rows), size * CACHED_ROWS))


def as_squared_distances(values: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """Clip rounding at zero. Anything further below shows that this is no Mercer kernel."""
    largest = values.max(where=values < np.inf, initial=0)
    if values.min() < -10 * SLACK * np.abs(diagonal).max() - 1e-6 * largest - 1e-12:
        raise not_a_kernel(f"it gives a squared distance of {values.min():.3g}")
    return np.where(values > NEGLIGIBLE * np.abs(diagonal), values, 0)


def choose_landmarks(
    kernel: Kernel, rows: np.ndarray, weights: np.ndarray, most: int, rng: np.random.Generator
) -> Features:
    """Draw each landmark in proportion to what the earlier ones leave out.

    This is randomly pivoted Cholesky, in blocks by rejection (Epperly, Tropp and Webber, 2024).
    It stops early when the landmarks span every row.
    """
    exact, points = in_float64(kernel), kernel.points(rows)
    left = exact.diagonal(rows, 0)
    floor = max(_LEAST_PIVOT[kernel.origin.itemsize], 3 * kernel.noise) * left
    weights = weights / weights.max()
    factor, chosen = np.empty((min(most, len(rows)), len(rows))), np.empty(0, np.intp)
    pieces = slices(len(rows), tuning.CANDIDATES_A_PIECE)

    def extend(tiler: Tiler, overlaps: np.ndarray, triangle: np.ndarray, part: slice) -> None:
        known = len(overlaps)
        unexplained = overlaps.T @ factor[:known, part]
        np.subtract(tiler(rows[part]).T, unexplained, out=unexplained)
        factor[known : known + len(triangle), part], squares = solve_lower(triangle, unexplained)
        left[part] -= squares

    while (known := len(chosen)) < len(factor):
        chances = np.where(left > floor, weights * left, 0)
        if not chances.any():
            break
        proposed = rng.choice(len(rows), tuning.LANDMARK_PROPOSALS, p=chances / chances.sum())
        overlaps = factor[:known, proposed]
        gram = exact.against(points[proposed])(rows[proposed]) - overlaps.T @ overlaps
        least = np.maximum(rng.random(len(proposed)) * left[proposed], floor[proposed])
        left[proposed] = np.minimum(left[proposed], gram.diagonal())
        taken, triangle = eliminate(gram, least, len(factor) - known)
        if not len(taken):
            continue
        new = partial(extend, exact.against(points[proposed[taken]]), overlaps[:, taken], triangle)
        work = len(rows) * len(taken) * (4 * known + exact.entry_work(rows.shape[1]))
        threads.each(new, pieces, max(tuning.threads_worth_waking(work), 1))
        left[proposed[taken]], chosen = 0, np.append(chosen, proposed[taken])
    if not len(chosen):  # every row is the origin of the Hilbert space
        return Features(kernel, points[:1].copy(), np.zeros((1, 1)))
    whitening = np.triu(dtrtri(factor[: len(chosen), chosen])[0])
    return Features(kernel, points[chosen], np.ascontiguousarray(whitening))
