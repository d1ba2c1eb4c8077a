"""Open zarr arrays, and refuse those that would read as wrong numbers without an error."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import dask.array as da
import zarr
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from fsspec.config import apply_config
from zarr.core.buffer.cpu import Buffer
from zarr.errors import BaseZarrError
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, ZipStore

from dkcode import places, tuning
from dkcode.io import lost_chunks
from dkcode.io.direct import DirectArray
from dkcode.io.fetching import Content, fetch, metadata_requests, quick_options, quickened
from dkcode.io.lost_chunks import COMPLETE, inner_store, local_folder

#: The attribute in which `dkcode convert` keeps the names of the columns.
FEATURE_NAMES = "feature_names"
#: The files that make a folder a store.
MARKS = ("zarr.json", ".zarray", ".zgroup")

# Only objects of these are looked into. Those of others could lead to the whole heap.
_CONTAINERS = (dict, list, tuple, CellType)
_GRAPH_MODULES = ("dask.", "dkcode.", "functools", "toolz.", "xarray.")


def open_store(array: zarr.Array) -> zarr.Array:
    """Open for reading, by an absolute path: workers may run in other folders.

    Reading a chunk that the array has lost is an error.
    """
    if isinstance(array.store, LocalStore) and not array.store.root.is_absolute():
        array = zarr.open_array(array.store.root.absolute(), path=array.path, mode="r")
    elif type(array) is zarr.Array and (store := quickened(array.store)) is not array.store:
        path = StorePath(store, array.path)
        array = zarr.Array(zarr.AsyncArray(array.metadata, path, array.config))
    _require_finished(array, array)
    return lost_chunks.checked(array, describe(array))


def require_complete(array: zarr.Array) -> None:
    """Unless it came from `open_store`, and so checks its own reads, look for all its chunks."""
    _require_finished(array, array)
    lost_chunks.check_all(array, describe(array))


def _require_finished(array: zarr.Array, as_seen: zarr.Array) -> None:
    if as_seen.attrs.get(COMPLETE) is False:
        raise ValueError(
            f"{describe(array)} is incomplete: writing it was interrupted, or is still going on. "
            "Write it again."
        )


def require_visible(array: zarr.Array, metadata: Iterable[Content | None] | None = None) -> None:
    """Check, where a task runs, that the store is there: absent chunks read as the fill value.

    `metadata` holds the answers to `metadata_requests`, if the caller has them already.
    """
    requests, seen = metadata_requests(array), None
    # Suppressed, not chained: zarr's errors do not survive the trip from a worker.
    with suppress(BaseZarrError, FileNotFoundError):
        files = zip(requests, metadata or fetch(array, requests), strict=True)
        seen = _described_by(*((key, bytes(text)) for (key, _), text in files if text is not None))
    if seen is None:
        raise places.unseen_by_worker(describe(array))
    _require_finished(array, seen)  # on an object store, its chunks are being replaced one by one
    if (shape := seen.shape)[1:] != array.shape[1:] or shape[:1] < array.shape[:1]:
        raise ValueError(f"A worker sees {describe(array)} with shape {shape}, not {array.shape}.")


@lru_cache(tuning.METADATA_KEPT)
def _described_by(*files: tuple[str, bytes]) -> zarr.Array:
    """The files are fetched for every block, but parsed only when they differ."""
    store = MemoryStore({key: Buffer.from_bytes(text) for key, text in files}, read_only=True)
    return zarr.open_array(store, mode="r")


def with_opened_stores(array: da.Array) -> da.Array:
    """The same array, with what da.from_zarr put in its graph read as `open_store` reads it."""
    layers = dict(array.dask.layers)
    for name, layer in array.dask.layers.items():
        is_whole_array = isinstance(layer, MaterializedLayer) and len(layer) == 1
        if is_whole_array and isinstance(stored := layer.get(name), zarr.Array):
            layers[name] = MaterializedLayer({name: _NamedArray(open_store(stored))})
    graph = HighLevelGraph(layers, array.dask.dependencies)
    return da.Array(graph, array.name, array.chunks, meta=array._meta)


class _NamedArray:
    """Says which array a failed read was of, as a codec's error does not."""

    def __init__(self, array: zarr.Array) -> None:
        self._array, self.shape, self.dtype = DirectArray(array), array.shape, array.dtype

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._array[index]
        except OSError, MemoryError:
            raise
        except Exception as error:  # each codec has its own kinds
            cause = str(error) or repr(error)
        name = describe(self._array.array)
        raise OSError(f"Cannot read a chunk of {name}; it may be damaged: {cause}")


def shares_to_confirm(arrays: list[zarr.Array]) -> Iterator[list[zarr.Array]]:
    """Deal out the stores behind a dask array, a few to each task, for `require_visible`."""
    stored = [array for array in arrays if type(inner_store(array)) is not MemoryStore]
    n_shares = -(-len(stored) // tuning.STORES_CONFIRMED_A_TASK) or 1
    return cycle(stored[first::n_shares] for first in range(n_shares))


def local_path(array: zarr.Array) -> Path | None:
    """Where the array lies in the file system, if it does."""
    store = inner_store(array)
    return store.path if isinstance(store, ZipStore) else local_folder(array)


def place_of(array: zarr.Array) -> str:
    """The array's path or URL, which may hold a secret."""
    store, path = inner_store(array), local_path(array)
    if isinstance(store, FsspecStore) and not path:
        return store.fs.unstrip_protocol(f"{store.path}/{array.path}".rstrip("/"))
    return str(path or StorePath(store, array.path))


def files_of(arrays: list[zarr.Array]) -> list[str]:
    """The paths and URLs of those arrays that can be opened with no credentials or options."""
    return [place_of(array) for array in arrays if local_path(array) or _has_plain_url(array)]


def _has_plain_url(array: zarr.Array) -> bool:
    store = inner_store(array)
    if not isinstance(store, FsspecStore) or describe(array) != place_of(array):
        return False
    system = getattr(store.fs, "sync_fs", store.fs)
    options = {name: v for name, v in system.storage_options.items() if name != "asynchronous"}
    plain = apply_config(type(system), {})
    return not system.storage_args and options in (plain, quick_options(system, plain))


def describe(array: zarr.Array) -> str:
    return places.shown(place_of(array))


def arrays_behind(graph: Any, kinds: Any = zarr.Array) -> Iterator[Any]:
    """Yield the objects of the given kinds that a dask graph, or anything that holds one, reads.

    dask's task specs do not show them: a user's closure, or a private wrapper of dask or xarray,
    can hold an array too. So this asks the garbage collector what such objects refer to.
    """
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
        elif isinstance(item, _CONTAINERS) or str(type(item).__module__).startswith(_GRAPH_MODULES):
            pending.extend(gc.get_referents(item))
