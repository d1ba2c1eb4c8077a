"""Notice that the files behind a source have changed since it was opened.

Opening lists the files once, and keeps only a digest of their names, sizes and dates. A check
lists them again. Dates are compared with earlier dates of the same files, never with a clock.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import zarr
from dask.task_spec import DataNode, Task
from zarr.storage import FsspecStore

from dkcode import places, tuning
from dkcode.io import stores
from dkcode.io.folders import local_files
from dkcode.io.keys import Graph
from dkcode.io.lost_chunks import inner_store

#: What file systems call the facts that change when a file is written.
_VERSIONS = (
    *("ETag", "etag", "generation", "md5Hash", "Content-MD5", "Digest", "blob_id"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "modified", "updated"),
)
_CHUNK_KEY = re.compile(r"(?:/c)?((?:[./]\d+)+)")


class _Listing(NamedTuple):
    """Sums of the files' digests, so that their order does not matter. Checkpoints hold them."""

    settled: int  # of the files that an append to a zarr array leaves alone
    unfilled: int  # of the last chunks, which it fills up
    is_dated: bool  # whether every file has a date or a version


class Files:
    """A file or a folder, as it was when this was made."""

    _is_known_folder = False

    def __init__(self, name: str, system: Any, path: str, is_all_listed: bool = True) -> None:
        """`system` is fsspec's, or None for a local path."""
        self.name, self.system, self.path = name, system, path
        self.before = self._listing()
        #: Whether any write would show.
        self.is_sure = is_all_listed and self.before is not None and self.before.is_dated
        self._checksum: int | None = None

    def allow_additions(self, read: Callable[[], np.ndarray]) -> None:
        """Let the files change, so long as the values that `read` returns do not."""
        self._read, self._checksum = read, _checksum(read)

    def has_changed(self) -> bool:
        """Files that cannot be seen are left to the reads, which try again and then say why."""
        now = self.before and self._listing()
        return now is not None and now != self.before and not self._has_only_grown(now)

    def _has_only_grown(self, now: _Listing) -> bool:
        return self._checksum is not None and _checksum(self._read) == self._checksum

    def _sum_for(self, name: str) -> str | None:
        """Name the sum that a file belongs to, if it has any bearing on the rows."""
        return "settled"

    def _listing(self) -> _Listing | None:
        sums, is_dated, is_seen = {"settled": 0, "unfilled": 0}, True, False
        try:
            system, path = self.system, self.path
            found = _remote(system, path, self._is_known_folder) if system else _local(path)
            for name, size, version in found:
                is_seen, is_dated = True, is_dated and bool(version)
                if which := self._sum_for(name):
                    digest = blake2b(f"{name} {size} {version}".encode(errors="replace"))
                    sums[which] += int.from_bytes(digest.digest()[:8])
        except Exception:  # network clients raise their own kinds, and may forbid listing
            return None
        return _Listing(sums["settled"], sums["unfilled"], is_dated) if is_seen else None


class _Chunks(Files):
    """A zarr array. Appending adds chunks, and rewrites those that the last rows do not fill."""

    _is_known_folder = True

    def __init__(self, array: zarr.Array, system: Any, path: str) -> None:
        self._n_rows, self._chunk_rows = array.shape[0], (array.shards or array.chunks)[0]
        self._first_unfilled = self._n_rows - self._n_rows % self._chunk_rows
        last_rows = slice(self._first_unfilled, self._n_rows)
        self.read_last_rows = partial(_values, array if system else path, last_rows)
        n_values = (self._n_rows - self._first_unfilled) * prod(array.shape[1:])
        self.last_rows_bytes = n_values and max(n_values, prod(array.chunks)) * array.dtype.itemsize
        super().__init__(stores.describe(array), system, path)

    def _has_only_grown(self, now: _Listing) -> bool:
        is_same = self.before is not None and now.settled == self.before.settled
        return is_same and super()._has_only_grown(now)

    def _sum_for(self, name: str) -> str | None:
        if not (key := _CHUNK_KEY.fullmatch(name)):
            return None  # the source keeps the metadata that it was opened with
        first_row = int(re.split(r"[./]", key[1])[1]) * self._chunk_rows
        if first_row >= self._n_rows:
            return None
        return "settled" if first_row < self._first_unfilled else "unfilled"


def _values(array: Any, index: Any) -> Any:
    """Read from an array, or from the zarr array at a path."""
    return (zarr.open_array(array, mode="r") if isinstance(array, str) else array)[index]


def _checksum(read: Callable[[], np.ndarray]) -> int | None:
    try:
        return crc32(np.ascontiguousarray(read()).data)
    except Exception:  # the read that needs these values reports any damage
        return None


class Watch:
    """The files that one source was opened from. It travels with lazy results."""

    def __init__(self, parts: Sequence[Files], seconds: float) -> None:
        """It took `seconds` to list them."""
        self.parts, self._seconds = parts, seconds
        self._checked_at = time.monotonic()

    def check(self) -> None:
        self._checked_at = start = time.monotonic()
        for part in self.parts:
            if part.has_changed():
                raise ValueError(
                    f"{part.name} has changed since it was opened, so its rows are no longer those "
                    "that this result is for. Open it again, and repeat the call. To store a "
                    "result in that same file, compute it first. If workers read copies of it, "
                    "those must keep its dates (cp -a)."
                )
        self._checked_at = time.monotonic()
        self._seconds = self._checked_at - start

    def check_if_due(self) -> None:
        if (time.monotonic() - self._checked_at) * tuning.CHANGE_CHECK_SHARE >= self._seconds:
            self.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self.parts, self._seconds)  # another host has another clock


def watches_for(source: Any) -> tuple[Watch, ...]:
    """Watch a source's files from now on. Lazy results behind it bring their own watches."""
    behind = list(stores.arrays_behind(source, (zarr.Array, Watch))) if source.lazy else []
    older = [item for item in behind if isinstance(item, Watch)]
    for watch in older:
        watch.check()
    start = time.monotonic()
    arrays = [item for item in behind if isinstance(item, zarr.Array)]
    parts = list(_unwatched(arrays, source.files, [part for old in older for part in old.parts]))
    seconds, allowance = time.monotonic() - start, tuning.CHANGE_CHECKSUM_BYTES
    for part in parts:
        if isinstance(part, _Chunks) and 0 < part.last_rows_bytes <= allowance:
            part.allow_additions(part.read_last_rows)
            allowance -= part.last_rows_bytes
    shared = source.in_shared_file
    is_small = shared is not None and prod(shared.shape) * shared.dtype.itemsize <= allowance
    if is_small and len(parts) == 1 and not parts[0].system:
        # The file may gain other arrays, such as these very results.
        parts[0].allow_additions(partial(_values, shared, tuple(map(slice, shared.shape))))
    return (*older, Watch(parts, seconds)) if parts else tuple(older)


def facts_of_files(
    system: Any, root: str, is_known_folder: bool = False
) -> dict[str, dict[str, Any]]:
    """Describe a file, or all that a folder holds. A web server can do only the first."""
    system.invalidate_cache()
    # To learn that it is a folder takes an object store two requests.
    if is_known_folder or (own := system.info(root))["type"] == "directory":
        return system.find(root, detail=True)
    return {root: own}


def guarding(key: str, job: Callable[..., Any], watches: Sequence[Watch]) -> Task | DataNode:
    """A node for a lazy result's job. It checks the files whenever the result is computed."""
    if not watches:
        return DataNode(key, job)
    return Task(key, _guarded, DataNode(None, job), DataNode(None, watches))


def unguarded(graph: Graph) -> Graph:
    """Undo `guarding`, for a job that reads a lazy result often and checks its watches itself."""
    return graph | {
        key: DataNode(key, node.args[0].value)
        for key, node in graph.items()
        if isinstance(node, Task) and node.func is _guarded
    }


def _guarded(job: Callable[..., Any], watches: Sequence[Watch]) -> Callable[..., Any]:
    for watch in watches:
        watch.check()
    return partial(_check_and_call, job, watches)


def _check_and_call(job: Callable[..., Any], watches: Sequence[Watch], *arguments: Any) -> Any:
    for watch in watches:
        watch.check_if_due()
    return job(*arguments)


def _unwatched(
    arrays: list[zarr.Array], files: Sequence[str], watched: list[Files]
) -> Iterator[Files]:
    by_name = {part.name: part for part in watched}
    for array in arrays:
        if stores.describe(array) not in by_name and (part := _files_of(array)):
            by_name[part.name] = part
            yield part
    # The groups around those arrays are left out: they may gain others, such as these very results.
    paths = [PurePosixPath("/", part.path) for part in by_name.values()]
    covered = {folder for path in paths for folder in (path, *path.parents)}
    for place in dict.fromkeys(files):
        system, path = places.file_system(place)
        if PurePosixPath("/", path) not in covered:
            yield Files(places.shown(place), system if places.is_url(place) else None, path)


def _files_of(array: zarr.Array) -> Files | None:
    name, store, system = stores.describe(array), inner_store(array), None
    if local := stores.local_path(array):
        path = places.absolute(local)
        if local.is_file():  # zipped
            return Files(name, None, path)
    elif isinstance(store, FsspecStore) and "zip" not in store.fs.protocol:
        system, path = _synchronous(store.fs), f"{store.path}/{array.path}".rstrip("/")
        if places.is_web(name):
            # A web server lists no chunks, but the metadata shows a rewrite.
            mark = ".zarray" if array.metadata.zarr_format == 2 else "zarr.json"
            return Files(name, system, f"{path}/{mark}", is_all_listed=False)
    else:
        return None
    with suppress(NotImplementedError, IndexError):  # chunks of several sizes; a scalar
        return _Chunks(array, system, path)
    return Files(name, system, path)


def _synchronous(system: Any) -> Any:
    """zarr's file system has the user's credentials, but can be called only from zarr's loop."""
    if hasattr(system, "sync_fs"):
        return system.sync_fs
    return type(system)(*system.storage_args, **system.storage_options | {"asynchronous": False})


def _local(root: str) -> Iterator[tuple[str, int, Any]]:
    """Unlike fsspec, this follows links, and holds no list of all the files."""
    is_folder = Path(root).is_dir()
    files = local_files(root, follow=True, above="/") if is_folder else [("", Path(root).stat())]
    # Some ways of copying keep dates only to the microsecond.
    return ((name, facts.st_size, str(facts.st_mtime_ns // 1000)) for name, facts in files)


def _remote(system: Any, root: str, is_known_folder: bool) -> Iterator[tuple[str, Any, Any]]:
    for name, facts in facts_of_files(system, root, is_known_folder).items():
        # One fact is enough, and a listing may give fewer than a request for one file does.
        version = next((facts[key] for key in _VERSIONS if facts.get(key)), "")
        # A date of creation shows a file that was replaced, but not one that was edited.
        size = facts["size"] if version else (facts["size"], facts.get("created"))
        yield name.lstrip("/").removeprefix(root.lstrip("/")), size, version
