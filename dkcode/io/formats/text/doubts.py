"""Tables that can be read in two ways. Each is an error that says how to choose."""

import re

import numpy as np

from dkcode import tuning
from dkcode.io.formats.text.lines import Line
from dkcode.io.formats.text.numbers import is_number

_TOTAL = re.compile(r"\b(totals?|sum|summe|gesamt)\b", re.IGNORECASE)


def header_or_row(line: Line) -> ValueError:
    return line.error(
        "may be a header or a row. Say which, with header=True or False (--header, --no-header)."
    )


def is_numbering(line: Line) -> bool:
    """pandas names columns 0, 1, 2 and so on, after a blank for its index."""
    cells = line.cells if line.cells[0] else line.cells[1:]
    return len(line.cells) > 1 and cells == [str(place) for place in range(len(cells))]


def is_like_a_header(line: Line, first: np.ndarray, others: np.ndarray) -> bool:
    """Whether a row stands out from the others, as wavelengths, years or serial numbers would."""
    is_known = np.isfinite(first) & np.isfinite(others).any(axis=0)
    first, others = first[is_known], others[:, is_known]
    others = np.where(np.isfinite(others), others, np.nan)
    if len(first) < 2 or len(np.unique(first)) < len(first):
        return False
    middle, spread = np.nanmedian(others, 0), np.nanmax(others, 0) - np.nanmin(others, 0)
    spread = np.where(spread > 0, spread, np.maximum(abs(middle), 1))
    if np.mean(abs(first - middle) > tuning.CSV_OUTLIER_RANGES * spread) > 0.5:
        return True
    steps, other_steps = np.diff(first), np.diff(others)
    if len(first) < 3 or not _is_monotonic(steps):
        return False
    is_long = len(first) >= tuning.CSV_LEAST_SCALE_LENGTH
    is_scale = _is_linear(steps) and (is_long or abs(first).min() >= tuning.CSV_LEAST_SCALE_VALUE)
    # A row that starts a simulation may be whole too, but is written as the others are: 1.0.
    is_written_whole = not (first % 1).any() and "." not in line.text
    return bool(
        (is_written_whole and np.mean(others % 1 > 0) > 0.5)
        or (len(first) >= tuning.CSV_LONG_RUN and _is_monotonic(other_steps).mean() < 0.5)
        or (is_scale and _is_linear(other_steps).mean() < 0.5)
    )


def check_not_one_column(rows: list[Line]) -> None:
    """101,5 is two whole numbers, or one with a decimal comma."""
    is_each_a_number = all(len(line.cells) == 2 and is_number(line.text, ",") for line in rows)
    if is_each_a_number and _may_be_decimals([line.cells[1] for line in rows]):
        raise rows[0].error(
            "may be two numbers or one with a decimal comma, and so may the others. Pass "
            "decimal='.' (--decimal .) for two columns, or decimal=',' (--decimal ,) for one."
        )


def check_not_spaced(rows: list[Line]) -> None:
    """Cut at its commas, 1,5 2,5 would have text in the middle and fragments at the ends."""
    words = [line.text.split() for line in rows]
    if all(len(some) > 1 and all(map(_is_bare_number, some)) for some in words):
        raise rows[0].error(
            "seems to have decimal commas, and spaces between the numbers. "
            "If so, pass decimal=',' (--decimal ,)."
        )


def check_no_totals(line: Line, last_rows: np.ndarray, sums: np.ndarray) -> None:
    """`line` is the last row, and `sums` are those of all rows, with it."""
    is_known = np.isfinite(last_rows[-1])
    last, others, sums = last_rows[-1, is_known], last_rows[:-1, is_known], sums[is_known]
    if _TOTAL.search(line.text):  # a spreadsheet rounds what it shows
        is_total = last.any() and np.allclose(sums - last, last, rtol=0.01)
    else:
        limit = tuning.CSV_LEAST_TOTAL_RATIO * abs(others).max(axis=0, initial=0)
        is_large = len(others) >= tuning.CSV_LONG_RUN and (abs(last) > limit).any()
        is_total = is_large and np.allclose(sums - last, last, rtol=1e-6, atol=0)
    if is_total:
        raise line.error("holds the totals of the rows above it. Remove that line.")


def _may_be_decimals(cells: list[str]) -> bool:
    """Whether these may be what follows decimal commas, in place of a column of whole numbers."""
    long = [cell for cell in cells if len(cell) > 1]
    if not all(map(str.isdigit, cells)) or any(cell[0] == "0" for cell in long):
        return True
    # Programs write a fixed number of decimals, or else leave out the last zeros.
    if len(set(map(len, cells))) > 1 and any(cell[-1] == "0" for cell in long):
        return False
    # Prices may all end in ,50 or ,99. Varied decimals would have a leading zero among them.
    return len(long) < tuning.CSV_MANY_DECIMALS or len(set(long)) < tuning.CSV_VARIED_DECIMALS


def _is_bare_number(word: str) -> bool:
    """Whether it is a number, and no separator clings to it as in 1, 2, 3."""
    return is_number(word, ",") and word.strip(",") == word


def _is_monotonic(steps: np.ndarray) -> np.ndarray:
    return np.asarray((steps > 0).all(axis=-1) | (steps < 0).all(axis=-1))


def _is_linear(steps: np.ndarray) -> np.ndarray:
    return np.asarray(np.isclose(steps, steps[..., :1], atol=0).all(axis=-1))
