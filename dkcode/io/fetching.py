"""Fetch the bytes of a zarr array's files: local ones in this thread, and others all at once."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

import zarr
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer.cpu import buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, ObjectStore

from dkcode import tuning
from dkcode.io import lost_chunks

#: A file's name within the array, and the bytes that are wanted, or None for all.
Request = tuple[str, RangeByteRequest | SuffixByteRequest | None]
Content = bytes | memoryview


def fetch(array: zarr.Array, requests: Sequence[Request]) -> Iterator[Content | None]:
    """Give None for an absent file. Local files are read one by one, as they are asked for."""
    if not (_is_plain_folder(array.store) and hasattr(os, "pread")):
        return _from_store(array, requests)
    folder, expectation = lost_chunks.local_folder(array), lost_chunks.expectation_of(array)
    prefix = f"{folder}/"

    def read(key: str, part: Any) -> bytes | None:
        content = _from_file(prefix + key, part)
        if not content and expectation and lost_chunks.is_chunk(key):
            expectation.check(key, None if content is None else 0)
        return content

    return starmap(read, requests)


def metadata_requests(array: zarr.Array) -> list[Request]:
    keys = [".zarray", ".zattrs"] if array.metadata.zarr_format == 2 else ["zarr.json"]
    return [(key, None) for key in keys]


def is_remote(array: zarr.Array) -> bool:
    store = lost_chunks.inner_store(array)
    return isinstance(store, FsspecStore | ObjectStore) and not lost_chunks.local_folder(array)


def _is_plain_folder(store: Store) -> bool:
    """A user's subclass or wrapper must see every read."""
    if type(store) is FsspecStore:
        return type(getattr(store.fs, "sync_fs", None)) is LocalFileSystem
    return type(store) is LocalStore


def _from_file(path: str, part: RangeByteRequest | SuffixByteRequest | None) -> bytes | None:
    """With few calls, as each gives up the GIL and must wait to get it back."""
    try:
        file = os.open(path, os.O_RDONLY)
    except FileNotFoundError, NotADirectoryError:
        return None
    try:
        start, end = _ends(part, os.fstat(file).st_size)
        content = os.pread(file, end - start, start)
        # One call gives at most 2 GB, and on some file systems less.
        while (at := start + len(content)) < end and (more := os.pread(file, end - at, at)):
            content += more
        return content
    except IsADirectoryError:  # absent, as zarr has it
        return None
    finally:
        os.close(file)


def _ends(part: RangeByteRequest | SuffixByteRequest | None, size: int) -> tuple[int, int]:
    """Of a part, in a file of that size."""
    if isinstance(part, RangeByteRequest):
        return min(part.start, size), min(part.end, size)
    return max(size - part.suffix, 0) if part else 0, size


def _from_store(array: zarr.Array, requests: Sequence[Request]) -> Iterator[Content | None]:
    joined, where = _joined(requests)
    found = sync(_all_of(array, joined))
    for index, part in where:
        yield None if found[index] is None else found[index][part]


def _joined(requests: Sequence[Request]) -> tuple[list[Request], list[tuple[int, slice]]]:
    """Make one request of ranges that touch. Also say where each of those given lies in them."""
    ranges = [
        (k, p.start, p.end, i)
        for i, (k, p) in enumerate(requests)
        if isinstance(p, RangeByteRequest)
    ]
    joined: list[Any] = []
    where = {}
    for key, start, end, index in sorted(ranges):
        touches = joined and joined[-1][0] == key and joined[-1][1].end == start
        first = joined.pop()[1].start if touches else start
        where[index] = len(joined), slice(start - first, end - first)
        joined.append((key, RangeByteRequest(first, end)))
    for index, request in enumerate(requests):
        if index not in where:
            where[index] = len(joined), slice(None)
            joined.append(request)
    return joined, [where[index] for index in range(len(requests))]


async def _all_of(array: zarr.Array, requests: Sequence[Request]) -> list[Any]:
    """They are sent in their order."""
    turns = asyncio.Semaphore(tuning.REQUESTS_A_READ)

    async def get(key: str, part: Any) -> Content | None:
        file = array.store_path / key
        async with turns:
            try:
                found = await file.get(buffer_prototype, part)
            except ValueError:  # fsspec refuses the whole file as an answer for a part
                found = await file.get(buffer_prototype)
        if found is None:
            return None
        content = found.as_numpy_array().data
        # Some servers send the whole file, whatever is asked of them.
        is_whole = not isinstance(part, RangeByteRequest) or len(content) > part.end - part.start
        return content[slice(*_ends(part, len(content)))] if is_whole else content

    tasks = [asyncio.create_task(get(*request)) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:  # after one failure, the others would only delay the next try
        for task in tasks:
            task.cancel()


def quickened(store: Store) -> Store:
    """The same store, with `quick_options` if it is on S3. The user's file system is left alone."""
    if type(store) is not FsspecStore:
        return store
    system = store.fs
    if (options := quick_options(system, system.storage_options)) == system.storage_options:
        return store
    system = type(system)(*system.storage_args, **options)
    return FsspecStore(system, store.read_only, store.path, store.allowed_exceptions)


def quick_options(system: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Add to a file system's options. Those that the user has set are kept."""
    if type(system).__module__ != "s3fs.core":
        return options
    config = {"max_pool_connections": tuning.S3_CONNECTIONS} | (options.get("config_kwargs") or {})
    # With more, s3fs asks for the size of each file before it asks for the file.
    return {"max_concurrency": 1} | options | {"config_kwargs": config}
