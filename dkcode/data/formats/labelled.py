"""xarray's objects, and NetCDF files through them."""

from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from scipy.io import netcdf_file

from dkcode.data.formats.arrays import open_dask, open_in_memory
from dkcode.data.formats.layout import Opened, Reading, arrange, choose_key
from dkcode.data.sources.chunked import ChunkedSource
from dkcode.data.sources.packing import Packing
from dkcode.extras import require


def open_netcdf(path: str, reading: Reading) -> Opened:
    xarray = require("xarray", "Reading NetCDF", "io")
    require("netCDF4", "Reading NetCDF", "io")
    options = {"mask_and_scale": False, "decode_timedelta": False, "cache": False}
    with Path(path).open("rb") as file:
        if file.read(4) in (b"CDF\x01", b"CDF\x02"):
            # netCDF4 reads zeros beyond the end of a classic file. SciPy refuses one cut short.
            netcdf_file(path).close()
    return open_xarray(xarray.open_dataset(path, engine="netcdf4", **options), reading, path)


def open_xarray(data: Any, reading: Reading, name: str = "The dataset") -> Opened:
    key = None
    if hasattr(data, "data_vars"):
        variables = {str(own): variable for own, variable in data.data_vars.items()}
        bounds = {coordinate.attrs.get("bounds") for coordinate in data.coords.values()}
        matrices = [own for own, part in variables.items() if part.ndim > 1 and own not in bounds]
        data = variables[key := choose_key(name, reading.key, list(variables), matrices)]
    opened = _open_variable(data, reading, name)
    return opened._replace(reading=opened.reading._replace(key=key))


def _open_variable(data: Any, reading: Reading, name: str) -> Opened:
    # Where xarray has decoded the values, it has taken these attributes away.
    packing, coordinates = Packing.of(data.attrs, data.dtype), data.coords
    if {"scale_factor", "add_offset"} & data.encoding.keys():
        packing = Packing()  # a range that is left may be in the stored units
    elif "source" in data.encoding:
        packing = packing.with_netcdf_fill(data.dtype)
    if data.chunks is not None:
        array: da.Array = data.data
        if packing != Packing():
            array = array.map_blocks(packing.decode, meta=packing.decode(array._meta))
        return open_dask(array, reading, data.dims, lambda: coordinates)
    axes, n_leading, layout, used = arrange(data.shape, data.dims, reading, lambda: coordinates)
    if data.variable._in_memory:
        by_number = Reading(sample_dims=list(range(n_leading)))
        source = open_in_memory(packing.decode(data.values).transpose(axes), by_number).source
        return Opened(source, layout, used)
    sizes = data.encoding.get("preferred_chunks")
    chunks = sizes and [sizes.get(dim, 1) for dim in data.dims]
    source = ChunkedSource(_Variable(data.variable), name, chunks, packing, axes, n_leading)
    return Opened(source, layout, used)


class _Variable:
    """A variable that xarray has not loaded. It opens its file again on a worker."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self._variable[index].values
