"""Check the columns of new data, and of given atoms, against those of the fit."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from dkcode.datasets.table import Recipe, Table, open_matrix
from dkcode.io.formats import Opened, Reading
from dkcode.io.formats.layout import listed
from dkcode.io.grid import Grid
from dkcode.io.sources import MappedSource, shaped
from dkcode.matrices import Rows


def in_order_of(recipe: Recipe, names: Any, opened: Opened) -> Opened:
    """Put labelled columns in the order of the fit, which had these `names` if not None."""
    layout, ours = opened.layout, recipe.grid
    if ours is None:
        _require_same_shape(recipe, opened)
        if names is None:
            return opened
    theirs = Grid.of(layout)
    if ours and not theirs:
        _require_same_shape(recipe, opened)
        if layout.feature_names and ours.has_names:
            theirs = Grid.of_names(layout.feature_names, ours.dims[0])
    elif theirs and not ours and theirs.has_names:
        ours = Grid.of_names(names, theirs.dims[0])
    if not (ours and theirs) or (order := ours.order_in(theirs)) is None:
        return opened
    own_names = layout.feature_names and [layout.feature_names[place] for place in order]
    layout = ours.applied_to(layout)._replace(feature_names=own_names)
    rows = opened.source
    source = MappedSource(rows, partial(_columns, order), len(order), is_sparse=rows.is_sparse)
    return Opened(source, layout, opened.reading._replace(feature_dims=list(ours.dims)))


def match_columns(estimator: BaseEstimator, data: Any, opened: Opened, reset: bool) -> None:
    """Record the width and column names of the data, or compare them with those recorded."""
    source, names = opened.source, opened.layout.feature_names
    is_frame = hasattr(data, "columns") and not source.lazy and opened.reading.columns is None
    is_frame = is_frame and len(data.columns) == source.shape[1]
    if not (is_frame or reset or names or hasattr(estimator, "feature_names_in_")):
        names = []  # only the width is left to check, for which scikit-learn takes too long
    elif is_frame or reset or not names:
        described = data if is_frame else shaped(source.shape, source.dtype)
        validate_data(estimator, described, reset=reset, skip_check_array=True)
        if reset and names:
            estimator.feature_names_in_ = np.array(names, object)
        return
    if (width := source.shape[1]) != estimator.n_features_in_:
        raise ValueError(
            f"X has {width} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )
    known = getattr(estimator, "feature_names_in_", names)
    if odd := [f"{new} for {old}" for new, old in zip(names, known, strict=True) if new != old]:
        raise ValueError(f"The columns are not those of the fit, in its order: {listed(odd, 5)}.")


def require_matching_init(init: Any, table: Table) -> None:
    """Atoms are taken by position, so any labels of their columns must be the data's."""
    if not (hasattr(init, "columns") or hasattr(init, "coords")) or np.ndim(init) != 2:
        return
    if np.shape(init)[1] != table.shape[1]:
        return  # the estimator reports it
    recipe = Table(table.without_dropped()).recipe
    given = open_matrix(init, Reading())
    try:
        matched = in_order_of(recipe, table.feature_names, given)
    except ValueError as error:
        raise ValueError(f"init does not have the columns of the data. {error}") from None
    names = given.layout.feature_names
    if matched is not given or (names and table.feature_names and names != table.feature_names):
        raise ValueError(
            "init does not have the columns of the data, in the same order. "
            "Select them by name or by coordinate, as in init[X.columns] or init.reindex_like(X)."
        )


def _require_same_shape(recipe: Recipe, opened: Opened) -> None:
    """What can be checked if one side has no coordinates, as a model of format 1 has not."""
    ours, theirs = recipe.reading.feature_dims, opened.reading.feature_dims
    if ours and theirs and ours != theirs and sorted(ours) == sorted(theirs):
        raise ValueError(f"The dimensions are in the order {theirs}, but the model has {ours}.")
    shape = tuple(map(int, opened.layout.feature_shape))
    if min(len(recipe.feature_shape), len(shape)) > 1 and shape != recipe.feature_shape:
        raise ValueError(f"A row has shape {shape}, not {recipe.feature_shape}.")
    grid = None if recipe.is_south_first is None else Grid.of(opened.layout)
    if grid and grid.is_south_first not in (None, recipe.is_south_first):
        raise ValueError("The latitudes run the other way than in the fit. Sort them alike.")


def _columns(order: np.ndarray, rows: Rows, start: int) -> Rows:
    return rows.take(order, axis=1) if isinstance(rows, np.ndarray) else rows[:, order]
