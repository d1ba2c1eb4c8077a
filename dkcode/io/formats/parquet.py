"""Parquet files, with numeric columns or one column of lists."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import accumulate
from typing import Any

import numpy as np

from dkcode import places, tuning
from dkcode.extras import require
from dkcode.io.formats.columns import NO_LIST, choose_columns, require_distinct, rows_of_lists
from dkcode.io.formats.layout import Opened, Reading, table_of
from dkcode.io.sources.raw import RemoteFile
from dkcode.io.sources.stored import StoredSource

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
# What pyarrow's reader of one column takes: when empty, and for a dictionary and a page of values.
_READER_BYTES, _PAGES_BYTES = 2**15, 2**21


def open_parquet(place: str, reading: Reading) -> Opened:
    name = places.shown(place)
    # A web server may send only whole files.
    origin = RemoteFile.at(place) if places.is_web(place) else place
    with _parquet_file(origin) as file:
        schema = file.schema_arrow  # which is built anew at each use
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        fields = [f for f in schema if f.name not in index or f.name in (reading.columns or ())]
        names, kinds = [field.name for field in fields], [_kind(field.type) for field in fields]
        chosen = [fields[p] for p in choose_columns(name, names, kinds, reading.columns)]
        columns = [field.name for field in chosen]
        require_distinct(name, names, columns)  # pyarrow finds a column by its name
        source = _ParquetSource(file, origin, name, chosen)
    return table_of(source, None if source.is_list else columns, columns=reading.columns)


class _ParquetSource(StoredSource):
    def __init__(self, file: Any, origin: str | RemoteFile, name: str, fields: list[Any]) -> None:
        self._origin, self.is_list = origin, [_kind(field.type) for field in fields] == ["list"]
        self._columns = [field.name for field in fields]
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self._tallest = int(np.diff(self._starts).max(initial=0))
        types, width = [field.type for field in fields], len(fields)
        if self.is_list:
            # The first list that is not missing gives the width.
            batches = file.iter_batches(tuning.PARQUET_HEAD_ROWS, columns=self._columns)
            heads = (batch[0].drop_null()[:1].to_pylist() for batch in batches)
            types, width = [types[0].value_type], next((len(head[0]) for head in heads if head), 0)
        is_single = all(str(kind) in ("float", "halffloat") for kind in types)
        super().__init__(name, (self._starts[-1], width), "f4" if is_single else "f8")

    @property
    def boundaries(self) -> Sequence[int]:
        return sorted(set(self._starts[:-1])) or [0]

    def read_bytes(self, n_rows: int) -> int:
        buffers = min(_PAGES_BYTES * len(self._columns), 2 * self._tallest * self.row_bytes)
        buffers += _READER_BYTES * len(self._columns)
        batch = max(tuning.PARQUET_BATCH_BYTES, self._batch_rows(n_rows) * self.row_bytes)
        # The rows, and the copies of a batch as it is decoded, cast, stacked and transposed.
        return n_rows * self.row_bytes + 4 * (tuning.PARQUET_BATCH_BYTES + batch) + buffers

    def slowness(self) -> str | None:
        if self._tallest * self.row_bytes > tuning.TALL_CHUNK_BYTES:
            return "Its row groups are large, so each may be decoded several times a pass."
        return None

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, self.shape[1]), self.dtype)
        first = bisect_right(self._starts, start) - 1
        groups, row = range(first, bisect_right(self._starts, stop - 1)), self._starts[first]
        size = self._batch_rows(stop - start)
        with _parquet_file(self._origin) as file:
            for group in groups:
                for batch in file.iter_batches(size, [group], self._columns, use_threads=False):
                    begin, end = max(start, row), min(stop, row + len(batch))
                    if begin < end:
                        part = batch.slice(begin - row, end - begin)
                        rows[begin - start : end - start] = self._rows_of(part, begin)
                    if (row := row + len(batch)) >= stop:
                        return rows
        raise EOFError(f"it ends at row {row}")

    def _batch_rows(self, n_rows: int) -> int:
        least = 1 if self.is_list else min(n_rows, tuning.PARQUET_LEAST_BATCH_ROWS)
        return max(tuning.PARQUET_BATCH_BYTES // self.row_bytes, least)

    def _rows_of(self, batch: Any, start: int) -> np.ndarray:
        import pyarrow.compute

        kind = pyarrow.from_numpy_dtype(self.dtype)

        def values(array: Any) -> np.ndarray:  # a null becomes NaN
            floats = array if array.type == kind else array.cast(kind, safe=False)
            return floats.to_numpy(zero_copy_only=False)

        if not self.is_list:
            return np.array([values(column) for column in batch.select(self._columns).columns]).T
        lengths = pyarrow.compute.list_value_length(batch[0]).fill_null(NO_LIST).to_numpy()
        return rows_of_lists(values(batch[0].flatten()), lengths, self.shape[1], self.name, start)


@contextmanager
def _parquet_file(origin: str | RemoteFile) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "Reading Parquet", "io")
    system, path = None, copy(origin)  # each thread has its own position in a remote file
    if isinstance(origin, str) and places.is_url(origin):
        system, path = places.file_system(origin)
    buffering = {"buffer_size": tuning.PARQUET_BUFFER_BYTES, "pre_buffer": False}
    with parquet.ParquetFile(path, filesystem=system, **buffering) as file:
        yield file


def _kind(kind: Any) -> str:
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return "list" if _kind(kind.value_type) == "number" else str(kind)
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    if any(test(kind) for test in tests):
        return "number"
    return "text" if "string" in str(kind) else str(kind)
