"""Write an array to zarr without losing rows, the input, or an earlier output."""

from contextlib import suppress
from itertools import product
from math import prod
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import zarr
from dask.optimization import cull
from dask.task_spec import Task, TaskRef
from scipy.sparse import issparse
from zarr.codecs import ZstdCodec

from dkcode import places
from dkcode.data import stores
from dkcode.data.blocks import MAX_TASKS
from dkcode.data.budget import usable
from dkcode.data.plan import BLOCK_BYTES
from dkcode.data.progress import Progress
from dkcode.data.scheduler import Work, active_scheduler, unique_name
from dkcode.data.sources import MemmapSource, in_memory, unmasked
from dkcode.data.table import Table
from dkcode.matrices import dense

Shape = tuple[int, ...]

_JOB = "dkcode_job"


def write_zarr(
    array: Any,
    path: places.Place,
    *,
    chunks: Shape | None = None,
    shards: Shape | None = None,
    overwrite: bool = False,
) -> zarr.Array:
    """Compute an array block by block into a checksummed zarr store, and return it for reading.

    Until the last chunk is written, the store is marked incomplete and dkcode refuses to read it.

    Parameters
    ----------
    array : dask, zarr, NumPy or SciPy sparse array, or the result of `open_data`
        Such as the result of `transform` or `predict`. Sparse rows are stored with their zeros.
    path : path or URL
        On a cluster, every worker must see it.
    chunks, shards : tuple of int, optional
        The stored layout. By default, chunks hold whole rows and are at most 32 MB.
    overwrite : bool, default=False
        Replace a zarr array at `path`, once the new one is complete. Nothing else is ever
        replaced, and neither is a store that `array` is read from.
    """
    return write_store(array, path, overwrite, chunks, shards)


def write_store(
    array: Any,
    path: places.Place,
    overwrite: bool,
    chunks: Shape | None = None,
    shards: Shape | None = None,
    job: str | None = None,
) -> zarr.Array:
    """`job` is a digest of what is written. An unfinished store of the same job is finished."""
    target, lazy = places.resolved(path), _as_dask(array)
    sources = list(stores.arrays_behind([array, lazy.dask], (zarr.Array, np.memmap)))
    _refuse_overlap(target, sources)
    replaces = places.exists(target) and not _is_unfinished(target, job)
    if replaces:
        _require_replaceable(target, overwrite)
    if np.isnan(lazy.shape).any():
        lazy = lazy.copy().compute_chunk_sizes()
    if issparse(lazy._meta):
        lazy = _densified(lazy)
    work = f"{target}.{(job or uuid4().hex)[:8]}.partial" if replaces else target
    names = array.feature_names if isinstance(array, Table) else None
    attributes = {stores.COMPLETE: False, _JOB: job, stores.FEATURE_NAMES: names}
    # With every chunk stored, those that exist are those that are done.
    with zarr.config.set({"array.write_empty_chunks": True}):
        if _is_unfinished(work, job):
            store = zarr.open_array(work, mode="r+")
        else:
            store = zarr.create_array(
                work,
                shape=lazy.shape,
                dtype=lazy.dtype,
                chunks=chunks or shards or _default_chunks(lazy),
                shards=shards,
                compressors=ZstdCodec(level=1, checksum=True),
                attributes={name: v for name, v in attributes.items() if v is not None},
                zarr_format=3,
            )
    try:
        _fill(store, lazy, sources, _finished_chunks(work))
    except BaseException as error:
        if replaces and (not job or isinstance(error, ValueError)):
            _remove(work)
        raise
    if replaces:
        _move_over(work, target)
    zarr.open_array(target, mode="r+").attrs[stores.COMPLETE] = True
    return zarr.open_array(target, mode="r")


def _is_unfinished(place: str, job: str | None) -> bool:
    if not (job and places.exists(f"{place}/zarr.json")):
        return False
    attributes = zarr.open(place, mode="r").attrs
    return attributes.get(_JOB) == job and attributes.get(stores.COMPLETE) is False


def _finished_chunks(place: str) -> set[str]:
    system, root = places.file_system(place)
    files = system.find(root, detail=True)
    for name in files:
        if name.endswith(".partial"):  # left by a writer that was killed
            system.rm_file(name)
    return {name.removeprefix(f"{root}/") for name, facts in files.items() if facts["size"]}


def _move_over(work: str, target: str) -> None:
    if places.is_url(target):  # objects cannot be renamed, only copied
        _remove(target)
        (system, new), (_, old) = places.file_system(work), places.file_system(target)
        names = system.find(new)
        system.copy(names, [old + name.removeprefix(new) for name in names])
        return _remove(work)
    aside = Path(target).rename(f"{target}.{uuid4().hex[:8]}.old")
    Path(work).rename(target)
    _remove(str(aside))


def _remove(place: str) -> None:
    system, path = places.file_system(place)
    with suppress(OSError):
        system.rm(path, recursive=True)


def _as_dask(array: Any) -> da.Array:
    if isinstance(array, Table):
        array = array.to_dask()
    elif isinstance(array, zarr.Array):
        array = da.from_zarr(stores.open_store(array))
    elif issparse(array) or (isinstance(array, np.ndarray) and array.ndim):
        array = _wrap(array)
    if not isinstance(array, da.Array) or not array.ndim:
        raise TypeError(f"write_zarr takes a dask, zarr or NumPy array of rows, not {array!r}.")
    return array


def _wrap(array: Any) -> da.Array:
    """da.from_array would copy the array, and so load all of a memmap."""
    step = _rows_in_block(array)
    edges = [*range(0, array.shape[0] or 1, step), array.shape[0]]
    source = MemmapSource(array) if isinstance(array, np.memmap) else in_memory(array)
    name, zeros = unique_name("array"), (0,) * (array.ndim - 1)
    graph = {
        (name, index, *zeros): Task((name, index, *zeros), _plain, node)
        for index, node in enumerate(source.reads(edges).nodes)
    }
    chunks = (tuple(np.diff(edges).tolist()), *((size,) for size in array.shape[1:]))
    return da.Array(graph, name, chunks, dtype=array.dtype)


def _densified(array: da.Array) -> da.Array:
    """Cut sparse chunks so that each stays small once its zeros are filled in."""
    most = _rows_in_block(array)
    sizes = [min(most, size - done) for size in array.chunks[0] for done in range(0, size, most)]
    if max(array.chunks[0]) > most:
        array = array.rechunk({0: tuple(sizes)})
    return array.map_blocks(dense, meta=np.empty((0, 0), array.dtype))


def _plain(values: Any) -> np.ndarray:
    return unmasked(dense(values))


def _rows_in_block(array: Any) -> int:
    return max(BLOCK_BYTES // max(prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)


def _default_chunks(array: da.Array) -> Shape:
    """Follow the array's own blocks where they are of a fair size, so that no rows move."""
    most, tallest = _rows_in_block(array), max(array.chunks[0])
    least = min(most // 512, array.shape[0])
    rows = (
        most if tallest > most else tallest * -(-least // tallest) if tallest < least else tallest
    )
    return tuple(max(size, 1) for size in (rows, *array.shape[1:]))


def _refuse_overlap(target: str, sources: list[Any]) -> None:
    for source in sources:
        if isinstance(source, zarr.Array):
            stores.require_complete(source)
        place = stores.describe(source) if isinstance(source, zarr.Array) else source.filename
        if place and (places.is_within(target, place) or places.is_within(place, target)):
            raise ValueError(
                f"The output {target} would overwrite the input {place}. Choose another path."
            )


def _require_replaceable(target: str, overwrite: bool) -> None:
    if not overwrite:
        raise FileExistsError(
            f"{target} already exists. Choose another path, or replace it with overwrite=True "
            "(--overwrite)."
        )
    system, path = places.file_system(target)
    try:
        if system.isfile(path) or system.ls(path):
            zarr.open_array(target, mode="r")
    except (ValueError, OSError) as error:
        raise FileExistsError(f"{target} is not a zarr array, so it is never replaced.") from error


def _fill(store: zarr.Array, array: da.Array, sources: list[Any], done: set[str]) -> None:
    if not array.size:
        return
    limits = [(layer.annotations or {}).get(MAX_TASKS) for layer in array.dask.layers.values()]
    # Each stored object has one writer: two would each overwrite the other's rows.
    shape = store.shards or store.chunks
    aligned = array.rechunk(shape)
    graph = dict(aligned.__dask_optimize__(aligned.__dask_graph__(), aligned.__dask_keys__()))
    name, to_confirm = unique_name("write"), stores.shares_to_confirm(sources)
    keys: list[Any] = []
    for index in product(*map(range, aligned.numblocks)):
        if store.metadata.encode_chunk_key(index) in done:
            continue
        region = tuple(
            slice(i * size, (i + 1) * size) for i, size in zip(index, shape, strict=True)
        )
        keys.append(key := (name, *index))
        values = TaskRef((aligned.name, *index))
        graph[key] = Task(key, _write, store, region, values, next(to_confirm))
    scheduler = active_scheduler()
    task_bytes = 4 * max(prod(shape), prod(array.chunksize)) * array.dtype.itemsize
    limits.append(max(usable(scheduler.budget().client) // task_bytes, 1))
    with Progress("write_zarr") as progress:
        progress.begin(Path(stores.describe(store)).name, len(keys), len(keys) * shape[0])
        progress.attach(scheduler)
        scheduler.run(
            Work(cull(graph, keys)[0], keys, keys, progress, min(filter(None, limits)), "write")
        )


def _write(
    store: zarr.Array, region: tuple[slice, ...], values: np.ndarray, read_from: list[zarr.Array]
) -> None:
    for array in (store, *read_from):
        stores.require_visible(array)
    expected = tuple(len(range(size)[part]) for size, part in zip(store.shape, region, strict=True))
    if values.shape != expected:
        raise ValueError(
            f"The array declares a chunk of shape {expected}, but gave {values.shape}."
        )
    store[region] = _plain(values)
