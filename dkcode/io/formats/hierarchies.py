"""zarr and HDF5, whose groups hold arrays; and AnnData, which is stored in either."""

import json
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.zip import ZipFileSystem
from scipy.sparse import csr_array
from zarr.errors import BaseZarrError
from zarr.storage import FsspecStore, ZipStore

from dkcode import places
from dkcode.extras import require
from dkcode.io import stores
from dkcode.io.direct import DirectArray
from dkcode.io.fetching import is_remote, quickened
from dkcode.io.formats import hdf5
from dkcode.io.formats.layout import Opened, Reading, Variable, arrange, choose_key, table_of
from dkcode.io.sources import chunked
from dkcode.io.sources.raw import RemoteFile, open_file
from dkcode.io.sources.stored import StoredSource
from dkcode.matrices import csr_rows

#: AnnData's mappings of arrays, and its parts whose columns are genes.
MAPPINGS, GENE_PARTS = ("layers", "obsm", "obsp", "varm", "varp"), ("X", "layers", "raw")
S3 = ("s3://", "s3a://")


def open_zarr(place: str, reading: Reading) -> Opened:
    store: Any = place if places.is_url(place) else Path(place)
    root = ""
    if places.has_suffix(place, (".zip",)):
        store, root = _zipped_store(place)
    elif places.is_web(place) and "?" in place:
        raise ValueError(
            f"{places.shown(place)} is given with a query, which zarr cannot add to the address of "
            "each chunk. Give the store's own URL, such as s3://..., or a .zip of it."
        )
    elif place.startswith(S3):
        places.file_system(place)  # says which package is missing
        store = quickened(FsspecStore.from_url(place, read_only=True))
    # Consolidated metadata may be stale, or in a form that this zarr cannot read.
    node = _from_metadata(partial(zarr.open, store, path=root, mode="r", use_consolidated=False))
    return _open_node(node, place, None, reading)


def open_zarr_node(node: Any, reading: Reading) -> Opened:
    opened = _open_node(node, str(node.store_path), None, reading)
    source = opened.source
    source.files = source.files or stores.files_of(list(stores.arrays_behind(source)))
    return opened


def open_hdf5(place: str, reading: Reading, inside: str = "/") -> Opened:
    file = RemoteFile.at(place) if places.is_url(place) else place
    with hdf5.open_h5py_file(file) as root:
        opened = _open_node(root[inside], place, file, reading)
    opened.source.files = list(dict.fromkeys([place, *opened.source.files]))
    return opened


def _open_node(node: Any, place: str, file: hdf5.File | None, reading: Reading) -> Opened:
    """Open an array or a group. `file` is the HDF5 file that holds it, or None for zarr."""
    if _is_group(node):
        return _open_group(node, place, file, reading)
    name = places.shown(place) + node.name.rstrip("/")
    if _sparse_form(node):
        return table_of(_CsrSource(node, name, place, file))
    if file is None:
        return _open_zarr_array(node, reading)
    stored = hdf5.StoredDataset(file, node)
    axes, n_sample_axes, layout, used = arrange(stored.shape, None, reading)
    packing = chunked.packing_of(node)
    source = chunked.ChunkedSource(stored, name, axes, n_sample_axes, node.chunks, packing)
    source.files, source.in_shared_file = stored.files, stored
    return Opened(source, layout, used)


def _open_zarr_array(node: zarr.Array, reading: Reading) -> Opened:
    array = stores.open_store(node)
    coordinates = partial(_coordinates_beside, array)
    axes, n_sample_axes, layout, used = arrange(array.shape, _dims(array), reading, coordinates)
    names: Any = array.attrs.get(stores.FEATURE_NAMES) if axes == [0, 1] else None
    source = chunked.ZarrSource(array, axes, n_sample_axes)
    return Opened(source, layout._replace(feature_names=names), used)


def _open_group(group: Any, place: str, file: hdf5.File | None, reading: Reading) -> Opened:
    is_anndata = group.attrs.get("encoding-type") == "anndata" or ("X" in group and "var" in group)
    key = "X" if is_anndata and reading.key is None else (reading.key or "").strip("/")
    # A named array is opened without a listing, which is slow, and which a server may not give.
    node = _member(group, key, place) if key else None
    if node is None or _is_group(node):
        key = _choose_array(group, place, key or None, is_anndata)
        node = _member(group, key, place)
    opened = _open_node(node, place, file, reading)
    has_genes = is_anndata and key.split("/")[0] in GENE_PARTS
    if has_genes and not opened.reading.sample_dims:
        genes = _member(group, "raw/var" if key.startswith("raw") else "var", place)
        if genes is not None and len(opened.source.shape) == 2:
            opened = opened._replace(layout=opened.layout._replace(feature_names=_genes(genes)))
    return opened._replace(reading=opened.reading._replace(key=key))


def _choose_array(group: Any, place: str, key: str | None, is_anndata: bool) -> str:
    is_web_store = places.is_web(place) and isinstance(group, zarr.Group)
    if is_web_store:  # consolidated metadata serves as the listing
        group = _from_metadata(partial(zarr.open_group, group.store_path, mode="r"))
    # AnnData's other parts hold no rows, and may be of types that zarr cannot even list.
    parts = [name for name in ("X", *MAPPINGS, "raw/X") if name in group] if is_anndata else None
    counts = dict(_arrays_in(group, parts, place, (group,)))
    if is_web_store and not counts and key is None:
        advice = "Name one with key= (--key)."
        raise ValueError(f"The server does not list the arrays of {places.shown(place)}. {advice}")
    matrices = [name for name, n_axes in counts.items() if n_axes is None or n_axes >= 2]
    return choose_key(places.shown(place), key, list(counts), matrices)


def _arrays_in(
    group: Any, names: list[str] | None, place: str, around: tuple[Any, ...]
) -> Iterator[tuple[str, int | None]]:
    """Yield each key with its number of axes, or with None for a link that cannot be followed."""
    for name, node in _members(group, names, place):
        if node is None:
            yield name, None
        elif not _is_group(node):
            yield name, len(_shape(node))
        elif isinstance(node, zarr.Group) or node not in around:  # links may lead in a circle
            for inner, n_axes in _arrays_in(node, None, place, (*around, node)):
                yield f"{name}/{inner}", n_axes


def _members(group: Any, names: list[str] | None, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(group, zarr.Group) and names is None:
        yield from _from_metadata(group.members)  # fetched all at once
        return
    for name in group if names is None else names:
        try:
            yield name, _member(group, name, place)
        except ValueError:
            yield name, None


def _member(group: Any, key: str, place: str) -> Any:
    if isinstance(group, zarr.Group):
        return _from_metadata(partial(group.get, key))
    return hdf5.member(group, key, place)


def _from_metadata(read: Callable[[], Any]) -> Any:
    """zarr raises plain errors for the codecs, types and grids that it does not know."""
    try:
        return read()
    except json.JSONDecodeError, UnicodeDecodeError, FileNotFoundError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        if "array.rectilinear_chunks" in str(error):
            chunked.allow_rectilinear_chunks()
            return read()
        raise NotImplementedError(
            f"zarr {zarr.__version__} does not understand its metadata. {error}"
        ) from None


def _is_group(node: Any) -> bool:
    return hasattr(node, "keys") and not _sparse_form(node)


def _sparse_form(node: Any) -> str | None:
    form = str(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format", "")))[:3]
    return form if form in ("csr", "csc") else None


def _shape(node: Any) -> Sequence[int]:
    if _sparse_form(node):
        return [int(size) for size in node.attrs.get("shape", node.attrs.get("h5sparse_shape"))]
    return getattr(node, "shape", None) or ()


def _genes(table: Any) -> list[str]:
    if hasattr(table, "keys"):
        index = table[table.attrs["_index"]]
        if not hasattr(index, "keys"):
            names = index[...]
        elif "categories" in index:
            names = index["categories"][...][index["codes"][...]]
        else:
            names = index["values"][...]
    else:  # early files hold one array of records
        names = table[...][table.dtype.names[0]]
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _zipped_store(place: str) -> tuple[Any, str]:
    """Return the store and the path of its root: a zipped folder puts its name before every key."""
    with open_file(place) as file, ZipFile(file) as archive:
        folders = [p.parent for p in map(Path, archive.namelist()) if p.name in stores.MARKS]
    if not folders:
        raise ValueError(f"{places.shown(place)} is not a zipped zarr store. Unpack it first.")
    root = "/".join(min(folders, key=lambda folder: len(folder.parts)).parts)
    if not isinstance(file, RemoteFile):
        return ZipStore(place, mode="r"), root
    system = AsyncFileSystemWrapper(ZipFileSystem(copy(file)), asynchronous=True)
    absent = (FileNotFoundError, KeyError)  # which one depends on the version of fsspec
    return FsspecStore(system, read_only=True, path="", allowed_exceptions=absent), root


def _dims(array: zarr.Array) -> Any:
    return getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")


def _coordinates_beside(array: zarr.Array) -> Any:
    def variable(own: zarr.Array) -> Variable | None:
        dims = tuple(_dims(own) or ())
        attributes = dict(own.attrs)
        attributes.pop("_ARRAY_DIMENSIONS", None)
        return Variable(dims, attributes, own) if len(dims) == own.ndim and all(dims) else None

    def find(name: str) -> Variable | None:
        try:
            return variable(zarr.open_array(store, path=f"{parent}/{name}", mode="r"))
        except FileNotFoundError, BaseZarrError:
            return None

    if (own := variable(array)) is None:
        return {}
    require("xarray", "Labelling results", "io")
    from dkcode.io.formats.coordinates import coordinates_of

    store: Any = array.store
    parent, _, name = array.path.rpartition("/")
    if not name:  # the path was the array's own
        store = stores.describe(array).rpartition("/")[0]
    return coordinates_of(own, find)


class _CsrSource(StoredSource):
    """AnnData's three arrays, of which a block reads only its own stretch."""

    def __init__(self, group: Any, name: str, place: str, file: hdf5.File | None) -> None:
        if _sparse_form(group) != "csr":
            raise ValueError(
                f"{name} is stored by columns (CSC), so it cannot be read in blocks of rows. "
                "Load it and save it as CSR, as with adata.X = adata.X.tocsr()."
            )
        shape = _shape(group)
        parts = [_member(group, part, place) for part in ("data", "indices", "indptr")]
        if any(part is None for part in parts):
            raise OSError(f"{name} lacks one of its arrays: data, indices and indptr")
        if file is None:
            arrays = [stores.open_store(part) for part in parts]
            self._parts: list[Any] = list(map(DirectArray, arrays))
            self.zarr_arrays = arrays[-1:]  # one shows whether the store is there
            self.is_remote = is_remote(arrays[0])
        else:
            self._parts = [hdf5.StoredDataset(file, part) for part in parts]
            self.files = [path for part in self._parts for path in part.files]
        super().__init__(name, shape, parts[0].dtype, parts[0].shape[0] / max(shape[0], 1))

    def read_bytes(self, n_rows: int) -> int:
        # Rows differ in length, and are copied as they are decoded and converted.
        return 5 * n_rows * self.bytes_a_row(itemsize=8)

    def read(self, start: int, stop: int) -> csr_array:
        values, columns, pointers = self._parts
        starts = pointers[start : stop + 1].astype(np.int64)
        span = slice(int(starts[0]), int(starts[-1]))
        return csr_rows(values[span], columns[span], starts, self.shape[1])
