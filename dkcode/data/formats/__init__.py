"""Open anything that holds an array as a source of rows. Each format has its own library."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import fsspec
import zarr

from dkcode import places
from dkcode.data import stores
from dkcode.data.formats.arrays import open_dask, open_in_memory, open_npy
from dkcode.data.formats.frames import open_frame
from dkcode.data.formats.hierarchies import open_hdf5, open_zarr, open_zarr_node
from dkcode.data.formats.labelled import open_netcdf, open_xarray
from dkcode.data.formats.layout import Layout, Opened, Reading, choose_key, listed, table_of
from dkcode.data.formats.parquet import open_parquet
from dkcode.data.formats.text import open_csv
from dkcode.data.sources import Source
from dkcode.data.sources.chunked import packing_of
from dkcode.data.sources.derived import Joined
from dkcode.data.sources.packing import Packing

__all__ = ["Layout", "Opened", "Reading", "is_data", "open_any"]

Reader = Callable[[str, Reading], Opened]
_FORMATS: dict[str, tuple[Reader, tuple[str, ...]]] = {
    "zarr": (open_zarr, (".zarr", ".zip")),
    "NumPy": (open_npy, (".npy",)),
    "HDF5": (open_hdf5, (".h5", ".hdf5", ".hdf", ".he5", ".h5ad")),
    "NetCDF": (open_netcdf, (".nc", ".nc4", ".cdf", ".netcdf")),
    "Parquet": (open_parquet, (".parquet", ".parq", ".pq")),
    "CSV": (open_csv, (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")),
}
_NEED_A_LOCAL_FILE = ("NumPy", "NetCDF")
_NOTES = (".md", ".txt", ".json", ".yaml", ".yml", ".crc")


def open_any(data: Any, reading: Reading) -> Opened:
    """Options that mean nothing for this kind of data are ignored; the result lists the others."""
    library = type(data).__module__.split(".")[0]
    if isinstance(data, Source):
        return table_of(data)
    if isinstance(data, str | os.PathLike):
        return _open_place(places.absolute(data), reading)
    if isinstance(data, zarr.Array | zarr.Group):
        return open_zarr_node(data, reading)
    if isinstance(data, da.Array):
        return _open_undecoded(data, reading) or open_dask(data, reading)
    if library == "xarray":
        return open_xarray(data, reading)
    if library == "h5py":
        return open_hdf5(places.absolute(data.file.filename), reading, data.name)
    if library == "anndata":
        return _open_anndata(data, reading)
    if hasattr(data, "dtypes") and hasattr(data, "iloc") and data.ndim == 2:
        return open_frame(data, reading)
    if library == "dask" and hasattr(data, "to_dask_array"):
        return open_dask(data.to_dask_array(), reading)
    if isinstance(data, Iterator):
        raise TypeError(
            "An iterator can be read only once, so only fit takes one. Pass its arrays one by one."
        )
    if any(hasattr(type(data), name) for name in ("chunks", "__dask_graph__", "store_path")):
        raise TypeError(
            f"dkcode does not read a {type(data).__name__} directly, as that could load it whole. "
            "Pass its path, or a dask array made from it."
        )
    return open_in_memory(data, reading)


def is_data(place: places.Place) -> bool:
    """Whether it is a folder, or has the name of a data file."""
    system, path = places.file_system(place)
    return system.isdir(path) or any(path.lower().endswith(ends) for _, ends in _FORMATS.values())


def _open_place(place: str, reading: Reading) -> Opened:
    system, path = places.file_system(place)
    # First, as a web server may list no folder.
    if any(system.exists(f"{path}/{mark}") for mark in stores.MARKS):
        return _open_as("zarr", place, reading)
    if not system.exists(path):
        raise FileNotFoundError(f"There is no data at {places.shown(place)}: it does not exist.")
    if not system.isdir(path):
        if not system.size(path):
            raise ValueError(f"{places.shown(place)} is empty: it has 0 bytes.")
        return _open_as(_format_of(place), place, reading)
    names = [name.removeprefix(path) for name in system.find(path)]
    return _open_folder(place, [n for n in names if not re.search(r"/[._]", n)], reading)


def _format_of(place: str) -> str:
    for name, (_, suffixes) in _FORMATS.items():
        if places.shown(place).lower().endswith(suffixes):
            return name
    known = ", ".join(suffixes[0] for _, suffixes in _FORMATS.values())
    raise ValueError(
        f"{places.shown(place)} is not in a format that dkcode knows by its name: {known}, .h5ad."
    )


def _open_as(kind: str, place: str, reading: Reading) -> Opened:
    local = place
    if kind in _NEED_A_LOCAL_FILE and places.is_url(place):
        local = str(fsspec.open_local(f"simplecache::{place}"))
    try:
        opened = _FORMATS[kind][0](local, reading)
        opened.source.files = opened.source.files or [place]
        return opened
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each library has its own kinds
        if _is_ours(error):
            raise
        raise ValueError(
            f"{places.shown(place)} is not readable as {kind}. It may be damaged, cut short or "
            f"in another format: {error}"
        ) from error


def _is_ours(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else ""
    return type(error) is ValueError and module.startswith("dkcode.")


def _open_folder(place: str, names: list[str], reading: Reading) -> Opened:
    """Files join in the order of their names, with 2 before 10."""

    def in_order(name: str) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    by_kind = {
        kind: sorted((n for n in names if n.lower().endswith(_FORMATS[kind][1])), key=in_order)
        for kind in ("NumPy", "Parquet")
    }
    found, shown = {kind: files for kind, files in by_kind.items() if files}, places.shown(place)
    if len(found) != 1:
        has = "both" if found else listed([name[1:] for name in names], 5) or "nothing"
        raise ValueError(
            f"{shown} is not a zarr store, nor a folder of .npy or Parquet files: it holds {has}."
        )
    ((kind, files),) = found.items()
    if odd := [n[1:] for n in {*names} - {*files} if not n.lower().endswith(_NOTES)]:
        raise ValueError(
            f"{shown} also holds files that would be left out: {listed(sorted(odd), 5)}."
        )
    every = {name: _open_as(kind, place + name, reading) for name in files}
    files = [name for name in files if every[name].source.shape[0]] or files[:1]
    parts = [every[name] for name in files]
    for name, part in zip(files, parts, strict=True):
        if part.layout[1:4] != parts[0].layout[1:4]:
            raise ValueError(
                f"The files of {shown} differ in their columns: {files[0][1:]} has "
                f"{_columns_of(parts[0])}, and {name[1:]} has {_columns_of(part)}."
            )
    source = Joined([part.source for part in parts], shown)  # type: ignore[misc]
    return Opened(source, parts[0].layout._replace(sample_shape=source.shape[:1]), parts[0].reading)


def _columns_of(part: Opened) -> str:
    return listed(part.layout.feature_names or [f"rows of shape {part.layout.feature_shape}"])


def _open_anndata(data: Any, reading: Reading) -> Opened:
    if data.isbacked and not data.is_view:
        return _open_place(places.absolute(data.filename), reading)
    arrays = {"X": data.X} | {
        f"{part}/{name}": array
        for part in ("layers", "obsm")
        for name, array in getattr(data, part).items()
    }
    key = choose_key("The AnnData", reading.key or "X", list(arrays), list(arrays))
    names = None if key.startswith("obsm") else [str(name) for name in data.var_names]
    return table_of(open_any(arrays[key], Reading()).source, names, key=key)


def _open_undecoded(array: da.Array, reading: Reading) -> Opened | None:
    """da.from_zarr gives packed and masked values as they are stored."""
    if not any(str(layer).startswith("from-zarr") for layer in array.dask.layers):
        return None
    found = [store for store in stores.arrays_behind(array.dask) if packing_of(store) != Packing()]
    if len(found) == 1 and array.name.startswith("from-zarr"):
        return open_zarr_node(found[0], reading)
    if found:  # there is no telling whether the user's steps have decoded it
        raise ValueError(
            f"{stores.describe(found[0])} holds packed or masked values, which da.from_zarr does "
            "not decode. Start from dkcode.open_data(path).to_dask(), or from xarray."
        )
    return None
