"""The stored arrays and the files that lie behind a dask collection or an xarray object."""

import sys
from pathlib import Path
from typing import Any

import dask.array as da
import zarr
from dask.array.core import getter, getter_nofancy
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

from dkcode import places
from dkcode.io import causes, stores
from dkcode.io.formats import hdf5
from dkcode.io.formats.netcdf_classic import classic_variables
from dkcode.io.formats.parquet import PARQUET_SUFFIXES
from dkcode.io.sources import Source
from dkcode.io.sources.chunked import packing_of
from dkcode.io.sources.packing import AS_STORED, Packing
from dkcode.io.watch import Watch


def packed_array_of(array: da.Array) -> Any:
    """Return the packed array that it reads whole and unchanged, or None if it has none.

    Any other use of one is refused.
    """
    found = _undecoded(array)
    if len(found) == 1 and array.shape == found[0].shape:
        task = getattr(array.dask.layers.get(array.name), "task", None)
        is_direct = next(stores.arrays_behind(array, _readers()), None) is None
        if is_direct and getattr(task, "func", None) in (getter, getter_nofancy):
            return found[0]
    if found:
        require_decoded(array)
    return None


def require_decoded(collection: Any) -> None:
    """Refuse packed arrays behind it: there is no telling whether the user's steps decode them."""
    for array in _undecoded(collection):
        name = stores.describe(array) if isinstance(array, zarr.Array) else array.file.filename
        raise ValueError(
            f"{name} holds packed or masked values, which dask does not decode. "
            "Start from dkcode.open_data(path).to_dask()."
        )


def _undecoded(data: Any) -> list[Any]:
    """The packed or masked arrays behind it whose values reach the graph as they are stored."""
    stored_kinds, readers = (zarr.Array, *_loaded("h5py", "Dataset")), _readers()
    found = list(stores.arrays_behind(data, (*stored_kinds, *readers, Packing)))
    if any(isinstance(item, Packing) for item in found):  # a step of ours decodes it
        return []
    direct = {id(item): item for item in found if isinstance(item, stored_kinds)}
    left_packed = []
    for reader in (item for item in found if isinstance(item, readers)):
        for array in stores.arrays_behind(reader):
            direct.pop(id(array), None)  # our tasks name it again, to confirm that it is there
            is_raw = not isinstance(reader, Source | Watch) and reader.dtype.kind in "iu"
            if is_raw and packing_of(array).is_scaled:  # xarray was told not to decode
                left_packed.append(array)
    return left_packed + [array for array in direct.values() if packing_of(array) != AS_STORED]


def files_behind(data: Any) -> list[str]:
    """The local files that it reads, except zarr's. Refuses those that would read as zeros."""
    datasets = _loaded("h5py", "Dataset")
    managers = _loaded("xarray.backends", "CachingFileManager")
    # dask's read_parquet names its files in the graph, and read_csv holds them ready to open.
    tables = (str, OpenFile) if "dask.dataframe" in sys.modules else ()
    files, kinds = [], datasets + managers + tables
    for item in stores.arrays_behind(data, kinds) if kinds else ():
        if isinstance(item, str):
            if item.startswith("/") and item.endswith(PARQUET_SUFFIXES):
                files += [item] if Path(item).is_file() else []
        elif isinstance(item, OpenFile):
            files += [item.path] if isinstance(item.fs, LocalFileSystem) else []
        elif isinstance(item, datasets):
            if item.file.driver == "sec2":
                files += hdf5.StoredDataset(item.file.filename, item).files
        elif isinstance(path := next(iter(item._args), None), str) and Path(path).is_file():
            with causes.explained(path, "NetCDF"), Path(path).open("rb") as file:
                classic_variables(file)  # refuses a file that is cut short
            files.append(places.absolute(path))
    return sorted(set(files))


def _readers() -> tuple[Any, ...]:
    """The classes that stand between a stored array and the graph, and may decode it."""
    return Source, Watch, *_loaded("xarray.core.indexing", "ImplicitToExplicitIndexingAdapter")


def _loaded(module: str, name: str) -> tuple[Any, ...]:
    """An optional library's class, if there can be objects of it."""
    return (getattr(sys.modules[module], name),) if sys.modules.get(module) else ()
