"""The kernel k-means estimator."""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from sklearn.base import ClusterMixin

from dkcode.estimators.alternating import AlternatingEstimator
from dkcode.estimators.kernel_base import KernelEstimator
from dkcode.estimators.kmeans import KMeans
from dkcode.estimators.trainable import Data
from dkcode.fitting.fits import Result
from dkcode.fitting.kernel.kmeans import KernelKMeansSpec
from dkcode.fitting.solvers import kernel_methods
from dkcode.matrices import dense
from dkcode.models.applying import Output
from dkcode.models.kernel import KernelCentres, coefficients_of


@dataclass(eq=False, repr=False)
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

    n_clusters: int = 8
    _: KW_ONLY
    n_init: int | str = "auto"
    tol: float | None = None

    @property
    def components_(self) -> np.ndarray:  # type: ignore[override]
        n_clusters = len(self.center_norms_)
        return dense(coefficients_of(self.dual_coef_, self.landmark_labels_, n_clusters)).T

    def predict(self, X: Data) -> Output:
        """Return the index of each row's nearest centre, shape (n_rows,).

        With a precomputed kernel, X holds k(x, y) for each new row x and each training row y.
        """
        return self._labels(self._open(X))

    def _spec(self) -> KernelKMeansSpec:
        labels = np.asarray(self.init) if np.ndim(self.init) == 1 else None
        plain = KMeans(self.n_clusters, n_init=self.n_init, batch_size=self.batch_size)
        plain.init = self.init if labels is None else plain.init  # labels serve only one fit
        plain.tol = plain.tol if self.tol is None else self.tol
        inner = plain._spec()
        methods = kernel_methods(self.solver, self.max_iter, inner.objective)
        return KernelKMeansSpec(
            methods=methods,
            labels=labels,
            exact_tol=self.tol or 0,
            may_shift=True,
            **self._kernel_fields(replace(inner, stages=methods.review)),
        )

    def _model(self) -> KernelCentres:
        return KernelCentres(
            atoms=self.dual_coef_,
            kernel=self._kernel(),
            landmarks=self.landmarks_,
            norms=self.center_norms_,
            landmark_labels=self.landmark_labels_,
            check=self._check(),
        )

    def _adopt_model(self, result: Result) -> None:
        super()._adopt_model(result)
        self.dual_coef_, self.landmark_labels_ = result.model.atoms, result.model.landmark_labels
        self.center_norms_, self.solver_ = result.model.norms, result.solver

    def _encodes_with_init(self) -> bool:
        return False  # its rows are not the landmarks

    @property
    def _n_features_out(self) -> int:
        return len(self.center_norms_)
