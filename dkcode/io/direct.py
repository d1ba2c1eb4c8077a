"""Read the usual zarr layouts in the calling thread, and leave the others to zarr.

zarr passes every chunk through one thread, which copies it, and many cores then wait for that one.
"""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import zarr
from zarr.codecs import BytesCodec, ShardingCodec

from dkcode import tuning
from dkcode.io import lost_chunks, shards
from dkcode.io.decoders import Decoder, decoder_for
from dkcode.io.fetching import Content, Request, fetch, is_remote, metadata_requests
from dkcode.matrices import slices


class _Encoding(NamedTuple):
    decode: Decoder
    #: The values' type and order within a chunk.
    dtype: np.dtype
    order: Any
    is_sharded: bool


#: A chunk's request, its part of the result, and which of its values go there.
_Piece = tuple[Any, np.ndarray, tuple[slice, ...]]


class DirectArray:
    """Gives what the zarr array gives."""

    def __init__(self, array: zarr.Array, confirm: Callable[..., None] | None = None) -> None:
        """Each read ends by giving `confirm` the array, and its metadata if that came with it."""
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self._confirm, self._encoding = confirm, _encoding_of(array)
        self._chunks = array.chunks if self._encoding else ()
        self._chunk_bytes = prod(self._chunks) * self.dtype.itemsize
        self._saves_a_trip = confirm is not None and is_remote(array)

    def __getitem__(self, index: Any) -> Any:
        values: Any
        if self._encoding and (region := _region(index, self.shape)):
            values, metadata = self._read(region, self._encoding)
        else:
            values, metadata = self.array[index], None
        if self._confirm:
            self._confirm(self.array, metadata)
        return values

    def _read(self, region: list[range], encoding: _Encoding) -> tuple[np.ndarray, Any]:
        """Return the values, and the array's metadata if it came with them and vouches for them."""
        values = _empty([len(along) for along in region], self.dtype)
        grid, targets, sources = zip(*map(_cut, region, self._chunks, strict=True), strict=True)
        requests = self._requests(list(product(*grid)), encoding)
        views = map(values.__getitem__, product(*targets))
        pieces = list(zip(requests, views, product(*sources), strict=True))
        if has_gaps := None in requests:
            values[...] = self._fill_value
            pieces = [piece for piece in pieces if piece[0]]
        metadata = None
        # A source allows twice the result for chunks on their way in, and one is being decoded.
        n_at_once = max(2 * values.nbytes // self._chunk_bytes - 1, 1)
        for batch in slices(len(pieces), n_at_once):
            # Sent behind the last chunk's request. A writer marks the metadata, and waits for the
            # answer, a whole round trip before it touches a chunk.
            is_last = self._saves_a_trip and batch.stop >= len(pieces)
            also = metadata_requests(self.array) if is_last else []
            found_gaps, metadata = self._place_all(pieces[batch], also, encoding)
            has_gaps |= found_gaps
        # A chunk may be absent because the store is being deleted, in any order.
        return values, None if has_gaps else metadata

    def _requests(
        self, places: list[tuple[int, ...]], encoding: _Encoding
    ) -> Sequence[Request | None]:
        if encoding.is_sharded:
            return shards.locate(self.array, places)
        return [(key, None) for key in map(self.array.metadata.encode_chunk_key, places)]

    def _place_all(
        self, pieces: list[_Piece], also: list[Request], encoding: _Encoding
    ) -> tuple[bool, list[Content | None]]:
        """Return whether any chunk was absent, and the answers to the further requests."""
        contents = fetch(self.array, [*(piece[0] for piece in pieces), *also])
        is_as_stored, has_gaps = (encoding.dtype, encoding.order) == (self.dtype, "C"), False
        for (request, target, source), content in zip(pieces, contents, strict=False):
            if content is None:
                if encoding.is_sharded:
                    raise OSError(f"its shard {request[0]} was removed as it was being read")
                target[...], has_gaps = self._fill_value, True
                continue
            fits = is_as_stored and target.shape == self._chunks and target.flags.c_contiguous
            decoded = encoding.decode(content, self._chunk_bytes, target if fits else None)
            if decoded is not target:
                chunk = np.frombuffer(decoded, encoding.dtype)
                target[...] = chunk.reshape(self._chunks, order=encoding.order)[source]
                del decoded, chunk  # before the next is fetched
        return has_gaps, list(contents)

    @property
    def _fill_value(self) -> Any:
        return 0 if self.array.fill_value is None else self.array.fill_value


def _empty(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """NumPy holds the GIL while it gives a large array's pages back, and mmap does not."""
    n_bytes = prod(shape) * dtype.itemsize
    if n_bytes >= tuning.MAPPED_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # there are no huge pages, or NumPy will say that memory is short
            pages = mmap.mmap(-1, n_bytes, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
            return np.ndarray(shape, dtype, pages)
    return np.empty(shape, dtype)


def has_regular_chunks(array: zarr.Array) -> bool:
    try:
        return bool(array.shards or array.chunks or not array.ndim)
    except NotImplementedError:  # rectilinear chunks or shards have no one shape
        return False


def _region(index: Any, shape: tuple[int, ...]) -> list[range] | None:
    """The positions along each axis, if the index takes a box that is not empty."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) != len(shape) or not all(isinstance(part, slice) for part in parts):
        return None
    region = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
    return region if all(along and along.step == 1 for along in region) else None


def _cut(along: range, size: int) -> tuple[range, list[slice], list[slice]]:
    """Along one axis: the chunks that it meets, and their parts in the result and in themselves."""
    grid = range(along.start // size, -(-along.stop // size))
    first, n = grid.start * size - along.start, len(along)
    targets = [slice(start, start + size) for start in range(first, n, size)]
    sources = [slice(None)] * len(grid)
    sources[-1] = slice(n - targets[-1].start)
    targets[0], sources[0] = slice(first + size), slice(-first, sources[0].stop)
    return grid, targets, sources


def _encoding_of(array: zarr.Array) -> _Encoding | None:
    """None stands for anything unusual, such as filters."""
    metadata: Any = array.metadata
    fills_gaps = array.config.read_missing_chunks
    is_usual = lost_chunks.is_zarrs_own(array) and has_regular_chunks(array) and fills_gaps
    if not (is_usual and array.ndim and array.dtype.kind in "biuf"):
        return None
    if metadata.zarr_format == 2:
        decode = None if array.filters else decoder_for(array.compressors)
        return decode and _Encoding(decode, array.dtype, metadata.order, False)
    codecs = metadata.codecs
    if is_sharded := len(codecs) == 1 and type(codecs[0]) is ShardingCodec:
        if not shards.has_usual_index(codecs[0]):
            return None
        codecs = codecs[0].codecs
    if type(codecs[0]) is not BytesCodec or not (decode := decoder_for(codecs[1:])):
        return None
    settings: Any = codecs[0].to_dict().get("configuration", {})
    return _Encoding(decode, array.dtype.newbyteorder(settings.get("endian", "=")), "C", is_sharded)
