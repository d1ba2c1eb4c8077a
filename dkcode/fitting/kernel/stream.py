"""A kernel model's stream: its rows and its points in one span, for a review or for a file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dkcode.fitting.kernel.landmarks import KernelSettings
from dkcode.fitting.stream import Stream
from dkcode.io.sources import Source, in_memory
from dkcode.io.sources.derived import MappedSource
from dkcode.maths.kernels.calibration import calibrated
from dkcode.maths.kernels.features import Features, kernel_tiles
from dkcode.maths.kernels.functions import Decaying, Kernel
from dkcode.maths.kernels.span import SpanPoints
from dkcode.maths.statistics import Points
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.progress import Progress
from dkcode.runtime.sample import Weighted, draw_sample

_SAMPLE_ROWS = 2**14
_TILE_ROWS = 2**12
# The share of a landmark's even weight that it keeps, so that it stays a candidate.
_LEAST_MASS = 1e-3

#: Reduces weighted features to a few points. Its third argument marks those that are rows.
Reduction = Callable[[np.ndarray, np.ndarray, np.ndarray], Points]


def known_rows(stream: Stream) -> Weighted:
    """A weighted sample of all rows so far: for those that are gone, their landmarks."""
    rows, weights = stream.reservoir
    if not isinstance(gone := stream.anchor, SpanPoints):
        return stream.reservoir
    landmarks = gone.landmarks.astype(rows.dtype, copy=False)
    return Weighted(np.vstack([rows, landmarks]), np.append(weights, gone.masses))


def new_features(
    stream: Stream,
    space: KernelSettings,
    may_shift: bool,
    progress: Progress,
    rng: np.random.Generator,
) -> Features:
    """Measure the kernel's width, and choose landmarks, for all rows so far."""
    rows, weights = map(in_memory, known_rows(stream))
    space = replace(space, n_landmarks=min(space.n_landmarks, rows.shape[0]))
    demand = Demand(1, 8 * space.n_landmarks, wanted_sample=min(_SAMPLE_ROWS, rows.shape[0]))
    blocks = Blocks.open(rows, weights, space.with_landmarks(demand, rows), progress)
    pilot = space.pilot(blocks, rng, draw_sample, may_shift)
    if isinstance(gone := stream.anchor, SpanPoints):
        kernel = pilot.kernel
        if not isinstance(kernel, Decaying):  # another origin would move the points
            kernel = replace(kernel, origin=gone.origin)
        if kernel.has_width and space.gamma is None:
            kernel = _with_true_width(kernel, gone, gone.weight / blocks.total_weight)
        pilot = pilot._replace(kernel=kernel)
    return space.features(pilot, rng)[0]


def in_span(stream: Stream, features: Features) -> tuple[Source, np.ndarray, float]:
    """Return the features of the reservoir and the points, their weights, and the loss beyond."""
    (rows, weights), gone = stream.reservoir, _points(stream, features)
    loss = gone.loss
    for part in _tiles(len(rows)):
        loss += weights[part] @ features.outside(rows[part], 0)
    # Features may be too many to hold, so they are mapped. Any row can hold a point's place.
    places = np.vstack([rows, np.repeat(rows[:1], len(gone.weights), axis=0)])
    width = len(features.landmarks)
    scratch = KernelSettings(features.kernel, None, width).scratch_bytes(rows.shape[1])
    embed = partial(_features_then_points, features, len(rows), gone.points)
    source = MappedSource(in_memory(places), embed, width, scratch)
    return source, np.append(weights, gone.weights), float(loss)


def without_rows(stream: Stream, features: Features, reduction: Reduction) -> Stream:
    """Put points of the landmarks' span in the place of the reservoir."""
    (rows, weights), gone = stream.reservoir, _points(stream, features)
    mapped, outside = features.with_outside(rows, 0)
    joined = np.vstack([mapped, gone.points.astype(mapped.dtype)])
    found = reduction(joined, np.append(weights, gone.weights), np.arange(len(joined)) < len(rows))
    found = replace(found, loss=float(found.loss + gone.loss + weights @ outside))
    return stream.anchored(SpanPoints.of(found, features, _masses(known_rows(stream), features)))


def _points(stream: Stream, features: Features) -> Points:
    if isinstance(stream.anchor, SpanPoints):
        return stream.anchor.projected(features)
    return Points(np.empty((0, len(features.landmarks))), np.empty(0), 0.0)


def _with_true_width(kernel: Kernel, gone: SpanPoints, share: float) -> Kernel:
    """Landmarks only roughly show how far the old rows spread. The old width tells their error."""
    rough = calibrated(kernel, gone.landmarks, gone.masses, None, may_shift=False).gamma
    spread = 1 / kernel.gamma + share * (1 / gone.gamma - 1 / rough)
    return replace(kernel, gamma=1 / max(spread, 0.5 / kernel.gamma))


def _masses(known: Weighted, features: Features) -> np.ndarray:
    (rows, weights), n_landmarks = known, len(features.landmarks)
    masses = np.full(n_landmarks, _LEAST_MASS * weights.sum() / n_landmarks)
    lengths = features.kernel.diagonal(features.landmarks, 0)
    for part, tile in kernel_tiles(features.kernel, features.landmarks, rows):
        masses += np.bincount((lengths - 2 * tile).argmin(axis=1), weights[part], n_landmarks)
    return masses


def _tiles(n_rows: int) -> list[slice]:
    return [slice(start, start + _TILE_ROWS) for start in range(0, n_rows, _TILE_ROWS)]


def _features_then_points(
    features: Features, n_rows: int, points: np.ndarray, rows: np.ndarray, start: int
) -> np.ndarray:
    mapped, first = features(rows), max(n_rows - start, 0)
    mapped[first:] = points[max(start - n_rows, 0) :][: len(mapped[first:])]
    return mapped
