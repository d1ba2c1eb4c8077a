"""What `plot`, `theory` and `cli` may ask of an estimator, beyond its public attributes."""

from inspect import signature
from typing import Any

import numpy as np

from dkcode.datasets import ending
from dkcode.datasets.table import Recipe, Table
from dkcode.estimators.parts import describe_part, part_text
from dkcode.io.sources import Source


def require_fitted(estimator: Any) -> None:
    estimator._require_fitted()


def spec_of(estimator: Any, table: Table) -> Any:
    """Its checked parameters, for a fit to this table."""
    estimator._require_rows_like(table.source)
    return estimator._spec()


def model_of(estimator: Any) -> Any:
    """Its frozen model, which takes rows as `rows_for` gives them."""
    estimator._require_fitted()
    return estimator._model()


def recipe_of(estimator: Any) -> Recipe:
    """How its rows are read and scaled."""
    estimator._require_fitted()
    return estimator._recipe


def rows_for(estimator: Any, X: Any) -> Source:
    """Open data as the training data was opened, and check its columns."""
    return estimator._open(X)


def note_ending(estimator: Any, table: Table) -> None:
    """Have it remember how the table that it has seen ends, whatever that costs to read."""
    if estimator._recipe.last_rows is None:
        estimator._note_ending(table, at_any_cost=True)


def forget_ending(estimator: Any) -> None:
    estimator._recipe = ending.forgotten(estimator._recipe)


def describe_model(model: Any, keep_rows: bool = True) -> dict[str, Any]:
    """Without `keep_rows`, training rows are counted as in a file that was saved without it."""
    facts = {
        "model": type(model).__name__,
        "parameters": _changed_parameters(model),
        "atoms": model.components_.shape,
        "type": str(model.components_.dtype),
        "rows": model.n_samples_seen_,
        "training_rows_held": model._n_rows_held() if keep_rows else model._n_rows_needed(),
        "loss": model.loss_,
        **({"loss_is_estimate": True} if model.loss_is_estimate_ else {}),
        "iterations": model.n_iter_,
        "passes": model.n_passes_,
        "converged": model.converged_,
    }
    if hasattr(model, "explained_variance_ratio_"):
        facts["variance_explained"] = float(model.explained_variance_ratio_.sum())
    for name in ("solver", "radius", "gamma"):
        if (value := getattr(model, f"{name}_", None)) is not None:
            facts[name] = value
    if getattr(model, "objective_", model.loss_) != model.loss_:
        facts["objective"] = model.objective_
    return facts


def _changed_parameters(model: Any) -> dict[str, Any]:
    defaults = signature(type(model)).parameters
    settings = {name: _plain(name, value) for name, value in model.get_params(deep=False).items()}
    return {
        name: value
        for name, value in settings.items()
        if name not in defaults or value != defaults[name].default
    }


def _plain(name: str, value: Any) -> Any:
    """A parameter, as JSON can hold it."""
    if name == "estimator":
        inner = ", ".join(f"{key}={setting}" for key, setting in _changed_parameters(value).items())
        return f"{type(value).__name__}({inner})"
    if value is None or np.isscalar(value):
        return "inf" if value == np.inf else value
    if name in ("codebook", "operators", "kernel"):
        return part_text(name, describe_part(name, value))
    return "array" if name == "init" else type(value).__name__
