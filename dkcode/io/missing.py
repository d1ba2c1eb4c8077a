"""Rows with missing values, where the user has asked to leave them out."""

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode.matrices import Rows, for_entries, with_entries


def incomplete(rows: Rows) -> np.ndarray:
    if issparse(rows):
        return with_entries(rows, np.isnan(rows.data)).sum(axis=1) > 0
    return np.isnan(rows).any(axis=1)


def blanked(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Return the rows with zeros in place of the incomplete ones, and which those were."""
    gaps = incomplete(rows)
    if not gaps.any():
        return rows, gaps
    if issparse(rows):
        return with_entries(rows, np.where(for_entries(rows, gaps), 0, rows.data)), gaps
    return np.where(gaps[:, None], 0, rows), gaps


def spread_gaps(result: Rows, gaps: np.ndarray) -> Rows:
    """Mark those rows of a result: with −1 among labels, and otherwise with NaN."""
    if not gaps.any():
        return result
    if issparse(result):  # one NaN a row keeps it sparse
        places = np.flatnonzero(gaps)
        marks = np.full(len(places), np.nan, result.dtype), (places, 0 * places)
        return result + csr_array(marks, shape=result.shape)
    result = result.copy()
    result[gaps] = -1 if result.dtype.kind == "i" else np.nan
    return result
