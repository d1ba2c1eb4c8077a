"""A checksum of the last rows that a model saw, by which it knows a store that has grown."""

from hashlib import blake2b
from zlib import crc32

import numpy as np

from dkcode import tuning
from dkcode.datasets.table import Recipe, Table
from dkcode.io.sources import Source
from dkcode.matrices import Rows, dense
from dkcode.runtime import Calls, Run


def noted(recipe: Recipe, table: Table, n_seen: int, at_any_cost: bool) -> Recipe:
    """If the rows seen are those of the table, remember how they end."""
    rows = table.opened.source
    if n_seen != len(table) or not (at_any_cost or _is_quick_to_read(rows)):
        return forgotten(recipe)
    return forgotten(recipe)._replace(last_rows=_checksum_before(rows, n_seen))


def forgotten(recipe: Recipe) -> Recipe:
    return recipe._replace(last_row=None, last_rows=None)


def is_in_place(recipe: Recipe, table: Table, n_seen: int) -> bool | None:
    """Whether the last rows seen are in their place in the table; None if there is no telling."""
    rows = table.opened.source
    if recipe.last_rows is not None:
        return _checksum_before(rows, n_seen) == recipe.last_rows
    checksum = None if recipe.last_row is None else _checksum_of_last_row(rows, n_seen)
    return None if checksum is None else checksum == recipe.last_row


def _is_quick_to_read(rows: Source) -> bool:
    """Whether the last rows cost little. Those of the caller's own lazy array may cost anything."""
    if not (rows.lazy and rows.is_from_place):
        return rows.resident or not rows.lazy
    return (rows.shape[0] - rows.boundaries[-1]) * rows.row_bytes <= tuning.ENDING_READ_BYTES


def _checksum_before(rows: Source, stop: int) -> int | None:
    """Of the rows that end at `stop`; or None, if they are too much alike to tell data apart."""
    count = max(tuning.ENDING_VALUES // rows.shape[1], tuning.LEAST_ENDING_ROWS)
    count = min(count, tuning.MOST_ENDING_ROWS, stop)
    # Rounded, so that a copy in another type or in text is known too. Adding zero mends −0.
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(_read(rows, stop - count, stop), np.float32) + np.float32(0)
    values[np.isnan(values)] = np.inf
    n_changes = np.count_nonzero((values[1:] != values[:-1]).any(axis=1))
    if n_changes < max(min(tuning.LEAST_ENDING_CHANGES, count // 2), 1):
        return None
    return int.from_bytes(blake2b(values.data, digest_size=6).digest())


def _checksum_of_last_row(rows: Source, stop: int) -> int | None:
    """The same, as models of format 1 hold it."""
    values = np.nan_to_num(_read(rows, max(stop - 2, 0), stop).astype(np.float64))
    if not values[-1].any() or np.array_equal(values[0], values[-1]):
        return None
    return crc32(values[-1].tobytes())


def _read(rows: Source, start: int, stop: int) -> Rows:
    (node,), graph = rows.reads([start, stop])
    if rows.resident:
        return dense(node())
    with Run("last rows", is_silent=True) as run:
        return run.executor.limited(1).fetch(Calls(dense, [[node]], graph), run.monitor())[0]
