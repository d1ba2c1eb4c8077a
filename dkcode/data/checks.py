"""Checks on values, made inside the task that first reads them."""

import numpy as np

# Squares, and sums of them, must stay finite.
_LARGEST = {np.dtype(np.float32): 1e18, np.dtype(np.float64): 1e140}


def check_rows(rows: np.ndarray, start: int) -> None:
    largest, flat = _LARGEST[rows.dtype], rows.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        if flat @ flat < largest**2:  # the fastest way to look at every value
            return
    allowed = (rows >= -largest) & (rows <= largest)
    if allowed.all():
        return
    row, column = np.unravel_index(allowed.argmin(), rows.shape)
    value, place = rows[row, column], f"row {start + row}, column {column}"
    if np.isfinite(value):
        raise ValueError(
            f"The data holds {value:g} at {place}, which is too large to square in {rows.dtype}. "
            "If it marks a missing value, drop or fill it; otherwise rescale the data."
        )
    name = "NaN" if np.isnan(value) else "infinity"
    raise ValueError(f"The data holds {name} at {place}. Drop or fill such values first.")


def check_weights(weights: np.ndarray, start: int) -> None:
    allowed = np.isfinite(weights) & (weights >= 0)
    if not allowed.all():
        row = allowed.argmin()
        raise ValueError(
            f"sample_weight is {weights[row]:g} at row {start + row}. "
            "Weights must be finite and not negative."
        )
