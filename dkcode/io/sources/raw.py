"""Bytes and uncompressed arrays in a file at a path or a URL, for any process to read."""

import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, Self
from uuid import uuid4

import dask
import numpy as np
from fsspec.spec import AbstractBufferedFile

from dkcode import places, tuning

#: This process's copy of each file whose server sends no ranges, and the opening it was made for.
_copies: dict[str, tuple[str, IO[bytes]]] = {}
_copying = threading.Lock()


class RemoteFile(AbstractBufferedFile):
    """A file to read and seek in. It travels as its URL, and `copy` gives a thread its own."""

    def __init__(self, url: str, size: int, opening: str | None) -> None:
        """If the server sends only whole files, the token `opening` names the copy to read."""
        self.url, self._opening = url, opening
        system, path = places.file_system(url)
        super().__init__(system, path, block_size=tuning.REQUEST_BYTES, size=size)

    @classmethod
    def at(cls, url: str) -> Self:
        system, path = places.file_system(url)
        if not places.is_web(url) or _sends_ranges(system, path):
            return cls(url, system.size(path), None)
        opening = uuid4().hex
        return cls(url, os.fstat(_copy_of(url, opening).fileno()).st_size, opening)

    def fetch(self, start: int, end: int) -> bytes:
        """Read a range of bytes. This is safe in threads, as it uses no position."""
        wanted = max(min(end, self.size) - start, 0)
        if self._opening:
            copy = _copy_of(self.url, self._opening)
            found = os.pread(copy.fileno(), wanted, start)
        else:
            found = self.fs.cat_file(self.path, start=start, end=start + wanted) if wanted else b""
        if len(found) != wanted:  # HDF5 would take the rest to be zeros
            raise EOFError(f"{len(found)} bytes came in place of {wanted}")
        return found

    _fetch_range = fetch  # as fsspec calls it

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.url, self.size, self._opening)


@dataclass(eq=False)
class RawArray:
    """An array that lies uncompressed in a file, from the byte `offset` on."""

    #: A path, or a RemoteFile.
    file: Any
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: Sequence[int]

    @property
    def end(self) -> int:
        """The least size of a file that holds it."""
        if 0 in self.shape:
            return 0
        return self.offset + sum(_reaches(self.shape, self.strides)) + self.dtype.itemsize

    def mapped(self) -> np.ndarray:
        content = np.memmap(self.file, np.uint8, "r")
        return np.ndarray(self.shape, self.dtype, content, self.offset, self.strides)

    def __getitem__(self, index: tuple[int | slice, ...]) -> np.ndarray:
        if isinstance(self.file, str):
            # Mapped anew for each read: the pages of a lasting map would count as memory in use.
            return np.array(self.mapped()[index])
        offset, shape, strides = self.offset, [], []
        for part, size, stride in zip(index, self.shape, self.strides, strict=True):
            chosen = range(size)[part]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(chosen.step * stride)
                chosen = chosen.start
            offset += chosen * stride
        values = np.empty(shape, self.dtype)
        if values.size:
            self._fill(values, offset, strides)
        return values

    def _fill(self, values: np.ndarray, offset: int, strides: list[int]) -> None:
        """Halve the request until little of what it fetches lies between the values."""
        reaches = _reaches(values.shape, strides)
        n_bytes = sum(reaches) + values.itemsize
        if n_bytes <= values.nbytes + tuning.REQUEST_BYTES:
            fetched = self.file.fetch(offset, offset + n_bytes)
            values[...] = np.ndarray(values.shape, self.dtype, fetched, strides=strides)
            return
        axis = int(np.argmax(reaches))
        half = values.shape[axis] // 2
        first, second = np.split(values, [half], axis)
        self._fill(first, offset, strides)
        self._fill(second, offset + half * strides[axis], strides)


def _reaches(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The bytes from the first value to the last, along each axis."""
    return [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]


def open_file(place: str) -> Any:
    return RemoteFile.at(place) if places.is_url(place) else open(place, "rb")  # noqa: PTH123


def temporary_folder() -> str | None:
    return dask.config.get("temporary-directory", None)


def _sends_ranges(system: Any, url: str) -> bool:
    with system.open(url, cache_type="none") as file:
        try:
            file.seek(1)
            file.read(1)
        except ValueError:  # it gives no length, or began to send the whole file
            return False
    return True


def _copy_of(url: str, opening: str) -> IO[bytes]:
    with _copying:
        if url not in _copies or _copies[url][0] != opening:
            # It has no name, so it goes with the process, however that ends.
            copy = tempfile.TemporaryFile(dir=temporary_folder())  # noqa: SIM115
            system, path = places.file_system(url)
            with system.open(path, block_size=0) as stream:
                shutil.copyfileobj(stream, copy, tuning.REQUEST_BYTES)
            copy.flush()
            if url not in _copies and len(_copies) == tuning.MOST_DOWNLOADED_FILES:
                del _copies[next(iter(_copies))]
            _copies[url] = opening, copy
        return _copies[url][1]
