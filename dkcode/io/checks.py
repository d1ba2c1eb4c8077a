"""Bad and missing values, dealt with inside the task that reads them."""

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode.matrices import Block, Rows, entries, for_entries, place_of_entry, with_entries

# The largest values allowed: their squares, and sums of those, must stay finite.
_LARGEST = {np.dtype(np.float32): 1e18, np.dtype(np.float64): 1e140}


class NothingToFit(ValueError):
    """No row counts. In a stream, such a batch is passed over."""


def check_rows(rows: Rows, start: int) -> None:
    if issparse(rows):
        rows.check_format()  # compiled loops trust the column numbers
    largest, flat = _LARGEST[rows.dtype], entries(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        if np.dot(flat, flat) < largest**2:  # the fastest look at every value; @ holds the GIL
            return
    allowed = (flat >= -largest) & (flat <= largest)
    if allowed.all():
        return
    value, place = _first_refused(rows, allowed, start)
    if np.isfinite(value):
        raise ValueError(
            f"The data holds {value:g} at {place}, which is too large to square in {rows.dtype}. "
            "If it marks a missing value, drop or fill it; otherwise rescale the data."
        )
    if np.isinf(value):
        raise ValueError(f"The data holds infinity at {place}. Drop or fill such values first.")
    count = np.count_nonzero(np.isnan(flat))
    raise ValueError(
        f"The data holds a missing value or NaN at {place}, and {count:,} in all in rows {start} "
        f"to {start + rows.shape[0] - 1}. Fill them, or leave them out with dkcode.open_data(..., "
        'drop_missing="columns") or "rows" (--drop-missing).'
    )


def refuse_negative(taker: str, remedy: str, block: Block) -> Block:
    if entries(rows := block.rows).min(initial=0) < 0:
        value, place = _first_refused(rows, entries(rows) >= 0, block.start)
        words = f"Negative values in data passed to {taker}: {value:g} at {place}."
        raise ValueError(f"{words} {remedy}")
    return block


def _first_refused(rows: Rows, allowed: np.ndarray, start: int) -> tuple[float, str]:
    """Return the first of the stored entries that is not `allowed`, and its place in words."""
    index = int(allowed.argmin())
    row, column = place_of_entry(rows, index)
    return entries(rows)[index], f"row {start + row}, column {column}"


def check_weights(weights: np.ndarray, start: int) -> None:
    allowed = np.isfinite(weights) & (weights >= 0)
    if not allowed.all():
        row = allowed.argmin()
        raise ValueError(
            f"sample_weight is {weights[row]:g} at row {start + row}. "
            "Weights must be finite and not negative."
        )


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
