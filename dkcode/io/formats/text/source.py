"""The rows of a text file, read again after it was opened."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dkcode import places, tuning
from dkcode.io.formats.text.file import Piece, TextFile, stored_chunks
from dkcode.io.formats.text.parser import Parser
from dkcode.io.sources.base import spans
from dkcode.io.sources.raw import temporary_folder
from dkcode.io.sources.stored import BadRows, StoredSource

# The memory that parsing takes for each byte of text, where every number has one digit.
_PARSING_BYTES = 24
_unpacking = threading.Lock()


class Extent(NamedTuple):
    """Where a piece lies in the text, and what it held when the file was opened."""

    offset: int
    size: int
    first_line: int
    checksum: int
    n_rows: int

    @classmethod
    def of(cls, piece: Piece, n_rows: int) -> Extent:
        return cls(piece.offset, len(piece.text), piece.first_line, crc32(piece.text), n_rows)


class ParsedCopy:
    """The numbers of each piece, in a temporary folder that lasts while the client uses it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="dkcode-", dir=temporary_folder())).absolute()
        # Not an attribute, so that a pickled ParsedCopy does not own the folder.
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def write(self, index: int, rows: np.ndarray) -> None:
        # As one column, since each column has a cost of its own.
        table = pa.table({"values": rows.ravel()})
        try:
            pq.write_table(table, self._path(index), use_dictionary=False, write_statistics=False)
        except OSError as error:
            raise ValueError(
                f"Cannot copy the numbers of a CSV file to {self.folder.parent}: {error}. Set "
                "TMPDIR, or dask's temporary-directory, to a folder with more room."
            ) from error

    def read(self, index: int) -> np.ndarray | None:
        """Return None where the folder cannot be seen, as on another host."""
        if not os.access(self._path(index), os.R_OK):
            return None
        with pq.ParquetFile(self._path(index)) as file:
            return file.read(use_threads=False)[0].to_numpy()

    def _path(self, index: int) -> Path:
        return self.folder / f"{index}.parquet"


class TextSource(StoredSource):
    """A task reads the client's copy if it can see it, and else parses its part of the file."""

    def __init__(
        self, file: TextFile, parser: Parser, extents: list[Extent], copy: ParsedCopy, shape: Any
    ) -> None:
        """`shape` leaves out any empty rows and columns at the end."""
        super().__init__(file.name, shape, np.float64)
        self.files = [file.place]
        self._file, self._parser, self._extents, self._copy = file, parser, extents, copy
        self._starts = [0, *accumulate(extent.n_rows for extent in extents)]
        self._largest = max(extent.size for extent in extents)

    @property
    def boundaries(self) -> Sequence[int]:
        return sorted({start for start in self._starts if start < self.shape[0]}) or [0]

    def read_bytes(self, n_rows: int) -> int:
        return n_rows * self.row_bytes + _PARSING_BYTES * self._largest

    def read(self, start: int, stop: int) -> np.ndarray:
        rows, done = np.empty((stop - start, self.shape[1])), 0
        for index, own in spans(self._starts, start, stop):
            part = self._rows_of(index)[own, : self.shape[1]]
            rows[done : done + len(part)] = part
            done += len(part)
        return rows

    def fault_in(self, start: int, stop: int) -> str:
        return "it could be read when it was opened"

    def _rows_of(self, index: int) -> np.ndarray:
        if (values := self._copy.read(index)) is not None:
            return values.reshape(-1, len(self._parser.places))
        extent = self._extents[index]
        if crc32(text := self._text_of(extent)) != extent.checksum:
            raise BadRows(f"{self.name} has changed since it was opened. Open it again.")
        return self._parser.rows(self._parser.split(Piece(text, extent.offset, extent.first_line)))

    def _text_of(self, extent: Extent) -> bytes:
        if self._file.has_ranges:
            system, path = places.file_system(self._file.place)
            return system.cat_file(path, start=extent.offset, end=extent.offset + extent.size)
        with _unpacking:
            unpacked = _unpacked(self._file, opening=self._copy.folder)
            unpacked.seek(extent.offset)
            return unpacked.read(extent.size)


@lru_cache(tuning.MOST_UNPACKED_FILES)
def _unpacked(file: TextFile, opening: Path) -> IO[bytes]:
    """Text that can only be read from its start is unpacked once by each process that needs it.

    `opening` differs each time the file is opened, as it may have been replaced in between.
    The result has no name, so it is gone when the process ends, however that comes about.
    """
    unpacked = tempfile.TemporaryFile(dir=temporary_folder())  # noqa: SIM115
    unpacked.writelines(file.in_utf8(stored_chunks(file.place)))
    return unpacked
