"""A kernel model's stream: its rows and its points in one span, for a review or for a file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting import fits
from dkcode.fitting.fits import Result
from dkcode.fitting.kernel.landmarks import KernelSample
from dkcode.fitting.problem import Problem
from dkcode.fitting.stream import Errors, Learner, Stream
from dkcode.io.sources import MappedSource, Source, in_memory
from dkcode.maths.kernels import Decaying, Features, Kernel, SpanPoints, calibrated, kernel_tiles
from dkcode.maths.statistics import Points, Statistics, WorstRows
from dkcode.matrices import Block, slices
from dkcode.models.kernel import feature_bytes
from dkcode.runtime import Blocks, Demand, Run, Weighted, draw_sample

#: Sums up weighted features in a few points. Its third argument marks those that are rows.
Summary = Callable[[np.ndarray, np.ndarray, np.ndarray], Points]


class KernelLearner(Learner):
    """A step in the old landmarks' span would be lost in the next, so only reviews count."""

    def __init__(self, spec: Any, earlier: Result, rows: Source, run: Run) -> None:
        self._settings = spec.settings(rows)
        super().__init__(spec, earlier, rows, run)

    def demand(self) -> Demand:
        own = Demand(1, row_bytes=4 * 8 * self.spec.most_landmarks, least_sample=self.size)
        return self._settings.with_landmarks(own, self.rows)

    def begin(self, blocks: Blocks) -> Callable[[Block], Statistics] | None:
        return self.earlier.model and partial(_losses, self.earlier.model.precise().errors)

    def update(self, stream: Stream, fresh: Statistics | None, blocks: Blocks) -> Result:
        spec, inner, result, kept = self.spec, self.spec.inner, self.earlier, stream.reservoir.rows
        n_rows = len(kept) if result.model else spec.n_useful(kept)
        if isinstance(stream.anchor, SpanPoints):
            n_rows += len(stream.anchor.mixes.weights)
        is_frozen = result.model and isinstance(inner, Problem) and not inner.stages.learns
        if stream.needs_review and n_rows > (spec.n_atoms or 1) and not is_frozen:
            result = self._review(stream)
            stream = stream.as_reviewed(result.loss * stream.weight)
        total = float(stream.loss)
        return replace(result, stream=stream, loss=total / (stream.weight or 1), total_loss=total)

    def _review(self, stream: Stream) -> Result:
        """Fit again, with new landmarks, to all that the stream keeps."""
        old, run = self.earlier.model, self.run
        with one_blas_thread():
            features = self._new_features(stream, run.aside())
            rows, weights, beyond = _in_span(stream, features)
        spec = self.spec.inner_spec(features, self.rows, int(run.rng.integers(2**31)))
        (inner,) = fits.fit([spec], rows, in_memory(weights), run.aside())
        if run.clock.interruption:
            raise run.clock.interruption
        doubts = [doubt for doubt in inner.doubts if not isinstance(doubt, ConvergenceWarning)]
        inner, known = replace(inner, doubts=doubts), known_rows(self.earlier.stream)
        with one_blas_thread():
            is_known = old and len(known.rows)
            result = self.spec.reviewed(features, spec, inner, old, known if is_known else None)
        return with_outside(result, beyond / weights.sum())

    def _new_features(self, stream: Stream, run: Run) -> Features:
        """Measure the kernel's width, and choose landmarks, for all rows so far."""
        rows, weights = map(in_memory, known_rows(stream))
        settings = replace(self._settings, n_landmarks=min(self.spec.most_landmarks, rows.shape[0]))
        blocks = Blocks.planned(rows, weights, settings.demand(rows), run).opened(run)
        drawn = settings.draw(blocks, run, draw_sample, self.spec.may_shift)
        if isinstance(gone := stream.anchor, SpanPoints):
            kernel = drawn.kernel
            if not isinstance(kernel, Decaying):  # another origin would move the points
                kernel = replace(kernel, origin=gone.origin)
            if kernel.has_width and settings.gamma is None:
                kernel = _with_true_width(kernel, gone, gone.weight / blocks.total_weight)
            drawn = drawn._replace(kernel=kernel)
        return settings.features(drawn, run)[0]


def with_outside(result: Result, outside: float) -> Result:
    """Add the mean loss that lies outside the landmarks' span to that of a fit within it."""
    objective = getattr(result.inner[0], "objective", None) if result.inner else None
    history = np.add(result.history, outside * (objective.reported_scale if objective else 1))
    return replace(result, loss=float(result.loss + outside), history=history)


def with_stream(result: Result, drawn: KernelSample, blocks: Blocks) -> Result:
    """After a fit, keep the landmarks' candidates, as new rows may call for other landmarks."""
    if drawn.numbers is not None:
        return result
    (rows, weights), total, landmarks = drawn.common, blocks.total_weight, result.model.landmarks
    is_partial = not drawn.sample.is_whole or len(rows) < len(drawn.sample)
    if len(landmarks) <= len(rows) and is_partial:
        # Landmarks include rare rows that the sample missed. Each stands for itself.
        own = np.full(len(landmarks), weights.sum() / blocks.n_weighted)
        rows, weights = np.vstack([rows, landmarks]), np.append(weights, own)
    kept = Weighted(rows.copy(), weights * (total / weights.sum()))
    return replace(result, stream=Stream.after_fit(kept, total, total * result.loss))


def known_rows(stream: Stream) -> Weighted:
    """A weighted sample of all rows so far: for those that are gone, their landmarks."""
    rows, weights = stream.reservoir
    if not isinstance(gone := stream.anchor, SpanPoints):
        return stream.reservoir
    landmarks = gone.landmarks.astype(rows.dtype, copy=False)
    return Weighted(np.vstack([rows, landmarks]), np.append(weights, gone.masses))


def _in_span(stream: Stream, features: Features) -> tuple[Source, np.ndarray, float]:
    """Return the features of the reservoir and the points, their weights, and the loss beyond."""
    (rows, weights), gone = stream.reservoir, _points(stream, features)
    loss = gone.loss
    for part in slices(len(rows), tuning.FEATURE_TILE_ROWS):
        loss += weights[part] @ features.outside(rows[part], 0)
    # Features may be too many to hold, so they are mapped. Any row can hold a point's place.
    places = np.vstack([rows, np.repeat(rows[:1], len(gone.weights), axis=0)])
    width = len(features.landmarks)
    scratch = feature_bytes(features.kernel, width, rows.shape[1])
    embed = partial(_features_then_points, features, len(rows), gone.points)
    source = MappedSource(in_memory(places), embed, width, scratch)
    return source, np.append(weights, gone.weights), float(loss)


@one_blas_thread()
def without_rows(stream: Stream, spec: Any, model: Any) -> Stream:
    """Put points of the landmarks' span in the place of the reservoir."""
    features, summary = spec.summary(model, stream.generator())
    (rows, weights), gone = stream.reservoir, _points(stream, features)
    mapped, outside = features.with_outside(rows, 0)
    joined = np.vstack([mapped, gone.points.astype(mapped.dtype)])
    found = summary(joined, np.append(weights, gone.weights), np.arange(len(joined)) < len(rows))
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
    masses = np.full(n_landmarks, tuning.LEAST_LANDMARK_MASS * weights.sum() / n_landmarks)
    lengths = features.kernel.diagonal(features.landmarks, 0)
    for part, tile in kernel_tiles(features.kernel, features.landmarks, rows):
        masses += np.bincount((lengths - 2 * tile).argmin(axis=1), weights[part], n_landmarks)
    return masses


def _losses(errors_of: Errors, block: Block) -> Statistics:
    errors, weights = errors_of(block), block.weights
    worst = WorstRows.among(block.rows, weights, errors, 1)
    return Statistics(np.empty(0), np.empty(0), weights @ errors, weights.sum(), worst)


def _features_then_points(
    features: Features, n_rows: int, points: np.ndarray, rows: np.ndarray, start: int
) -> np.ndarray:
    mapped, first = features(rows), max(n_rows - start, 0)
    mapped[first:] = points[max(start - n_rows, 0) :][: len(mapped[first:])]
    return mapped
