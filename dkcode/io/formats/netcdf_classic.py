"""Where the variables of a classic NetCDF file (CDF-1, 2 or 5) lie.

netCDF4 does not tell. It reads zeros beyond the end of a file, and reads no Python file object.
"""

import os
from math import prod
from typing import Any

import numpy as np

from dkcode.io.formats.layout import Variable
from dkcode.io.sources.raw import RawArray

_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_TYPES = dict(enumerate(["i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"], 1))


def classic_variables(file: Any) -> dict[str, Variable] | None:
    """Return None for a file of another format, and refuse one that is cut short."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if (signature := file.read(4)) not in _SIGNATURES:
        return None
    variables = _Header(file, size, version=signature[3]).variables()
    if size < (end := max((own.stored.end for own in variables.values()), default=0)):
        raise EOFError(f"it has {size:,} bytes of {end:,}")
    return variables


class _Header:
    def __init__(self, file: Any, size: int, version: int) -> None:
        self._file, self._size = file, size
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def variables(self) -> dict[str, Variable]:
        n_records = self._count()
        dimensions = dict(enumerate((self._name(), self._count()) for _ in self._list()))
        self._attributes()
        variables = {self._name(): self._variable(dimensions) for _ in self._list()}
        # Those along the unlimited dimension, whose length is given as 0, take turns in the file.
        growing = [own.stored for own in variables.values() if own.stored.shape[:1] == (0,)]
        sizes = [array.strides[0] for array in growing]
        record_bytes = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
        for array in growing:
            array.shape = (n_records, *array.shape[1:])
            array.strides = (record_bytes, *array.strides[1:])
        return variables

    def _variable(self, dimensions: dict[int, tuple[str, int]]) -> Variable:
        own = [self._one_of(dimensions, self._count()) for _ in range(self._count())]
        dims, shape = tuple(name for name, _ in own), tuple(size for _, size in own)
        attributes, dtype = self._attributes(), self._type()
        self._count()  # its size in bytes, which overflows for large variables
        strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        offset = self._integer(self._offset_bytes)
        return Variable(dims, attributes, RawArray(self._file, offset, shape, dtype, strides))

    def _attributes(self) -> dict[str, Any]:
        return {self._name(): self._value() for _ in self._list()}

    def _value(self) -> Any:
        dtype = self._type()
        stored = self._bytes(self._count() * dtype.itemsize)
        if dtype.kind == "S":
            return stored.rstrip(b"\0").decode(errors="replace")
        values = np.frombuffer(stored, dtype).astype(dtype.newbyteorder("="))
        return values[0] if len(values) == 1 else values

    def _list(self) -> range:
        self._integer(4)  # what it is a list of
        return range(self._count())

    def _name(self) -> str:
        return self._bytes(self._count()).decode()

    def _type(self) -> np.dtype:
        return np.dtype(">" + self._one_of(_TYPES, self._integer(4)))

    def _one_of(self, known: dict[int, Any], number: int) -> Any:
        if number not in known:
            raise OSError(f"its header has an unknown number before byte {self._file.tell()}")
        return known[number]

    def _count(self) -> int:
        return self._integer(self._count_bytes)

    def _integer(self, n_bytes: int) -> int:
        return int.from_bytes(self._bytes(n_bytes), "big")

    def _bytes(self, count: int) -> bytes:
        if self._file.tell() + count > self._size:
            raise EOFError("it ends within its header")
        return self._file.read(_padded(count))[:count]


def _padded(n_bytes: int) -> int:
    return n_bytes + -n_bytes % 4
