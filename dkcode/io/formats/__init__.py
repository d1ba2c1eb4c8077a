"""Open anything that holds an array as a source of rows. Each format has its own library."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import zarr
from scipy.sparse import issparse

from dkcode import places
from dkcode.io import causes, stores
from dkcode.io.formats.arrays import open_dask, open_in_memory, open_npy
from dkcode.io.formats.folders import files_in, open_folder
from dkcode.io.formats.frames import open_frame
from dkcode.io.formats.graphs import packed_array_of, require_decoded
from dkcode.io.formats.hdf5 import name_of, path_of
from dkcode.io.formats.hierarchies import (
    GENE_PARTS,
    MAPPINGS,
    S3,
    open_hdf5,
    open_zarr,
    open_zarr_node,
)
from dkcode.io.formats.labelled import open_xarray
from dkcode.io.formats.layout import Layout, Opened, Reading, choose_key, table_of
from dkcode.io.formats.netcdf import open_netcdf, place_and_key
from dkcode.io.formats.parquet import PARQUET_SUFFIXES, open_parquet
from dkcode.io.formats.text import open_csv
from dkcode.io.sources import Source

__all__ = ["Layout", "Opened", "Reading", "is_data", "open_any"]

Reader = Callable[[str, Reading], Opened]
_FORMATS: dict[str, tuple[Reader, tuple[str, ...]]] = {
    "zarr": (open_zarr, (".zarr", ".zip")),
    "NumPy": (open_npy, (".npy",)),
    "HDF5": (open_hdf5, (".h5", ".hdf5", ".hdf", ".he5", ".h5ad")),
    "NetCDF": (open_netcdf, (".nc", ".nc4", ".cdf", ".netcdf")),
    "Parquet": (open_parquet, PARQUET_SUFFIXES),
    "CSV": (open_csv, (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")),
}
_ATTRIBUTES_OF_LAZY_ARRAYS = ("chunks", "chunking", "__dask_graph__", "store_path")


def open_any(data: Any, reading: Reading) -> Opened:
    """Options that mean nothing for this kind of data are ignored; the result lists the others."""
    library = type(data).__module__.split(".")[0]
    if isinstance(data, np.ndarray) or issparse(data):  # also anndata's views of them
        return open_in_memory(data, reading)
    if isinstance(data, Source):
        return table_of(data)
    if isinstance(data, str | os.PathLike):
        return _open_place(places.absolute(data), reading)
    if isinstance(data, zarr.Array | zarr.Group):
        return open_zarr_node(data, reading)
    if isinstance(data, da.Array):
        packed = packed_array_of(data)
        return open_dask(data, reading) if packed is None else open_any(packed, reading)
    if hasattr(data, "iloc") or hasattr(data, "to_dask_array"):  # a data frame or a series
        if library == "dask":
            require_decoded(data)
        return open_frame(data, reading)
    if library == "xarray":
        return open_xarray(data, reading)
    if library == "h5py":
        return open_hdf5(path_of(data), reading, inside=name_of(data))
    if library == "netCDF4":
        place, key = place_and_key(data)
        return _open_as("NetCDF", places.absolute(place), reading._replace(key=key or reading.key))
    if library == "anndata":
        return _open_anndata(data, reading)
    _require_loaded(data)
    return open_in_memory(data, reading)


def is_data(place: places.Place) -> bool:
    """Whether it is a folder, or has the name of a data file."""
    system, path = places.file_system(place)
    return _format_named(place) is not None or system.isdir(path)


def _require_loaded(data: Any) -> None:
    if isinstance(data, Iterator):
        raise TypeError(
            "An iterator can be read only once, so only fit takes one. Pass its arrays one by one."
        )
    if _is_lazy(type(data)):
        raise TypeError(
            f"dkcode does not read a {type(data).__name__} directly, as that could load it whole. "
            "Pass its path, or a dask array made from it."
        )
    for kind in set(map(type, data)) if isinstance(data, list | tuple) else ():
        if kind.__module__.startswith("xarray."):
            raise ValueError(
                f"A list of {kind.__name__}s is not a matrix. For more rows, join them with "
                "xarray.concat(arrays, 'time'). To put variables side by side, pass "
                "open_data(xarray.concat(arrays, 'variable'), sample_dims='time')."
            )
        if _is_lazy(kind):
            raise ValueError(
                "A list of stored or lazy arrays is not a matrix. "
                "Join them first, as with dask.array.concatenate."
            )


def _is_lazy(kind: type) -> bool:
    return any(hasattr(kind, name) for name in _ATTRIBUTES_OF_LAZY_ARRAYS)


def _open_place(place: str, reading: Reading) -> Opened:
    if place.startswith(S3) and places.has_suffix(place, (".zarr",)):
        with suppress(FileNotFoundError):  # to ask first what it is takes up to five round trips
            return _open_as("zarr", place, reading)
    with causes.explained(place, "data"):
        kind = _format_of(place)
        names = [] if kind else files_in(place)
    if kind:
        return _open_as(kind, place, reading)
    return open_folder(place, names, partial(_open_as, reading=reading))


def _format_of(place: str) -> str | None:
    """Name the format, or return None for a folder of files."""
    system, path = places.file_system(place)
    kind, is_web = _format_named(place), places.is_web(place)
    # Try zarr first, as a web server may list no folder. Not below the name of another format's
    # file, though: some servers answer for any such name.
    may_be_store = not is_web or (kind in (None, "zarr") and "?" not in place)
    if may_be_store and any(system.exists(f"{path}/{mark}") for mark in stores.MARKS):
        return "zarr"
    if is_web and "?" in place and places.has_suffix(place, (".zarr",)):
        return "zarr"
    facts = system.info(path)
    is_page = facts.get("mimetype") == "text/html" and kind in (None, "zarr", "Parquet")
    if (is_page or not is_web) and system.isdir(path):
        return None
    if facts["size"] == 0:
        raise ValueError(f"{places.shown(place)} is empty: it has 0 bytes.")
    if kind is None:
        known = ", ".join(suffixes[0] for _, suffixes in _FORMATS.values())
        fault = "is not in a format that dkcode knows by its name"
        raise ValueError(f"{places.shown(place)} {fault}: {known}, .h5ad.")
    return kind


def _format_named(place: places.Place) -> str | None:
    kinds = (kind for kind, (_, ends) in _FORMATS.items() if places.has_suffix(place, ends))
    return next(kinds, None)


def _open_as(kind: str, place: str, reading: Reading) -> Opened:
    with causes.explained(place, kind):
        opened = _FORMATS[kind][0](place, reading)
    opened.source.files = opened.source.files or [place]
    opened.source.is_remote = places.is_url(place)
    if kind != "zarr" or places.is_url(place):
        opened.source.root = place
    return opened


def _open_anndata(data: Any, reading: Reading) -> Opened:
    """An AnnData or its `raw`, as it is in memory. Only X may still be in a file."""
    if not hasattr(data, "var_names"):  # not an AnnData, but its sparse X in a file
        return open_any(data.group, reading)
    # Each is fetched only if it is chosen, as a view copies what it is asked for.
    getters = {"X": lambda: data.X}
    for part in MAPPINGS:
        arrays = getattr(data, part, {})
        getters |= {f"{part}/{n}": partial(arrays.__getitem__, n) for n in arrays if n is not None}
    if getattr(data, "raw", None) is not None:
        getters["raw/X"] = lambda: data.raw.X
    key = choose_key("The AnnData", reading.key or "X", list(getters), list(getters))
    if (array := getters.pop(key)()) is None:
        choose_key("The AnnData", key, list(getters), list(getters))  # raises, and lists the others
    opened = open_any(array, Reading())
    names = opened.layout.feature_names
    if key.split("/")[0] in GENE_PARTS:
        names = [str(name) for name in (data.raw if key == "raw/X" else data).var_names]
    return table_of(opened.source, names, key=key)
