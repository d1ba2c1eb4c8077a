"""What estimators share whose codes are K numbers a row, chosen by a codebook."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dkcode import parameters
from dkcode.backends.cpu.products import compress
from dkcode.estimators import inputs
from dkcode.estimators.alternating import AlternatingEstimator
from dkcode.estimators.base import Data, Job, Result
from dkcode.fitting.doubts import why_blind_to_columns, why_worse_than_mean
from dkcode.fitting.scoring import KMeansSolver
from dkcode.fitting.specs import Fit, SchemeSolver, Score, mean_totals
from dkcode.fitting.step import Scheme
from dkcode.io.sources import Source
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.codebooks.one_hot import OneHot
from dkcode.matrices import Rows, stack
from dkcode.runtime.blocks import Block
from dkcode.runtime.plan import Demand

# The first few rows of a stream lie close to their own mean, whatever follows.
_LEAST_JUDGED_ROWS = 32


class SchemeEstimator(AlternatingEstimator):
    """A subclass names its scheme, and gets the shared part of its docstring from here."""

    _shared_docs = """\
solver : {"auto", "full", "minibatch"}, default="auto"
    "full" encodes all rows and updates the atoms, one pass an iteration. "minibatch" trains on
    a shuffled sample, and then streams all rows; on a cluster, the workers do it all. "auto"
    trains in the client, adds full rounds and a search among local optima, and streams less.
init : {"k-means++", "random"} or array of shape (n_components, n_features)
    The names say how rows are picked to be the first atoms.
max_iter : number, optional
    The most training passes: by default 300 for "full", 100 for "minibatch", which takes
    fractions, and 6 for "auto", or none after a sample that held every row. With 0, the atoms
    are those of `init`, unchanged.
tol : float, default=1e-4
    Stop when a pass lowers the objective by less than this share.
batch_size : int, optional
    Rows in a minibatch of the sample. By default it follows K and the width.
{budgets}
random_state : int, RandomState or Generator, optional
verbose : int, default=0
    Print each iteration's objective to stderr.

Attributes
----------
components_ : array of shape (n_components_, n_features)
    The atoms.
n_components_ : int
loss_ : float
    The weighted mean of all training rows' squared reconstruction errors.
objective_ : float
    What the fit minimises: `loss_`, or `loss_` / 2 plus the mean penalty if there is one.
history_ : array of shape (n_iter_,)
    The objective met during each training pass, or each last round on such a sample.
n_iter_ : int
n_passes_ : int
    Every read of the data, sampling and scoring included.
converged_ : bool
{counts}"""

    n_components: int | None

    @abstractmethod
    def _scheme(self) -> Scheme:
        """Check the parameters that define the scheme, and return it."""

    def _has_sparse_output(self) -> bool:
        return parameters.flag("sparse_output", getattr(self, "sparse_output", False))

    def _fit(self, models: list[Any], job: Job) -> None:
        self._has_sparse_output()
        scale, report = self._objective_scale, job.report
        self._fit_together(models, job._replace(report=lambda i, loss: report(i, scale * loss)))

    def _learn(self, job: Job, ageing: float) -> None:
        super()._learn(job, ageing)
        stream = self._stream
        # Judge only after a review, and only while the reservoir stands for all rows.
        is_due = self.max_iter != 0 and stream.reviewed[0] == stream.weight and not stream.anchor
        if is_due and len(stream.reservoir.weights) >= _LEAST_JUDGED_ROWS:
            score = replace(Score.of(stream.memory), totals=mean_totals(stream.reservoir))
            if why := why_worse_than_mean(score, self._scheme(), is_estimate=True):
                self._warn(why)

    @property
    def _objective_scale(self) -> float:
        return 0.5 if self._scheme().codebook.is_penalised else 1.0

    def _solver(self, rows: Source) -> SchemeSolver:
        scheme, settings = self._scheme(), self._settings("n_components", self.n_components, rows)
        return (KMeansSolver if isinstance(scheme.codebook, OneHot) else SchemeSolver)(
            scheme, settings
        )

    def _adopt(self, fit: Fit, rows: Source) -> None:
        scale = self._objective_scale
        self.components_, self.n_components_ = fit.atoms, len(fit.atoms)
        self.objective_ = float(scale * fit.score.total / fit.score.weight)
        self.history_ *= scale
        self._conclude(fit)

    def _conclude(self, fit: Fit) -> None:
        """Warn of a result that is unlikely to be what was meant."""
        if not self.n_iter_:
            return
        scheme = self._scheme()
        why = why_worse_than_mean(fit.score, scheme, fit.is_estimate)
        is_unused = fit.score.usage.sum() < 1e-12 * fit.score.loss
        if is_unused and (scheme.codebook.is_penalised or not why):
            why = (
                "Every code is zero, so nothing was learnt. The rows' root-mean-square length is "
                f"{np.sqrt(self.loss_):.3g}; a penalty such as alpha must be well under that."
            )
        if scheme.codebook.mixes_atoms:
            why = why or why_blind_to_columns(fit)
        if why:
            self._warn(why)

    def transform(self, X: Data) -> Result:
        """Return each row's best code, shape (n_rows, n_components_)."""
        rows, is_sparse = self._open(X), self._has_sparse_output()
        meta = np.empty((0, self.n_components_), rows.dtype)
        function = self._bound(_sparse_codes if is_sparse else _codes)
        return self._map("transform", rows, function, csr_array(meta) if is_sparse else meta, 0)

    def inverse_transform(self, X: Data) -> Result:
        """Return the rows that codes stand for, shape (n_rows, n_features)."""
        self._require_fitted()
        codes, atoms = inputs.open_codes(X, self.n_components_), self.components_
        meta = np.empty((0, atoms.shape[1]), codes.dtype)
        return self._map("inverse", codes, partial(_decode, atoms), meta, 0, of_codes=True)

    def reconstruction_error(self, X: Data) -> Result:
        """Return each row's squared distance to its reconstruction, shape (n_rows,)."""
        rows = self._open(X)
        return self._map("error", rows, self._bound(_errors), np.empty(0, rows.dtype), 0)

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return minus the weighted mean of the squared reconstruction errors."""
        return -self._mean(*self._open_weighted(X, sample_weight), self._bound(_errors), 0)

    def _bound(self, function: Callable[..., Any]) -> Callable[[Block], Any]:
        return partial(function, self._scheme().codebook, self.components_)

    def _row_errors(self) -> Callable[[Block], np.ndarray]:
        return self._bound(_errors)

    def _demand(self, rows: Source, row_bytes: int) -> Demand:
        codebook, (n_atoms, width) = self._scheme().codebook, self.components_.shape
        return Demand(
            row_work=codebook.row_work(n_atoms, rows.row_entries),
            row_bytes=row_bytes,
            # The one-hot codebook's own figure is for its fused path.
            task_bytes=Codebook.scratch_bytes(codebook, n_atoms, width),
        )


def _codes(codebook: Codebook, atoms: np.ndarray, block: Block) -> np.ndarray:
    codes = np.empty((len(block.weights), len(atoms)), block.rows.dtype)
    for tile in codebook.tiles(block.rows, atoms):
        codes[tile.part] = tile.codes
    return codes


def _sparse_codes(codebook: Codebook, atoms: np.ndarray, block: Block) -> Rows:
    codes = stack([compress(tile.codes) for tile in codebook.tiles(block.rows, atoms)])
    return codes.astype(block.rows.dtype, copy=False)


def _errors(codebook: Codebook, atoms: np.ndarray, block: Block) -> np.ndarray:
    errors = [tile.errors(tile.compact_codes()) for tile in codebook.tiles(block.rows, atoms)]
    return np.concatenate(errors, dtype=block.rows.dtype)


def _decode(atoms: np.ndarray, block: Block) -> np.ndarray:
    return block.rows @ atoms.astype(block.rows.dtype, copy=False)
