"""`fit` and `partial_fit`: open the data, hand a spec to `fitting`, and take its result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from functools import wraps
from math import inf
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dkcode import caller, parameters
from dkcode.datasets import ending
from dkcode.datasets.fingerprint import facts_of_cleaning, fingerprint
from dkcode.datasets.table import Recipe, Table
from dkcode.estimators import inputs
from dkcode.estimators.columns import match_columns, require_matching_init
from dkcode.fitting import fits, solvers
from dkcode.fitting.fits import Result, Spec
from dkcode.io.checks import NothingToFit
from dkcode.io.sources import Source, Tail
from dkcode.models import applying
from dkcode.places import Place
from dkcode.runtime import Clock, Journal, Prepare, Run
from dkcode.storage.checkpoint import checkpointing

#: Anything that `open_data` takes or returns.
Data = Any


class Trainable(BaseEstimator, ABC):
    """A subclass turns its parameters into a spec, and a model into its attributes and back."""

    n_samples_seen_: int
    _recipe = Recipe()
    #: What `partial_fit` goes on from.
    _stream: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        # scikit-learn's mixins come before this class, so plain methods would not override theirs.
        for name, mixin in (("fit_transform", TransformerMixin), ("fit_predict", ClusterMixin)):
            if getattr(cls, name, None) is getattr(mixin, name):
                setattr(cls, name, _refusing_iterators(getattr(mixin, name)))
        super().__init_subclass__(**options)

    def fit(
        self, X: Data, y: Any = None, sample_weight: Data = None, checkpoint: Place | None = None
    ) -> Self:
        """Fit the model. A fit that fails leaves the estimator as it was.

        One that is interrupted leaves the best model so far, if there is one yet.

        Parameters
        ----------
        X : anything that `open_data` takes or returns; or an iterator of such, which is read once
        y : ignored
        sample_weight : path or array of shape (n_rows,), optional
            Non-negative. A weight of 2 counts a row twice.
        checkpoint : path or URL, optional
            A file that keeps the fit's progress. If it exists, the fit goes on from there, with
            the random state that the file holds.
        """
        if isinstance(X, Iterator):
            if checkpoint is not None:
                raise ValueError(
                    "An iterator cannot be read again, so its fit takes no checkpoint. "
                    "Call partial_fit, and save the model now and then."
                )
            return self._fit_iterator(X, sample_weight)
        with self._undone_on_failure():
            table = inputs.as_table(X)
            weights = inputs.open_weights_of(table, sample_weight)
            with self._journal(checkpoint, table, weights) as journal:
                interruption = fit_together([self], table, weights, journal, X)
            if not interruption:
                self._note_ending(table)
        if interruption:
            raise interruption
        return self

    def _can_stream(self) -> bool:
        return solvers.can_stream(getattr(self, "solver", None))

    @available_if(lambda self: self._can_stream())
    def partial_fit(
        self, X: Data, y: Any = None, sample_weight: Data = None, start: int = 0
    ) -> Self:
        """Learn from more rows, in any order and in batches of any size.

        It takes its own steps, whatever `solver`, `n_init` and `max_time` are.

        Parameters
        ----------
        X, y, sample_weight : as in `fit`
        start : int, default=0
            Skip this many rows. For a store that has grown, give `n_samples_seen_`. The last
            rows that the model saw must then be in their place.
        """
        with self._undone_on_failure():
            rows = self._take(X, sample_weight, parameters.integer("start", start, 0))
            if rows and self.__sklearn_is_fitted__():
                self._label_batch(rows)
        return self

    @abstractmethod
    def _spec(self) -> Spec:
        """Check the parameters."""

    @abstractmethod
    def _model(self) -> Any:
        """Return the frozen model that the fitted attributes describe."""

    @abstractmethod
    def _adopt_model(self, result: Any) -> None:
        """Set the fitted attributes that are this estimator's own."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """The parameters that decide the result, as numbers, text and arrays."""

    def _check(self) -> Prepare:
        """Return what refuses rows that the model cannot take."""
        return None

    def _require_rows_like(self, rows: Source) -> None:
        """Refuse a kind of rows, before any is read."""

    def _common(self) -> dict[str, Any]:
        """The fields that every spec has."""
        return {
            "random_state": self.random_state,
            "is_verbose": bool(self.verbose),
            "max_time": parameters.optional_positive("max_time", getattr(self, "max_time", None)),
            "half_life": parameters.optional_positive("half_life", self.half_life),
            "check": self._check(),
        }

    def _adopt(self, result: Result, earlier_model: Any = None) -> None:
        self._stream = result.stream
        if not result.model:
            return
        self.loss_, self.loss_is_estimate_ = result.loss, result.is_estimate
        self.n_passes_ = result.n_passes
        if result.model.is_clustering:
            self.inertia_ = result.total_loss
        if result.model is not earlier_model:
            self.history_, self.n_iter_ = np.array(result.history), len(result.history)
            self.converged_ = result.converged
            self._adopt_model(result)

    def _earlier(self) -> Result:
        """What the next batch goes on from."""
        model = self._model() if self.__sklearn_is_fitted__() else None
        return Result(model, self._stream, is_estimate=getattr(self, "loss_is_estimate_", False))

    def _fit_iterator(self, arrays: Iterator[Any], weights: Any) -> Self:
        if not self._can_stream():
            raise ValueError("This solver or kernel needs several passes, so it takes no iterator.")
        clock, fresh = Clock(), copy(self)
        fresh._forget()
        clock.limit((spec := fresh._spec()).max_time or inf)

        def consume() -> dict[str, Any]:
            for rows, own in inputs.batches(arrays, weights, clock):
                fresh._take(rows, own, 0, getattr(fresh, "n_samples_seen_", 0))
                if fresh.__sklearn_is_fitted__():
                    clock.offer(dict(vars(fresh)).copy)
                clock.check()
            if not hasattr(fresh, "n_samples_seen_"):
                raise ValueError("The data has no rows: the iterator gave none.")
            spec.require_rows(fresh.n_samples_seen_)
            fresh._require_fitted()
            return fresh.__dict__

        self.__dict__ = clock.best_effort(consume)
        if clock.interruption:
            raise clock.interruption
        return self

    def _take(self, X: Data, sample_weight: Data, start: int, first_row: int = 0) -> Source | None:
        """Learn from a batch, and return its rows. `first_row` numbers them in messages."""
        if seen := getattr(self, "n_samples_seen_", 0):
            if inputs.is_empty(X):
                return None
            table = inputs.open_as_trained(self, X, self._recipe)
        else:
            self._start_anew(X, table := inputs.as_table(X))
        rows, weights = copy(table.source), inputs.open_weights_of(table, sample_weight)
        if start > rows.shape[0]:
            raise ValueError(f"The first new row is to be {start:,}, but there are {len(table):,}.")
        if start and start == seen and ending.is_in_place(self._recipe, table, seen) is False:
            raise ValueError(
                f"The rows before row {start:,} are not those that the model saw, so they would be "
                "skipped. If all the rows are new, leave out start. To skip these all the same, "
                "pass open_data(X)[start:]."
            )
        if start == rows.shape[0]:
            return None
        if start:
            rows, weights = Tail(rows, start), weights and Tail(weights, start)
        rows.first_row += first_row
        self._require_rows_like(rows)
        with suppress(NothingToFit), Run(type(self).__name__) as run:
            result = fits.learn(self._spec(), earlier := self._earlier(), rows, weights, run)
            self._adopt(result, earlier.model)
            _warn(result)
        self.n_samples_seen_ = (start or seen) + rows.shape[0]
        self._note_ending(table)
        return rows

    def _note_ending(self, table: Table, at_any_cost: bool = False) -> None:
        self._recipe = ending.noted(self._recipe, table, self.n_samples_seen_, at_any_cost)

    def _journal(
        self, checkpoint: Place | None, table: Table, weights: Source | None
    ) -> AbstractContextManager[Journal]:
        if checkpoint is None:
            return nullcontext(Journal())
        facts = self._identity() | facts_of_cleaning(table.cleaning)
        return checkpointing(checkpoint, facts | fingerprint(table.source, weights))

    def _require_fitted(self) -> None:
        if self.__sklearn_is_fitted__():
            return
        if seen := getattr(self, "n_samples_seen_", 0):
            raise NotFittedError(
                f"{type(self).__name__} needs more rows: of the {seen:,} that it has seen, too few "
                "count. A row needs weight to count, and a kernel model needs more than K rows."
            )
        check_is_fitted(self)

    def _start_anew(self, X: Data, table: Table) -> None:
        self._forget()
        match_columns(self, X, table.opened, reset=True)
        require_matching_init(getattr(getattr(self, "estimator", self), "init", None), table)
        self._recipe = table.recipe

    def _forget(self) -> None:
        for name in list(vars(self)):
            if name in ("_stream", "_recipe", "_last_batch") or (
                name.endswith("_") and name[0] != "_"
            ):
                delattr(self, name)

    def _label(self, rows: Source, known: np.ndarray | None) -> None:
        """The fit's own labels leave out the rows that were dropped."""
        if isinstance(self, ClusterMixin):
            is_known = known is not None and not rows.skips_missing
            self.labels_ = known if is_known else self._labels(rows)

    def _label_batch(self, rows: Source) -> None:
        self._label(rows, None)

    def _labels(self, rows: Source) -> applying.Output:
        model = self._model()
        return applying.numbers(model, model.labels, rows, self._title("predict"), np.int32)

    def _title(self, method: str) -> str:
        return f"{type(self).__name__}.{method}"

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def __sklearn_is_fitted__(self) -> bool:
        return "loss_" in vars(self)


def fit_together(
    estimators: list[Any],
    table: Table,
    weights: Source | None = None,
    journal: Journal | None = None,
    X: Data = None,
) -> KeyboardInterrupt | None:
    """Fit estimators that differ only in K, the largest last. Return what cut that short."""
    for estimator in estimators:
        estimator._start_anew(X, table)
        estimator._require_rows_like(table.source)
    with Run(type(estimators[-1]).__name__, journal) as run:
        results = fits.fit([each._spec() for each in estimators], table.source, weights, run)
    for estimator, result in zip(estimators, results, strict=True):
        estimator.n_samples_seen_ = len(table)
        estimator._adopt(result)
        _warn(result)
        estimator._label(table.source, result.labels)
    return run.clock.interruption


def _warn(result: Result) -> None:
    for doubt in result.doubts:
        caller.warn(str(doubt), type(doubt))


def _refusing_iterators(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(self: Trainable, X: Data, *others: Any, **named: Any) -> Any:
        if isinstance(X, Iterator):
            raise TypeError(
                f"{method.__name__} reads the rows again after the fit, so it takes no iterator. "
                f"Call fit, and then {method.__name__.removeprefix('fit_')} on each array."
            )
        return method(self, X, *others, **named)

    return checked
