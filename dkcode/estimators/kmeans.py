"""The k-means estimator."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from dkcode.core.nearest import assign
from dkcode.data.blocks import Block
from dkcode.data.progress import Progress
from dkcode.data.sources import Source
from dkcode.estimators import inputs, parameters
from dkcode.estimators.base import CodingEstimator, Data, Report, Result
from dkcode.solvers.kmeans import KMeansSolver, on_sphere
from dkcode.solvers.kmeans_sample import SEEDINGS


class KMeans(ClusterMixin, CodingEstimator):
    """Find centres that minimise the weighted mean squared distance to the nearest centre.

    Parameters
    ----------
    n_clusters : int, default=8
    solver : {"auto", "full", "minibatch"}, default="auto"
        "full" is Lloyd's algorithm, one pass an iteration. "minibatch" trains on a shuffled
        sample, moving centres out of local optima, and then streams all rows. "auto" adds a
        deeper search wherever that is cheap.
    init : {"k-means++", "random"} or array of shape (n_clusters, n_features)
    n_init : int or "auto", default="auto"
        Starts, of which the best is kept. "auto" is one.
    max_iter : int, optional
        The most training passes over all rows: by default 300 for "full", and otherwise 6.
        With 0, the centres are those of `init`.
    tol : float, default=1e-4
        "full" stops when the centres' squared shift is under `tol` times the mean column
        variance. The others stop when a pass's shift is worth under `tol` times the loss.
    batch_size : int, optional
        Rows in a minibatch of the sample. By default it follows K and the width.
    spherical : bool, default=False
        Cluster by cosine: rows and centres are scaled to length one. Zero rows do not count.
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
    """

    _saved_as = "KMeans"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        solver: str = "auto",
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int | None = None,
        tol: float = 1e-4,
        batch_size: int | None = None,
        spherical: bool = False,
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
        self.random_state = random_state
        self.verbose = verbose

    @property
    def components_(self) -> np.ndarray:  # type: ignore[override]
        return self.cluster_centers_

    def _solver(self, n_rows: int, width: int) -> KMeansSolver:
        n_clusters = parameters.integer("n_clusters", self.n_clusters, 1)
        if isinstance(self.init, str) or callable(self.init):
            init = parameters.choice("init", self.init, SEEDINGS)
        else:
            init = check_array(self.init, input_name="init")
            if np.shape(init) != (n_clusters, width):
                raise ValueError(
                    f"init has shape {np.shape(init)}, but {n_clusters} clusters of "
                    f"{width} features need {(n_clusters, width)}."
                )
        if n_clusters > n_rows and (self.max_iter != 0 or isinstance(init, str)):
            raise ValueError(
                f"n_clusters={n_clusters} is more than the number of rows (n_samples={n_rows})."
            )
        return KMeansSolver(
            n_clusters,
            parameters.choice("solver", self.solver, ("auto", "full", "minibatch")),
            init,
            1 if self.n_init == "auto" else parameters.integer("n_init", self.n_init, 1),
            parameters.optional_integer("max_iter", self.max_iter, 0),
            parameters.tolerance(self.tol),
            parameters.optional_integer("batch_size", self.batch_size, 1),
            parameters.flag("spherical", self.spherical),
        )

    def _fit(
        self,
        rows: Source,
        weights: Source | None,
        rng: np.random.Generator,
        progress: Progress,
        report: Report,
    ) -> None:
        solver = self._solver(*rows.shape)
        state, score, self.n_passes_ = solver.fit(rows, weights, rng, progress, report)
        self.cluster_centers_ = state.atoms
        self.inertia_ = float(score.loss)
        self.loss_ = float(score.loss / score.counts.sum())
        self.history_ = np.array(state.losses)
        self.n_iter_, self.converged_ = len(state.losses), state.converged
        self.labels_ = self._labels(rows) if rows.lazy else np.concatenate(score.labels)
        n_used = np.count_nonzero(score.counts)
        rounding = 4 * np.finfo(rows.dtype).eps * float(np.abs(state.atoms).max())
        if self.n_iter_ and n_used < self.n_clusters and np.sqrt(self.loss_) <= rounding:
            warnings.warn(
                f"The data has only {n_used} distinct row{'s' * int(n_used > 1)}, fewer than "
                f"n_clusters={self.n_clusters}. The other clusters are empty.",
                ConvergenceWarning,
                stacklevel=3,
            )

    def predict(self, X: Data) -> Result:
        """Return the index of each row's nearest centre, shape (n_rows,)."""
        return self._labels(self._open(X))

    def transform(self, X: Data) -> Result:
        """Return each row's distance to every centre, shape (n_rows, n_clusters)."""
        rows, (n_clusters, width) = self._open(X), self.cluster_centers_.shape
        meta = np.empty((0, n_clusters), rows.dtype)
        function = self._bound(partial(_distances, rows.dtype))
        return self._map("transform", rows, function, meta, n_clusters + 2 * width)

    def reconstruction_error(self, X: Data) -> Result:
        """Return each row's squared distance to its nearest centre, shape (n_rows,)."""
        rows = self._open(X)
        function, meta = self._bound(partial(_errors, rows.dtype)), np.empty(0, rows.dtype)
        return self._map("error", rows, function, meta, self._copied_columns(rows))

    def inverse_transform(self, X: Data) -> Result:
        """Return the centre for each label (n_rows,), or for each row that `transform` gave."""
        check_is_fitted(self)
        codes, centres = inputs.open_array(X), self.cluster_centers_
        if len(codes.shape) == 1:
            labels = codes.array
            if codes.lazy and not codes.resident and not isinstance(labels, da.Array):
                labels = da.from_zarr(labels)
            codes, function = inputs.open_rows(labels[:, None]), _centres_of_labels
        else:
            codes, function = inputs.open_codes(codes, len(centres)), _centres_of_distances
        return self._map("inverse", codes, partial(function, centres), centres[:0], 0)

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return minus the weighted sum of squared distances to the nearest centres."""
        rows = self._open(X)
        function = self._bound(_inertia)
        return -float(self._total(rows, sample_weight, function, self._copied_columns(rows)))

    def _labels(self, rows: Source) -> Result:
        function, meta = self._bound(_labels), np.empty(0, np.int32)
        return self._map("predict", rows, function, meta, self._copied_columns(rows))

    def _copied_columns(self, rows: Source) -> int:
        widened = rows.dtype.itemsize < self.cluster_centers_.itemsize
        return (self.spherical + widened) * rows.shape[1]

    def _bound(self, function: Callable[[np.ndarray, Block], Any]) -> Callable[[Block], Any]:
        return partial(_with_centres, function, self.cluster_centers_, self.spherical)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # ClusterMixin resets this, for clusterers that return labels.
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _with_centres(
    function: Callable[[np.ndarray, Block], Any], centres: np.ndarray, spherical: bool, block: Block
) -> Any:
    block = block._replace(rows=block.rows.astype(np.result_type(block.rows, centres), copy=False))
    return function(centres, on_sphere(block) if spherical else block)


def _labels(centres: np.ndarray, block: Block) -> np.ndarray:
    return assign(block.rows, block.weights, centres).labels


def _errors(dtype: np.dtype, centres: np.ndarray, block: Block) -> np.ndarray:
    return assign(block.rows, block.weights, centres).errors.astype(dtype)


def _inertia(centres: np.ndarray, block: Block) -> float:
    return block.weights @ assign(block.rows, block.weights, centres).errors


def _distances(dtype: np.dtype, centres: np.ndarray, block: Block) -> np.ndarray:
    origin = np.median(centres, axis=0).astype(np.float64)
    rows, centres = block.rows - origin, centres - origin
    squares = rows @ (-2 * centres.T)
    squares += np.einsum("ij,ij->i", rows, rows)[:, None]
    squares += np.einsum("ij,ij->i", centres, centres)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares).astype(dtype, copy=False)


def _centres_of_distances(centres: np.ndarray, block: Block) -> np.ndarray:
    return centres[block.rows.argmin(axis=1)]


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
