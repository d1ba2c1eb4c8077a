"""What `plot`, `theory` and `cli` may ask of an estimator, beyond its public attributes."""

from typing import Any

from dkcode.datasets import ending
from dkcode.datasets.table import Recipe, Table
from dkcode.estimators.base import CodingEstimator
from dkcode.estimators.training import Data
from dkcode.fitting.fits import Spec
from dkcode.io.sources import Source


def spec_of(estimator: CodingEstimator, table: Table) -> Spec:
    """Its checked parameters, for a fit to this table."""
    estimator._require_rows_like(table.source)
    return estimator._spec()


def model_of(estimator: CodingEstimator) -> Any:
    """Its frozen model, which takes rows as `rows_for` gives them."""
    estimator._require_fitted()
    return estimator._model()


def recipe_of(estimator: CodingEstimator) -> Recipe:
    """How its rows are read and scaled."""
    estimator._require_fitted()
    return estimator._recipe


def rows_for(estimator: CodingEstimator, X: Data) -> Source:
    """Open data as the training data was opened, and check its columns."""
    return estimator._open(X)


def note_ending(estimator: CodingEstimator, table: Table) -> None:
    """Have it remember how the table that it has seen ends, whatever that costs to read."""
    if estimator._recipe.last_rows is None:
        estimator._note_ending(table, at_any_cost=True)


def forget_ending(estimator: CodingEstimator) -> None:
    estimator._recipe = ending.forgotten(estimator._recipe)
