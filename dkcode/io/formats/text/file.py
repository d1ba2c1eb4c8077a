"""A text file at a path or a URL, as UTF-8, in pieces that end where a row ends."""

import codecs
import gzip
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import chardet

from dkcode import places, tuning

# A few accents among numbers are too little to tell more code pages apart.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# What begins as ASCII may go on as UTF-8. `pieces` skips a byte order mark.
_READ_AS_UTF8 = ("ascii", "utf-8", "utf-8-sig")


class Piece(NamedTuple):
    """Whole rows. `offset` counts bytes of UTF-8, and lines count from 1."""

    text: bytes
    offset: int
    first_line: int


class TextFile(NamedTuple):
    place: str
    encoding: str

    @property
    def name(self) -> str:
        return places.shown(self.place)

    @property
    def has_ranges(self) -> bool:
        """Whether a piece can be read alone, at its offset."""
        is_serial = _is_zipped(self.place) or places.is_web(self.place)
        return self.encoding == "utf-8" and not is_serial

    def in_utf8(self, stored: Iterable[bytes]) -> Iterator[bytes]:
        if self.encoding == "utf-8":
            return iter(stored)
        return (text.encode() for text in codecs.iterdecode(stored, self.encoding, "replace"))


def stored_chunks(place: str) -> Generator[bytes]:
    """Read it from start to end, and unzip it. Every chunk but the last is full."""
    system, path = places.file_system(place)
    with ExitStack() as stack:
        # A web server need give neither a length nor ranges.
        streaming = {"block_size": 0} if places.is_web(place) else {}
        file = stack.enter_context(system.open(path, **streaming))
        if _is_zipped(place):
            file = stack.enter_context(gzip.open(file))
        chunk = b""
        while more := file.read(tuning.CSV_CHUNK_BYTES - len(chunk)):
            if len(chunk := chunk + more) == tuning.CSV_CHUNK_BYTES:
                yield chunk
                chunk = b""
        yield chunk


def identify(place: str, start: bytes) -> TextFile:
    """Find the encoding from the first chunk."""
    found = chardet.detect(start, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        known = "UTF-8, UTF-16 or Windows-1252"
        raise ValueError(f"{places.shown(place)} is not text in {known}. Save it as CSV in UTF-8.")
    return TextFile(place, "utf-8" if found.lower() in _READ_AS_UTF8 else found)


def pieces(chunks: Iterator[bytes], separator: str, name: str) -> Iterator[Piece]:
    whole_rows = _whole_rows(separator)
    waiting = bytearray(next(chunks, b""))
    offset = len(codecs.BOM_UTF8) if waiting.startswith(codecs.BOM_UTF8) else 0
    del waiting[:offset]
    line, wanted = 1, tuning.CSV_PIECE_BYTES
    for chunk in chunks:
        waiting += chunk
        if len(waiting) < wanted:
            continue
        text = bytes(waiting[: _end_of_rows(waiting, whole_rows)])
        n_lines, is_full = _count_lines(text), len(waiting) >= tuning.CSV_LONGEST_ROW_BYTES
        if is_full and not text:
            raise _endless_row(name, line, waiting)
        if n_lines >= tuning.CSV_LEAST_PIECE_LINES or is_full:
            yield Piece(text, offset, line)
            del waiting[: len(text)]
            offset, line, wanted = offset + len(text), line + n_lines, tuning.CSV_PIECE_BYTES
        else:
            wanted *= 2
    text = bytes(waiting)
    if (end := _end_of_rows(text + b"\n", whole_rows)) < len(text):
        raise _endless_row(name, line + _count_lines(text[:end]), text[end:])
    yield Piece(text, offset, line)


def _whole_rows(separator: str) -> re.Pattern[bytes]:
    """A quote that begins a cell may hold line ends. Any other quote is a plain character."""
    mark = r" \t" if separator == " " else re.escape(separator)
    begins_cell = rf"(?:(?<![^{mark}\r\n])|(?<=[{mark}] ))"
    # Were text allowed after a quote of several lines, two stray quotes would swallow rows.
    quoted = rf'"[^"]*+(?:""[^"]*+)*+"(?= *+[{mark}\r\n])|"[^"\r\n]*+(?:""[^"\r\n]*+)*+"'
    quote = rf'{begins_cell}(?:{quoted})|(?!{begins_cell})"'
    row = rf'[^"\r\n]*+(?:(?:{quote})[^"\r\n]*+)*+(?:\r\n|\n|\r(?!\Z))'
    return re.compile(f"(?:{row})*+".encode())


def _end_of_rows(text: bytes | bytearray, whole_rows: re.Pattern[bytes]) -> int:
    if b'"' in text and (found := whole_rows.match(text)):
        return found.end()
    return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1  # a last \r may be half of \r\n


def _count_lines(text: bytes) -> int:
    lone_returns = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    return text.count(b"\n") + lone_returns


def _endless_row(name: str, line: int, text: bytes | bytearray) -> ValueError:
    start = text[:60].splitlines()[0].decode(errors="replace")
    if b'"' not in text:
        return ValueError(f"{name} is not a table: line {line}, {start!r}, has no end.")
    return ValueError(
        f"Line {line} of {name}, {start!r}, opens a quote that does not close at the end of a "
        "cell. Close the quote, or remove it."
    )


def _is_zipped(place: str) -> bool:
    return places.has_suffix(place, (".gz",))
