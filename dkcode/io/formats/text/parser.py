"""Turn a piece of a table's text into rows of numbers, or say which line is at fault."""

import re
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dkcode.io.formats.text import numbers
from dkcode.io.formats.text.file import Piece
from dkcode.io.formats.text.lines import Line, split_lines, tidied, uneven

_MARKS = {".": "point", ",": "comma"}


class Cells(NamedTuple):
    """The cells of a piece, one column after another, and the lines that they come from."""

    strings: pa.Array
    text: bytes
    first_line: int


@dataclass(frozen=True)
class Parser:
    """What is known of a table, with which any process gets the same rows from a piece."""

    name: str
    separator: str
    width: int
    #: The number of the line at which the rows begin.
    first_line: int
    #: The places and names of the columns to read, and the places that hold true and false.
    places: list[int]
    names: list[str]
    booleans: set[int]
    #: None until a number with a point or a comma has been seen.
    decimal: str | None

    def split(self, piece: Piece) -> Cells:
        n_above = max(self.first_line - piece.first_line, 0)
        text = b"".join(tidied(piece.text, self.separator).split(b"\n", n_above)[n_above:])
        text, first_line = self._without_blanks(text), piece.first_line + n_above
        keys, wanted = list(map(str, range(self.width))), list(map(str, self.places))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text + b"\n"),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(text) + 1, column_names=keys
                ),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=b'"' in text),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                    null_values=numbers.MISSING,
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            for line in split_lines(text, self.separator, self.name, first_line):
                if len(line.cells) != self.width:
                    raise uneven(line, self.width) from None
            raise
        chunks = [
            numbers.booleans_as_digits(chunk) if place in self.booleans else chunk
            for place, column in zip(self.places, table.columns, strict=True)
            for chunk in column.chunks
        ]
        return Cells(pa.concat_arrays(chunks or [pa.array([], pa.string())]), text, first_line)

    def with_decimal_of(self, cells: Cells) -> Self:
        """Settle the decimal mark, if these are the first cells to show one."""
        if self.decimal or not (marks := numbers.marks_in(cells.strings)):
            return self
        if marks == "." and self.separator in ", ":  # where decimal commas are not the custom
            return replace(self, decimal=".")
        by_point, by_comma = (numbers.readable_with(cells.strings, mark) for mark in ".,")
        for_point = pc.and_not(by_point, by_comma).true_count
        for_comma = pc.and_not(by_comma, by_point).true_count
        if for_point or for_comma:
            return replace(self, decimal="." if for_point >= for_comma else ",")
        is_unclear = pc.and_(by_point, pc.match_substring_regex(cells.strings, "[.,]"))
        if not is_unclear.true_count:
            return self
        n_filled = len(cells.strings) - cells.strings.null_count
        # As the format %.3f writes. Semicolons suggest a country where points mark thousands.
        if marks == "." and self.separator != ";" and is_unclear.true_count == n_filled:
            return replace(self, decimal=".")
        line, column = self._first(cells, is_unclear)
        cell = line.cells[self.places[column]]
        mark, other = ".," if "." in cell else ",."
        raise ValueError(
            f"Line {line.number} of {self.name} has {cell!r}, whose {_MARKS[mark]} may mark "
            f"decimals or thousands. Pass decimal={mark!r} (--decimal {mark}) for decimals, or "
            f"decimal={other!r} (--decimal {other}) for thousands."
        )

    def rows(self, cells: Cells) -> np.ndarray:
        values, is_odd = numbers.to_numbers(cells.strings, self.decimal or ".")
        if is_odd is not None:
            raise self._not_a_number(*self._first(cells, is_odd))
        return values.to_numpy(zero_copy_only=False).reshape(len(self.places), -1).T

    def last_filled(self, cells: Cells) -> tuple[bytes, int]:
        """Return the text up to its last filled cell, and how many empty rows follow."""
        text = cells.text.rstrip(f" \t\n{self.separator}".encode())
        rest = cells.text[len(text) :].split(b"\n")
        return text, sum(map(bool, rest[1:] if text else rest))

    def _without_blanks(self, text: bytes) -> bytes:
        """Empty the lines of spaces and separators, unless they are rows of missing values."""
        mark = self.separator.encode()

        def kept(found: re.Match[bytes]) -> bytes:
            return found[0] if 0 < found[0].count(mark) == self.width - 1 else b"\n"

        return re.sub(rb"\n[ \t%s]+(?=\n|\Z)" % re.escape(mark), kept, b"\n" + text)[1:]

    def _first(self, cells: Cells, is_marked: pa.Array) -> tuple[Line, int]:
        """Return the line and the column of the first marked cell."""
        marks = is_marked.fill_null(False).to_numpy(zero_copy_only=False)
        row, column = np.argwhere(marks.reshape(len(self.places), -1).T)[0]
        lines = split_lines(cells.text, self.separator, self.name, cells.first_line)
        return next(islice(lines, row, None)), column

    def _not_a_number(self, line: Line, column: int) -> ValueError:
        cell = line.cells[self.places[column]]
        where = f"Line {line.number} of {self.name} has {cell[:40]!r} in {self.names[column]}"
        if self.decimal and numbers.is_number(cell):
            return ValueError(
                f"{where}, but the file is read with a decimal {_MARKS[self.decimal]}. "
                "Write every number with the same mark, and pass no other as decimal= (--decimal)."
            )
        return ValueError(
            f"{where}, which is not a number. Correct it, or leave the cell empty if the value is "
            "missing, or choose other columns with columns= (--columns)."
        )
