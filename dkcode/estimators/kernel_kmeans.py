"""The kernel k-means estimator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClusterMixin

from dkcode import parameters
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.estimators.alternating import AlternatingEstimator
from dkcode.estimators.base import Data, Job, Report, Result
from dkcode.estimators.kernel_base import KernelEstimator
from dkcode.estimators.kmeans import KMeans
from dkcode.fitting.kernel.exact import CHEAP_WORK, exact_demand, fit_exactly, warn_if_long
from dkcode.fitting.kernel.gram import ComputedGram, Gram, StoredGram
from dkcode.fitting.kernel.landmarks import KernelSettings
from dkcode.fitting.kernel.nystroem import (
    NystroemSolver,
    first_labels,
    nystroem_demand,
    score_centres,
)
from dkcode.fitting.kernel.stream import Reduction
from dkcode.fitting.pipeline import fit_together
from dkcode.fitting.specs import Fit, Settings
from dkcode.io.sources import Source
from dkcode.maths.groups import group_means
from dkcode.maths.kernels.calibration import in_float64
from dkcode.maths.kernels.centres import Centres
from dkcode.maths.kernels.features import Features, choose_landmarks
from dkcode.maths.kernels.gram_sums import membership
from dkcode.maths.numbering import order_by_rows
from dkcode.matrices import dense
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.plan import BudgetError, Demand
from dkcode.runtime.sample import Weighted

_SOLVERS = ("auto", "exact", "nystroem", "minibatch", "full")
_EXACT_ITERATIONS = 300
_ROUGH_LANDMARKS = 256
_TOL = 1e-4
# Rows to choose from, for each landmark.
_CANDIDATES = 8


class KernelKMeans(KernelEstimator, ClusterMixin, AlternatingEstimator):
    """k-means in a kernel's Hilbert space, without holding the Gram matrix.

    Parameters
    ----------
    n_clusters : int, default=8
    solver : {"auto", "exact", "nystroem", "minibatch", "full"}, default="auto"
        "exact" takes time in the square of the rows, and its model holds them all. The last
        three keep the centres in the landmarks' span, with the solvers that `KMeans` calls "auto",
        "minibatch" and "full". "auto" is "exact" if that takes seconds, and otherwise "nystroem".
    init : {"k-means++", "random"}, array of shape (n_clusters, n_features), or labels (n_rows,)
        After a name, "exact" starts from a Nyström fit to a sample. Labels are for "exact" only.
    n_init : int or "auto", default="auto"
        Nyström starts, of which the best is kept. "auto" is one.
    max_iter : number, optional
        By default 300 for "exact", and otherwise as in `KMeans`.
    tol : float, optional
        By default "exact" goes on until no row moves; with `tol` it also stops when an iteration
        gains under that share of the objective. For the others it is as in `KMeans`.
    batch_size : int, optional
        Rows in a minibatch of the sample.
    {budgets}
    {shared}
    solver_ : str
    labels_ : array of shape (n_rows,)
        Lazy after a Nyström fit, unless the training data was in memory.
    inertia_ : float
        The weighted sum of the squared distances from each row to the centre of its label.
    components_ : array of shape (n_clusters, r)
        Each centre, as a weighted sum of the landmarks in the Hilbert space.
    """

    _saved_as = "KernelKMeans"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        kernel: Any = "rbf",
        gamma: float | None = None,
        degree: int = 3,
        coef0: float = 1,
        n_landmarks: int | None = None,
        solver: str = "auto",
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: float | None = None,
        tol: float | None = None,
        batch_size: int | None = None,
        max_time: float | None = None,
        half_life: float | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.n_landmarks = n_landmarks
        self.solver = solver
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.max_time = max_time
        self.half_life = half_life
        self.random_state = random_state
        self.verbose = verbose

    @property
    def components_(self) -> np.ndarray:  # type: ignore[override]
        return dense(self._coefficients()).T

    def _fit(self, models: list[Any], job: Job) -> None:
        rows, rng = job.rows, job.rng
        n_clusters = parameters.integer("n_clusters", self.n_clusters, 1)
        space, labels = self._space(rows, n_clusters), self._given_labels(rows.shape[0])
        solver = parameters.choice("solver", self.solver, _SOLVERS)
        settings = self._settings(
            "n_clusters",
            n_clusters,
            rows,
            solver=solver if solver in ("full", "minibatch") else "auto",
            init=self.init if labels is None else "random",
            tol=_TOL if self.tol is None else self.tol,
        )
        self._require_rows(rows.shape[0])
        if space.is_stored and not isinstance(settings.init, str):
            raise ValueError("With a precomputed kernel, init must be a name or labels.")
        if len(models) > 1 and not isinstance(self.init, str):
            raise ValueError("To fit several K, init must be a name.")
        each = [replace(settings, n_atoms=model.n_clusters) for model in models]
        blocks, space, is_exact = self._plan(
            each, space, solver == "exact" or labels is not None, job
        )
        with one_blas_thread():
            pilot = space.pilot(blocks, rng, settings.draw, may_shift=True)
            if is_exact:
                warn_if_long(pilot, blocks)
                first = partial(first_labels, each, space, pilot, blocks, rng)
                starts = job.journal.stage("starts", first) if labels is None else [labels]
                gram = (StoredGram if space.is_stored else ComputedGram)(
                    blocks, pilot.kernel, n_clusters
                )
                for model, start in zip(models, starts, strict=True):
                    own = gram.for_clusters(model.n_clusters)
                    model._fit_exact(own, start, job.report, len(models) == 1)
            else:
                shared = NystroemSolver.of(settings, space, pilot, rng)
                fits = fit_together(
                    [shared.with_atoms(s.n_atoms) for s in each], blocks, rng, job.report
                )
                for model, fit in zip(models, fits, strict=True):
                    model._adopt_in_span(fit, shared.features, blocks)
        for model in models:
            model.solver_ = "exact" if is_exact else "nystroem" if solver == "auto" else solver
            model._leave_stream(pilot, blocks)

    def _can_stream(self) -> bool:
        return super()._can_stream() and self.solver != "exact"

    def _plain(self) -> tuple[Any, int]:
        parameters.choice("solver", self.solver, _SOLVERS)
        plain = KMeans(
            parameters.integer("n_clusters", self.n_clusters, 1),
            init="k-means++" if np.ndim(self.init) == 1 else self.init,  # labels serve one fit
            n_init=self.n_init,
            max_iter=None if self.max_iter else self.max_iter,
            tol=_TOL if self.tol is None else self.tol,
            batch_size=self.batch_size,
        )
        return plain, plain.n_clusters

    def _adopt_review(self, plain: Any, features: Features, earlier: Weighted | None) -> None:
        atoms = plain.cluster_centers_
        if earlier:
            block = Block(*earlier, 0)
            was, now = (
                _labels(c, block) for c in (self._centres(), Centres.of_atoms(features, atoms))
            )
            atoms = atoms[order_by_rows(was, now, earlier.weights, len(atoms))]
        self._adopt_centres(Centres.of_atoms(features, atoms))
        self.solver_ = "nystroem"

    def _reduction(self, rng: np.random.Generator) -> tuple[Features, Reduction]:
        # An exact model has too many landmarks for a span, and the others keep no whitening.
        most = self._most_landmarks(len(self.center_norms_))
        candidates = self.landmarks_[:: -(-len(self.landmarks_) // (_CANDIDATES * most))]
        features = choose_landmarks(self._kernel(), candidates, np.ones(len(candidates)), most, rng)
        return features, partial(group_means, self._centres().as_atoms(features))

    def _encodes_with_init(self) -> bool:
        return False  # its rows are not the landmarks

    def _learn(self, job: Job, ageing: float) -> None:
        super()._learn(job, ageing)
        if self.__sklearn_is_fitted__():
            self.inertia_ = float(self._stream.loss)

    def _plan(
        self, each: list[Settings], space: KernelSettings, must_be_exact: bool, job: Job
    ) -> tuple[Blocks, KernelSettings, bool]:
        """Return the blocks, the landmarks to use, and whether the fit is exact."""
        rows, (n_rows, width) = job.rows, job.rows.shape
        plan = partial(
            Blocks.open,
            rows,
            job.weights,
            progress=job.progress,
            prepare=self._screen(),
            journal=job.journal,
        )

        def demand(space: KernelSettings) -> Demand:
            return Demand.together([nystroem_demand(settings, space, rows) for settings in each])

        is_cheap = n_rows**2 * space.kernel.entry_work(width) <= CHEAP_WORK
        if must_be_exact or (self.solver == "auto" and is_cheap):
            rough = replace(space, n_landmarks=min(self.n_landmarks or _ROUGH_LANDMARKS, n_rows))
            try:
                return plan(exact_demand(demand(rough), rough, self.n_clusters, rows)), rough, True
            except BudgetError as error:
                if must_be_exact:
                    advice = 'Or use solver="nystroem", which holds no row.'
                    raise BudgetError(f"{error} {advice}") from None
        return plan(demand(space)), space, False

    def _given_atoms(self) -> np.ndarray:
        return self._checked_init(super()._given_atoms())

    def _given_labels(self, n_rows: int) -> np.ndarray | None:
        if np.ndim(self.init) != 1:
            return None
        labels = np.asarray(self.init)
        if self.solver not in ("auto", "exact"):
            raise ValueError('Labels as init need solver="exact". Give the others rows instead.')
        if len(labels) != n_rows or not np.isin(labels, np.arange(self.n_clusters)).all():
            raise ValueError(
                f"Labels as init must be {n_rows} whole numbers from 0 to {self.n_clusters - 1}."
            )
        return labels.astype(np.int32)

    def _fit_exact(self, gram: Gram, labels: np.ndarray, report: Report, is_alone: bool) -> None:
        max_iter = _EXACT_ITERATIONS if self.max_iter is None else int(self.max_iter)
        found = fit_exactly(gram, labels, max_iter, self.tol or 0, report, is_alone)
        counted = gram.weights > 0
        self._remember(gram.kernel, gram.points if counted.all() else gram.points[counted])
        self.landmark_labels_: np.ndarray | None = found.labels[counted]
        self.dual_coef_ = gram.weights[counted] / found.counts[self.landmark_labels_]
        self.center_norms_, self.labels_, self.inertia_ = found.norms, found.labels, found.objective
        self.loss_ = float(np.average(found.errors, weights=gram.weights))
        self.history_, self.n_iter_ = np.array(found.history), len(found.history)
        self.n_passes_, self.converged_ = gram.blocks.passes, found.converged
        self.loss_is_estimate_ = False
        self._warn_of_empty(found.counts)

    def _adopt_in_span(self, fit: Fit, features: Features, blocks: Blocks) -> None:
        self._record(fit, blocks.passes)
        self._adopt_centres(Centres.of_atoms(features, fit.atoms))
        self.inertia_ = float(fit.score.loss)
        if fit.score.labels:
            self.labels_ = np.concatenate(fit.score.labels)
        self._warn_of_empty(fit.score.usage)

    def _adopt_centres(self, centres: Centres) -> None:
        self._remember(centres.kernel, centres.landmarks)
        self.dual_coef_, self.landmark_labels_ = centres.coefficients, None
        self.center_norms_ = centres.norms

    def _warn_of_empty(self, counts: np.ndarray) -> None:
        if self.n_iter_ and self.converged_ and (n_used := np.count_nonzero(counts)) < len(counts):
            self._warn(
                f"The kernel sees only {n_used} distinct row{'s' * int(n_used > 1)}, fewer than "
                f"n_clusters={len(counts)}. The other clusters are empty."
            )

    def predict(self, X: Data) -> Result:
        """Return the index of each row's nearest centre, shape (n_rows,).

        With a precomputed kernel, X holds k(x, y) for each new row x and each training row y.
        """
        return self._labels(self._open(X))

    def transform(self, X: Data) -> Result:
        """Return each row's distance to every centre, shape (n_rows, n_clusters)."""
        rows = self._open_for_distances(X)
        meta = np.empty((0, len(self.center_norms_)), rows.dtype)
        return self._map("transform", rows, self._bound(_distances), meta, self._scratch_columns)

    def reconstruction_error(self, X: Data) -> Result:
        """Return each row's squared distance to its nearest centre, shape (n_rows,)."""
        rows = self._open_for_distances(X)
        meta = np.empty(0, rows.dtype)
        return self._map("error", rows, self._bound(_errors), meta, self._scratch_columns)

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return minus the weighted sum of squared distances to the nearest centres."""
        self._require_diagonal()
        rows, weights = self._open_weighted(X, sample_weight)
        return -float(self._total(rows, weights, self._bound(_loss), self._scratch_columns))

    def _open_for_distances(self, X: Data) -> Source:
        self._require_diagonal()
        return self._open(X)

    def _labels(self, rows: Source) -> Result:
        meta = np.empty(0, np.int32)
        return self._map("predict", rows, self._bound(_labels), meta, self._scratch_columns)

    @property
    def _scratch_columns(self) -> int:
        return 3 * len(self.center_norms_)

    @property
    def _n_features_out(self) -> int:
        return len(self.center_norms_)

    def _coefficients(self) -> Any:
        if self.landmark_labels_ is None:
            return self.dual_coef_
        members = membership(self.landmark_labels_, self.dual_coef_, len(self.center_norms_))
        return dense(members) if self.kernel == "precomputed" else members

    def _bound(self, function: Any) -> Any:
        return partial(function, self._centres())

    def _centres(self) -> Centres:
        return Centres(self._kernel(), self.landmarks_, self._coefficients(), self.center_norms_)

    def _row_errors(self) -> Callable[[Block], np.ndarray]:
        return partial(_errors, replace(self._centres(), kernel=in_float64(self._kernel())))

    def _row_labels(self) -> Callable[[Block], np.ndarray]:
        return self._bound(_labels)

    def _error_columns(self, rows: Source) -> int:
        return self._scratch_columns


def _labels(centres: Centres, block: Block) -> np.ndarray:
    return centres.scores(block.rows).argmin(axis=1).astype(np.int32)


def _distances(centres: Centres, block: Block) -> np.ndarray:
    squares, is_empty = centres.squared_distances(block.rows, block.start), np.isinf(centres.norms)
    squares[:, is_empty] = squares[:, [is_empty.argmin()]]  # as if they shared a centre
    return np.sqrt(squares).astype(block.rows.dtype)


def _errors(centres: Centres, block: Block) -> np.ndarray:
    return centres.squared_distances(block.rows, block.start).min(axis=1).astype(block.rows.dtype)


def _loss(centres: Centres, block: Block) -> float:
    return score_centres(centres, False, block).loss
