"""Open zarr arrays, and refuse those that would read as wrong numbers without an error."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import zarr
from zarr.errors import BaseZarrError
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

from dkcode import places

#: False from the moment dkcode creates an array until its last chunk is written.
COMPLETE = "dkcode_complete"
#: The attribute in which `dkcode convert` keeps the names of the columns.
FEATURE_NAMES = "feature_names"
#: The files that make a folder a store.
MARKS = ("zarr.json", ".zarray", ".zgroup")

_CONFIRMED_BY_A_TASK = 8
_GRAPH_MODULES = ("dask.", "dkcode.", "functools", "toolz.", "xarray.")


def open_store(array: zarr.Array) -> zarr.Array:
    """Open for reading, by an absolute path: workers may run in other folders."""
    if isinstance(array.store, LocalStore) and not array.store.root.is_absolute():
        array = zarr.open_array(places.absolute(array.store.root / array.path), mode="r")
    require_complete(array)
    return array


def require_complete(array: zarr.Array) -> None:
    if array.attrs.get(COMPLETE) is False:
        raise ValueError(
            f"{describe(array)} is incomplete: writing it was interrupted, or is still going on. "
            "Write it again."
        )


def require_visible(array: zarr.Array) -> None:
    """Check, where a task runs, that the store is there: absent chunks read as the fill value."""
    shape = None
    # Suppressed, not chained: zarr's errors do not survive the trip from a worker.
    with suppress(BaseZarrError, FileNotFoundError):
        version = array.metadata.zarr_format
        shape = zarr.open_array(array.store_path, zarr_format=version, mode="r").shape
    if shape is None:
        raise places.unseen_by_worker(describe(array))
    if shape[1:] != array.shape[1:] or shape[:1] < array.shape[:1]:
        raise ValueError(f"A worker sees {describe(array)} with shape {shape}, not {array.shape}.")


def shares_to_confirm(arrays: list[Any]) -> Iterator[list[zarr.Array]]:
    """Deal out the stores behind a dask array, a few to each task, for `require_visible`."""
    stored = [a for a in arrays if isinstance(a, zarr.Array) and type(a.store) is not MemoryStore]
    stride = -(-len(stored) // _CONFIRMED_BY_A_TASK) or 1
    return cycle(stored[first::stride] for first in range(stride))


def local_path(array: zarr.Array) -> Path | None:
    """Where the array lies in the file system, if it does."""
    store = array.store
    while isinstance(store, WrapperStore):
        store = store._store
    if isinstance(store, LocalStore):
        return Path(store.root) / array.path
    if isinstance(store, FsspecStore) and "file" in store.fs.protocol:  # as da.from_zarr opens it
        return Path(store.path) / array.path
    return Path(store.path) if isinstance(store, ZipStore) else None


def files_of(arrays: list[zarr.Array]) -> list[str]:
    """Of those arrays that anyone could open by their place alone."""
    return [str(path) for path in map(local_path, arrays) if path]


def describe(array: zarr.Array) -> str:
    store = array.store
    if isinstance(store, FsspecStore) and not local_path(array):
        return places.shown(store.fs.unstrip_protocol(f"{store.path}/{array.path}".rstrip("/")))
    return str(local_path(array) or array.store_path)


def arrays_behind(graph: Any, kinds: Any = zarr.Array) -> Iterator[Any]:
    """Yield the arrays of the given kinds that a dask graph reads."""
    pending, seen = [graph], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, kinds):
            yield item
        elif isinstance(item, FunctionType):
            pending.extend(item.__closure__ or ())
        elif isinstance(item, dict | list | tuple | CellType) or str(
            type(item).__module__
        ).startswith(_GRAPH_MODULES):
            pending.extend(gc.get_referents(item))
