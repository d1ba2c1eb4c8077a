"""Turn what users pass into sources, checking shapes but reading no lazy data."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from dkcode.data.sources import Source, in_memory, open_lazy, unmasked


def open_array(data: Any) -> Source:
    """Open an array of any shape. Its values are checked later, as they are read."""
    if isinstance(data, Source):
        return data
    if source := open_lazy(data):
        return source
    if isinstance(data, np.ma.MaskedArray):
        data = unmasked(data)
    if issparse(data):
        return in_memory(data if data.ndim == 2 else data.toarray())
    return in_memory(
        check_array(
            data,
            accept_sparse=True,  # as a data frame may be
            ensure_all_finite=False,
            ensure_2d=False,
            allow_nd=True,
            ensure_min_samples=0,
            ensure_min_features=0,
        )
    )


def open_rows(data: Any) -> Source:
    source = open_array(data)
    if len(source.shape) != 2:
        raise ValueError(
            f"Expected a 2D array of rows, but the data has shape {source.shape}. "
            "Reshape your data to (rows, columns)."
        )
    if 0 in source.shape:
        what, unit = ("no rows", "sample") if source.shape[0] == 0 else ("no columns", "feature")
        raise ValueError(
            f"The data has {what}: 0 {unit}(s) (shape={source.shape}) "
            "while a minimum of 1 is required."
        )
    return source


def open_codes(data: Any, n_atoms: int) -> Source:
    codes = open_rows(data)
    if codes.shape[1] != n_atoms:
        raise ValueError(f"The codes have {codes.shape[1]} columns, but the model has K={n_atoms}.")
    return codes


def match_columns(estimator: BaseEstimator, data: Any, source: Source, reset: bool) -> None:
    """Record the width and column names of the data, or compare them with those recorded."""
    described = data if hasattr(data, "columns") else source.array
    validate_data(estimator, described, reset=reset, skip_check_array=True)


def open_weights(sample_weight: Any, n_rows: int) -> Source | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, int | float | np.number):
        sample_weight = np.broadcast_to(sample_weight, n_rows)
    source = open_array(sample_weight)
    if source.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must have one weight a row, shape {(n_rows,)}, not {source.shape}."
        )
    return source
