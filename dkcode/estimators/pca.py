"""The PCA estimator."""

from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dkcode import caller, parameters
from dkcode.estimators import inputs
from dkcode.estimators.base import CodingEstimator, Data, Job, Result
from dkcode.fitting.doubts import why_subspace_worse_than_mean
from dkcode.fitting.pca.solver import NARROW, SpectralSolver, moments_of
from dkcode.io.sources import Source
from dkcode.maths.spectrum import Spectrum
from dkcode.models.subspace import Subspace, fix_signs
from dkcode.runtime.blocks import Block, Blocks

OnRows = Callable[[np.ndarray], np.ndarray]


class PCA(CodingEstimator):
    """Find the subspace that minimises the weighted mean squared distance to the rows.

    Parameters
    ----------
    n_components : int or float, optional
        A count, or the fraction of the variance to explain, between 0 and 1.
        By default, min(n_rows, n_features).
    center : bool, default=True
        If False, the subspace passes through the origin, as in a truncated SVD.
    whiten : bool, default=False
        Scale codes to unit variance. Components whose variance is lost in rounding get the
        code 0, and a warning names them.
    solver : {"auto", "full", "krylov", "minibatch"}, default="auto"
        "full" is exact, in one pass, and holds a matrix of n_features × n_features. "krylov"
        holds none, and takes one pass an iteration. "auto" picks by cost and memory.
        "minibatch" picks alike, and takes a fraction as `max_iter`.
    max_iter : number, default=100
        The most passes that "krylov" makes. Under 1, the share of the blocks that is read.
    tol : float, default=1e-5
        "krylov" stops when every residual is under `tol` times its eigenvalue. For a wide float32
        array in memory, "auto" keeps the result of float32 products if it meets the same test.
    {budgets}
    random_state : int, RandomState or Generator, optional
        Seeds "krylov".
    verbose : int, default=0
        Print each iteration's loss to stderr.

    Attributes
    ----------
    components_ : array of shape (n_components_, n_features)
        Orthonormal rows, each with its largest entry positive.
    explained_variance_, explained_variance_ratio_, singular_values_ : arrays, (n_components_,)
    mean_ : array of shape (n_features,)
        Zero if `center` is False.
    noise_variance_ : float
        The mean of the variances left out.
    n_components_, n_samples_ : int
    loss_ : float
        The weighted mean of the training rows' squared reconstruction errors.
    solver_ : {"full", "krylov"}
    in_float32_ : bool
        Whether `fit` kept the result of float32 products.
    mean_remainder_ : array of shape (n_features,), or None
        Where some columns dwarf the least variance, in spread or in offset: what rounding took
        from `mean_`. That and `components_` are then float64, whatever the rows' type.
    history_ : array of shape (n_iter_,)
        The loss after each pass.
    n_iter_, n_passes_ : int
    converged_ : bool
    {counts}
    """

    _saved_as = "PCA"
    mean_remainder_: np.ndarray | None = None

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        center: bool = True,
        whiten: bool = False,
        solver: str = "auto",
        max_iter: float = 100,
        tol: float = 1e-5,
        max_time: float | None = None,
        half_life: float | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.center = center
        self.whiten = whiten
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.max_time = max_time
        self.half_life = half_life
        self.random_state = random_state
        self.verbose = verbose

    def _solver(self, width: int) -> SpectralSolver:
        wanted: Any = self.n_components
        if isinstance(wanted, Real) and not isinstance(wanted, Integral) and 0 < float(wanted) < 1:
            wanted = float(wanted)
        elif isinstance(wanted, Integral):
            wanted = parameters.integer("n_components", wanted, 1)
        elif wanted is not None:
            raise ValueError(
                "n_components must be a whole number, or a fraction of the variance above 0 and "
                f"below 1, not {wanted!r}."
            )
        if wanted and wanted > width:
            raise ValueError(
                f"n_components={wanted} is more than the number of columns (n_features={width})."
            )
        parameters.flag("whiten", self.whiten)
        return SpectralSolver(
            wanted,
            parameters.flag("center", self.center),
            parameters.choice("solver", self.solver, ("auto", "full", "krylov", "minibatch")),
            parameters.passes(self.max_iter, self.solver, 1),
            parameters.non_negative("tol", self.tol),
            self._max_time() is not None,
        )

    def _require_rows(self, n_rows: int) -> None:
        if self.n_components and self.n_components > n_rows:
            raise ValueError(
                f"n_components={self.n_components} is more than the number of rows "
                f"(n_samples={n_rows})."
            )

    def _fit(self, models: list[Any], job: Job) -> None:
        (n_rows, width), solver = job.rows.shape, self._solver(job.rows.shape[1])
        self._require_rows(n_rows)
        found = solver.fit(*job)
        for model in models:
            model.solver_, model.n_passes_, model.n_samples_ = found.solver, found.n_passes, n_rows
            model.loss_is_estimate_, model.in_float32_ = found.estimates is not None, found.is_rough
            # A wider matrix would dwarf the rest of the model's file.
            model._stream = found.moments_to_go_on if width <= NARROW else None
            count = len(found.spectrum.values) if model is self else model.n_components
            model._describe(found.first(count), job.rows.dtype)
            model._warn_of_doubts(found.variance)

    def _can_stream(self) -> bool:
        return self.solver != "krylov"

    def _learn(self, job: Job, ageing: float) -> None:
        rows, solver = job.rows, self._solver(job.rows.shape[1])
        if self.__sklearn_is_fitted__() and not self._stream:
            raise ValueError(
                "To go on exactly, PCA needs its scatter matrix, which fit keeps only with the "
                f'solver "full" and at most {NARROW} columns. Use partial_fit from the first batch.'
            )
        self.in_float32_ = getattr(self, "in_float32_", False)
        if self.in_float32_ and not 1 <= (solver.n_components or 0) <= self.n_components_:
            raise ValueError(
                f"This fit's scatter matrix serves only its {self.n_components_} components. "
                'For more, fit again, or use solver="full" from the start.'
            )
        demand = solver.demand("full", rows.shape[1], rows)
        blocks = Blocks.open(rows, job.weights, demand, job.progress)
        moments = moments_of(blocks, range(len(blocks)))
        self._stream = self._stream.scaled(ageing) + moments if self._stream else moments
        self.solver_, self.n_passes_ = "full", blocks.passes
        self.n_samples_ = getattr(self, "n_samples_", 0) + rows.shape[0]
        # This loss is exact, unless an earlier fit read only a part of its rows.
        self.loss_is_estimate_ = getattr(self, "loss_is_estimate_", False)
        # A few first rows can make a column seem large, which must not widen the model for good.
        earlier = getattr(self, "mean_", rows.dtype) if self.mean_remainder_ is None else rows.dtype
        self._describe(solver.diagonalise(self._stream), np.result_type(earlier, rows.dtype))

    def _warn_of_doubts(self, variance: float | None) -> None:
        if variance and (why := why_subspace_worse_than_mean(self.loss_, variance)):
            caller.warn(why, ConvergenceWarning)
        if not self.converged_ and self.n_iter_ >= self.max_iter:
            caller.warn(
                f"The components are not yet within tol={self.tol} after {self.n_iter_} passes. "
                "Raise max_iter.",
                ConvergenceWarning,
            )
        if self.whiten and len(lost := np.flatnonzero(self._subspace().deviations == 0)):
            names = (
                f"component {lost[0]}" if len(lost) == 1 else f"components {lost[0]} to {lost[-1]}"
            )
            caller.warn(
                f"Whitening drops {names} (counting from 0): the variance there is too small to "
                "tell from rounding, so the codes are 0."
            )

    def _describe(self, spectrum: Spectrum, dtype: np.dtype) -> None:
        moments, values = spectrum.moments, spectrum.values
        # n − 1 for counts, without letting weights that sum to 1 divide by zero.
        freedom = moments.weight - min(moments.weight / moments.n_rows, 1) or moments.weight
        self.mean_remainder_ = spectrum.mean_remainder
        dtype = np.dtype(np.float64) if spectrum.is_graded else dtype
        self.components_ = np.ascontiguousarray(fix_signs(spectrum.vectors.T), dtype)
        self.mean_ = moments.mean.astype(dtype)
        self.explained_variance_ = values / freedom
        self.explained_variance_ratio_ = values / (moments.total or 1)
        self.singular_values_ = np.sqrt(values)
        self.n_components_ = len(values)
        self.loss_, self.history_ = spectrum.losses[-1], np.array(spectrum.losses)
        n_left = moments.most_components - len(values)
        left = self.loss_ * moments.weight / freedom
        self.noise_variance_ = float(left / n_left) if n_left > 0 else 0.0
        self.n_iter_, self.converged_ = len(spectrum.losses), spectrum.converged

    def transform(self, X: Data) -> Result:
        """Return each row's coordinates in the subspace, shape (n_rows, n_components_)."""
        rows = self._open(X)
        return self._apply("transform", rows, self._subspace().encode, (self.n_components_,))

    def inverse_transform(self, X: Data) -> Result:
        """Return the rows that codes stand for, shape (n_rows, n_features)."""
        self._require_fitted()
        codes = inputs.open_codes(X, self.n_components_)
        meta, decode = np.empty((0, len(self.mean_)), codes.dtype), self._subspace().decode
        scratch = self._row_floats(codes)
        return self._map("inverse", codes, partial(_on_rows, decode), meta, scratch, of_codes=True)

    def reconstruction_error(self, X: Data) -> Result:
        """Return each row's squared distance to the subspace, shape (n_rows,)."""
        return self._apply("error", self._open(X), self._subspace().errors, (), copies=2)

    def score_samples(self, X: Data) -> Result:
        """Return each row's log-likelihood under probabilistic PCA, shape (n_rows,)."""
        return self._apply("score", self._open(X), self._subspace().log_likelihoods, (), copies=2)

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return the weighted mean log-likelihood, as scikit-learn's PCA does without `whiten`."""
        rows, weights = self._open_weighted(X, sample_weight)
        function = partial(_on_rows, self._subspace().log_likelihoods)
        return self._mean(rows, weights, function, 2 * self._row_floats(rows))

    def _row_errors(self) -> Callable[[Block], np.ndarray]:
        return partial(_on_rows, self._subspace().errors)

    def _subspace(self) -> Subspace:
        return Subspace(
            self.mean_,
            self.components_,
            self.explained_variance_,
            self.noise_variance_,
            self.whiten,
            self.mean_remainder_,
        )

    def _error_columns(self, rows: Source) -> int:
        return 2 * self._row_floats(rows)

    def _row_floats(self, rows: Source) -> int:
        return self.n_components_ + (rows.row_entries if rows.is_sparse else len(self.mean_))

    def _apply(
        self, name: str, rows: Source, function: OnRows, shape: tuple[int, ...], copies: int = 1
    ) -> Result:
        meta, scratch = np.empty((0, *shape), rows.dtype), copies * self._row_floats(rows)
        return self._map(name, rows, partial(_on_rows, function), meta, scratch)


def _on_rows(function: OnRows, block: Block) -> np.ndarray:
    return function(block.rows).astype(block.rows.dtype, copy=False)
