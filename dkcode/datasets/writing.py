"""Write an array to zarr without losing rows, the input, or an earlier output."""

from collections.abc import Iterable, Sequence
from math import ceil, prod
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.array.core import slices_from_chunks
from dask.optimization import cull
from dask.task_spec import Task, TaskRef
from scipy.sparse import issparse

from dkcode import places, tuning
from dkcode.datasets.table import Table
from dkcode.io import stores
from dkcode.io.destinations import destination, lies_in
from dkcode.io.formats.graphs import packed_array_of, require_decoded
from dkcode.io.keys import unique_name
from dkcode.io.lost_chunks import CODEC
from dkcode.io.output_store import ChunkWriter, OutputStore
from dkcode.io.sources import MemmapSource, in_memory, unmasked
from dkcode.io.sources.chunked import packing_of
from dkcode.io.watch import Watch
from dkcode.matrices import dense
from dkcode.runtime import MAX_TASKS, Run, Work, require_room, usable

Shape = tuple[int, ...]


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
    Of two writers to one path, one wins whole.

    Parameters
    ----------
    array : dask, zarr, NumPy or SciPy sparse array, or the result of `open_data`
        Such as the result of `transform` or `predict`. Sparse rows are stored with their zeros,
        and packed or masked values decoded.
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
    job: Sequence[str] = (),
) -> zarr.Array:
    """`job` has digests of what is written. An unfinished store that bears one is finished."""
    target, lazy = destination(path), _as_dask(array)
    _refuse_overlap(target, stores.arrays_behind([array, lazy.dask], (zarr.Array, np.memmap)))
    sources = list(stores.arrays_behind(lazy.dask))
    for source in sources:
        stores.require_complete(source)
    store = OutputStore(target, overwrite, job)
    if np.isnan(lazy.shape).any():
        lazy = lazy.copy().compute_chunk_sizes()
    if issparse(lazy._meta):
        lazy = _densified(lazy)
    names = array.feature_names if isinstance(array, Table) else None
    template = zarr.create_array(
        {},
        shape=lazy.shape,
        dtype=lazy.dtype,
        chunks=chunks or shards or _default_chunks(lazy),
        shards=shards,
        compressors=CODEC,
        attributes={} if names is None else {stores.FEATURE_NAMES: names},
        zarr_format=3,
    )
    with store.writing(template) as writer:
        _fill(writer, lazy, sources)
        for watch in stores.arrays_behind(lazy.dask, Watch):  # a change late in the write
            watch.check()
    return zarr.open_array(target if places.is_url(target) else Path(target), mode="r")


def _as_dask(array: Any) -> da.Array:
    if isinstance(array, Table):
        array = array.to_dask()
    elif isinstance(array, zarr.Array):
        array = da.from_zarr(array)
    elif issparse(array) or (isinstance(array, np.ndarray) and array.ndim):
        array = _wrap(array)
    if not isinstance(array, da.Array) or not array.ndim:
        raise TypeError(f"write_zarr takes a dask, zarr or NumPy array of rows, not {array!r}.")
    return _decoded(array)


def _decoded(array: da.Array) -> da.Array:
    """The new store declares no packing, so it must hold the values that are meant."""
    packed, opened = packed_array_of(array), stores.with_opened_stores(array)
    if isinstance(packed, zarr.Array):
        decode = packing_of(packed).decode
        return opened.map_blocks(decode, meta=decode(array._meta))
    if packed is not None:
        require_decoded(array)
    return opened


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
    return max(tuning.BLOCK_BYTES // max(prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)


def _default_chunks(array: da.Array) -> Shape:
    """Follow the array's own blocks where they are of a fair size, so that no rows move."""
    most, tallest = _rows_in_block(array), max(array.chunks[0])
    least = min(most // tuning.CHUNKS_A_BLOCK, array.shape[0])
    rows = min(tallest, most)
    if tallest < least:
        rows = tallest * ceil(least / tallest)  # whole blocks
    return tuple(max(size, 1) for size in (rows, *array.shape[1:]))


def _refuse_overlap(target: str, sources: Iterable[Any]) -> None:
    found = {stores.place_of(s) if isinstance(s, zarr.Array) else s.filename for s in sources}
    for place in filter(None, found):
        if lies_in(target, place) or lies_in(place, target):
            raise ValueError(
                f"The output {places.shown(target)} would overwrite the input "
                f"{places.shown(place)}. Choose another path."
            )


def _fill(store: ChunkWriter, array: da.Array, sources: list[zarr.Array]) -> None:
    if not array.size:
        return
    limits = [(layer.annotations or {}).get(MAX_TASKS) for layer in array.dask.layers.values()]
    # Each stored object has one writer: two would each overwrite the other's rows.
    shape, done = store.object_shape, store.finished_chunks()
    aligned = array.rechunk(shape)
    graph = dict(aligned.__dask_optimize__(aligned.__dask_graph__(), aligned.__dask_keys__()))
    name, to_confirm = unique_name("write"), stores.shares_to_confirm(sources)
    keys: list[Any] = []
    regions = slices_from_chunks(aligned.chunks)
    for index, region in zip(np.ndindex(aligned.numblocks), regions, strict=True):
        if store.metadata.encode_chunk_key(index) in done:
            continue
        keys.append(key := (name, *index))
        values = TaskRef((aligned.name, *index))
        graph[key] = Task(key, _write, store, region, values, next(to_confirm))
    run = Run("write_zarr").stage("write")
    task_bytes = 4 * max(prod(shape), prod(array.chunksize)) * array.dtype.itemsize
    budget = run.executor.budget()
    if not budget.workers:  # a stored object's values, and their copies on the way to the codec
        require_room("this process", budget.client, 3 * prod(shape) * array.dtype.itemsize)
    limits.append(max(usable(budget.client) // task_bytes, 1))
    with run:
        run.progress.begin(store.name, len(keys), len(keys) * shape[0])
        executor = run.executor.limited(min(filter(None, limits)))
        executor.run(Work(cull(graph, keys)[0], keys, dict.fromkeys(keys, 1), run.monitor()))


def _write(
    store: ChunkWriter, region: tuple[slice, ...], values: np.ndarray, read_from: list[zarr.Array]
) -> None:
    for array in read_from:
        stores.require_visible(array)
    if values.shape != (shape := tuple(part.stop - part.start for part in region)):
        raise ValueError(f"The array declares a chunk of shape {shape}, but gave {values.shape}.")
    store.write(region, _plain(values))
