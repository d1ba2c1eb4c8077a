"""Numbers as people write them, with either decimal mark and with thousands set apart."""

import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None")
_TRUE, _FALSE = ("true", "t", "yes"), ("false", "f", "no")
_OTHER_MARK = {".": ",", ",": "."}
# Apostrophes, and spaces of every width.
_GROUPING = "'\u2019 \u00a0\u2009\u202f"


def _pattern(decimal: str) -> str:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[decimal]}{_GROUPING}][0-9]{{3}})+"
    digits = rf"(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return rf"^[-+−]?(?:(?:{digits})(?:[eE][-+−]?[0-9]+)?|(?i:inf|infinity|nan))$"


_NUMBER = {decimal: re.compile(_pattern(decimal)) for decimal in _OTHER_MARK}


def is_number(cell: str, decimals: str = ".,") -> bool:
    return any(_NUMBER[decimal].match(cell) for decimal in decimals)


def is_boolean(cell: str) -> bool:
    return cell.lower() in _TRUE + _FALSE


def booleans_as_digits(cells: pa.Array) -> pa.Array:
    words = pc.ascii_lower(pc.ascii_trim_whitespace(cells))
    for digit, spellings in (("1", _TRUE), ("0", _FALSE)):
        cells = pc.if_else(pc.is_in(words, pa.array(spellings)), digit, cells)
    return cells


def marks_in(cells: pa.Array) -> str:
    """Which of the point and the comma occur."""
    text = bytes(cells.buffers()[2] or b"")
    return "".join(mark for mark in ".," if mark.encode() in text)


def readable_with(cells: pa.Array, decimal: str) -> pa.Array:
    return pc.match_substring_regex(pc.utf8_trim_whitespace(cells), _NUMBER[decimal].pattern)


def to_numbers(cells: pa.Array, decimal: str) -> tuple[pa.Array, pa.Array | None]:
    """Return the values, and which cells are neither numbers nor missing, if any."""
    if _OTHER_MARK[decimal] not in marks_in(cells):
        with suppress(pa.ArrowInvalid):  # plain numbers are five times as quick
            return _cast(pc.ascii_trim_whitespace(cells), decimal), None
    cells = pc.utf8_trim_whitespace(cells)
    is_read = readable_with(cells, decimal).fill_null(True)
    is_odd = pc.invert(pc.or_(is_read, pc.is_in(cells, pa.array(MISSING))))
    cells = pc.if_else(is_read, cells, None)
    cells = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[decimal]}{_GROUPING}]", "")
    values = _cast(pc.replace_substring(cells, "−", "-"), decimal)
    return values, is_odd if is_odd.true_count else None


def _cast(cells: pa.Array, decimal: str) -> pa.Array:
    return (cells if decimal == "." else pc.replace_substring(cells, ",", ".")).cast(pa.float64())
