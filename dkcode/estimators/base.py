"""What every estimator shares: the frame of a fit, lazy maps, and saving."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dkcode import parameters
from dkcode.core.codebooks.one_hot import OneHot
from dkcode.data.blocks import Block, Blocks
from dkcode.data.plan import Demand
from dkcode.data.progress import Progress
from dkcode.data.sources import Source
from dkcode.estimators import inputs
from dkcode.matrices import Rows, dense
from dkcode.storage.model_file import ModelRecord, write_model

#: A path or URL of a zarr array, or a zarr, dask, NumPy or SciPy array, or a data frame.
Data = Any
#: A NumPy array for data in memory, and otherwise a lazy dask array.
Result = Any
Report = Callable[[int, float], None]


class Job(NamedTuple):
    """What a fit is given."""

    rows: Source
    weights: Source | None
    rng: np.random.Generator
    progress: Progress
    #: Takes each iteration's number and mean loss.
    report: Report


class CodingEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """Base of the estimators. They run on the active dask scheduler."""

    #: The name in model files, which a user's subclass inherits.
    _saved_as: str
    #: Replaces "{shared}" in the docstrings of subclasses.
    _shared_docs = ""
    random_state: Any
    verbose: int
    components_: np.ndarray
    loss_: float

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__doc__:
            before, mark, after = cls.__doc__.partition("{shared}")
            indent = before[before.rfind("\n") :]
            cls.__doc__ = before + (mark and cls._shared_docs.replace("\n", indent)) + after

    def fit(self, X: Data, y: Any = None, sample_weight: Data = None) -> Self:
        """Fit the model. A fit that fails leaves the estimator as it was.

        Parameters
        ----------
        X : path, or zarr, dask, NumPy or SciPy sparse array of shape (n_rows, n_features)
        y : ignored
        sample_weight : path or array of shape (n_rows,), optional
            Non-negative. A weight of 2 counts a row twice.
        """
        before = dict(vars(self))
        try:
            self._fit_beside([self], inputs.open_rows(X), sample_weight, X)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _fit_beside(self, models: list[Any], rows: Source, sample_weight: Data, X: Data) -> None:
        """Fit models that differ only in K from the same reads. This is the last and largest."""
        with Progress(type(self).__name__) as progress:

            def report(iteration: int, loss: float) -> None:
                progress.note(f"loss {loss:.6g}")
                if self.verbose:
                    progress.log(f"iteration {iteration}, loss {loss:.6g}")

            rng = parameters.generator(self.random_state)
            for model in models:
                inputs.match_columns(model, X, rows, reset=True)
            weights = inputs.open_weights(sample_weight, rows.shape[0])
            self._fit(models, Job(rows, weights, rng, progress, report))

    @abstractmethod
    def _fit(self, models: list[Any], job: Job) -> None:
        """Check the parameters, fit, and set the fitted attributes of each model."""

    @abstractmethod
    def _row_errors(self, sparse: bool) -> Callable[[Block], np.ndarray]:
        """Return what gives a block's squared errors, as precisely as its rows' type allows."""

    def _error_columns(self, rows: Source) -> int:
        """The floats that a row takes on its way through `_row_errors`."""
        return 0

    def _preparation(self) -> Callable[[Block], Block] | None:
        """Return what is applied to each block of a fit."""
        return self._screen()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, replacing it atomically. `dkcode.load` reads it back.

        Per-row results (`labels_`) are not saved.
        """
        check_is_fitted(self)
        write_model(path, self._record_for_file())

    def _record_for_file(self) -> ModelRecord:
        fitted = {
            name: value
            for name, value in vars(self).items()
            if name.endswith("_") and name != "labels_"
        }
        sections = (
            {name: _storable(value) for name, value in section.items()}
            for section in (self._saved_parameters(), fitted)
        )
        return ModelRecord(self._saved_as, *sections)

    def _screen(self) -> Callable[[Block], Block] | None:
        """Return what refuses rows that the scheme cannot take."""
        return None

    def _saved_parameters(self) -> dict[str, Any]:
        return self.get_params(deep=False)

    def _open(self, X: Data) -> Source:
        check_is_fitted(self)
        rows = inputs.open_rows(X)
        inputs.match_columns(self, X, rows, reset=False)
        return rows

    def _demand(self, rows: Source, row_bytes: int) -> Demand:
        n_atoms, width = self.components_.shape
        return Demand(
            row_work=OneHot().row_work(n_atoms, rows.row_entries),
            row_bytes=row_bytes,
            task_bytes=OneHot().scratch_bytes(n_atoms, width),
        )

    def _map(
        self,
        name: str,
        rows: Source,
        function: Callable[[Block], Rows],
        meta: Rows,
        scratch_columns: int,
        of_codes: bool = False,
    ) -> Result:
        """`meta` is a result for no rows. A row takes `scratch_columns` floats on its way."""
        row_bytes = 8 * scratch_columns + meta.dtype.itemsize * int(np.prod(meta.shape[1:]))
        with Progress(f"{type(self).__name__}.{name}") as progress:
            screen = None if of_codes else self._screen()
            blocks = Blocks.open(rows, None, self._demand(rows, row_bytes), progress, screen)
            return blocks.map(function, f"{type(self).__name__}-{name}", meta)

    def _total(
        self,
        rows: Source,
        sample_weight: Data,
        function: Callable[[Block], Any],
        scratch_columns: int,
    ) -> Any:
        weights = inputs.open_weights(sample_weight, rows.shape[0])
        with Progress(f"{type(self).__name__}.score") as progress:
            demand = self._demand(rows, 8 * scratch_columns)
            return Blocks.open(rows, weights, demand, progress, self._screen()).reduce(function)

    def _mean(
        self, rows: Source, weights: Data, function: Callable[[Block], np.ndarray], scratch: int
    ) -> float:
        total, weight = self._total(rows, weights, partial(_weighted_sum, function), scratch)
        return float(total / weight)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_is_fitted__(self) -> bool:
        return "loss_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags


def _storable(value: Any) -> Any:
    if isinstance(value, CodingEstimator):
        return value._record_for_file()
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None  # its state has moved on since the fit began
    if value is None or np.isscalar(value):
        return value
    array = np.asarray(dense(value), dtype=getattr(value, "dtype", float))
    return array.tolist() if array.dtype == object else array


def _weighted_sum(function: Callable[[Block], np.ndarray], block: Block) -> np.ndarray:
    return np.array([block.weights @ function(block), block.weights.sum()])
