"""Parquet files, with numeric columns or one column of lists."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from dkcode import places
from dkcode.data.formats.columns import choose_columns
from dkcode.data.formats.layout import Opened, Reading, table_of
from dkcode.data.sources import shaped
from dkcode.data.sources.stored import BadRows, StoredSource
from dkcode.extras import require

_BATCH_BYTES = 2**22


def open_parquet(place: str, reading: Reading, name: str | None = None) -> Opened:
    name = name or places.shown(place)
    with _parquet_file(place) as file:
        schema = file.schema_arrow
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        fields = [f for f in schema if f.name not in index or f.name in (reading.columns or ())]
        kinds = {field.name: _kind(field.type) for field in fields}
        columns = choose_columns(name, kinds, reading.columns)
        is_list = [kinds[column] for column in columns] == ["list"]
        source = _ParquetSource(file, place, name, columns, is_list)
    return table_of(source, None if is_list else columns, columns=reading.columns)


class _ParquetSource(StoredSource):
    def __init__(self, file: Any, place: str, name: str, columns: list[str], is_list: bool) -> None:
        self._place, self.name, self._columns, self._is_list = place, name, columns, is_list
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        types, width = [file.schema_arrow.field(column).type for column in columns], len(columns)
        if is_list:
            heads = (
                batch[0].drop_null()[:1].to_pylist()
                for batch in file.iter_batches(16, columns=columns)
            )
            types, width = [types[0].value_type], next((len(head[0]) for head in heads if head), 0)
        is_single = all(str(kind) in ("float", "halffloat") for kind in types)
        super().__init__(shaped((self._starts[-1], width), "f4" if is_single else "f8"))

    @property
    def boundaries(self) -> Sequence[int]:
        return sorted(set(self._starts[:-1])) or [0]

    def read_bytes(self, n_rows: int) -> int:
        # Each column has a buffer, a dictionary and a page of its own.
        buffers = min(2**21 * len(self._columns), 2 * self._tallest * self.row_bytes)
        return n_rows * self.row_bytes + 8 * _BATCH_BYTES + buffers

    def slowness(self) -> str | None:
        if self._tallest * self.row_bytes > 2**28:
            return "Its row groups are large, so each may be decoded several times a pass."
        return None

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, self.shape[1]), self.dtype)
        first = bisect_right(self._starts, start) - 1
        groups, row = range(first, bisect_right(self._starts, stop - 1)), self._starts[first]
        size = max(_BATCH_BYTES // self.row_bytes, 1)
        with _parquet_file(self._place) as file:
            for group in groups:
                for batch in file.iter_batches(size, [group], self._columns, use_threads=False):
                    begin, end = max(start, row), min(stop, row + len(batch))
                    if begin < end:
                        part = batch.slice(begin - row, end - begin)
                        self._fill(rows[begin - start : end - start], part, begin)
                    if (row := row + len(batch)) >= stop:
                        return rows
        raise EOFError(f"it ends at row {row}")

    @property
    def _tallest(self) -> int:
        return int(np.diff(self._starts).max(initial=0))

    def _fill(self, rows: np.ndarray, batch: Any, start: int) -> None:
        def values(array: Any) -> np.ndarray:  # a null becomes NaN
            return array.cast(self.dtype.name, safe=False).to_numpy(zero_copy_only=False)

        if not self._is_list:
            rows[...] = np.array([values(batch[name]) for name in self._columns]).T
            return
        import pyarrow.compute

        lengths = pyarrow.compute.list_value_length(batch[0]).fill_null(-1).to_numpy()
        if len(odd := np.flatnonzero((lengths != rows.shape[1]) & (lengths >= 0))):
            raise BadRows(
                f"The lists in {self.name} are ragged: row {start + odd[0]} has {lengths[odd[0]]} "
                f"values, and the first has {rows.shape[1]}."
            )
        rows[lengths < 0] = np.nan
        rows[lengths >= 0] = values(batch[0].flatten()).reshape(-1, rows.shape[1])


@contextmanager
def _parquet_file(place: str) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "Reading Parquet or CSV", "io")
    system, path = places.file_system(place) if places.is_url(place) else (None, place)
    # Without a buffer, a column of a row group is read whole.
    with parquet.ParquetFile(path, filesystem=system, buffer_size=2**16, pre_buffer=False) as file:
        yield file


def _kind(kind: Any) -> str:
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return "list" if _kind(kind.value_type) == "number" else str(kind)
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    if any(test(kind) for test in tests):
        return "number"
    return "text" if "string" in str(kind) else str(kind)
