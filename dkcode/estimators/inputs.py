"""Turn what users pass into sources, checking shapes but reading no lazy data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from dkcode.data.cleaning import Cleaning
from dkcode.data.clock import Clock
from dkcode.data.formats import Opened, Reading, open_any
from dkcode.data.formats.layout import listed, table_of
from dkcode.data.sources import Source, shaped
from dkcode.data.sources.derived import Constant
from dkcode.data.table import Recipe, Table, open_matrix
from dkcode.matrices import entries, stack

# An iterator's small arrays are joined up to this size.
_BATCH_BYTES = 2**24


def open_array(data: Any) -> Source:
    """Open a matrix or a vector. Its values are checked later, as they are read."""
    return data.source if isinstance(data, Table) else open_any(data, Reading()).source


def as_table(data: Any) -> Table:
    return data if isinstance(data, Table) else Table(open_matrix(data, Reading()), Cleaning())


def open_as_trained(estimator: Any, data: Any, recipe: Recipe) -> Table:
    """Read and scale new data as the training data was. A model's own scaling comes first."""
    table = (
        data if isinstance(data, Table) else Table(open_matrix(data, recipe.reading), Cleaning())
    )
    ours, theirs = recipe.reading.feature_dims, table.opened.reading.feature_dims
    if ours and theirs and ours != theirs and sorted(ours) == sorted(theirs):
        raise ValueError(f"The dimensions are in the order {theirs}, but the model has {ours}.")
    if min(len(recipe.feature_shape), len(table.layout.feature_shape)) > 1:
        grid = table.recipe
        if grid.feature_shape != recipe.feature_shape:
            raise ValueError(f"A row has shape {grid.feature_shape}, not {recipe.feature_shape}.")
        if {grid.is_south_first, recipe.is_south_first} == {True, False}:
            raise ValueError("The latitudes run the other way than in the fit. Sort them alike.")
    opened, cleaning = table.opened, recipe.cleaning
    if table.cleaning.changes_rows and not cleaning.changes_rows:
        opened = table_of(table.source, table.feature_names)
    match_columns(estimator, data, opened, reset=False)
    skips_rows = cleaning.skips_rows or table.cleaning.skips_rows
    return Table(opened, cleaning._replace(skips_rows=skips_rows))


def open_codes(data: Any, n_atoms: int) -> Source:
    codes = as_table(data).source
    if codes.shape[1] != n_atoms:
        raise ValueError(f"The codes have {codes.shape[1]} columns, but the model has K={n_atoms}.")
    return codes


def match_columns(estimator: BaseEstimator, data: Any, opened: Opened, reset: bool) -> None:
    """Record the width and column names of the data, or compare them with those recorded."""
    source, names = opened.source, opened.layout.feature_names
    is_frame = hasattr(data, "columns") and not source.lazy and opened.reading.columns is None
    is_frame = is_frame and len(data.columns) == source.shape[1]
    if is_frame or reset or not names:
        described = data if is_frame else shaped(source.shape, source.dtype)
        validate_data(estimator, described, reset=reset, skip_check_array=True)
        if reset and names:
            estimator.feature_names_in_ = np.array(names, object)
        return
    if len(names) != estimator.n_features_in_:
        raise ValueError(
            f"X has {len(names)} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )
    known = getattr(estimator, "feature_names_in_", names)
    if odd := [f"{new} for {old}" for new, old in zip(names, known, strict=True) if new != old]:
        raise ValueError(f"The columns are not those of the fit, in its order: {listed(odd, 5)}.")


def open_weights(sample_weight: Any, n_rows: int) -> Source | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, int | float | np.number):
        return Constant(float(sample_weight), n_rows)
    source = open_array(sample_weight)
    if source.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must have one weight a row, shape {(n_rows,)}, not {source.shape}."
        )
    return source


def is_empty(data: Any) -> bool:
    shape: Any = getattr(data, "shape", ())
    return bool(shape) and isinstance(shape[0], int) and shape[0] == 0


def batches(arrays: Iterator[Any], weights: Any, clock: Clock) -> Iterator[tuple[Any, Any]]:
    """Pair an iterator's items with their weights, and join runs of small arrays.

    The runs start short and double, so that a slow iterator soon has a model.
    """
    if weights is not None and not isinstance(weights, Iterator):
        raise ValueError("With an iterator of rows, sample_weight must be an iterator too.")
    run: list[tuple[Any, Any]] = []
    n_bytes, most = 0, 2**15
    for rows in arrays:
        own: Any = weights and next(weights, ...)
        if own is ...:
            raise ValueError("The iterator of sample_weight ended before that of the rows.")
        if is_empty(rows):
            continue
        is_plain = (type(rows) is np.ndarray or issparse(rows)) and rows.ndim > 1
        is_plain = is_plain and (own is None or np.shape(own) == rows.shape[:1])
        if run and not (is_plain and _kind(rows, own) == _kind(*run[0])):
            yield _joined(run)
        if not is_plain:
            yield rows, own
            continue
        # Copied, as an iterator may fill one buffer again and again.
        rows = rows.tocsr(copy=True) if issparse(rows) else rows.copy()
        n_bytes = n_bytes * bool(run) + entries(rows).nbytes + 200
        run.append((rows, None if own is None else np.array(own)))
        if n_bytes >= min(most, _BATCH_BYTES) or clock.seconds_left < 0:
            yield _joined(run)
            most = min(2 * most, _BATCH_BYTES)
    if run:
        yield _joined(run)


def _kind(rows: Any, weights: Any) -> tuple[Any, ...]:
    return issparse(rows), rows.shape[1:], weights is None


def _joined(run: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    rows, weights = zip(*run, strict=True)
    run.clear()
    return stack(rows), None if weights[0] is None else np.concatenate(weights)
