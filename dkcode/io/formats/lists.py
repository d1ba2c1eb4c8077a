"""Columns in which each cell is a list: one row of the matrix."""

import numpy as np

from dkcode.io.sources.stored import BadRows

#: The length given for a list that is missing.
NO_LIST = -1


def rows_of_lists(
    values: np.ndarray, lengths: np.ndarray, width: int, name: str, first_row: int | None
) -> np.ndarray:
    """`values` are those of all the lists, end to end. A missing list becomes a row of NaN."""
    is_there = lengths != NO_LIST
    if len(odd := np.flatnonzero(is_there & (lengths != width))):
        row = "a row" if first_row is None else f"row {first_row + odd[0]}"
        raise BadRows(
            f"The lists in {name} are ragged: {row} has {lengths[odd[0]]} values, "
            f"and the first has {width}."
        )
    if is_there.all():
        return values.reshape(len(lengths), width)
    rows = np.full((len(lengths), width), np.nan, values.dtype)
    rows[is_there] = values.reshape(is_there.sum(), width)
    return rows
