"""Rows from zarr arrays."""

import base64
import warnings
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import zarr
from dask.task_spec import DataNode, Task, TaskRef

from dkcode.data import stores
from dkcode.data.scheduler import unique_name
from dkcode.data.sources.base import Reads, Source


class ZarrSource(Source):
    """A zarr array. Shards are read by their inner chunks."""

    def __init__(self, array: zarr.Array) -> None:
        if array.attrs.get("scale_factor", 1) != 1 or array.attrs.get("add_offset", 0) != 0:
            raise ValueError(
                f"{stores.describe(array)} holds packed values (scale_factor, add_offset). "
                "Open it with xarray, which decodes them, and pass the variable's .data."
            )
        super().__init__(array)

    @property
    def boundaries(self) -> Sequence[int]:
        return range(0, self.shape[0], self.array.chunks[0])

    @property
    def least_rows(self) -> int:
        # A chunk is decoded whole, so a block smaller than one chunk saves little memory.
        chunk_rows = prod(self.array.chunks) // prod(self.shape[1:])
        return min(max(chunk_rows, super().least_rows), max(self._tallest, super().least_rows))

    @property
    def _tallest(self) -> int:
        return min(self.array.chunks[0], self.shape[0])

    def warn_of_waste(self, n_rows: int) -> None:
        if (repeats := -(-self._tallest // n_rows)) > 2:
            warnings.warn(
                f"The chunks of {stores.describe(self.array)} are too tall for the memory limit, "
                f"so each is decoded {repeats} times a pass. Chunks of whole rows are read once.",
                stacklevel=1,
            )

    def read_bytes(self, n_rows: int) -> int:
        # The rows, and the chunks on their way in, both compressed and not.
        block = n_rows * self.row_bytes
        return block + 2 * max(block, prod(self.array.chunks) * self.array.dtype.itemsize)

    def reads(self, edges: Sequence[int]) -> Reads:
        key = unique_name("store")
        nodes = [Task(None, _read_zarr, TaskRef(key), a, b) for a, b in pairwise(edges)]
        return Reads(nodes, {key: DataNode(key, self.array)})


def _read_zarr(array: zarr.Array, start: int, stop: int) -> np.ndarray:
    try:
        if array.ndim == 1 or stop - start >= array.chunks[0] or array.chunks[1] >= array.shape[1]:
            rows = np.asarray(array[start:stop])
        else:  # chunks taller than the block: decode only a block's worth at a time
            rows = np.empty((stop - start, array.shape[1]), array.dtype)
            step = array.chunks[1] * max(rows.size // prod(array.chunks), 1)
            for column in range(0, rows.shape[1], step):
                rows[:, column : column + step] = array[start:stop, column : column + step]
    except (ValueError, RuntimeError, EOFError, OSError) as error:
        raise OSError(
            f"Cannot read rows {start} to {stop - 1} of {stores.describe(array)}; "
            f"a chunk may be damaged: {error}"
        ) from error
    stores.require_visible(array)
    _refuse_missing_marks(array, rows, start)
    return rows


def _refuse_missing_marks(array: zarr.Array, rows: np.ndarray, start: int) -> None:
    """Climate-and-forecast metadata names numbers that stand for missing values."""
    declared = [array.attrs.get("_FillValue"), array.attrs.get("missing_value")]
    if "_ARRAY_DIMENSIONS" in array.attrs:  # where xarray puts _FillValue in zarr format 2
        declared.append(array.metadata.fill_value)
    for mark in declared:
        if mark is None or mark == "NaN":
            continue
        value: Any = np.frombuffer(base64.b64decode(mark), "<f8") if isinstance(mark, str) else mark
        if np.isnan(value).all():
            continue
        missing = np.isin(rows, np.asarray(value).astype(rows.dtype))
        if missing.any():
            place = np.unravel_index(missing.argmax(), rows.shape)
            raise ValueError(
                f"Row {start + place[0]} of {stores.describe(array)} holds {rows[place]!s}, which "
                "its metadata marks as a missing value. Drop or fill missing values first."
            )
