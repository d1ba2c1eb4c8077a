"""The k-means estimator."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils import Tags

from dkcode import parameters, tuning
from dkcode.datasets.table import require_matrix
from dkcode.estimators import inputs
from dkcode.estimators.alternating import AlternatingEstimator
from dkcode.estimators.trainable import Data
from dkcode.fitting.fits import Result
from dkcode.fitting.schemes import KMeansSpec
from dkcode.io.sources import MappedSource, Source, in_memory
from dkcode.io.sources.from_memory import ArraySource
from dkcode.maths.codebooks.named import OneHot
from dkcode.maths.objectives import Objective, objective_of
from dkcode.maths.operators import FreeAtoms, UnitAtoms
from dkcode.models.applying import Output, decoded, numbers
from dkcode.models.centres import ClusterCentres


@dataclass(eq=False, repr=False)
class KMeans(ClusterMixin, AlternatingEstimator):
    """Find centres that minimise the weighted mean squared distance to the nearest centre.

    Parameters
    ----------
    n_clusters : int, default=8
    solver : {"auto", "full", "minibatch"}, default="auto"
        "full" is Lloyd's algorithm, one pass an iteration. "minibatch" trains on a shuffled
        sample, moving centres out of local optima, and then streams all rows, within any budget.
        "auto" searches deeper on the sample, and streams less.
    init : {"k-means++", "random"} or array of shape (n_clusters, n_features)
    n_init : int or "auto", default="auto"
        Starts, of which the best is kept. "auto" is one.
    max_iter : number, optional
        The most training passes: by default 300 for "full", 100 for "minibatch", which takes
        fractions, and 6 for "auto", which usually ends at 2 if its sample held every row. With 0,
        the centres are those of `init`.
    tol : float, default=1e-4
        "full" stops when the centres' squared shift is under `tol` times the mean column
        variance. The others stop when a pass's shift is worth under `tol` times the loss.
    batch_size : int, optional
        Rows in a minibatch of the sample. By default it follows K and the width.
    spherical : bool, default=False
        Cluster by cosine: rows and centres are scaled to length one. Zero rows do not count.
    {budgets}
    random_state : int, RandomState or Generator, optional
    verbose : int, default=0
        Print each iteration's loss to stderr.

    Attributes
    ----------
    cluster_centers_, components_ : array of shape (n_clusters, n_features)
    labels_ : array of shape (n_rows,)
        Lazy unless the training data was in memory.
    inertia_, loss_ : float
        The weighted sum, and the weighted mean, of all rows' squared distances to their centres.
    history_ : array of shape (n_iter_,)
        The mean loss met during each training pass.
    n_iter_ : int
    n_passes_ : int
        Every read of the data, sampling and scoring included.
    converged_ : bool
    {counts}
    """

    _saved_as = "KMeans"

    n_clusters: int = 8
    _: KW_ONLY
    n_init: int | str = "auto"
    spherical: bool = False

    @property
    def components_(self) -> np.ndarray:  # type: ignore[override]
        return self.cluster_centers_

    @cached_property
    def labels_(self) -> Output:  # type: ignore[override]
        if not (waiting := self.__dict__.pop("_last_batch", None)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'labels_'")
        model, rows = waiting
        return numbers(model, model.labels, in_memory(rows), self._title("predict"), np.int32)

    def predict(self, X: Data) -> Output:
        """Return the index of each row's nearest centre, shape (n_rows,)."""
        return self._labels(self._open(X))

    def inverse_transform(self, X: Data) -> Output:
        """Return the centre for each label (n_rows,), or for each row that `transform` gave."""
        self._require_fitted()
        if len((codes := inputs.open_array(X)).shape) != 1:
            return self._decoded(codes)
        model, cleaning = self._model(), self._recipe.cleaning
        require_matrix(column := MappedSource(codes, partial(_as_column, cleaning.skips_rows), 1))
        return decoded(model, model.decode_labels, column, cleaning, self._title("inverse"))

    def _objective(self) -> Objective:
        is_spherical = parameters.flag("spherical", self.spherical)
        return objective_of(OneHot(), UnitAtoms() if is_spherical else FreeAtoms())

    def _spec(self) -> KMeansSpec:
        n_atoms, fields = parameters.integer("n_clusters", self.n_clusters, 1), self._fields()
        return KMeansSpec(n_atoms=n_atoms, is_spherical=bool(self.spherical), **fields)

    def _model(self) -> ClusterCentres:
        return ClusterCentres(self.cluster_centers_, self.spherical, check=self._check())

    def _adopt_model(self, result: Result) -> None:
        self.cluster_centers_ = result.model.atoms

    def _label_batch(self, rows: Source) -> None:
        """Labelling takes as long as learning, so a small batch waits until its labels are read."""
        for name in ("labels_", "_last_batch"):
            self.__dict__.pop(name, None)
        if type(rows) is ArraySource and rows.array.nbytes <= tuning.BATCH_BYTES:
            self._last_batch = self._model(), rows.array.copy()  # the user may fill it again
        else:
            super()._label_batch(rows)

    def _without_rows(self) -> Self:
        getattr(self, "labels_", None)  # in place of the batch that waits for them
        return super()._without_rows()

    def _given_atoms(self) -> np.ndarray:
        atoms = super()._given_atoms()
        return UnitAtoms().project(atoms) if self.spherical else atoms

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # ClusterMixin resets this, for clusterers that return labels.
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _as_column(has_gaps: bool, labels: np.ndarray, start: int) -> np.ndarray:
    return (np.where(labels == -1, np.nan, labels) if has_gaps else labels)[:, None]
