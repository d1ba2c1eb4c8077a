"""NumPy, SciPy and dask arrays, and .npy files."""

from math import prod
from typing import Any

import dask.array as da
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from dkcode.data.formats.layout import Opened, Reading, arrange, table_of
from dkcode.data.sources import DaskSource, MemmapSource, in_memory, unmasked
from dkcode.data.sources.chunked import ChunkedSource
from dkcode.data.sources.packing import Packing

# joblib turns arrays in memory into memmaps unasked, and their results should stay in memory.
SMALL_MEMMAP_BYTES = 2**25


def open_in_memory(data: Any, reading: Reading) -> Opened:
    """Its values are checked later, as they are read."""
    if issparse(data) and data.ndim == 2:
        axes, _, layout, used = arrange(data.shape, None, reading)
        return Opened(in_memory(data if axes == [0, 1] else data.T), layout, used)
    is_mapped = isinstance(data, np.memmap) and data.nbytes > SMALL_MEMMAP_BYTES
    if not is_mapped:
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
    axes, n_leading, layout, used = arrange(data.shape, None, reading)
    data = data.transpose(axes)
    if data.ndim > 2 or n_leading > 1:
        if is_mapped and not data.flags.c_contiguous:  # reshaping would load it
            whole = range(data.ndim)
            source = ChunkedSource(data, "the memmap", None, Packing(), whole, n_leading)
            return Opened(source, layout, used)
        data = data.reshape(prod(layout.sample_shape), prod(layout.feature_shape))
    return Opened(MemmapSource(data) if is_mapped else in_memory(data), layout, used)


def open_dask(
    array: da.Array, reading: Reading, dims: Any = None, coordinates: Any = dict
) -> Opened:
    is_plain = array.ndim <= 2 and not reading.sample_dims and not dims
    if is_plain:
        return table_of(DaskSource(array))
    if np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    axes, n_leading, layout, used = arrange(array.shape, dims, reading, coordinates)
    array = array if axes == sorted(axes) else array.transpose(axes)
    if array.ndim > 2 or n_leading > 1:
        # dask can join only those axes whose chunks are whole, but for the first of each kind.
        whole = {axis: -1 for axis in range(array.ndim) if axis not in (0, n_leading)}
        array = array.rechunk(whole).reshape(prod(layout.sample_shape), prod(layout.feature_shape))
    return Opened(DaskSource(array), layout, used)


def open_npy(path: str, reading: Reading) -> Opened:
    stored = _NpyFile(path)
    axes, n_leading, layout, used = arrange(stored.shape, None, reading)
    return Opened(ChunkedSource(stored, path, None, Packing(), axes, n_leading), layout, used)


class _NpyFile:
    """Mapped anew for each read: the pages of a lasting map would count as memory in use."""

    def __init__(self, path: str) -> None:
        self._path = path
        mapped = np.lib.format.open_memmap(path, "r")
        self.shape, self.dtype = mapped.shape, mapped.dtype
        self._offset, self._order = mapped.offset, "C" if mapped.flags.c_contiguous else "F"

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        layout: Any = self._offset, self.shape, self._order
        return np.array(np.memmap(self._path, self.dtype, "r", *layout)[index])
