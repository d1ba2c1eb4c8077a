"""Any scheme, in a kernel's Hilbert space."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone

from dkcode.core.kernels.calibration import in_float64
from dkcode.core.kernels.features import Features
from dkcode.core.operators import NonNegativeAtoms
from dkcode.data.blas import one_blas_thread
from dkcode.data.blocks import Block, Blocks
from dkcode.data.plan import Demand
from dkcode.data.sampling import draw_sample
from dkcode.data.sources import Source
from dkcode.data.sources.derived import MappedSource
from dkcode.data.tasks import BlockJob
from dkcode.estimators.base import Data, Job, Result
from dkcode.estimators.inputs import as_table
from dkcode.estimators.kernel_base import KernelEstimator
from dkcode.estimators.pca import PCA
from dkcode.estimators.scheme_base import SchemeEstimator
from dkcode.solvers.landmarks import KernelSettings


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
        (n_rows, width), n_atoms = rows.shape, _count_of(inner)
        space, is_pca = self._space(rows, n_atoms), isinstance(inner, PCA)
        demand = Demand(1, row_bytes=8 * space.n_landmarks, wanted_sample=min(2**14, n_rows))
        demand = space.with_landmarks(demand, rows)
        blocks = Blocks.open(rows, weights, demand, progress, self._screen(), journal)
        with one_blas_thread():
            pilot = space.pilot(blocks, rng, draw_sample, is_pca and inner.center)
            features, _ = space.features(pilot, rng)
        if is_pca and n_atoms > len(features.landmarks):
            raise ValueError(
                f"n_components={n_atoms} is more than the {len(features.landmarks)} dimensions "
                f"that the landmarks span (n_samples={n_rows}, n_features={width})."
            )
        outside = blocks.reduce(partial(_sum_outside, features)) / blocks.total_weight
        seed = int(rng.integers(2**31))
        for model, own in zip(models, inners, strict=True):
            model._remember(features.kernel, features.landmarks)
            model.whitening_ = features.whitening
            if not is_pca and np.ndim(own.init) == 2:
                own.init = model._embedded(own._given_atoms(), rows)
            own.random_state = seed if own.random_state is None else own.random_state
            own.verbose = own.verbose or self.verbose
        inner._fit_beside(inners, as_table(self._mapped(rows)), weights, journal)
        for model, own in zip(models, inners, strict=True):
            model.estimator_, model.loss_ = own, float(own.loss_ + outside)
            model.history_ = own.history_ + outside * (1 if is_pca else own._objective_scale)
            model.n_iter_, model.converged_ = own.n_iter_, own.converged_
            model.n_passes_, model.loss_is_estimate_ = own.n_passes_, own.loss_is_estimate_
            model._leave_stream(pilot, blocks)
            own._stream = None

    def _for_reservoir(self) -> tuple[int, dict[str, Any]]:
        return _count_of(self._cloned()), {}

    def _count_rows(self, rows: np.ndarray) -> int:
        return len(np.unique(rows, axis=0))  # equal rows span no more dimensions

    def _embedded(self, atoms: np.ndarray, rows: Source) -> np.ndarray:
        if atoms.shape[1] != rows.shape[1]:
            raise ValueError(
                f"init has {atoms.shape[1]} columns, but the data has {rows.shape[1]}."
            )
        return self._features()(self._checked_init(atoms).astype(rows.dtype))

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
        return self._map("error", rows, self._row_errors(False), meta, self._error_columns(rows))

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return minus the weighted mean of the squared errors in the Hilbert space."""
        self._require_diagonal()
        rows = self._open(X)
        return -self._mean(rows, sample_weight, self._row_errors(False), self._error_columns(rows))

    def _features(self) -> Features:
        return Features(self._kernel(), self.landmarks_, self.whitening_)

    def _mapped(self, rows: Source) -> Source:
        features, n_landmarks = self._features(), len(self.landmarks_)
        scratch = KernelSettings(features.kernel, None, n_landmarks).scratch_bytes(rows.shape[1])
        job = BlockJob.on(rows, partial(_features_of, features), self._screen(), True, is_map=True)
        return MappedSource(rows, partial(_embed, job), n_landmarks, scratch)

    def _row_errors(self, sparse: bool) -> Callable[[Block], np.ndarray]:
        features = replace(self._features(), kernel=in_float64(self._kernel()))
        return partial(_errors, features, self.estimator_._row_errors(sparse))

    def _error_columns(self, rows: Source) -> int:
        return 4 * len(self.whitening_)

    @property
    def _n_features_out(self) -> int:
        return len(self.estimator_.components_)


def _count_of(estimator: Any) -> int:
    """K, or 0 if the data decides it."""
    wanted = estimator.n_components
    return int(wanted) if isinstance(wanted, int | np.integer) else 0


def _embed(job: BlockJob, rows: np.ndarray, start: int) -> np.ndarray:
    return job(start, rows, None)


def _features_of(features: Features, block: Block) -> np.ndarray:
    return features(block.rows)


def _sum_outside(features: Features, block: Block) -> float:
    return block.weights @ features.outside(block.rows, block.start, features(block.rows))


def _errors(features: Features, inside: Callable[[Block], np.ndarray], block: Block) -> np.ndarray:
    mapped = block._replace(rows=features(block.rows))
    errors = inside(mapped) + features.outside(block.rows, block.start, mapped.rows)
    return errors.astype(block.rows.dtype)
