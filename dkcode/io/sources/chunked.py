"""Rows from arrays of any number of dimensions that are stored in chunks."""

import warnings
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np
import zarr

from dkcode import tuning
from dkcode.io import stores
from dkcode.io.direct import DirectArray, has_regular_chunks
from dkcode.io.fetching import is_remote
from dkcode.io.sources.packing import AS_STORED, Packing
from dkcode.io.sources.stored import StoredSource
from dkcode.matrices import slices


class ChunkedSource(StoredSource):
    """`stored` has a shape and a type, and gives an array for a tuple of slices.

    `axes` orders its axes: the first `n_sample_axes` count rows, and the others columns.
    """

    def __init__(
        self,
        stored: Any,
        name: str,
        axes: Sequence[int],
        n_sample_axes: int,
        chunks: Sequence[int] | None = None,
        packing: Packing = AS_STORED,
    ) -> None:
        if not axes:
            raise ValueError(f"{name} holds a single value, and no rows.")
        sizes = [stored.shape[axis] for axis in axes]
        widths = [prod(sizes[n_sample_axes:])] if len(sizes) > 1 else []
        stored_type = np.dtype(stored.dtype)
        super().__init__(name, (prod(sizes[:n_sample_axes]), *widths), packing.dtype(stored_type))
        self._stored, self._packing, self._axes = stored, packing, list(axes)
        #: A step along the first of `axes` covers this many rows.
        self._stride = prod(sizes[1:n_sample_axes])
        if not chunks:  # any step can be read alone
            chunks = [1 if axis == axes[0] else size for axis, size in enumerate(stored.shape)]
        self._chunks = [max(min(both), 1) for both in zip(chunks, stored.shape, strict=True)]
        self._tallest = max(self._chunks[axes[0]] * self._stride, 1)
        self._chunk_bytes = prod(self._chunks) * stored_type.itemsize
        self._is_plain = packing == AS_STORED and self._axes == sorted(axes)

    @property
    def boundaries(self) -> Sequence[int]:
        return range(0, self.shape[0], self._tallest)

    @property
    def least_rows(self) -> int:
        # A chunk is decoded whole, so a block smaller than one chunk saves little memory.
        chunk_rows = prod(self._chunks) // prod(self.shape[1:])
        return min(max(chunk_rows, super().least_rows), max(self._tallest, super().least_rows))

    def warn_of_waste(self, n_rows: int) -> None:
        if (repeats := -(-self._tallest // n_rows)) > tuning.MOST_DECODINGS_A_PASS:
            warnings.warn(
                f"The chunks of {self.name} are too tall for the memory limit, so each is decoded "
                f"{repeats} times a pass. dkcode convert writes a store that is read once.",
                stacklevel=1,
            )

    def slowness(self) -> str | None:
        if self._tallest * self.row_bytes > tuning.TALL_CHUNK_BYTES:
            return "Its chunks are tall, so a block of rows takes much memory, or repeated reads."
        are_many = self.shape[0] * self.row_bytes / self._chunk_bytes > tuning.MANY_CHUNKS
        if are_many and self._tallest > 1 and self._chunk_bytes < tuning.SMALL_CHUNK_BYTES:
            return "It has many small chunks, each of which is a separate read."
        return None

    def read_bytes(self, n_rows: int) -> int:
        # The rows, and the chunks on their way in, both compressed and not.
        block = (n_rows + 2 * (self._stride - 1)) * self.row_bytes
        return block * (1 if self._is_plain else 2) + 2 * max(block, self._chunk_bytes)

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = start // self._stride, -(-stop // self._stride)
        values = self._slab(first, last).transpose(self._axes).reshape(-1, *self.shape[1:])
        skipped = start - first * self._stride
        return self._packing.decode(values[skipped : skipped + stop - start])

    def _slab(self, first: int, last: int) -> np.ndarray:
        lead, shape = self._axes[0], list(self._stored.shape)
        index = [slice(first, last) if axis == lead else slice(None) for axis in range(len(shape))]
        cut = [axis for axis in self._axes[1:] if self._chunks[axis] < shape[axis]]
        if last - first >= self._chunks[lead] or not cut:
            return np.asarray(self._stored[tuple(index)])
        # The chunks are taller than the block, so decode only a block's worth at a time.
        shape[lead], across = last - first, cut[0]
        slab = np.empty(shape, self._stored.dtype)
        height, width = self._chunks[lead], self._chunks[across]
        n_chunks = max((last - first) * shape[across] // (height * width), 1)
        for part in slices(shape[across], n_chunks * width):
            index[across] = part
            slab[(*[slice(None)] * across, part)] = self._stored[tuple(index)]
        return slab


class ZarrSource(ChunkedSource):
    """A zarr array. Shards are read by their inner chunks."""

    def __init__(self, array: zarr.Array, axes: Sequence[int], n_sample_axes: int) -> None:
        name, packing = stores.describe(array), packing_of(array)
        self._is_regular = has_regular_chunks(array)
        stored = DirectArray(array, stores.require_visible)
        super().__init__(stored, name, axes, n_sample_axes, largest_chunk(array), packing)
        self.files, self.is_remote = stores.files_of([array]), is_remote(array)

    @property
    def boundaries(self) -> Sequence[int]:
        if self._is_regular:
            return super().boundaries
        sizes = self._stored.array.read_chunk_sizes[self._axes[0]]
        return [0, *accumulate(size * self._stride for size in sizes[:-1])]

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self._is_regular:
            allow_rectilinear_chunks()  # here, as this may be a worker
        return super().read(start, stop)

    def fault_in(self, start: int, stop: int) -> str:
        array, lead = self._stored.array, self._axes[0]
        if self._is_regular:
            sizes = zip(array.shape, array.shards or array.chunks, strict=True)
            starts: list[Sequence[int]] = [range(0, total, size) for total, size in sizes]
        else:
            starts = [[0, *accumulate(sizes[:-1])] for sizes in array.write_chunk_sizes]
        grid = [range(len(along)) for along in starts]
        first, last = start // self._stride, (stop - 1) // self._stride
        grid[lead] = range(bisect_right(starts[lead], first) - 1, bisect_right(starts[lead], last))
        for place in product(*grid):
            try:
                array.blocks[place]
            except Exception:
                return f"the chunk {array.metadata.encode_chunk_key(place)} may be damaged"
        return super().fault_in(start, stop)


def packing_of(array: Any) -> Packing:
    """Of an array of zarr or of h5py."""
    fill_value = array.metadata.fill_value if isinstance(array, zarr.Array) else array.fillvalue
    return Packing.of(array.attrs, array.dtype, fill_value)


def largest_chunk(array: Any) -> tuple[int, ...]:
    if has_regular_chunks(array):
        return array.chunks
    return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def allow_rectilinear_chunks() -> None:
    """zarr opens such a store only with this setting, which holds for the whole process."""
    zarr.config.set({"array.rectilinear_chunks": True})
