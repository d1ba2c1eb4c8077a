"""xarray's coordinates for one variable of a NetCDF file or a zarr group.

This module needs xarray, so it is imported only when coordinates are asked for.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.conventions import decode_cf_variable
from xarray.core import indexing

from dkcode.io.formats.layout import Variable


def coordinates_of(variable: Variable, find: Callable[[str], Variable | None]) -> Any:
    """`find` gives the variable of a name. No values are read until they are used.

    The rest of the group is left alone: it may not be listed, or may not fit together.
    """
    sizes = dict(zip(variable.dims, variable.stored.shape, strict=True))
    coordinates = {}
    for name in (*variable.dims, *str(variable.attributes.get("coordinates", "")).split()):
        if (found := find(name)) is not None:
            decoded = _decoded(name, found)
            if decoded.sizes.items() <= sizes.items():
                coordinates[name.rpartition("/")[2]] = decoded
    return xarray.Coordinates(coordinates, indexes={})


def _decoded(name: str, variable: Variable) -> xarray.Variable:
    attributes = dict(variable.attributes)
    if isinstance(attributes.get("_FillValue"), str):  # zarr format 3 encodes it; usually NaN
        del attributes["_FillValue"]
    values = indexing.LazilyIndexedArray(_Lazy(variable.stored))
    stored = xarray.Variable(variable.dims, values, attributes)
    is_duration = str(attributes.get("dtype")).startswith("timedelta")
    try:
        return decode_cf_variable(name, stored, decode_timedelta=is_duration)
    except ValueError:  # units such as "months since" stand for no dates, so the numbers stay
        return decode_cf_variable(name, stored, decode_times=False, decode_timedelta=False)


class _Lazy(BackendArray):
    def __init__(self, stored: Any) -> None:
        self._stored, self.shape, self.dtype = stored, stored.shape, stored.dtype

    def __getitem__(self, key: Any) -> Any:
        basic = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, self._read)

    def _read(self, index: tuple[Any, ...]) -> Any:
        return np.asarray(self._stored[index], self.dtype)
