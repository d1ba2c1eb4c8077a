"""pandas and dask data frames."""

from typing import Any

import numpy as np

from dkcode.data.formats.arrays import open_in_memory
from dkcode.data.formats.columns import choose_columns
from dkcode.data.formats.layout import Opened, Reading, table_of
from dkcode.data.sources import DaskSource


def open_frame(frame: Any, reading: Reading) -> Opened:
    is_lazy = hasattr(frame, "__dask_graph__")
    kinds = {
        str(name): _kind(dtype, None if is_lazy else frame.iloc[:, place])
        for place, (name, dtype) in enumerate(frame.dtypes.items())
    }
    chosen = choose_columns("The data frame", kinds, reading.columns)
    if reading.columns is not None:
        labels = {str(name): name for name in frame.columns}
        frame = frame[[labels[name] for name in chosen]]
    names = list(frame.columns) if all(isinstance(name, str) for name in frame.columns) else None
    if kinds[chosen[0]] == "list":
        if len(lengths := {len(cell) for cell in frame.iloc[:, 0]}) > 1:
            raise ValueError(
                f"The lists in {chosen[0]} are ragged: they have {sorted(lengths)[:5]} values."
            )
        frame, names = np.stack(frame.iloc[:, 0].tolist()), None
    if not is_lazy:
        return table_of(open_in_memory(frame, Reading()).source, names, columns=reading.columns)
    is_single = all(str(dtype).lower() == "float32" for dtype in frame.dtypes)
    array = frame.astype(np.float32 if is_single else np.float64).to_dask_array()
    return table_of(DaskSource(array), names, columns=reading.columns)


def _kind(dtype: Any, column: Any) -> str:
    from pandas.api.types import infer_dtype

    if dtype.kind in "biuf":
        return "number"
    if column is None or dtype.kind != "O":
        return "text" if dtype.kind in "OU" else str(dtype)
    if len(column) and all(isinstance(cell, list | np.ndarray) for cell in column):
        return "list"
    is_number = infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "boolean")
    return "number" if is_number else "text"
