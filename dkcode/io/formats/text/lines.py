"""The separator of a text, and its lines one by one."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from clevercsv import Detector

from dkcode import tuning

#: Stands for the separator of a file of one column. No text has it.
NO_SEPARATOR = "\x1f"
_SEPARATORS = ",;\t| "
# A header may begin with "# of rooms", or name several counts as in "# rooms,# baths".
_COMMENT = re.compile(r'(?:#+ (?!of |.*[,;\t|]#))|"?sep=."?')
# By default Python refuses a cell of more than 128 kB, such as a document beside its numbers.
csv.field_size_limit(max(csv.field_size_limit(), tuning.CSV_LONGEST_ROW_BYTES))


class Line(NamedTuple):
    """A row of cells without their padding. Quotes may carry it on to a later line, `last`."""

    file: str  # as messages give it
    number: int
    last: int
    cells: list[str]
    text: str

    @property
    def is_comment(self) -> bool:
        return bool(_COMMENT.match(self.text))

    @property
    def n_filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def shown(self) -> str:
        return repr(self.text if len(self.text) <= 60 else f"{self.text[:57]}...")

    def error(self, fault: str) -> ValueError:
        return ValueError(f"Line {self.number} of {self.file}, {self.shown}, {fault}")


def find_separator(start: bytes, decimal: str | None, name: str) -> str:
    """`start` is the beginning of the text. A space stands for any run of spaces and tabs."""
    text = start.decode("utf-8-sig", "replace").replace("\0", "")
    if declared := re.match(r'"?sep=([\t -~])', text):  # as Excel reads it
        return declared[1]
    # Commas that mark decimals separate nothing, unless numbers are quoted or names lie between.
    has_bare_decimals = decimal == "," and not re.search(r'"[-+]?[\d.]+,\d+"|\w,[^\W\d]', text)
    sample = _table_without_prose(text)
    dialect = Detector().detect(sample, _SEPARATORS[1:] if has_bare_decimals else _SEPARATORS)
    if dialect is None:
        raise ValueError(
            f"{name} is not clear about what separates its columns. Name the separator on a "
            "first line of its own, such as sep=;"
        )
    return dialect.delimiter or NO_SEPARATOR


def _table_without_prose(text: str) -> str:
    """Titles, comments and sentences would count as evidence for spaces and commas."""
    text = re.sub(r'(?<![^\s,;|])"[^"]*+(?:""[^"]*+)*+("|\Z)', "x", text)
    text = re.sub(r"(?<=[^\W\d]) +(?=[^\W\d])|['\"\\]", "", text)
    text = re.sub(rf"([^\s,;|]{{{tuning.CSV_DETECTOR_WORD_LENGTH}}})[^\s,;|]+", r"\1", text)
    lines = [line.strip(" ") for line in text.splitlines() if not _COMMENT.match(line)]
    paragraphs = [list(run) for is_filled, run in groupby(lines, bool) if is_filled]
    return "\n".join(max(reversed(paragraphs), key=len, default=[])[: tuning.CSV_DETECTOR_LINES])


def tidied(text: bytes, separator: str) -> bytes:
    """Return valid UTF-8 with one kind of line end. Every line keeps its number."""
    if not text.isascii():
        text = text.decode(errors="replace").encode()
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if separator == " ":
        return b"\n".join(b" ".join(line.split()) for line in text.split(b"\n"))
    if b'"' in text:  # a quote counts only at the very start of a cell
        text = text.replace(f'{separator} "'.encode(), f'{separator}"'.encode())
    return text


def split_lines(text: bytes, separator: str, name: str, first_line: int = 1) -> Iterator[Line]:
    """Slow, so only for the top of a table and for messages. Empty lines are left out."""
    lines = io.StringIO(text.decode()).readlines()
    reader, done = csv.reader(lines, delimiter=separator), 0
    for cells in reader:
        if cells:
            numbers = first_line + done, first_line + reader.line_num - 1
            yield Line(name, *numbers, [cell.strip() for cell in cells], lines[done].strip())
        done = reader.line_num


def uneven(line: Line, width: int) -> ValueError:
    """The error for a line that has too many or too few cells."""
    advice = "Correct or remove that line."
    if width <= 2 and re.fullmatch(r"[-+]?[\d.]+(,\d+)?", line.text):
        advice += " If this is one column with decimal commas, pass decimal=',' (--decimal ,)."
    return line.error(f"has {len(line.cells)} cell(s), but the table's rows have {width}. {advice}")
