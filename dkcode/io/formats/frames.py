"""pandas and dask data frames and series."""

from typing import Any

import numpy as np
from dask.utils import M

from dkcode import tuning
from dkcode.io.formats.arrays import dask_source, open_dask, open_in_memory
from dkcode.io.formats.columns import NO_LIST, choose_columns, rows_of_lists
from dkcode.io.formats.layout import Opened, Reading, table_of
from dkcode.io.sources import in_memory

_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal")


def open_frame(frame: Any, reading: Reading) -> Opened:
    if frame.ndim == 1:
        return _open_series(frame, reading)
    labels = list(map(str, frame.columns))
    wanted = set(labels if reading.columns is None else map(str, reading.columns))
    kinds = [
        # Looking into a lazy column has a cost, which one that is not wanted need not pay.
        _kind(frame.iloc[:, place]) if dtype.kind == "O" and label in wanted else _type_kind(dtype)
        for place, (label, dtype) in enumerate(zip(labels, frame.dtypes, strict=True))
    ]
    places = choose_columns("The data frame", labels, kinds, reading.columns)
    if [kinds[place] for place in places] == ["list"]:
        return table_of(_lists(frame.iloc[:, places[0]]), columns=reading.columns)
    if reading.columns is not None:
        frame = frame.iloc[:, places]
    names = list(frame.columns) if all(isinstance(name, str) for name in frame.columns) else None
    if _is_lazy(frame):
        array = frame.astype(_float_type(*frame.dtypes)).to_dask_array()
        return table_of(dask_source(array), names, columns=reading.columns)
    return table_of(open_in_memory(frame, Reading()).source, names, columns=reading.columns)


def _open_series(series: Any, reading: Reading) -> Opened:
    """Lists make a matrix, and numbers a vector."""
    kind = _kind(series) if series.dtype.kind == "O" else _type_kind(series.dtype)
    if kind == "list":
        return table_of(_lists(series))
    if not _is_lazy(series):
        return open_in_memory(series, reading)
    choose_columns("The series", [str(series.name)], [kind], None)
    return open_dask(series.astype(_float_type(series.dtype)).to_dask_array(), reading)


def _is_lazy(data: Any) -> bool:
    return hasattr(data, "__dask_graph__")


def _float_type(*dtypes: Any) -> type:
    return np.float32 if all(d.kind == "f" and d.itemsize == 4 for d in dtypes) else np.float64


def _type_kind(dtype: Any) -> str:
    return "number" if dtype.kind in "biuf" else "text" if dtype.kind in "OU" else str(dtype)


def _kind(column: Any) -> str:
    """Say what a column of objects holds, in the words of `choose_columns`."""
    from pandas import CategoricalDtype
    from pandas.api.types import infer_dtype

    if isinstance(column.dtype, CategoricalDtype):
        return "text"
    cells = _known_cells(column)
    if len(cells) and all(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        first = np.asarray(cells.iloc[0])
        is_flat = first.ndim == 1 and (first.dtype.kind in "biuf" or infer_dtype(first) in _NUMBERS)
        return "list" if is_flat else "lists of other things"
    if infer_dtype(cells) in _NUMBERS:
        return "number"
    if _is_lazy(column) and len(cells) and str(cells.iloc[0]).startswith("["):
        return "lists as text, which dask makes of them unless dataframe.convert-string is False"
    return "text"


def _known_cells(column: Any) -> Any:
    """The cells that are not missing; of a lazy column, only the first few."""
    if not _is_lazy(column):
        return column.dropna()
    for part in column.dropna().partitions:
        head = part.map_partitions(M.head, tuning.EXAMINED_FRAME_CELLS, meta=part._meta)
        if len(cells := head.compute()):
            break
    return cells


def _lists(column: Any) -> Any:
    first = np.asarray(_known_cells(column).iloc[0])
    if arrow := getattr(column.dtype, "pyarrow_dtype", None):  # its cells come as Python's lists
        first = np.empty(len(first), arrow.value_type.to_pandas_dtype())
    width, dtype = len(first), _float_type(first.dtype)
    name = "the series" if column.name is None else str(column.name)
    if not _is_lazy(column):
        return in_memory(_stacked(column, width, dtype, name, first_row=0))
    meta: np.ndarray = np.empty((0, width), dtype)
    return dask_source(column.map_partitions(_stacked, width, dtype, name, meta=meta))


def _stacked(
    column: Any, width: int, dtype: Any, name: str, first_row: int | None = None
) -> np.ndarray:
    lists = [np.asarray(cell, dtype).ravel() for cell in column.dropna()]
    lengths = np.full(len(column), NO_LIST)
    lengths[column.notna().to_numpy()] = list(map(len, lists))
    values = np.concatenate([np.empty(0, dtype), *lists])
    return rows_of_lists(values, lengths, width, name, first_row)
