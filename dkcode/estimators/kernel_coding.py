"""Any scheme, in a kernel's Hilbert space."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone

from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.estimators.base import Data, Job, Result
from dkcode.estimators.inputs import as_table
from dkcode.estimators.kernel_base import KernelEstimator
from dkcode.estimators.pca import PCA
from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.fitting.kernel.landmarks import KernelSettings
from dkcode.fitting.kernel.stream import Reduction
from dkcode.io.sources import Source
from dkcode.io.sources.derived import MappedSource
from dkcode.maths.kernels.calibration import in_float64
from dkcode.maths.kernels.features import Features
from dkcode.maths.numbering import like_old_atoms
from dkcode.maths.operators import NonNegativeAtoms
from dkcode.maths.stand_ins import stand_ins, with_same_moments
from dkcode.maths.statistics import Anchor, Points
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.sample import Weighted, draw_sample
from dkcode.runtime.tasks import BlockJob

# Kernel PCA's sums keep this many directions beyond 2 K, as later rows may bring them forward.
_SPARE_DIRECTIONS = 32


class KernelCoding(KernelEstimator):
    """Fit an estimator to the rows' coordinates in the span of a kernel's landmarks.

    Parameters
    ----------
    estimator : PCA, NMF with atoms="acute", SparseCoding, DictionaryLearning or CodingScheme
        It is cloned. An array as its `init` holds rows of the data's own space.
    half_life : float, optional
        A row's weight halves with every this many rows that come after it.
    {shared}
    estimator_ : estimator
        The fitted clone. Its own `loss_` leaves out what lies outside the span.
    whitening_ : array of shape (r, r)
        A row's coordinates are k(x, landmarks_) @ whitening_.
    components_ : array of shape (K, r)
        Each atom, as a weighted sum of the landmarks in the Hilbert space.
    """

    _saved_as = "KernelCoding"
    estimator_: Any
    whitening_: np.ndarray

    def __init__(
        self,
        estimator: Any,
        *,
        kernel: Any = "rbf",
        gamma: float | None = None,
        degree: int = 3,
        coef0: float = 1,
        n_landmarks: int | None = None,
        half_life: float | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.n_landmarks = n_landmarks
        self.half_life = half_life
        self.random_state = random_state
        self.verbose = verbose

    @property
    def components_(self) -> np.ndarray:  # type: ignore[override]
        return self.estimator_.components_ @ self.whitening_.T

    def _cloned(self) -> Any:
        if not isinstance(self.estimator, PCA | SchemeEstimator):
            raise TypeError(
                "estimator must be dkcode's PCA, NMF, SparseCoding, DictionaryLearning or "
                f"CodingScheme, not {self.estimator!r}. For k-means, use KernelKMeans."
            )
        inner = clone(self.estimator)
        if not isinstance(inner, PCA) and isinstance(inner._scheme().operators, NonNegativeAtoms):
            raise ValueError(
                "Atoms in a kernel's space have no entries that could be non-negative. "
                'Use NMF(atoms="acute").'
            )
        return inner

    def _fit(self, models: list[Any], job: Job) -> None:
        rows, weights, rng, progress, _, journal = job
        *_, inner = inners = [model._cloned() for model in models]
        space = self._space(rows, _count_of(inner))
        demand = Demand(1, row_bytes=8 * space.n_landmarks, wanted_sample=min(2**14, rows.shape[0]))
        demand = space.with_landmarks(demand, rows)
        blocks = Blocks.open(rows, weights, demand, progress, self._screen(), journal)
        with one_blas_thread():
            pilot = space.pilot(blocks, rng, draw_sample, self._may_shift())
            features, _ = space.features(pilot, rng)
        seed = int(rng.integers(2**31))
        for model, own in zip(models, inners, strict=True):
            model._prepare(own, features, rows, seed)
            model._remember(features.kernel, features.landmarks)
            model.whitening_ = features.whitening
        outside = blocks.reduce(partial(_sum_outside, features)) / blocks.total_weight
        inner._fit_beside(inners, as_table(self._mapped(rows)), weights, journal)
        for model, own in zip(models, inners, strict=True):
            model.estimator_, own._stream = own, None
            model._record_plain(own, outside)
            model._leave_stream(pilot, blocks)

    def _may_shift(self) -> bool:
        return isinstance(self.estimator, PCA) and self.estimator.center

    def _prepare(self, plain: Any, features: Features, rows: Source, seed: int) -> None:
        if isinstance(plain, PCA) and (n_atoms := _count_of(plain)) > len(features.landmarks):
            raise ValueError(
                f"n_components={n_atoms} is more than the {len(features.landmarks)} dimensions "
                f"that the landmarks span (n_samples={rows.shape[0]}, n_features={rows.shape[1]})."
            )
        super()._prepare(plain, features, rows, seed)

    def _plain(self) -> tuple[Any, int]:
        return (inner := self._cloned()), _count_of(inner)

    def _count_rows(self, rows: np.ndarray) -> int:
        return len(np.unique(rows, axis=0))  # equal rows span no more dimensions

    def _adopt_review(self, plain: Any, features: Features, earlier: Weighted | None) -> None:
        if earlier:
            overlaps = in_float64(features.kernel).against(features.landmarks)(self.landmarks_)
            old = self.components_ @ overlaps @ features.whitening
            plain.components_ = _aligned(plain, old, features(features.landmarks))
        self._remember(features.kernel, features.landmarks)
        self.whitening_, self.estimator_, plain._stream = features.whitening, plain, None

    def _reduction(self, rng: np.random.Generator) -> tuple[Features, Reduction]:
        inner = self.estimator_

        def reduction(rows: np.ndarray, weights: np.ndarray, is_row: np.ndarray) -> Points:
            if isinstance(inner, PCA):
                return with_same_moments(rows, weights, 2 * inner.n_components_ + _SPARE_DIRECTIONS)
            scheme, atoms = inner._scheme(), inner.components_
            anchor = Anchor.of(atoms, scheme.codebook.summarise(rows, weights, atoms, 1))
            found = stand_ins(anchor, scheme.codebook, scheme.operators, rng)
            return Points(found.points, found.weights, found.loss - 2 * found.penalty)

        return self._features(), reduction

    def _drop_init(self, n_atoms: int) -> None:
        # The estimator that was given may itself be fitted. Its clone holds only parameters.
        self.estimator, self.estimator_ = clone(self.estimator), self.estimator_._without_rows()
        self.estimator._drop_init(n_atoms)

    def _n_init_rows(self) -> int:
        return self.estimator._n_init_rows()

    def transform(self, X: Data) -> Result:
        """Return each row's code, shape (n_rows, K).

        With a precomputed kernel, X holds k(x, y) for each new row x and each training row y.
        """
        features = self._mapped(self._open(X))
        with config_context(transform_output="default"):
            return self.estimator_.transform(features)

    def reconstruction_error(self, X: Data) -> Result:
        """Return each row's squared error in the Hilbert space, shape (n_rows,)."""
        self._require_diagonal()
        rows = self._open(X)
        meta = np.empty(0, rows.dtype)
        return self._map("error", rows, self._row_errors(), meta, self._error_columns(rows))

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return minus the weighted mean of the squared errors in the Hilbert space."""
        self._require_diagonal()
        rows, weights = self._open_weighted(X, sample_weight)
        return -self._mean(rows, weights, self._row_errors(), self._error_columns(rows))

    def _features(self) -> Features:
        return Features(self._kernel(), self.landmarks_, self.whitening_)

    def _mapped(self, rows: Source) -> Source:
        features, n_landmarks = self._features(), len(self.landmarks_)
        scratch = KernelSettings(features.kernel, None, n_landmarks).scratch_bytes(rows.shape[1])
        job = BlockJob.on(rows, partial(_features_of, features), self._screen(), True, is_map=True)
        return MappedSource(rows, partial(_embed, job), n_landmarks, scratch)

    def _row_errors(self) -> Callable[[Block], np.ndarray]:
        features = replace(self._features(), kernel=in_float64(self._kernel()))
        return partial(_errors, features, self.estimator_._row_errors())

    def _error_columns(self, rows: Source) -> int:
        return 4 * len(self.whitening_)

    @property
    def _n_features_out(self) -> int:
        return len(self.estimator_.components_)


def _count_of(estimator: Any) -> int:
    """K, or 0 if the data decides it."""
    wanted = estimator.n_components
    return int(wanted) if isinstance(wanted, int | np.integer) else 0


def _aligned(fitted: Any, old: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the fitted atoms, with the numbers and signs of the old atoms that live on in them."""
    new = fitted.components_
    if isinstance(fitted, PCA):  # its order is that of the variances
        signs, shared = np.ones(len(new)), min(len(old), len(new))
        signs[:shared][np.einsum("ij,ij->i", old[:shared], new[:shared]) < 0] = -1
        return new * signs[:, None].astype(new.dtype)
    if len(old) != len(new):
        return new
    scheme = fitted._scheme()
    return like_old_atoms(scheme.codebook, scheme.operators, old, new, rows)


def _embed(job: BlockJob, rows: np.ndarray, start: int) -> np.ndarray:
    return job(start, rows, None)


def _features_of(features: Features, block: Block) -> np.ndarray:
    return features(block.rows)


def _sum_outside(features: Features, block: Block) -> float:
    return block.weights @ features.outside(block.rows, block.start)


def _errors(features: Features, inside: Callable[[Block], np.ndarray], block: Block) -> np.ndarray:
    mapped, outside = features.with_outside(block.rows, block.start)
    return (inside(block._replace(rows=mapped)) + outside).astype(block.rows.dtype)
