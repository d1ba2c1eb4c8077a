"""xarray's objects."""

from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from dkcode import places
from dkcode.extras import require
from dkcode.io import stores
from dkcode.io.fetching import is_remote
from dkcode.io.formats.arrays import open_dask, open_in_memory
from dkcode.io.formats.graphs import files_behind, require_decoded
from dkcode.io.formats.layout import Opened, Reading, arrange, choose_key
from dkcode.io.sources.chunked import ChunkedSource
from dkcode.io.sources.packing import AS_STORED, MARKS, RANGES, SCALING, Packing

# What NetCDF leaves where nothing was written, without saying so. xarray does not mask these.
_NETCDF_FILLS = {
    "i2": 1 - 2**15,
    "u2": 2**16 - 1,
    "i4": 1 - 2**31,
    "u4": 2**32 - 1,
    "i8": 2 - 2**63,
    "u8": 2**64 - 2,
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
}
# The steps of a dask graph that change no value.
_SELECTIONS = {"original", "open_dataset", "getitem", "transpose", "rechunk"}


def open_xarray(data: Any, reading: Reading) -> Opened:
    key = None
    if hasattr(data, "data_vars"):
        # A DataTree has groups, and a Dataset is one.
        groups = dict(data.subtree_with_keys) if hasattr(type(data), "subtree") else {".": data}
        variables, matrices = {}, []
        for path, group in groups.items():
            bounds = {coordinate.attrs.get("bounds") for coordinate in group.coords.values()}
            for name, variable in group.data_vars.items():
                variables[own := f"{path}/{name}".removeprefix("./")] = variable
                matrices += [own] if variable.ndim > 1 and name not in bounds else []
        data = variables[key := choose_key("The dataset", reading.key, list(variables), matrices)]
    elif not hasattr(data, "coords"):  # a Variable
        data = require("xarray", "Reading xarray", "io").DataArray(data)
    opened = _open_variable(data, reading)
    return opened._replace(reading=opened.reading._replace(key=key))


def _open_variable(data: Any, reading: Reading) -> Opened:
    packing, coordinates = _packing_of(data), data.coords
    if data.chunks is not None:
        array: da.Array = data.data
        if packing != AS_STORED:
            decode = partial(Packing.decode, packing)  # unlike a method, shows to arrays_behind
            array = array.map_blocks(decode, meta=decode(array._meta))
        require_decoded(array)
        return open_dask(array, reading, data.dims, lambda: coordinates)
    axes, n_sample_axes, layout, used = arrange(data.shape, data.dims, reading, lambda: coordinates)
    if data.variable._in_memory:
        by_number = Reading(sample_dims=list(range(n_sample_axes)))
        source = open_in_memory(packing.decode(data.values).transpose(axes), by_number).source
        return Opened(source, layout, used)
    sizes = data.encoding.get("preferred_chunks")
    chunks = sizes and [sizes.get(dim, 1) for dim in data.dims]
    for stored in (arrays := list(stores.arrays_behind(data.variable))):
        stores.require_complete(stored)
    name = places.shown(data.encoding.get("source", "the dataset"))
    # The variable opens its file again on a worker.
    source = ChunkedSource(data.variable, name, axes, n_sample_axes, chunks, packing)
    source.zarr_arrays = arrays
    source.is_remote = places.is_url(name) or any(map(is_remote, arrays))
    source.files = [*stores.files_of(arrays), *files_behind(data.variable)]
    return Opened(source, layout, used)


def _packing_of(data: Any) -> Packing:
    """What xarray has left to decode.

    It moves the attributes that it applies to the encoding. Arithmetic keeps the other attributes,
    which then no longer describe the values, and drops the encoding.
    """
    if data.dtype.kind not in "iuf":
        return AS_STORED
    encoding, attributes = data.encoding, dict(data.attrs)
    is_from_file = bool({"source", "preferred_chunks"} & encoding.keys()) or _is_unloaded(data)
    is_scaled = Packing.of({name: attributes.get(name) for name in SCALING}, data.dtype).is_scaled
    if is_scaled and data.dtype.kind == "f" and not is_from_file:
        raise ValueError(
            "The DataArray has the attribute scale_factor or add_offset, but its values may have "
            "been decoded already. If they have, pass data.drop_attrs(). If not, pass "
            "xarray.decode_cf(data.to_dataset(name='v'))."
        )
    scaling = {name: encoding[name] for name in (*SCALING, "_Unsigned") if name in encoding}
    if any(name in attributes for name in RANGES) and not (is_from_file and _is_as_stored(data)):
        attributes = {name: value for name, value in attributes.items() if name not in RANGES}
    stored = np.dtype(encoding.get("dtype", data.dtype))
    is_netcdf = "original_shape" in encoding
    if is_netcdf and "_FillValue" not in attributes | encoding and stored.str[1:] in _NETCDF_FILLS:
        attributes["_FillValue"] = _NETCDF_FILLS[stored.str[1:]]
    if not scaling:
        return Packing.of(attributes, data.dtype)
    return _in_decoded_units(Packing.of(attributes | scaling, stored), scaling, stored)


def _in_decoded_units(packing: Packing, scaling: dict[str, Any], stored: np.dtype) -> Packing:
    """xarray decodes the marks and the ends of the range, so that they round as the values did."""
    xarray = require("xarray", "Reading xarray", "io")
    if packing.is_unsigned:
        stored = np.dtype(f"u{stored.itemsize}")
    attributes = {name: value for name, value in scaling.items() if name in SCALING}

    def decoded(number: float) -> float:
        if stored.kind != "f" and not np.iinfo(stored).min <= number <= np.iinfo(stored).max:
            return number * packing.scale + packing.offset
        one = xarray.Dataset({"v": ("n", np.array([number], stored), attributes)})
        return xarray.decode_cf(one)["v"].values.item()

    low, high = sorted(map(decoded, packing.valid))
    return Packing(marks=tuple(map(decoded, packing.marks)), valid=(low, high))


def _is_unloaded(data: Any) -> bool:
    return data.chunks is None and not data.variable._in_memory


def _is_as_stored(data: Any) -> bool:
    """Whether its values are known to be the file's: arithmetic in place keeps the encoding."""
    if data.chunks is not None:
        steps = {str(layer).split("-")[0] for layer in data.data.dask.layers}
        # Files that were joined may each have their own scale, of which the encoding keeps one.
        is_packed = any(name in data.encoding for name in SCALING)
        return steps <= (_SELECTIONS if is_packed else _SELECTIONS | {"concatenate"})
    if _is_unloaded(data):
        return True
    if not Path(path := data.encoding.get("source", "")).is_file():
        return False
    xarray = require("xarray", "Reading xarray", "io")
    is_decoded = not any(name in data.attrs for name in (*SCALING, *MARKS))
    try:
        with xarray.open_dataset(path, mask_and_scale=is_decoded) as file:
            stored = file[data.name]
            labels = {name: data[name].values for name in stored.indexes if name in data.coords}
            stored = stored.sel(labels).transpose(*data.dims)
            return stored.shape == data.shape and stored.variable.equals(data.variable)
    except KeyError, ValueError, OSError:  # renamed, relabelled, or from a group
        return False
