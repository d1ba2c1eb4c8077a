"""Write an array to zarr without losing rows, the input, or an earlier output."""

import os
import shutil
from itertools import product
from math import prod
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import zarr
from dask.task_spec import Task, TaskRef
from scipy.sparse import issparse
from zarr.codecs import ZstdCodec

from dkcode.data import stores
from dkcode.data.blocks import MAX_TASKS
from dkcode.data.budget import usable
from dkcode.data.plan import BLOCK_BYTES
from dkcode.data.progress import Progress
from dkcode.data.scheduler import active_scheduler, unique_name
from dkcode.data.sources import MemmapSource, in_memory, unmasked
from dkcode.matrices import dense

Shape = tuple[int, ...]


def write_zarr(
    array: Any,
    path: str | os.PathLike[str],
    *,
    chunks: Shape | None = None,
    shards: Shape | None = None,
    overwrite: bool = False,
) -> zarr.Array:
    """Compute an array block by block into a checksummed zarr store, and return it for reading.

    Until the last chunk is written, the store is marked incomplete and dkcode refuses to read it.

    Parameters
    ----------
    array : dask, zarr, NumPy or SciPy sparse array
        Such as the result of `transform` or `predict`. Sparse rows are stored with their zeros.
    path : path
        On a cluster, every worker must see it.
    chunks, shards : tuple of int, optional
        The stored layout. By default, chunks hold whole rows and are at most 32 MB.
    overwrite : bool, default=False
        Replace a zarr array at `path`, once the new one is complete. Nothing else is ever
        replaced, and neither is a store that `array` is read from.
    """
    if "://" in os.fspath(path):
        raise ValueError(f"write_zarr needs a path on a file system, not the URL {path}.")
    target = Path(path).expanduser().resolve()
    lazy = _as_dask(array)
    sources = list(stores.arrays_behind([array, lazy.dask], (zarr.Array, np.memmap)))
    _check_destination(target, sources, overwrite)
    if np.isnan(lazy.shape).any():
        lazy = lazy.copy().compute_chunk_sizes()
    if issparse(lazy._meta):
        lazy = _densified(lazy)
    replaces = target.exists()
    work = target.with_name(f"{target.name}.{uuid4().hex[:8]}.partial") if replaces else target
    if chunks is None:
        chunks = shards or _default_chunks(lazy)
    store = zarr.create_array(
        work,
        shape=lazy.shape,
        dtype=lazy.dtype,
        chunks=chunks,
        shards=shards,
        compressors=ZstdCodec(level=1, checksum=True),
        attributes={stores.COMPLETE: False},
        zarr_format=3,
    )
    try:
        _fill(store, lazy, sources)
    except BaseException:
        if replaces:
            shutil.rmtree(work, ignore_errors=True)
        raise
    store.attrs[stores.COMPLETE] = True
    if replaces:
        old = target.rename(work.with_suffix(".old"))
        work.rename(target)
        shutil.rmtree(old)
    return zarr.open_array(target, mode="r")


def _as_dask(array: Any) -> da.Array:
    if isinstance(array, zarr.Array):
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


def _check_destination(target: Path, sources: list[Any], overwrite: bool) -> None:
    for source in sources:
        if isinstance(source, zarr.Array):
            stores.require_complete(source)
        place = stores.local_path(source) if isinstance(source, zarr.Array) else source.filename
        if place is not None:
            place = Path(place).resolve()
            if target.is_relative_to(place) or place.is_relative_to(target):
                raise ValueError(
                    f"The output {target} would overwrite the input {place}. Choose another path."
                )
    if not target.exists():
        return
    if not overwrite:
        raise FileExistsError(
            f"{target} already exists. Choose another path, or replace it with overwrite=True "
            "(--overwrite)."
        )
    try:
        if target.is_file() or any(target.iterdir()):
            zarr.open_array(target, mode="r")
    except (ValueError, OSError) as error:
        raise FileExistsError(f"{target} is not a zarr array, so it is never replaced.") from error


def _fill(store: zarr.Array, array: da.Array, sources: list[Any]) -> None:
    if not array.size:
        return
    limits = [(layer.annotations or {}).get(MAX_TASKS) for layer in array.dask.layers.values()]
    # Each stored object has one writer: two would each overwrite the other's rows.
    shape = store.shards or store.chunks
    aligned = array.rechunk(shape)
    graph = dict(aligned.__dask_optimize__(aligned.__dask_graph__(), aligned.__dask_keys__()))
    name, keys, to_confirm = unique_name("write"), [], stores.shares_to_confirm(sources)
    for index in product(*map(range, aligned.numblocks)):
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
        progress.begin(Path(stores.describe(store)).name, len(keys))
        scheduler.run(graph, list(keys), keys, progress, min(filter(None, limits)))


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
