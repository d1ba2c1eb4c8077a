"""The frame of a fit: from an array, from an iterator, or one batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from functools import wraps
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin, TransformerMixin, is_clusterer
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from dkcode import parameters, places
from dkcode.datasets import ending
from dkcode.datasets.cleaning import complete_rows
from dkcode.datasets.fingerprint import facts_of_cleaning, fingerprint
from dkcode.datasets.table import Recipe, Table
from dkcode.estimators import inputs
from dkcode.estimators.columns import match_columns, require_matching_init
from dkcode.fitting.loop import Report
from dkcode.io.checks import NothingToFit
from dkcode.io.sources import Source
from dkcode.io.sources.derived import Tail, aged
from dkcode.runtime.clock import Clock
from dkcode.runtime.journal import Journal
from dkcode.runtime.progress import Progress
from dkcode.storage.checkpoint import checkpointing

#: Anything that `open_data` takes or returns.
Data = Any


class Job(NamedTuple):
    """What a fit is given."""

    rows: Source
    weights: Source | None
    rng: np.random.Generator
    progress: Progress
    report: Report
    journal: Journal


class Trainable(BaseEstimator, ABC):
    random_state: Any
    verbose: int
    half_life: float | None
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
        self,
        X: Data,
        y: Any = None,
        sample_weight: Data = None,
        checkpoint: places.Place | None = None,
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
            A file that keeps the fit's progress. If it exists, the fit goes on from there.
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
                self._fit_beside([self], table, weights, journal, X)
            if not journal.clock.interruption:
                self._note_ending(table)
        if journal.clock.interruption:
            raise journal.clock.interruption
        return self

    def _can_stream(self) -> bool:
        return True

    @available_if(lambda self: self._can_stream())
    def partial_fit(
        self, X: Data, y: Any = None, sample_weight: Data = None, start: int = 0
    ) -> Self:
        """Learn from more rows, in any order and in batches of any size.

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
                self.__dict__.pop("labels_", None)
                self._label(rows)
        return self

    @abstractmethod
    def _fit(self, models: list[Any], job: Job) -> None:
        """Check the parameters, fit, and set the fitted attributes of each model."""

    @abstractmethod
    def _learn(self, job: Job, ageing: float) -> None:
        """Take in one batch, after multiplying the weights of earlier rows by `ageing`."""

    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """The parameters that decide the result, as numbers, text and arrays."""

    def _fit_beside(
        self,
        models: list[Any],
        table: Table,
        weights: Source | None,
        journal: Journal,
        X: Data = None,
    ) -> None:
        """Fit models that differ only in K from the same reads. This is the last and largest."""
        if seconds := self._max_time():
            if len(models) > 1:
                raise ValueError("max_time is for one fit, not for several K together.")
            journal.clock.limit(seconds)
        for model in models:
            model._start_anew(X, table)
            model.n_samples_seen_ = table.shape[0]
        journal.follow(rng := parameters.generator(self.random_state))
        with self._job(table.source, weights, rng, journal) as job:
            self._fit(models, job)
        for model in models:
            if table.source.skips_missing:
                vars(model).pop("labels_", None)
            model._label(table.source)

    def _fit_iterator(self, arrays: Iterator[Any], weights: Any) -> Self:
        if not self._can_stream():
            raise ValueError("This solver or kernel needs several passes, so it takes no iterator.")
        clock, fresh = Clock(), copy(self)
        fresh._forget()
        clock.limit(self._max_time() or np.inf)

        def consume() -> dict[str, Any]:
            for rows, own in inputs.batches(arrays, weights, clock):
                fresh._take(rows, own, 0, getattr(fresh, "n_samples_seen_", 0))
                if fresh.__sklearn_is_fitted__():
                    clock.so_far = dict(vars(fresh)).copy
                clock.check()
            if not hasattr(fresh, "n_samples_seen_"):
                raise ValueError("The data has no rows: the iterator gave none.")
            fresh._require_rows(fresh.n_samples_seen_)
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
        if start and start == seen and self._knows_ending(table) is False:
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
        rng = parameters.generator(self.random_state)
        with suppress(NothingToFit), self._job(rows, weights, rng, Journal()) as job:
            self._learn(job, 0.5 ** (job.rows.shape[0] / (self.half_life or np.inf)))
        self.n_samples_seen_ = (start or seen) + rows.shape[0]
        self._note_ending(table)
        return rows

    def _note_ending(self, table: Table, at_any_cost: bool = False) -> None:
        """If the rows seen are those of the table, remember how they end."""
        rows, checksum = table.opened.source, None
        if self.n_samples_seen_ == len(table) and (at_any_cost or ending.is_quick_to_read(rows)):
            checksum = ending.checksum_before(rows, len(table))
        self._recipe = self._recipe._replace(last_row=None, last_rows=checksum)

    def _knows_ending(self, table: Table) -> bool | None:
        """Whether the last rows seen are in their place in the table; None if it cannot tell."""
        rows, recipe, seen = table.opened.source, self._recipe, self.n_samples_seen_
        if recipe.last_rows is not None:
            return ending.checksum_before(rows, seen) == recipe.last_rows
        checksum = None if recipe.last_row is None else ending.checksum_of_last_row(rows, seen)
        return None if checksum is None else checksum == recipe.last_row

    @contextmanager
    def _job(
        self, rows: Source, weights: Source | None, rng: np.random.Generator, journal: Journal
    ) -> Iterator[Job]:
        half_life = parameters.optional_positive("half_life", self.half_life)
        rows, weights = complete_rows(rows, weights)
        with Progress(type(self).__name__) as progress:

            def report(iteration: int, loss: float) -> None:
                progress.note(f"loss {loss:.6g}")
                if self.verbose:
                    progress.log(f"iteration {iteration}, loss {loss:.6g}")

            weights = aged(weights, rows.shape[0], half_life)
            yield Job(rows, weights, rng, progress, report, journal)
        for source in filter(None, (rows, weights)):
            source.require_unchanged()

    def _journal(
        self, checkpoint: places.Place | None, table: Table, weights: Source | None
    ) -> AbstractContextManager[Journal]:
        if checkpoint is None:
            return nullcontext(Journal())
        facts = self._identity() | facts_of_cleaning(table.cleaning)
        return checkpointing(checkpoint, facts | fingerprint(table.source, weights))

    def _max_time(self) -> float | None:
        return parameters.optional_positive("max_time", getattr(self, "max_time", None))

    def _require_rows(self, n_rows: int) -> None:
        """Refuse a K that this many rows cannot serve."""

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
            if name in ("_stream", "_recipe") or (name.endswith("_") and name[0] != "_"):
                delattr(self, name)

    def _label(self, rows: Source) -> None:
        if is_clusterer(self) and "labels_" not in vars(self):
            self.labels_ = self._labels(rows)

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
