"""zarr and HDF5, whose groups hold arrays; and AnnData, which is stored in either."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import zarr
from scipy.sparse import csr_array
from zarr.errors import GroupNotFoundError
from zarr.storage import ZipStore

from dkcode import places
from dkcode.data import stores
from dkcode.data.formats.layout import Opened, Reading, arrange, choose_key, table_of
from dkcode.data.sources import shaped
from dkcode.data.sources.chunked import ChunkedSource, ZarrSource
from dkcode.data.sources.packing import Packing
from dkcode.data.sources.stored import StoredSource
from dkcode.extras import require

_ANNDATA_PARTS = ("X", "layers", "obsm", "obsp", "varm", "raw/X")


def open_zarr(place: str, reading: Reading) -> Opened:
    store, root = place, ""
    if place.lower().endswith(".zip") and not places.is_url(place):
        store = ZipStore(place, mode="r")  # type: ignore[assignment]
        # A zipped folder has its own name in front of every key.
        root = _top_folder(place)
    elif place.lower().endswith(".zip"):
        store = f"zip::{place}"
    # Consolidated metadata may be stale, or in a form that this zarr cannot read.
    return open_zarr_node(zarr.open(store, path=root, mode="r", use_consolidated=False), reading)


def open_zarr_node(node: Any, reading: Reading) -> Opened:
    if isinstance(node, zarr.Group):
        return _open_group(node, places.shown(node.store_path), reading)
    array = stores.open_store(node)
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    coordinates = partial(_coordinates_beside, array)
    axes, n_leading, layout, used = arrange(array.shape, dims, reading, coordinates)  # type: ignore[arg-type]
    names: Any = array.attrs.get(stores.FEATURE_NAMES) if axes == [0, 1] else None
    return Opened(ZarrSource(array, axes, n_leading), layout._replace(feature_names=names), used)


def open_hdf5(place: str, reading: Reading, inside: str = "/") -> Opened:
    with _hdf5_file(place) as file:
        if hasattr(node := file[inside], "keys"):
            return _open_group(node, place, reading)
        return _open_dataset(node, place, reading)


def _open_group(group: Any, place: str, reading: Reading) -> Opened:
    is_anndata = "X" in group and "var" in group
    # AnnData's other parts hold no rows, and may be of types that zarr cannot even list.
    parts = [(name, group[name]) for name in _ANNDATA_PARTS if is_anndata and name in group]
    nodes = dict(_arrays_in(dict(parts) or group))
    key = "X" if is_anndata and reading.key is None else reading.key
    matrices = [name for name, node in nodes.items() if len(_shape(node)) >= 2]
    node = nodes[key := choose_key(places.shown(place), key, list(nodes), matrices)]
    is_zarr = isinstance(group, zarr.Group)
    if _sparse_form(node):
        source = _CsrSource(node, f"{places.shown(place)}/{key}", None if is_zarr else place)
        opened = table_of(source)
    else:
        opened = open_zarr_node(node, reading) if is_zarr else _open_dataset(node, place, reading)
    if is_anndata and key.split("/")[0] in ("X", "layers") and not opened.reading.sample_dims:
        opened = opened._replace(layout=opened.layout._replace(feature_names=_genes(group["var"])))
    return opened._replace(reading=opened.reading._replace(key=key))


def _open_dataset(dataset: Any, place: str, reading: Reading) -> Opened:
    axes, n_leading, layout, used = arrange(dataset.shape, None, reading)
    packing = Packing.of(dataset.attrs, dataset.dtype, dataset.fillvalue)
    stored, name = _Dataset(place, dataset), places.shown(place) + dataset.name
    return Opened(
        ChunkedSource(stored, name, dataset.chunks, packing, axes, n_leading), layout, used
    )


def _arrays_in(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, node in group.members() if isinstance(group, zarr.Group) else group.items():
        if hasattr(node, "keys") and not _sparse_form(node):
            yield from _arrays_in(node, f"{prefix}{name}/")
        elif node is not None:  # None is a broken link
            yield prefix + name, node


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
        names = (index["values"] if hasattr(index, "keys") else index)[...]
    else:  # early files hold one array of records
        names = table[...][table.dtype.names[0]]
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _top_folder(path: str) -> str:
    with ZipFile(path) as archive:
        folders = [p.parent for p in map(Path, archive.namelist()) if p.name in stores.MARKS]
    return min(folders, key=lambda folder: len(folder.parts), default=Path()).as_posix().strip(".")


def _coordinates_beside(array: zarr.Array) -> Any:
    xarray = require("xarray", "Labelling results", "io")
    store: Any = array.store
    parent, _, name = array.path.rpartition("/")
    if not name:  # the path was the array's own
        store, _, name = stores.describe(array).rpartition("/")
    try:
        return xarray.open_zarr(store, group=parent or None, consolidated=False)[name].coords
    except (FileNotFoundError, GroupNotFoundError):
        return {}


@contextmanager
def _hdf5_file(place: str) -> Iterator[Any]:
    h5py = require("h5py", "Reading HDF5", "io")
    if not places.is_url(place):
        with h5py.File(place, "r") as file:
            yield file
        return
    system, path = places.file_system(place)
    with system.open(path, "rb") as remote, h5py.File(remote, "r") as file:
        yield file


class _Dataset:
    """An array in an HDF5 file, which is opened for each read."""

    def __init__(self, place: str, dataset: Any) -> None:
        self._place, self._name = place, dataset.name
        self.shape, self.dtype = dataset.shape, dataset.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        with _hdf5_file(self._place) as file:
            return file[self._name][index]


class _CsrSource(StoredSource):
    """AnnData's three arrays, of which a block reads only its own stretch."""

    def __init__(self, group: Any, name: str, hdf5_place: str | None) -> None:
        if _sparse_form(group) != "csr":
            raise ValueError(
                f"{name} is stored by columns (CSC), so it cannot be read in blocks of rows. "
                "Save it as CSR: adata.X = adata.X.tocsr()."
            )
        self.name, shape = name, _shape(group)
        parts = [group[part] for part in ("data", "indices", "indptr")]
        self._parts: list[Any] = [
            _Dataset(hdf5_place, p) if hdf5_place else stores.open_store(p) for p in parts
        ]
        super().__init__(shaped(shape, parts[0].dtype), parts[0].shape[0] / max(shape[0], 1))

    def read_bytes(self, n_rows: int) -> int:
        # Rows differ in length, and are copied as they are decoded and converted.
        return 5 * n_rows * self.bytes_a_row(8)

    def read(self, start: int, stop: int) -> csr_array:
        values, columns, pointers = self._parts
        starts = pointers[start : stop + 1].astype(np.int64)
        span = slice(int(starts[0]), int(starts[-1]))
        if isinstance(pointers, zarr.Array):
            stores.require_visible(pointers)
        parts = values[span], columns[span], starts - starts[0]
        return csr_array(parts, shape=(stop - start, self.shape[1]))
