"""Arrays in HDF5 files, whose values may lie in other files or behind plug-in filters."""

import gc
import os
import posixpath
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dkcode import places
from dkcode.extras import require
from dkcode.io.sources.raw import RemoteFile
from dkcode.io.sources.stored import BadRows

#: A path, or a file at a URL.
File = str | RemoteFile

# One thread at a time pauses the collector. h5py runs only one at a time in any case.
_pausing = threading.RLock()


@contextmanager
def open_h5py_file(file: File) -> Iterator[Any]:
    h5py = require("h5py", "Reading HDF5", "io")
    _register_filters()
    with (
        nullcontext(file) if isinstance(file, str) else _without_collections(copy(file)) as own,
        h5py.File(own, "r") as opened,
    ):
        try:
            opened["/"]  # h5netcdf does not recover if this fails in its hands
            yield opened
        except KeyError as error:  # h5py's word for an object that is listed, but unreadable
            raise OSError(*error.args) from None


@contextmanager
def _without_collections(file: RemoteFile) -> Iterator[RemoteFile]:
    """Pause the garbage collector while h5py reads from a URL.

    h5py holds its lock while fsspec's thread fetches. A collection in that thread would wait for
    the same lock to free any object of h5py, and both would wait for ever (h5py's issue 2019).
    """
    with _pausing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            file.read(1)  # waits out a collection that has begun there, and caches the first block
            yield file
        finally:
            if was_enabled:
                gc.enable()


def path_of(node: Any) -> str:
    """The path of the file that holds an object of h5py. Pending writes are flushed."""
    file, path = node.file, places.absolute(node.file.filename)
    is_on_disk = file.driver == "sec2" and Path(path).exists()
    if not (is_on_disk and os.path.samestat(os.fstat(file.id.get_vfd_handle()), Path(path).stat())):
        raise ValueError(
            f"The open HDF5 file {places.shown(file.filename)} is not on the disk under that name, "
            "so tasks cannot open it. Pass its path or URL, or the values themselves."
        )
    if file.mode != "r":
        file.flush()
    return path


def name_of(node: Any) -> str:
    """Its name in the file that it lies in, which a link into that file may hide."""
    return node.name if node.file.get(node.name) == node else node.file[node.ref].name


def member(group: Any, path: str, place: str) -> Any:
    """Follow links as h5py does, and return None if there is no such name."""
    node, name = group.file if path.startswith("/") else group, places.shown(place)
    for part in filter(None, path.split("/")):
        link = node.get(part, getlink=True) if hasattr(node, "keys") else None
        if link is None:
            return None
        is_external = hasattr(link, "filename")
        if is_external and places.is_url(place):  # h5py would look in this same file
            target = posixpath.join(posixpath.dirname(name), link.filename)
            raise ValueError(
                f"{part} in {name} is a link to another file, which HDF5 cannot follow from a URL. "
                f"Read that file: {target}, with the key {link.path}."
            )
        if is_external:
            node = node.get(part)
        else:
            node = member(node, link.path, place) if hasattr(link, "path") else node[part]
        if node is None:
            target = f"{link.path} in {link.filename}" if is_external else link.path
            raise ValueError(f"{part} in {name} is a link to {target}, which cannot be opened.")
    return node


class StoredDataset:
    """An array in an HDF5 file, which is opened for each read."""

    def __init__(self, file: File, dataset: Any) -> None:
        self.shape, self.dtype = dataset.shape or (), dataset.dtype
        self._file, self._name = file, dataset.name
        if isinstance(file, str):  # a link may have led to another file
            self._file, self._name = places.absolute(dataset.file.filename), name_of(dataset)
        self._place = self._file if isinstance(self._file, str) else self._file.url
        #: The files that hold its values.
        self.files = [self._place, *_confirmed_files(dataset, self._place, ())]

    def __getitem__(self, index: Any) -> np.ndarray:
        with open_h5py_file(self._file) as file:
            require_readable(file, self._name, self._place, np.index_exp[index])
            return file[self._name][index]


def require_readable(file: Any, key: str, place: str, index: tuple[slice, ...] = ()) -> None:
    """Check where a task runs, as a worker may lack a file or a filter that the client has."""
    try:
        if (dataset := member(file, key, place)) is not None:
            _confirmed_files(dataset, place, index)
    except (ValueError, ImportError) as error:
        raise BadRows(str(error)) from None


def _confirmed_files(dataset: Any, place: str, index: tuple[slice, ...]) -> list[str]:
    """Check the filters and the other files that a read needs: HDF5 gives zeros for absent ones."""
    name, files = places.shown(place) + dataset.name, []
    _require_filters(dataset, name)
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    is_spread = dataset.external or any(source.file_name != "." for source in sources)
    if is_spread and places.is_url(place):
        raise ValueError(
            f"The values of {name} lie in other files, which HDF5 cannot reach from a URL. "
            "Download them all, to a folder that the workers see."
        )
    for source in sources:
        if _is_needed(source, index):
            files += _confirmed_source(source, dataset, place, name)
    n_bytes = dataset.nbytes
    for written, offset, size in dataset.external or ():  # raw files, from the working folder
        files.append(path := places.absolute(written))
        if not Path(path).exists():
            raise ValueError(f"{name} keeps its values in {path}, which is absent.")
        if Path(path).stat().st_size < offset + min(size, n_bytes):
            raise ValueError(f"{path}, which holds values of {name}, is cut short.")
        if (n_bytes := n_bytes - size) <= 0:
            break
    return files


def _is_needed(source: Any, index: tuple[slice, ...]) -> bool:
    """Whether a source of a virtual dataset must be there for this read."""
    if "%b" in source.file_name + source.dset_name:  # a series, which ends at the first absent file
        return False
    if (bounds := _bounds(source.vspace)) is None:
        return True
    return all(
        (part.start or 0) <= last and (part.stop is None or first < part.stop)
        for part, first, last in zip(index, *bounds, strict=False)
    )


def _bounds(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The corners of a selection, or None if it takes all that there is."""
    h5s = require("h5py", "Reading HDF5", "io").h5s
    if space.get_select_type() != h5s.SEL_HYPERSLABS:
        return None
    slab = space.get_regular_hyperslab() if space.is_regular_hyperslab() else ()
    if any(h5s.UNLIMITED in numbers for numbers in slab):
        return None
    return space.get_select_bounds()


def _confirmed_source(source: Any, dataset: Any, place: str, name: str) -> list[str]:
    inside, files = source.dset_name.replace("%%", "%"), []
    with ExitStack() as stack:
        file = dataset.file
        if source.file_name != ".":
            place = _source_path(source.file_name.replace("%%", "%"), place, name)
            try:
                file, files = stack.enter_context(open_h5py_file(place)), [place]
            except OSError as error:
                raise ValueError(f"Cannot open {place}, a source of {name}: {error}") from error
        if (part := member(file, inside, place)) is None:
            raise ValueError(f"{name} takes values from {inside} in {place}, which is absent.")
        corner = (_bounds(source.src_space) or [()])[-1]
        if any(last >= size for last, size in zip(corner, part.shape, strict=False)):
            raise ValueError(
                f"{name} takes values up to the index {corner} from {inside} in {place}, "
                f"whose shape is only {part.shape}."
            )
        if not places.is_url(place):
            place = places.absolute(part.file.filename)
        return [*files, place, *_confirmed_files(part, place, ())]


def _source_path(written: str, place: str, name: str) -> str:
    """Look where HDF5 looks, in its order."""
    path, beside = Path(written), Path(place).parent
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(beside))
    folders = [Path(prefix) for prefix in prefixes.split(os.pathsep) if prefix]
    folders += [beside, Path.cwd(), Path(place).resolve().parent]
    relative = path.name if path.is_absolute() else path
    candidates = [path] if path.is_absolute() else []
    for candidate in (*candidates, *(folder / relative for folder in folders)):
        if candidate.exists():
            return places.absolute(candidate)
    raise ValueError(f"{name} takes values from the file {beside / path}, which is absent.")


def _require_filters(dataset: Any, name: str) -> None:
    h5py, pipeline = require("h5py", "Reading HDF5", "io"), dataset.id.get_create_plist()
    for number, _, _, label in map(pipeline.get_filter, range(pipeline.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            which = f"the HDF5 filter {number} {label.decode(errors='replace')}".strip()
            require("hdf5plugin", f"Reading {name}, which uses {which},", "io")
            raise ValueError(
                f"{name} uses {which}, which neither h5py nor hdf5plugin has. "
                "Set HDF5_PLUGIN_PATH to the folder of its plug-in."
            )


@cache
def _register_filters() -> None:
    with suppress(ImportError):  # it is asked for when a file needs it
        import hdf5plugin

        # In place of those of netCDF4, which are built for another copy of HDF5.
        hdf5plugin.register(force=True)
