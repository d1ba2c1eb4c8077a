"""Notice absent and empty chunks, which zarr reads as the fill value without a word."""

import asyncio
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.codecs import ShardingCodec, ZstdCodec
from zarr.core.sync import sync
from zarr.errors import BaseZarrError
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore

from dkcode import tuning

#: False from the moment dkcode creates an array until its last chunk is written.
COMPLETE = "dkcode_complete"
#: The shape that dkcode wrote. Rows that were appended since need not all be stored.
WRITTEN_SHAPE = "dkcode_shape"
CODEC = ZstdCodec(level=1, checksum=True)


class Expectation(NamedTuple):
    """Which chunks of an array must be stored. None may be empty."""

    #: The array, as messages give it.
    name: str
    #: Along each axis, the first this many chunks must be stored.
    counts: tuple[int, ...]
    has_no_chunk: bool = False

    def check(self, key: str, size: int | None) -> None:
        """`key` is a chunk's name within the array. Its size is None if it is absent."""
        if size == 0:
            raise OSError(f"{self.name} is damaged: its chunk {key} is empty. Write it again.")
        index = map(int, re.findall(r"\d+", key))
        if size or not all(i < count for i, count in zip(index, self.counts, strict=False)):
            return
        if self.has_no_chunk:
            raise OSError(
                f"{self.name} has no chunk at all: it was never filled, or only its metadata was "
                "copied. If every value is meant to be the fill value, write it with zarr's "
                "config={'write_empty_chunks': True}."
            )
        raise OSError(
            f"{self.name} has lost its chunk {key}: dkcode stored every chunk. Copy or write it "
            "again. If you have since put only zeros in that chunk with zarr, which then stores "
            f"nothing, delete the array's attribute {COMPLETE}."
        )


class _CheckedStore(WrapperStore):
    """Checks each chunk of one array as it is read, which takes no further request."""

    def __init__(self, store: Store, path: str, expectation: Expectation) -> None:
        super().__init__(store)
        self._path, self._expectation = path, expectation

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)(self._store.with_read_only(read_only), self._path, self._expectation)

    async def get(self, key: str, *arguments: Any, **named: Any) -> Any:
        return self._checked(key, await self._store.get(key, *arguments, **named))

    def get_sync(self, key: str, **named: Any) -> Any:
        return self._checked(key, self._store.get_sync(key, **named))

    def _checked(self, key: str, content: Any) -> Any:
        folder = f"{self._path}/" if self._path else ""
        if key.startswith(folder) and is_chunk(key):
            size = None if content is None else len(content)
            self._expectation.check(key.removeprefix(folder), size)
        return content


class _CheckedArray(zarr.Array):
    """Reads go through its `store_path`. Whoever asks where it lies is given the real store."""

    @property
    def store(self) -> Store:
        return super().store._store  # type: ignore[attr-defined]


def checked(array: zarr.Array, name: str) -> zarr.Array:
    """The same array, from which reading a lost chunk is an error."""
    if not (expectation := _expectation(array, name)):
        return array
    store = _CheckedStore(array.store, array.path, expectation)
    return _CheckedArray(zarr.AsyncArray(array.metadata, StorePath(store, array.path)))


def expectation_of(array: zarr.Array) -> Expectation | None:
    """What `checked` gave it, for a reader that goes past its store."""
    store = array.store_path.store
    return store._expectation if isinstance(store, _CheckedStore) else None


def is_zarrs_own(array: zarr.Array) -> bool:
    """Whether it is of no user's subclass, which might read in its own way."""
    return type(array) in (zarr.Array, _CheckedArray)


def is_chunk(key: str) -> bool:
    return key[-1].isdigit()  # no file of metadata has a name that ends in a digit


def check_all(array: zarr.Array, name: str) -> None:
    """Look at every chunk now, for an array whose reads cannot be checked one by one."""
    if expectation := _expectation(array, name):
        counts = _grid(array) if _is_sharded(array) else expectation.counts
        keys = map(array.metadata.encode_chunk_key, product(*map(range, counts)))
        for key, size in _sizes(array, keys, _listing(array)):
            expectation.check(key, size)


def _expectation(array: zarr.Array, name: str) -> Expectation | None:
    if isinstance(array, _CheckedArray) or not (array.ndim and array.size):
        return None
    # Other programs copy the attributes to arrays of their own, which seldom have this codec.
    if array.attrs.get(COMPLETE) is True and array.compressors == (CODEC,):
        return Expectation(name, _written_grid(array))
    if isinstance(array.store, MemoryStore):
        return None
    if not _has_a_chunk(array) and not _may_be_all_zeros(array):
        return Expectation(name, _grid(array), has_no_chunk=True)
    # Any other empty file fails to decode, but an empty shard passes for an absent one.
    return Expectation(name, (0,) * array.ndim) if _is_sharded(array) else None


def _is_sharded(array: zarr.Array) -> bool:
    return any(isinstance(codec, ShardingCodec) for codec in getattr(array.metadata, "codecs", ()))


def _grid(array: zarr.Array) -> tuple[int, ...]:
    """How many chunks, or shards, there are along each axis."""
    return tuple(map(len, array.write_chunk_sizes))


def _written_grid(array: zarr.Array) -> tuple[int, ...]:
    """Count the chunks that dkcode wrote. After an append, a part-filled last one may be gone."""
    written: Any = array.attrs.get(WRITTEN_SHAPE, array.shape)
    return tuple(
        -(-now // size) if now == then else min(now, then) // size
        for now, then, size in zip(array.shape, written, array.shards or array.chunks, strict=False)
    )


def _has_a_chunk(array: zarr.Array) -> bool:
    """It takes one request if the first chunk is there, and at worst far less than a pass."""
    grid, key_of = _grid(array), array.metadata.encode_chunk_key
    if _any_stored(array, [key_of((0,) * array.ndim)]):
        return True
    if listing := _listing(array):
        return any(map(is_chunk, listing))
    return _any_stored(array, map(key_of, product(*map(range, grid))))


def _any_stored(array: zarr.Array, keys: Iterable[str]) -> bool:
    return any(size is not None for _, size in _sizes(array, keys, {}))


def _may_be_all_zeros(array: zarr.Array) -> bool:
    """True of CSR's `indices` if only column 0 is used, and of `indptr` if it has no entry."""
    folder, _, part = array.path.rpartition("/")
    if array.ndim > 1 or part not in ("indices", "indptr"):
        return False
    other = "indptr" if part == "indices" else "indices"
    try:
        size = zarr.open_array(array.store, path=f"{folder}/{other}", mode="r").size
    except BaseZarrError, FileNotFoundError:
        return False
    return array.size < size if part == "indices" else size == 0


def _listing(array: zarr.Array) -> dict[str, int]:
    """Its files' sizes if it is in an object store, where one request lists a thousand."""
    store = array.store
    if not isinstance(store, FsspecStore) or {"http", "file"} & {*np.ravel(store.fs.protocol)}:
        return {}
    root = f"{store.path}/{array.path}".rstrip("/")
    store.fs.invalidate_cache()
    try:
        files = sync(store.fs._find(root, detail=True))
    except PermissionError:  # the right to read is often given without that to list
        return {}
    return {path.removeprefix(f"{root}/"): facts["size"] for path, facts in files.items()}


def _sizes(
    array: zarr.Array, keys: Iterable[str], listing: dict[str, int]
) -> Iterator[tuple[str, int | None]]:
    """Each chunk's size, or None if it is absent. 1 stands for a size that does not matter."""
    if folder := local_folder(array):  # a request through zarr takes twenty times as long
        yield from ((key, _file_size(f"{folder}/{key}")) for key in keys)
        return

    async def size_of(key: str) -> int | None:
        path = array.store_path / key
        if key in listing:
            return listing[key]
        if not await path.exists():
            return None
        return await path.store.getsize(path.path) if _is_sharded(array) else 1

    async def sizes_of(batch: list[str]) -> list[int | None]:
        return await asyncio.gather(*map(size_of, batch))

    remaining = iter(keys)
    while batch := list(islice(remaining, tuning.REQUESTS_AT_ONCE)):
        yield from zip(batch, sync(sizes_of(batch)), strict=True)


def _file_size(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except FileNotFoundError, NotADirectoryError:
        return None


def local_folder(array: zarr.Array) -> Path | None:
    store = inner_store(array)
    if isinstance(store, LocalStore):
        return Path(store.root) / array.path
    if isinstance(store, FsspecStore) and "file" in store.fs.protocol:  # as da.from_zarr opens it
        return Path(store.path) / array.path
    return None


def inner_store(array: zarr.Array) -> Store:
    store = array.store
    while isinstance(store, WrapperStore):
        store = store._store
    return store
