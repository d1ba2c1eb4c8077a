"""What every estimator shares: lazy maps, saving, and how it displays."""

from abc import abstractmethod
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from dkcode import facts, parameters, places
from dkcode.datasets.cleaning import Cleaning
from dkcode.estimators import inputs
from dkcode.estimators.summary import describe_model
from dkcode.estimators.training import Data, Job, Report, Trainable
from dkcode.io.sources import Source
from dkcode.maths.codebooks.one_hot import OneHot
from dkcode.matrices import Rows, dense
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.progress import Progress
from dkcode.storage.model_file import ModelRecord, write_model

__all__ = ["CodingEstimator", "Data", "Job", "Report", "Result"]

#: A NumPy array for data in memory, and otherwise a lazy dask array.
Result = Any
# Each replaces its name, in braces, in the estimators' docstrings.
_DOCS = {
    "budgets": """\
max_time : float, optional
    Seconds, after which the fit returns the best model so far.
half_life : float, optional
    A row's weight halves with every this many rows that come after it.""",
    "counts": """\
n_samples_seen_ : int
loss_is_estimate_ : bool
    True after `partial_fit`, an iterator, or a budget that left no scoring pass.""",
}


class CodingEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Trainable):
    """Base of the estimators. They run on the active dask scheduler."""

    #: The name in model files, which a user's subclass inherits.
    _saved_as: str
    #: Replaces "{shared}" in the docstrings of subclasses.
    _shared_docs = ""
    components_: np.ndarray
    loss_: float

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, text in ({"shared": cls._shared_docs} | _DOCS).items():
            before, mark, after = (cls.__doc__ or "").partition(f"{{{name}}}")
            if mark:
                cls.__doc__ = before + text.replace("\n", before[before.rfind("\n") :]) + after

    @abstractmethod
    def _row_errors(self) -> Callable[[Block], np.ndarray]:
        """Return what gives a block's squared errors, as precisely as its rows' type allows."""

    def _row_labels(self) -> Callable[[Block], np.ndarray] | None:
        """For a clusterer, return what gives a block's labels."""
        return None

    def _judges(self) -> tuple[Any, Any]:
        return self._row_errors(), self._row_labels()

    def _error_columns(self, rows: Source) -> int:
        """The floats that a row takes on its way through `_row_errors`."""
        return 0

    def _preparation(self) -> Callable[[Block], Block] | None:
        """Return what is applied to each block of a fit."""
        return self._screen()

    def save(self, path: places.Place, keep_rows: bool = False) -> None:
        """Write the model to one file, replacing it atomically. `dkcode.load` reads it back.

        The file holds no training row that encoding does not need, and `partial_fit` goes on
        from sums. A file that holds rows can be read only by its owner. Per-row results
        (`labels_`) are not saved.

        Parameters
        ----------
        path : path or URL
        keep_rows : bool, default=False
            Also save the model's sample of training rows, and an array given as `init`. Learning
            then goes on exactly as if the model had never been saved.
        """
        self._require_fitted()
        saved = self if parameters.flag("keep_rows", keep_rows) else self._without_rows()
        write_model(path, saved._record_for_file(), is_private=saved._n_rows_held() > 0)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no more rows than a file. Lazy labels would carry their data along."""
        state = dict(vars(self._without_rows() if self.__sklearn_is_fitted__() else self))
        if not isinstance(state.get("labels_"), np.ndarray):
            state.pop("labels_", None)
        return state

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy stays in this process, so it leaves nothing out."""
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = copy(self)
        twin.__dict__ = deepcopy(dict(vars(self)), memo)
        return twin

    def _without_rows(self) -> Self:
        """Return a copy of a fitted model that holds only the rows that encoding needs."""
        bare = copy(self)
        bare._stream = self._stream_without_rows()
        bare._drop_init(self._n_features_out)
        return bare

    def _stream_without_rows(self) -> Any:
        return self._stream

    def _drop_init(self, n_atoms: int) -> None:
        """Forget an array given as `init`, which often holds training rows."""

    def _n_init_rows(self) -> int:
        """The rows of an array given as `init`. They count as training rows."""
        return 0

    def _n_rows_held(self) -> int:
        """How many training rows `save` writes with `keep_rows`."""
        return self._n_rows_needed()

    def _n_rows_needed(self) -> int:
        """How many training rows encoding needs."""
        return 0

    def _record_for_file(self) -> ModelRecord:
        fitted = {
            name: value
            for name, value in vars(self).items()
            if name.endswith("_") and name != "labels_"
        }
        sections = (
            {name: _storable(name, value) for name, value in section.items()}
            for section in (self._saved_parameters(), fitted)
        )
        settings, attributes = sections
        state = {"recipe": self._recipe, "stream": self._stream}
        return ModelRecord(self._saved_as, settings, attributes, state)

    def _identity(self) -> dict[str, Any]:
        found = {"the estimator": self._saved_as}
        for name, value in self._saved_parameters().items():
            if isinstance(value, CodingEstimator):
                found |= {f"{name}: {key}": own for key, own in value._identity().items()}
            elif name not in ("verbose", "max_time"):
                found[name] = _storable(name, value)
        return found

    def _screen(self) -> Callable[[Block], Block] | None:
        """Return what refuses rows that the scheme cannot take."""
        return None

    def _saved_parameters(self) -> dict[str, Any]:
        return self.get_params(deep=False)

    def _require_same_k(self, n_atoms: int) -> None:
        if n_atoms != self._n_features_out:
            raise ValueError(f"K has changed to {n_atoms}. Call fit to start again.")

    def _open(self, X: Data) -> Source:
        self._require_fitted()
        return inputs.open_as_trained(self, X, self._recipe).source

    def _open_weighted(self, X: Data, sample_weight: Data) -> tuple[Source, Source | None]:
        self._require_fitted()
        table = inputs.open_as_trained(self, X, self._recipe)
        return table.source, inputs.open_weights_of(table, sample_weight)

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
        if of_codes:
            rows, cleaning = copy(rows), self._recipe.cleaning
            rows.skips_missing = cleaning.skips_rows
            function, meta = partial(_in_own_units, cleaning, function), cleaning.undone(meta)
            scratch_columns += 2 * meta.shape[1] * cleaning.changes_rows
        row_bytes = 8 * scratch_columns + meta.dtype.itemsize * int(np.prod(meta.shape[1:]))
        with Progress(f"{type(self).__name__}.{name}") as progress:
            screen = None if of_codes else self._screen()
            blocks = Blocks.open(rows, None, self._demand(rows, row_bytes), progress, screen)
            return blocks.map(function, f"{type(self).__name__}-{name}", meta)

    def _total(
        self,
        rows: Source,
        weights: Source | None,
        function: Callable[[Block], Any],
        scratch_columns: int,
    ) -> Any:
        with Progress(f"{type(self).__name__}.score") as progress:
            demand = self._demand(rows, 8 * scratch_columns)
            return Blocks.open(rows, weights, demand, progress, self._screen()).reduce(function)

    def _mean(
        self,
        rows: Source,
        weights: Source | None,
        function: Callable[[Block], np.ndarray],
        scratch: int,
    ) -> float:
        total, weight = self._total(rows, weights, partial(_weighted_sum, function), scratch)
        return float(total / weight)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _html_repr(self) -> str:
        if not self.__sklearn_is_fitted__():
            return super()._html_repr()
        summary = describe_model(self)
        return facts.as_html(summary.pop("model"), summary)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags


def _storable(name: str, value: Any) -> Any:
    if isinstance(value, CodingEstimator):
        return value._record_for_file()
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None  # its state has moved on since the fit began
    if value is None or np.isscalar(value):
        return value
    try:
        array = np.asarray(dense(value), dtype=getattr(value, "dtype", float))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a name, a number or an array, not {value!r}.") from None
    return array.tolist() if array.dtype == object else array


def _in_own_units(cleaning: Cleaning, decode: Callable[[Block], np.ndarray], block: Block) -> Rows:
    return cleaning.undone(decode(block))


def _weighted_sum(function: Callable[[Block], np.ndarray], block: Block) -> np.ndarray:
    return np.array([block.weights @ function(block), block.weights.sum()])
