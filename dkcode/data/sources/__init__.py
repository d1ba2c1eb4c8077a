"""Arrays of every supported kind, as graph nodes that read ranges of rows."""

import os
from typing import Any

import dask.array as da
import numpy as np
import zarr
from scipy.sparse import issparse

from dkcode.data.sources.base import Reads, Source, unmasked
from dkcode.data.sources.from_dask import DaskSource
from dkcode.data.sources.from_numpy import ArraySource, MemmapSource
from dkcode.data.sources.from_scipy import SparseSource
from dkcode.data.sources.from_zarr import ZarrSource
from dkcode.data.stores import open_store

__all__ = ["ArraySource", "MemmapSource", "Reads", "Source", "in_memory", "open_lazy", "unmasked"]

# joblib turns arrays in memory into memmaps unasked, and their results should stay in memory.
_SMALL_MEMMAP_BYTES = 2**25


def in_memory(array: Any) -> Source:
    return SparseSource(array) if issparse(array) else ArraySource(array)


def open_lazy(data: Any) -> Source | None:
    """Return the source for data that must not be loaded, or None if it is in memory."""
    if isinstance(data, str | os.PathLike | zarr.Array):
        return ZarrSource(open_store(data))
    if isinstance(data, da.Array):
        return DaskSource(data)
    if isinstance(data, np.memmap) and data.nbytes > _SMALL_MEMMAP_BYTES:
        return MemmapSource(data)
    if any(hasattr(type(data), name) for name in ("chunks", "__dask_graph__", "store_path")):
        raise TypeError(
            f"dkcode does not read a {type(data).__name__} directly, as that could load it whole. "
            "Pass a zarr array or a dask array made from it."
        )
    return None
