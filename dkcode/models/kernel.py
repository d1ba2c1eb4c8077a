"""Models in a kernel's Hilbert space."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dkcode import tuning
from dkcode.io.sources import MappedSource, Source
from dkcode.maths.kernels import Features, Kernel, Precomputed, in_float64, membership
from dkcode.maths.kernels.centres import Centres, score_centres
from dkcode.matrices import Block, Rows, dense
from dkcode.models.base import Model
from dkcode.runtime import BlockJob, Demand, Prepare


@dataclass(frozen=True)
class KernelModel(Model):
    kernel: Kernel
    landmarks: np.ndarray

    def precise(self) -> Self:
        return replace(self, kernel=in_float64(self.kernel))

    def require_distances(self) -> None:
        if isinstance(self.kernel, Precomputed):
            raise ValueError("Distances need each row's k(x, x), which a precomputed kernel lacks.")

    def demand(self, rows: Source, row_bytes: int) -> Demand:
        n_landmarks, width = len(self.landmarks), rows.shape[1]
        tiles = feature_bytes(self.kernel, min(n_landmarks, tuning.LANDMARKS_AT_ONCE), width)
        model = sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))
        return Demand(n_landmarks * self.kernel.entry_work(width), row_bytes, tiles + 2 * model)


@dataclass(frozen=True)
class KernelCentres(KernelModel):
    """`atoms` has each landmark's coefficient in each centre (r, K), or only in its own (r,)."""

    is_clustering = True
    norms: np.ndarray  # (K,) the centres' squared lengths; infinite for an empty cluster
    #: After an exact fit, the one cluster that each landmark belongs to.
    landmark_labels: np.ndarray | None = None

    @classmethod
    def of_atoms(cls, features: Features, atoms: np.ndarray, check: Prepare) -> Self:
        own = Centres.of_atoms(features, atoms)
        return cls(own.coefficients, own.kernel, own.landmarks, own.norms, check=check)

    @property
    def n_atoms(self) -> int:
        return len(self.norms)

    @cached_property
    def centres(self) -> Centres:
        coefficients = coefficients_of(self.atoms, self.landmark_labels, self.n_atoms)
        if isinstance(self.kernel, Precomputed):
            coefficients = dense(coefficients)
        return Centres(self.kernel, self.landmarks, coefficients, self.norms)

    def labels(self, block: Block) -> np.ndarray:
        return self.centres.scores(block.rows).argmin(axis=1).astype(np.int32)

    def encode(self, block: Block) -> np.ndarray:
        squares = self.centres.squared_distances(block.rows, block.start)
        is_empty = np.isinf(self.norms)
        squares[:, is_empty] = squares[:, [is_empty.argmin()]]  # as if they shared a centre
        return np.sqrt(squares).astype(block.rows.dtype)

    def errors(self, block: Block) -> np.ndarray:
        squares = self.centres.squared_distances(block.rows, block.start)
        return squares.min(axis=1).astype(block.rows.dtype)

    def total_score(self, block: Block) -> float:
        return -score_centres(self.centres, False, block).loss

    def error_scratch(self, rows: Source) -> int:
        return 3 * self.n_atoms


@dataclass(frozen=True)
class KernelCodes(KernelModel):
    """`atoms` are those of the `inner` model, which codes the rows' features."""

    whitening: np.ndarray
    inner: Model

    @classmethod
    def of(cls, features: Features, inner: Model, check: Prepare) -> Self:
        parts = features.kernel, features.landmarks, features.whitening
        return cls(inner.atoms, *parts, inner, check=check)

    @property
    def features(self) -> Features:
        return Features(self.kernel, self.landmarks, self.whitening)

    def encode(self, block: Block) -> Rows:
        features = self.features(block.rows).astype(block.rows.dtype, copy=False)
        return self.inner.encode(block._replace(rows=features))

    def errors(self, block: Block) -> np.ndarray:
        mapped, outside = self.precise().features.with_outside(block.rows, block.start)
        return (self.inner.errors(block._replace(rows=mapped)) + outside).astype(block.rows.dtype)

    def error_scratch(self, rows: Source) -> int:
        return 4 * len(self.whitening)


def coefficients_of(own: np.ndarray, labels: np.ndarray | None, n_clusters: int) -> Any:
    """Each landmark's coefficient in each centre, (r, K); sparse if the landmarks have labels."""
    return own if labels is None else membership(labels, own, n_clusters)


def embedded(rows: Source, features: Features, check: Prepare) -> Source:
    """The rows' features, computed inside each read."""
    job = BlockJob.on(rows, partial(_features_of, features), check, checks=True, is_map=True)
    scratch = feature_bytes(features.kernel, len(features.landmarks), rows.shape[1])
    return MappedSource(rows, partial(_embed, job), len(features.landmarks), scratch)


def feature_bytes(kernel: Kernel, n_landmarks: int, width: int) -> int:
    """The memory that a task takes to compute features, whatever the number of rows."""
    points = 1 if isinstance(kernel, Precomputed) else 4 * width
    return 8 * (5 * tuning.FEATURE_TILE_ENTRIES + n_landmarks * (2 * n_landmarks + points))


def _embed(job: BlockJob, rows: np.ndarray, start: int) -> np.ndarray:
    return job(start, rows, None)


def _features_of(features: Features, block: Block) -> np.ndarray:
    return features(block.rows)
