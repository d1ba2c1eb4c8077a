"""Turn what users pass into sources, checking shapes but reading no lazy data."""

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.datasets.cleaning import Cleaning
from dkcode.datasets.table import SCALED_ROWS, Recipe, Table, open_matrix, open_watched
from dkcode.estimators.columns import in_order_of, match_columns
from dkcode.io.formats import Reading
from dkcode.io.grid import Grid
from dkcode.io.sources import Constant, Source
from dkcode.matrices import entries, stack
from dkcode.runtime import Clock


def open_array(data: Any) -> Source:
    """Open a matrix or a vector. Its values are checked later, as they are read."""
    return (as_table(data) if isinstance(data, Table) else open_watched(data, Reading())).source


def as_table(data: Any, reading: Reading = Reading()) -> Table:  # noqa: B008
    if not isinstance(data, Table):
        return Table(open_matrix(data, reading))
    data.source.require_unchanged()
    return data


def open_as_trained(estimator: Any, data: Any, recipe: Recipe) -> Table:
    """Read and scale new data as the training data was. A model's own scaling comes first."""
    table, cleaning = as_table(data, recipe.reading), recipe.cleaning
    _require_one_scaling(data, table.cleaning, cleaning)
    names = vars(estimator).get("feature_names_in_")
    opened, drops_columns = table.opened, table.cleaning.kept is not None
    if drops_columns and not cleaning.changes_rows and table.shape[1] == estimator.n_features_in_:
        opened = table.without_dropped()
    matched = in_order_of(recipe, names, opened)
    match_columns(estimator, data, matched, reset=False)
    skips_rows = cleaning.skips_rows or table.cleaning.skips_rows
    return Table(matched, cleaning._replace(skips_rows=skips_rows))


def _require_one_scaling(data: Any, theirs: Cleaning, ours: Cleaning) -> None:
    if theirs.scale and not ours.scale:
        raise ValueError(
            f"This data was opened with scale={theirs.scale!r}, but the model's was not. Open it "
            "without scale; or, if the model was fitted to rows that were scaled beforehand in "
            "this way, pass its to_dask()."
        )
    if ours.scale and isinstance(data, da.Array) and data.name.startswith(SCALED_ROWS):
        raise ValueError(
            "These rows come from to_dask(), so they are scaled already, and the model would scale "
            "them again. Pass the result of open_data itself, or a slice of it."
        )


def open_codes(data: Any, n_atoms: int) -> Source:
    codes = as_table(data).source
    if codes.shape[1] != n_atoms:
        raise ValueError(f"The codes have {codes.shape[1]} columns, but the model has K={n_atoms}.")
    return codes


def open_weights_of(table: Table, sample_weight: Any) -> Source | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, int | float | np.number):
        return Constant(float(sample_weight), len(table))
    dims, layout = getattr(sample_weight, "dims", None), table.layout
    if dims and layout.dims and dims == layout.dims[: len(layout.sample_shape)]:
        # Weights are taken by position, so their coordinates must be the rows'.
        ours = Grid.along(dims, layout.sample_shape, layout.coordinates)
        theirs = Grid.along(dims, sample_weight.shape, lambda: sample_weight.coords)
        try:
            is_aligned = ours.order_in(theirs) is None
        except ValueError:
            is_aligned = False
        if not is_aligned:
            raise ValueError(
                f"sample_weight does not have the data's coordinates along {dims[0]}, in the same "
                "order. Align it first, as with sample_weight.reindex_like(X)."
            )
    source = open_array(sample_weight)
    if source.shape != (len(table),):
        raise ValueError(
            f"sample_weight must have one weight a row, shape {(len(table),)}, not {source.shape}."
        )
    return source


def is_empty(data: Any) -> bool:
    shape: Any = getattr(data, "shape", ())
    return bool(shape) and isinstance(shape[0], int) and shape[0] == 0


def batches(arrays: Iterator[Any], weights: Any, clock: Clock) -> Iterator[tuple[Any, Any]]:
    """Pair an iterator's items with their weights, and join groups of small arrays.

    The groups start small and double, so that a slow iterator soon has a model.
    """
    if weights is not None and not isinstance(weights, Iterator):
        raise ValueError("With an iterator of rows, sample_weight must be an iterator too.")
    group: list[tuple[Any, Any]] = []
    n_bytes, most = 0, min(tuning.FIRST_BATCH_BYTES, tuning.BATCH_BYTES)
    for rows in arrays:
        own: Any = None if weights is None else next(weights, StopIteration)
        if own is StopIteration:
            raise ValueError("The iterator of sample_weight ended before that of the rows.")
        if is_empty(rows):
            continue
        is_plain = (type(rows) is np.ndarray or issparse(rows)) and rows.ndim > 1
        is_plain = is_plain and (own is None or np.shape(own) == rows.shape[:1])
        if group and not (is_plain and _kind(rows, own) == _kind(*group[0])):
            yield _joined(group)
        if not is_plain:
            yield rows, own
            continue
        # Copied, as an iterator may fill one buffer again and again.
        rows = rows.tocsr(copy=True) if issparse(rows) else rows.copy()
        n_bytes = (n_bytes if group else 0) + entries(rows).nbytes + 200  # and the object itself
        group.append((rows, None if own is None else np.array(own)))
        if n_bytes >= most or clock.seconds_left < 0:
            yield _joined(group)
            most = min(2 * most, tuning.BATCH_BYTES)
    if group:
        yield _joined(group)


def _kind(rows: Any, weights: Any) -> tuple[Any, ...]:
    return issparse(rows), rows.shape[1:], weights is None


def _joined(group: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    rows, weights = zip(*group, strict=True)
    group.clear()
    return stack(rows), None if weights[0] is None else np.concatenate(weights)
