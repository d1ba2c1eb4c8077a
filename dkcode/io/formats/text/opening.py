"""Read a text file once from start to end, to check every line and count the rows."""

from collections.abc import Iterable
from contextlib import closing
from itertools import chain

import numpy as np

from dkcode.io.formats.columns import choose_columns
from dkcode.io.formats.layout import Opened, Reading, table_of
from dkcode.io.formats.text import doubts
from dkcode.io.formats.text.file import Piece, TextFile, identify, pieces, stored_chunks
from dkcode.io.formats.text.heading import Heading, find_heading
from dkcode.io.formats.text.lines import Line, find_separator, tidied
from dkcode.io.formats.text.parser import Parser
from dkcode.io.formats.text.source import Extent, ParsedCopy, TextSource


def open_text(place: str, reading: Reading) -> Opened:
    with closing(stored_chunks(place)) as stored:
        file = identify(place, start := next(stored))
        chunks = file.in_utf8(chain([start], stored))
        separator = find_separator(start := next(chunks, b""), reading.decimal, file.name)
        later = pieces(chain([start], chunks), separator, file.name)
        first = next(later)
        heading = find_heading(tidied(first.text, separator), separator, reading, file.name)
        has_unclear_commas = separator == "," and reading.decimal is None
        if has_unclear_commas and heading.rows:
            doubts.check_not_spaced(heading.rows)
        parser = _parser(heading, separator, reading, file.name)
        source = _read_through(file, parser, chain([first], later), _n_blank(heading, reading))
    if heading.names is None:
        _check_first_row(source, heading.rows, reading.header, has_unclear_commas)
    names = parser.names[: source.shape[1]] if heading.names else None
    used = Reading(columns=reading.columns, header=reading.header, decimal=reading.decimal)
    return table_of(source, names)._replace(reading=used)


def _parser(heading: Heading, separator: str, reading: Reading, name: str) -> Parser:
    width = len(heading.kinds)
    names = _distinct(heading.names or [""] * width)
    kinds = [kind if kind.startswith("text") else "number" for kind in heading.kinds]
    # pandas and R write the rows' labels first, under no name.
    has_labels = heading.names and not heading.names[0] and width > 1 and reading.columns is None
    first = 1 if has_labels else 0
    chosen = choose_columns(name, names[first:], kinds[first:], reading.columns)
    places = [first + place for place in chosen]
    return Parser(
        name=name,
        separator=separator,
        width=width,
        first_line=heading.first_line,
        places=places,
        names=[names[place] for place in places],
        booleans={place for place in places if heading.kinds[place] == "boolean"},
        decimal=reading.decimal,
    )


def _distinct(header: list[str]) -> list[str]:
    """Number the columns that have no name, and the repeats of a name."""
    n_digits = len(str(len(header) - 1))
    names: list[str] = []
    repeats: dict[str, int] = {}
    for place, cell in enumerate(header):
        name = cell or f"column{place:0{n_digits}}"
        while name in repeats:
            repeats[name] += 1
            name = f"{name}_{repeats[name]}"
        repeats[name] = 0
        names.append(name)
    return names


def _n_blank(heading: Heading, reading: Reading) -> int:
    """How many of the last columns may be no more than separators at the ends of the lines."""
    if reading.columns is not None:
        return 0
    names = heading.names or [""] * len(heading.kinds)
    is_used = [bool(n) or kind != "blank" for n, kind in zip(names, heading.kinds, strict=True)]
    return [*reversed(is_used), True].index(True)


def _read_through(
    file: TextFile, parser: Parser, text: Iterable[Piece], n_blank: int
) -> TextSource:
    copy, extents, n_read, n_rows = ParsedCopy(), [], 0, 0
    sums, is_used = np.zeros(len(parser.places)), np.zeros(len(parser.places), bool)
    is_used[: len(is_used) - n_blank] = True
    end = None
    for index, piece in enumerate(text):
        cells = parser.split(piece)
        parser = parser.with_decimal_of(cells)
        rows = parser.rows(cells)
        copy.write(index, rows)
        extents.append(Extent.of(piece, len(rows)))
        n_read += len(rows)
        sums += rows.sum(axis=0, where=(is_known := np.isfinite(rows)))
        is_used |= is_known.any(axis=0) | np.isinf(rows).any(axis=0)
        filled, n_empty = parser.last_filled(cells)
        if filled:
            n_rows, end = n_read - n_empty, (cells.first_line, filled, rows[: len(rows) - n_empty])
    if end:
        first_line, filled, rows = end
        number, last = first_line + filled.count(b"\n"), filled.rpartition(b"\n")[2].decode()
        doubts.check_no_totals(Line(file.name, number, number, [], last), rows, sums)
    width = int(np.flatnonzero(is_used).max(initial=-1)) + 1
    return TextSource(file, parser, extents, copy, (n_rows, width))


def _check_first_row(
    source: TextSource, rows: list[Line], header: bool | None, has_unclear_commas: bool
) -> None:
    """Refuse a table that was read without a header, if its first row may be something else."""
    is_numbering = doubts.is_numbering(rows[0])
    if has_unclear_commas and not is_numbering:
        doubts.check_not_one_column(rows)
    if header is None:
        values = source.read(0, len(rows))
        if is_numbering or doubts.is_like_a_header(rows[0], values[0], values[1:]):
            raise doubts.header_or_row(rows[0])
