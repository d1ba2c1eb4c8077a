"""Find the table at the top of a text: where its rows begin, and its columns' names and kinds."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dkcode import tuning
from dkcode.io.formats.layout import Reading
from dkcode.io.formats.text.doubts import header_or_row
from dkcode.io.formats.text.lines import Line, split_lines, uneven
from dkcode.io.formats.text.numbers import MISSING, is_boolean, is_number

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")


class Heading(NamedTuple):
    #: The number of the line at which the rows begin.
    first_line: int
    #: The first rows, without the empty ones.
    rows: list[Line]
    #: One for each column, and blank where the header has none. None if there is no header.
    names: list[str] | None
    #: "number", "boolean", "blank", or a description of the text.
    kinds: list[str]


def find_heading(text: bytes, separator: str, reading: Reading, name: str) -> Heading:
    top = _Top(_first_lines(split_lines(text, separator, name)), separator, name)
    start, names = top.first_row(), None
    above = [line for line in top.lines[:start] if not line.is_comment]
    rows = top.lines[start:]
    if above and (names := top.names_in(above[-1])):
        if reading.header is False:
            raise above[-1].error(
                "is not a row of numbers. If it names the columns, pass header=True (--header)."
            )
        top.check_above_header(above[:-1], above[-1])
        if reading.header is None and not any(map(_is_name, names)):
            raise header_or_row(above[-1])
    elif start and reading.header is not False and (names := top.comment_names(start - 1)):
        top.check_above_rows(above, rows[0])
    elif reading.header or (reading.header is None and _is_asked_for(rows[0], reading)):
        top.check_above_header(above, rows[0])
        names, rows, start = rows[0].cells, rows[1:], start + 1
    else:
        top.check_above_rows(above, rows[0])
        if reading.header is None and not top.is_plain_row(rows[0]):
            raise header_or_row(rows[0])
    first_line = top.lines[start - 1].last + 1 if names else rows[0].number
    return Heading(first_line, rows, names, _kinds(rows, top.width))


class _Top:
    """The first lines that are not empty. Most of those with a value in them are rows."""

    def __init__(self, lines: list[Line], separator: str, name: str) -> None:
        self.lines, self._separator = lines, separator
        plain = [line for line in lines if not line.is_comment]
        rows = [line for line in plain if any(map(_is_value, line.cells))] or plain[1:]
        if not rows:
            raise ValueError(f"{name} is not a table of numbers: it has no rows.")
        in_rows, in_all = (Counter(len(line.cells) for line in some) for some in (rows, plain))
        self.width = max(in_rows, key=lambda width: (in_rows[width], in_all[width], width))
        self._rows = [line for line in rows if len(line.cells) == self.width]
        self._kinds = _kinds(self._rows, self.width)

    def first_row(self) -> int:
        """Go up from the first plain row, so that a faulty row is never taken for a title."""
        start = self.lines.index(next(filter(self.is_plain_row, self._rows), self._rows[0]))
        for index in reversed(range(start)):
            line = self.lines[index]
            if line.is_comment:
                continue
            if len(line.cells) != self.width or self.names_in(line) or self._is_title(index):
                break
            start = index
        return start

    def is_plain_row(self, line: Line) -> bool:
        n_values, n_others = self._count(line.cells)
        return n_values > 0 and not n_others

    def names_in(self, line: Line) -> list[str] | None:
        """A header has text, and no value, above the columns of values."""
        cells = self._aligned(line)
        if cells is None or (self.width > 1 and not any(cells[1:])):
            return None
        n_values, n_others = self._count(cells)
        is_all_text = all(kind.startswith("text") for kind in self._kinds)
        return cells if is_all_text or (n_others and not n_values) else None

    def comment_names(self, index: int) -> list[str] | None:
        """NumPy's savetxt writes its header as a comment."""
        if not re.fullmatch(r"#[^:=]+", self.lines[index].text):  # not "# Source: a survey"
            return None
        text = self.lines[index].text.lstrip("# ").encode()
        for separator in (self._separator, ",", " "):
            for line in split_lines(text, separator, self.lines[index].file):
                if len(line.cells) == self.width:
                    return line.cells
        return None

    def check_above_header(self, above: list[Line], header: Line) -> None:
        for line in above:
            if line.n_filled > 1 and all(is_number(cell) for cell in line.cells if cell):
                raise self._two_headers(line, header)
        if above and _is_just_above(line := above[-1], header):
            is_full = len(line.cells) == len(header.cells) and line.n_filled >= header.n_filled
            if is_full and not (self._separator == " " and any(map(is_number, line.cells))):
                raise self._two_headers(line, header)

    def check_above_rows(self, above: list[Line], row: Line) -> None:
        """With no header to end it, a title must look like neither a row nor a header."""
        for line in above:
            if self.is_plain_row(line):
                raise uneven(line, self.width)
        # One column, whose thousands are set apart by what was taken for the separator.
        is_cut = self.width > 1 and all(is_number(line.text, ".") for line in self._rows)
        if above and is_cut and _is_just_above(above[-1], row):
            raise row.error(
                "may be one number or several. If one, put a first line sep=; above the header. "
                "If several, name each column."
            )
        if above and self._separator != " ":  # between spaces, any title has several cells
            line = above[-1]
            if (_is_just_above(line, row) and line.n_filled > 1) or any(map(self.names_in, above)):
                raise uneven(line, self.width)

    def _two_headers(self, line: Line, header: Line) -> ValueError:
        return header.error(
            f"is not a row of numbers, but line {line.number}, {line.shown}, is already part of "
            "the table. Keep one header, and remove or correct the other line."
        )

    def _aligned(self, line: Line) -> list[str] | None:
        """Return a cell for each column, if the line can be matched with them."""
        cells, n_short = line.cells, self.width - len(line.cells)
        if n_short < 0 and self.width == 1 and self._separator == " " and _is_word(cells[0]):
            return [line.text]  # one name of several words
        if n_short <= 0:
            return None if any(cells[self.width :]) else cells[: self.width]
        if set(self._kinds[-n_short:]) == {"blank"}:  # the rows end in separators
            return cells + [""] * n_short
        return ["", *cells] if n_short == 1 and self._has_row_names() else None

    def _has_row_names(self) -> bool:
        """R's write.table begins each row with a name or a count, and has no header for it."""
        counts = [str(count + 1) for count in range(len(self._rows))]
        is_counted = self.width > 2 and [line.cells[0] for line in self._rows] == counts
        is_quoted = all(line.text[0] == '"' != line.text[-1] for line in self._rows)
        return is_counted or is_quoted or self._kinds[0].startswith("text")

    def _is_title(self, index: int) -> bool:
        """A spreadsheet pads a title with separators."""
        line = self.lines[index]
        if any(line.cells[1:]) or not _is_word(line.cells[0]):
            return False
        return self._kinds[0] == "number" or not _is_just_above(line, self.lines[index + 1])

    def _count(self, cells: Sequence[str]) -> tuple[int, int]:
        """In the columns of values: how many cells hold a value, and how many something else."""
        fits = [
            is_number(cell) or (kind == "boolean" and is_boolean(cell))
            for cell, kind in zip(cells, self._kinds, strict=False)
            if cell not in MISSING and not kind.startswith("text")
        ]
        return fits.count(True), fits.count(False)


def _first_lines(every: Iterable[Line]) -> list[Line]:
    lines, n_cells = [], 0
    for line in every:
        if line.n_filled:
            lines.append(line)
            n_cells += len(line.cells)
        enough = max(tuning.CSV_EXAMINED_CELLS, tuning.CSV_LEAST_EXAMINED_ROWS * len(line.cells))
        if n_cells > enough or len(lines) == tuning.CSV_EXAMINED_LINES:
            break
    return lines


def _kinds(rows: Iterable[Line], width: int) -> list[str]:
    even = [line.cells for line in rows if len(line.cells) == width]
    return [_kind([cells[place] for cells in even]) for place in range(width)]


def _kind(cells: list[str]) -> str:
    """A few words among numbers are faults, which the parser reports with their lines."""
    if not any(cells):
        return "blank"
    filled = [cell for cell in cells if cell not in MISSING]
    others = [cell for cell in filled if not is_number(cell)]
    if 2 * len(others) <= len(filled):
        return "number"
    words = [cell for cell in others if not is_boolean(cell)]
    # One word may be the header.
    if len(words) < len(others) and words in ([], filled[:1]):
        return "boolean"
    return f"text, such as {words[-1][:30]!r}"


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_boolean(cell)


def _is_word(cell: str) -> bool:
    is_special = cell in MISSING or is_number(cell) or _SPREADSHEET_ERROR.fullmatch(cell)
    return not is_special and any(map(str.isalpha, cell))


def _is_name(cell: str) -> bool:
    """Dates, 25% and 10-19 name columns too. A dash or a question mark may be a missing value."""
    is_special = is_number(cell) or _SPREADSHEET_ERROR.fullmatch(cell)
    return _is_word(cell) or (not is_special and any(map(str.isdigit, cell)))


def _is_asked_for(line: Line, reading: Reading) -> bool:
    """Whether `columns` names cells of this line."""
    return bool(reading.columns) and {*map(str, reading.columns or ())} <= {*line.cells}


def _is_just_above(upper: Line, lower: Line) -> bool:
    return upper.last + 1 == lower.number
