"""NumPy, SciPy and dask arrays, and .npy files."""

import os
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from dkcode import places, tuning
from dkcode.io.formats.graphs import files_behind
from dkcode.io.formats.layout import Opened, Reading, arrange, table_of
from dkcode.io.sources import DaskSource, MemmapSource, in_memory, unmasked
from dkcode.io.sources.chunked import ChunkedSource
from dkcode.io.sources.raw import RawArray, open_file


def open_in_memory(data: Any, reading: Reading) -> Opened:
    """Open an array or a list. Its values are checked later, as they are read."""
    if issparse(data) and data.ndim == 2:
        axes, _, layout, used = arrange(data.shape, None, reading)
        return Opened(in_memory(data if axes == [0, 1] else data.T), layout, used)
    is_mapped = isinstance(data, np.memmap) and data.nbytes > tuning.SMALL_MEMMAP_BYTES
    is_plain = type(data) is np.ndarray and data.dtype.kind in "biuf"
    if not (is_mapped or is_plain):
        data = data.toarray() if issparse(data) else data
        data = check_array(
            unmasked(data) if isinstance(data, np.ma.MaskedArray) else data,
            accept_sparse=True,  # as a data frame may be
            ensure_all_finite=False,
            ensure_2d=False,
            allow_nd=True,
            ensure_min_samples=0,
            ensure_min_features=0,
        )
    if issparse(data) or not data.ndim:
        return table_of(in_memory(data))
    axes, n_sample_axes, layout, used = arrange(data.shape, None, reading)
    data = data.transpose(axes)
    if data.ndim > 2 or n_sample_axes > 1:
        if is_mapped and not data.flags.c_contiguous:  # reshaping would load it
            source = ChunkedSource(data, "the memmap", range(data.ndim), n_sample_axes)
            source.files = [str(data.filename)] if data.filename else []
            return Opened(source, layout, used)
        data = data.reshape(prod(layout.sample_shape), prod(layout.feature_shape))
    return Opened(MemmapSource(data) if is_mapped else in_memory(data), layout, used)


def open_dask(
    array: da.Array, reading: Reading, dims: Any = None, coordinates: Any = dict
) -> Opened:
    if isinstance(array._meta, np.ma.MaskedArray) and array.dtype.kind in "biu":
        array = array.astype(np.float64)  # so that what is masked can be NaN
    if array.ndim <= 2 and not reading.sample_dims and not dims:
        return table_of(dask_source(array))
    if np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    axes, n_sample_axes, layout, used = arrange(array.shape, dims, reading, coordinates)
    array = array if axes == sorted(axes) else array.transpose(axes)
    if array.ndim > 2 or n_sample_axes > 1:
        # dask can join only those axes whose chunks are whole, but for the first of each kind.
        whole = {axis: -1 for axis in range(array.ndim) if axis not in (0, n_sample_axes)}
        array = array.rechunk(whole).reshape(prod(layout.sample_shape), prod(layout.feature_shape))
    return Opened(dask_source(array), layout, used)


def dask_source(array: da.Array) -> DaskSource:
    source = DaskSource(array)
    source.files = [*source.files, *files_behind(array.dask)]
    return source


def open_npy(place: str, reading: Reading) -> Opened:
    with open_file(place) as file:
        shape, is_fortran, dtype = npy_header(file)
        offset, size = file.tell(), file.seek(0, os.SEEK_END)
    end = offset + prod(shape) * dtype.itemsize
    if size < end and not dtype.hasobject:
        raise EOFError(f"it has {size:,} bytes of {end:,}")
    inner = [shape[:axis] if is_fortran else shape[axis + 1 :] for axis in range(len(shape))]
    strides = [prod(sizes) * dtype.itemsize for sizes in inner]
    stored = RawArray(file if places.is_url(place) else place, offset, shape, dtype, strides)
    axes, n_sample_axes, layout, used = arrange(shape, None, reading)
    return Opened(ChunkedSource(stored, places.shown(place), axes, n_sample_axes), layout, used)


def npy_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except ValueError as error:
        raise OSError(str(error)) from None
