"""The PCA estimator."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from dkcode import parameters, tuning
from dkcode.estimators.base import CodingEstimator
from dkcode.estimators.trainable import Data
from dkcode.fitting.fits import Result
from dkcode.fitting.pca.methods import Goal
from dkcode.fitting.pca.spec import PCAResult, PCASpec
from dkcode.fitting.solvers import pca_methods
from dkcode.models.applying import Output, numbers
from dkcode.models.subspace import Subspace


@dataclass(eq=False, repr=False)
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
    solver : {"auto", "full", "gram", "krylov", "minibatch"}, default="auto"
        "full" is exact, in one pass, and holds a matrix of n_features × n_features. "gram" is
        exact, in a few passes, and holds one of n_rows × n_rows. "krylov" holds neither, and takes
        one pass an iteration. "auto" picks by cost and memory, and may also pick "lanczos", which
        iterates on an array in memory.
        "minibatch" picks alike, and takes a fraction as `max_iter`.
    max_iter : number, default=100
        The most iterations of "krylov" or "lanczos". Under 1, the share of the blocks that is read.
    tol : float, default=1e-5
        They stop when every residual is under `tol` times its eigenvalue. For a large dense
        array in memory, "auto" keeps the result of float32 products if it meets the same test.
    {budgets}
    random_state : int, RandomState or Generator, optional
        Seeds "krylov" and "lanczos".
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
    solver_ : {"full", "gram", "krylov", "lanczos"}
    in_float32_ : bool
        Whether `fit` kept the result of float32 products.
    mean_remainder_ : array of shape (n_features,), or None
        Where some columns dwarf the least variance, in spread or in offset: what rounding took
        from `mean_`. That and `components_` are then float64, whatever the rows' type.
    history_ : array of shape (n_iter_,)
        The loss after each iteration.
    n_iter_, n_passes_ : int
    converged_ : bool
    {counts}
    """

    _saved_as = "PCA"
    mean_remainder_ = None  # a model of format 1 has none

    n_components: int | float | None = None
    _: KW_ONLY
    center: bool = True
    whiten: bool = False
    solver: str = "auto"
    max_iter: float = 100
    tol: float = 1e-5
    max_time: float | None = None
    half_life: float | None = None
    random_state: Any = None
    verbose: int = 0

    def inverse_transform(self, X: Data) -> Output:
        """Return the rows that codes stand for, shape (n_rows, n_features)."""
        return self._decoded(X)

    def score_samples(self, X: Data) -> Output:
        """Return each row's log-likelihood under probabilistic PCA, shape (n_rows,)."""
        rows, model = self._open(X), self._model()
        return numbers(model, model.log_likelihoods, rows, self._title("score"))

    def _spec(self) -> PCASpec:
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
        center = parameters.flag("center", self.center)
        return PCASpec(
            n_atoms=wanted if isinstance(wanted, int) else 0,
            goal=Goal(wanted, center, parameters.non_negative("tol", self.tol)),
            methods=pca_methods(self.solver, self.max_iter),
            whiten=parameters.flag("whiten", self.whiten),
            **self._common(),
        )

    def _model(self) -> Subspace:
        return Subspace(
            atoms=self.components_,
            mean=self.mean_,
            variances=self.explained_variance_,
            noise_variance=self.noise_variance_,
            whiten=self.whiten,
            mean_remainder=self.mean_remainder_,
        )

    def _adopt_model(self, result: PCAResult) -> None:
        model = result.model
        self.components_, self.n_components_ = model.atoms, model.n_atoms
        self.mean_, self.mean_remainder_ = model.mean, model.mean_remainder
        self.explained_variance_, self.noise_variance_ = model.variances, model.noise_variance
        self.explained_variance_ratio_ = result.eigenvalues / (result.trace or 1)
        self.singular_values_, self.solver_ = np.sqrt(result.eigenvalues), result.solver
        self.n_samples_ = getattr(self, "n_samples_", 0) + result.n_rows
        self.in_float32_ = getattr(self, "in_float32_", False) or result.in_float32

    def _earlier(self) -> Result:
        if self.__sklearn_is_fitted__() and not self._stream:
            raise ValueError(
                "To go on exactly, PCA needs its scatter matrix, which fit keeps only with the "
                f'solver "full" and at most {tuning.PCA_NARROW_WIDTH} columns. Use partial_fit '
                "from the first batch."
            )
        is_rough = getattr(self, "in_float32_", False)
        if is_rough and not 1 <= (self.n_components or 0) <= self.n_components_:
            raise ValueError(
                f"This fit's scatter matrix serves only its {self.n_components_} components. "
                'For more, fit again, or use solver="full" from the start.'
            )
        return super()._earlier()
