"""The k-means estimator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils import Tags

from dkcode import parameters
from dkcode.backends.cpu.nearest import Matcher
from dkcode.backends.cpu.products import product
from dkcode.datasets.table import require_matrix
from dkcode.estimators import inputs
from dkcode.estimators.alternating import AlternatingEstimator
from dkcode.estimators.base import Data, Job, Result
from dkcode.fitting.doubts import why_worse_than_mean
from dkcode.fitting.scoring import KMeansSolver, on_sphere
from dkcode.fitting.specs import Fit
from dkcode.fitting.step import Scheme
from dkcode.io.sources import Source
from dkcode.io.sources.derived import MappedSource
from dkcode.maths.codebooks.one_hot import OneHot
from dkcode.maths.operators import FreeAtoms, UnitAtoms
from dkcode.matrices import dense, recentred, squared_lengths
from dkcode.runtime.blocks import Block

OnMatches = Callable[[Matcher, Block], Any]


class KMeans(ClusterMixin, AlternatingEstimator):
    """Find centres that minimise the weighted mean squared distance to the nearest centre.

    Parameters
    ----------
    n_clusters : int, default=8
    solver : {"auto", "full", "minibatch"}, default="auto"
        "full" is Lloyd's algorithm, one pass an iteration. "minibatch" trains on a shuffled
        sample, moving centres out of local optima, and then streams all rows; on a cluster, the
        workers do it all. "auto" trains in the client, searches deeper, and streams less.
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

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        solver: str = "auto",
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: float | None = None,
        tol: float = 1e-4,
        batch_size: int | None = None,
        spherical: bool = False,
        max_time: float | None = None,
        half_life: float | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.solver = solver
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.spherical = spherical
        self.max_time = max_time
        self.half_life = half_life
        self.random_state = random_state
        self.verbose = verbose

    @property
    def components_(self) -> np.ndarray:  # type: ignore[override]
        return self.cluster_centers_

    def _fit(self, models: list[Any], job: Job) -> None:
        self._fit_together(models, job)

    def _solver(self, rows: Source) -> KMeansSolver:
        n_clusters = parameters.integer("n_clusters", self.n_clusters, 1)
        operators = UnitAtoms() if parameters.flag("spherical", self.spherical) else FreeAtoms()
        settings = self._settings("n_clusters", n_clusters, rows)
        return KMeansSolver(Scheme(OneHot(), operators), settings)

    def _preparation(self) -> Callable[[Block], Block] | None:
        return on_sphere if self.spherical else None

    def _adopt(self, fit: Fit, rows: Source) -> None:
        n_clusters = len(fit.atoms)
        self.cluster_centers_, self.inertia_ = fit.atoms, float(fit.score.loss)
        if fit.score.labels:
            self.labels_ = np.concatenate(fit.score.labels)
        # Only a budget can leave centres worse than the mean, which itself is not on the sphere.
        if fit.is_estimate and not self.spherical:
            scheme = Scheme(OneHot(), FreeAtoms())
            if why := why_worse_than_mean(fit.score, scheme, is_estimate=True):
                self._warn(why)
        n_used = np.count_nonzero(fit.score.usage)
        rounding = 4 * np.finfo(rows.dtype).eps * float(np.abs(fit.atoms).max())
        if (
            self.n_iter_
            and not fit.is_estimate
            and n_used < n_clusters
            and np.sqrt(self.loss_) <= rounding
        ):
            self._warn(
                f"The data has only {n_used} distinct row{'s' * int(n_used > 1)}, fewer than "
                f"n_clusters={n_clusters}. The other clusters are empty."
            )

    def _given_atoms(self) -> np.ndarray:
        atoms = super()._given_atoms()
        return UnitAtoms().project(atoms) if self.spherical else atoms

    def predict(self, X: Data) -> Result:
        """Return the index of each row's nearest centre, shape (n_rows,)."""
        return self._labels(self._open(X))

    def transform(self, X: Data) -> Result:
        """Return each row's distance to every centre, shape (n_rows, n_clusters)."""
        rows, n_clusters = self._open(X), len(self.cluster_centers_)
        meta = np.empty((0, n_clusters), rows.dtype)
        function = self._bound(rows, partial(_distances, rows.dtype))
        return self._map("transform", rows, function, meta, n_clusters + 2 * rows.row_entries)

    def reconstruction_error(self, X: Data) -> Result:
        """Return each row's squared distance to its nearest centre, shape (n_rows,)."""
        rows = self._open(X)
        function, meta = self._bound(rows, partial(_errors, rows.dtype)), np.empty(0, rows.dtype)
        return self._map("error", rows, function, meta, self._copied_columns(rows))

    def inverse_transform(self, X: Data) -> Result:
        """Return the centre for each label (n_rows,), or for each row that `transform` gave."""
        self._require_fitted()
        codes, centres = inputs.open_array(X), self.cluster_centers_
        if len(codes.shape) == 1:
            as_column = partial(_as_column, self._recipe.cleaning.skips_rows)
            codes, function = MappedSource(codes, as_column, 1), _centres_of_labels
            require_matrix(codes)
        else:
            codes, function = inputs.open_codes(codes, len(centres)), _centres_of_distances
        return self._map(
            "inverse", codes, partial(function, centres), centres[:0], 0, of_codes=True
        )

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return minus the weighted sum of squared distances to the nearest centres."""
        rows, weights = self._open_weighted(X, sample_weight)
        function = self._bound(rows, _inertia)
        return -float(self._total(rows, weights, function, self._copied_columns(rows)))

    def _row_errors(self) -> Callable[[Block], np.ndarray]:
        return self._matching(partial(_errors, np.dtype(float)), float)

    def _row_labels(self) -> Callable[[Block], np.ndarray]:
        return self._matching(_labels, float)

    def _matching(self, function: OnMatches, dtype: Any) -> Callable[[Block], Any]:
        centres = self.cluster_centers_.astype(np.result_type(self.cluster_centers_, dtype))
        return partial(_with_centres, function, Matcher(centres), self.spherical)

    def _labels(self, rows: Source) -> Result:
        function, meta = self._bound(rows, _labels), np.empty(0, np.int32)
        return self._map("predict", rows, function, meta, self._copied_columns(rows))

    def _copied_columns(self, rows: Source) -> int:
        widened = rows.dtype.itemsize < self.cluster_centers_.itemsize
        return (self.spherical + widened) * rows.row_entries

    def _bound(self, rows: Source, function: OnMatches) -> Callable[[Block], Any]:
        return self._matching(function, rows.dtype)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # ClusterMixin resets this, for clusterers that return labels.
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _with_centres(function: OnMatches, match: Matcher, spherical: bool, block: Block) -> Any:
    block = block._replace(rows=block.rows.astype(match.atoms.dtype, copy=False))
    return function(match, on_sphere(block) if spherical else block)


def _labels(match: Matcher, block: Block) -> np.ndarray:
    return match(block.rows, block.weights).labels


def _errors(dtype: np.dtype, match: Matcher, block: Block) -> np.ndarray:
    return match(block.rows, block.weights).errors.astype(dtype)


def _inertia(match: Matcher, block: Block) -> float:
    return block.weights @ match(block.rows, block.weights).errors


def _distances(dtype: np.dtype, match: Matcher, block: Block) -> np.ndarray:
    rows, origin = recentred(block.rows, np.median(match.atoms, axis=0).astype(np.float64))
    centres = match.atoms - origin
    squares = product(rows, -2 * centres.T)
    squares += (lengths := squared_lengths(rows)[:, None])
    squares += squared_lengths(centres)
    squares[squares < 1e-14 * lengths] = 0  # the root would magnify this rounding
    return np.sqrt(squares, out=squares).astype(dtype, copy=False)


def _centres_of_distances(centres: np.ndarray, block: Block) -> np.ndarray:
    return centres[dense(block.rows).argmin(axis=1)]


def _as_column(has_gaps: bool, labels: np.ndarray, start: int) -> np.ndarray:
    return (np.where(labels == -1, np.nan, labels) if has_gaps else labels)[:, None]


def _centres_of_labels(centres: np.ndarray, block: Block) -> np.ndarray:
    labels = block.rows[:, 0]
    unknown = (labels < 0) | (labels >= len(centres)) | (labels % 1 != 0)
    if unknown.any():
        row = unknown.argmax()
        raise ValueError(
            f"Row {block.start + row} has the label {labels[row]:g}, "
            f"but labels are whole numbers from 0 to {len(centres) - 1}."
        )
    return centres[labels.astype(np.intp)]
