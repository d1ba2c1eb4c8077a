"""What every estimator shares: its methods on rows, saving, and how it displays."""

from copy import copy, deepcopy
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from dkcode import facts, parameters, places
from dkcode.estimators import inputs
from dkcode.estimators.access import describe_model
from dkcode.estimators.trainable import Data, Trainable
from dkcode.io.sources import Source
from dkcode.matrices import dense
from dkcode.models import applying
from dkcode.models.applying import Output
from dkcode.storage.model_file import ModelRecord, write_model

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

    def transform(self, X: Data) -> Output:
        """Return each row's code, shape (n_rows, K); for a clusterer, its distance to each centre.

        With a precomputed kernel, X holds k(x, y) for each new row x and each training row y.
        """
        rows = self._open(X)
        if (model := self._model()).is_clustering:
            model.require_distances()
        return applying.codes(model, rows, self._title("transform"))

    def reconstruction_error(self, X: Data) -> Output:
        """Return each row's squared distance to its reconstruction or centre, shape (n_rows,)."""
        rows = self._open(X)
        (model := self._model()).require_distances()
        return applying.numbers(model, model.errors, rows, self._title("error"))

    def score(self, X: Data, y: Any = None, sample_weight: Data = None) -> float:
        """Return minus the weighted mean of the squared errors; for a clusterer, minus their sum.

        PCA returns the weighted mean log-likelihood, as scikit-learn's does without `whiten`.
        """
        self._require_fitted()
        table = inputs.open_as_trained(self, X, self._recipe)
        self._require_rows_like(table.source)
        (model := self._model()).require_distances()
        weights = inputs.open_weights_of(table, sample_weight)
        return applying.score(model, table.source, weights, self._title("score"))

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
        return 0

    def _n_rows_needed(self) -> int:
        """How many training rows encoding needs."""
        return 0

    def _record_for_file(self) -> ModelRecord:
        names = (name for name in vars(self) if name.endswith("_") and name != "labels_")
        attributes = {name: _storable(name, vars(self)[name]) for name in names}
        settings = {name: _storable(name, own) for name, own in self._saved_parameters().items()}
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

    def _saved_parameters(self) -> dict[str, Any]:
        return self.get_params(deep=False)

    def _open(self, X: Data) -> Source:
        self._require_fitted()
        self._require_rows_like(rows := inputs.open_as_trained(self, X, self._recipe).source)
        return rows

    def _decoded(self, X: Data) -> Output:
        self._require_fitted()
        model, cleaning = self._model(), self._recipe.cleaning
        codes = inputs.open_codes(X, model.n_atoms)
        return applying.decoded(model, model.decode, codes, cleaning, self._title("inverse"))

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
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a name, a number or an array, not {value!r}.") from None
    return array.tolist() if array.dtype == object else array
