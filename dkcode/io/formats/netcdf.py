"""NetCDF files, masked by netCDF4."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dkcode import places
from dkcode.extras import require
from dkcode.io.formats import hdf5
from dkcode.io.formats.layout import Opened, Reading, Variable, arrange, choose_key
from dkcode.io.formats.netcdf_classic import classic_variables
from dkcode.io.sources.chunked import ChunkedSource
from dkcode.io.sources.packing import DECODING, SCALING, Packing
from dkcode.io.sources.raw import RemoteFile
from dkcode.io.sources.stored import BadRows

# These attributes name variables that describe others.
_REFERENCES = ("coordinates", "bounds", "climatology")
_MASKING = {*DECODING} - {*SCALING}


def open_netcdf(place: str, reading: Reading) -> Opened:
    variables, name = _variables_of(place), places.shown(place)
    described = {
        _find_key(variables, key, other)
        for key, variable in variables.items()
        for attribute in _REFERENCES
        for other in str(variable.attributes.get(attribute, "")).split()
    }
    matrices = [key for key, own in variables.items() if len(own.dims) > 1 and key not in described]
    key = choose_key(name, reading.key, list(variables), matrices)
    variable, coordinates = variables[key], partial(_coordinates, variables, key)
    shape = variable.stored.shape
    axes, n_sample_axes, layout, used = arrange(shape, variable.dims, reading, coordinates)
    files = [place]
    if not variable.chunks and (spread := _spread_over_files(place, key)):
        variable, files = variable._replace(stored=spread), spread.files
    # netCDF4 would round a scale of float32 to that type, unlike the readers of other formats.
    masked = _Masked(variable)
    scaling = Packing.of({n: variable.attributes.get(n) for n in SCALING}, masked.dtype)
    source = ChunkedSource(masked, name, axes, n_sample_axes, variable.chunks, scaling)
    source.files, source.in_shared_file = files, variable.stored
    return Opened(source, layout, used._replace(key=key))


def place_and_key(node: Any) -> tuple[str, str | None]:
    """Find a Dataset or a Variable of netCDF4 on the disk. Pending writes are flushed."""
    with _netcdf4():
        is_variable = hasattr(node, "group")
        group = node.group() if is_variable else node
        if not is_variable and group.path != "/":
            raise TypeError("Pass a variable of this group, or the file's path and a key.")
        group.sync()
        return group.filepath(), posixpath.join(group.path, node.name) if is_variable else None


def _variables_of(place: str) -> dict[str, Variable]:
    if not places.is_url(place):
        with Path(place).open("rb") as file:
            classic = classic_variables(file) or {}
        end = max((own.stored.end for own in classic.values()), default=0)
        return _variables_in(partial(_open_local, place, end), _LocalArray)
    remote = RemoteFile.at(place)
    if (variables := classic_variables(remote)) is not None:
        return variables
    return _variables_in(partial(_open_remote, remote), _RemoteArray)


def _variables_in(open_file: Callable[[], Any], kind: type[_Array]) -> dict[str, Variable]:
    def within(group: Any, prefix: str) -> Iterator[tuple[str, Variable]]:
        for name, own in group.variables.items():
            attributes = {attribute: own.getncattr(attribute) for attribute in own.ncattrs()}
            chunks = None if own.chunking() in (None, "contiguous") else own.chunking()
            stored = kind(open_file, prefix + name, own)
            dims = tuple(map(posixpath.basename, own.dimensions))
            yield prefix + name, Variable(dims, attributes, stored, chunks)
        for name, inner in group.groups.items():
            yield from within(inner, f"{prefix}{name}/")

    with open_file() as root:
        return dict(within(root, ""))


def _spread_over_files(place: str, key: str) -> hdf5.StoredDataset | None:
    """A local variable whose values lie in other files. netCDF4 gives zeros for absent ones."""
    if places.is_url(place):
        return None
    # h5py cannot open a classic file, nor one that netCDF4 is writing.
    with suppress(OSError), hdf5.open_h5py_file(place) as file:
        dataset = file.get(key)
        if getattr(dataset, "is_virtual", False) or getattr(dataset, "external", None):
            return hdf5.StoredDataset(place, dataset)
    return None


def _find_key(variables: dict[str, Variable], key: str, name: str) -> str:
    """Look up a name that the variable `key` uses: in its group, then outwards. "" if absent."""
    group = key
    while group:
        group = posixpath.dirname(group)
        if (found := posixpath.normpath(posixpath.join(group, name)).lstrip("/")) in variables:
            return found
    return ""


def _coordinates(variables: dict[str, Variable], key: str) -> Any:
    from dkcode.io.formats.coordinates import coordinates_of

    return coordinates_of(
        variables[key], lambda name: variables.get(_find_key(variables, key, name))
    )


@contextmanager
def _netcdf4() -> Iterator[Any]:
    """Yield the library, which is not safe in threads, under the lock that xarray uses too."""
    library = require("netCDF4", "Reading NetCDF", "io")
    with require("xarray.backends.netCDF4_", "Reading NetCDF", "io").NETCDF4_PYTHON_LOCK:
        yield library


@contextmanager
def _open_local(path: str, least_size: int) -> Iterator[Any]:
    """netCDF4 would give zeros for what a file shorter than `least_size` lacks."""
    if (size := Path(path).stat().st_size) < least_size:
        raise EOFError(f"it has {size:,} bytes of {least_size:,}")
    with _netcdf4() as library, library.Dataset(path) as root:
        yield root


@contextmanager
def _open_remote(remote: RemoteFile, key: str | None = None) -> Iterator[Any]:
    """h5netcdf has the interface of netCDF4 and reads any file object, but decodes nothing."""
    library = require("h5netcdf.legacyapi", "Reading NetCDF by URL", "io")
    with hdf5.open_h5py_file(remote) as file:
        if key:
            hdf5.require_readable(file, key, remote.url)
        with library.Dataset(file, phony_dims="sort") as root:
            yield root


class _Array:
    """The stored values of a variable. Its file is opened for each read."""

    def __init__(self, open_file: Callable[..., Any], key: str, variable: Any) -> None:
        self._open_file, self._key, self.shape = open_file, key, tuple(variable.shape)
        is_ragged = variable.dtype is str or type(variable.datatype).__name__ == "VLType"
        self.dtype = np.dtype(object if is_ragged else variable.dtype)


class _RemoteArray(_Array):
    def __getitem__(self, index: Any) -> np.ndarray:
        with self._open_file(self._key) as root:
            return root[self._key][index]


class _LocalArray(_Array):
    def read(self, index: Any, is_masked: bool = False) -> np.ndarray:
        with self._open_file() as root:
            variable = root[self._key]
            variable.set_auto_chartostring(False)
            variable.set_auto_scale(False)
            variable.set_auto_mask(is_masked)
            try:
                return variable[index]
            except RuntimeError as error:
                if "undefined filter" not in str(error):
                    raise
            raise BadRows(
                f"{self._key} in {root.filepath()} is compressed by a filter that netCDF4 lacks. "
                "Give the file a name that ends in .h5, and it is read with the filters of "
                "hdf5plugin."
            )

    __getitem__ = read


class _Masked:
    """What netCDF4 reads before any scaling, with NaN where it masks."""

    def __init__(self, variable: Variable) -> None:
        self._stored = variable.stored
        self.shape, self.dtype = self._stored.shape, self._stored.dtype
        self._attributes = {n: v for n, v in variable.attributes.items() if n in _MASKING}
        # Every type of number but the bytes has a default fill value.
        has_fill = self.dtype.itemsize > 1
        is_declared = any(name in variable.attributes for name in DECODING)
        self._is_plain = self.dtype.kind not in "iuf" or not (has_fill or is_declared)
        if not self._is_plain and self.dtype.kind != "f":
            self.dtype = np.dtype(np.float64)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        stored = self._stored
        if self._is_plain:
            return stored[index]
        is_signed = "_Unsigned" not in self._attributes  # netCDF4 heeds it only while it scales
        if is_signed and isinstance(stored, _LocalArray):
            masked = stored.read(index, is_masked=True)
        else:
            masked = self._decode(stored[index])
        values = np.asarray(masked, self.dtype)
        if np.ma.is_masked(masked):
            values[np.ma.getmask(masked)] = np.nan
        return values

    def _decode(self, values: np.ndarray) -> np.ndarray:
        """netCDF4 decodes only what it reads, so the values pass through a file in memory."""
        attributes = dict(self._attributes)
        fill = attributes.pop("_FillValue", None)
        with (
            _netcdf4() as library,
            library.Dataset("block", "w", format="NETCDF3_64BIT_DATA", diskless=True) as file,
        ):
            file.createDimension("value", values.size)
            variable = file.createVariable("v", values.dtype.str[1:], "value", fill_value=fill)
            variable.setncatts(attributes)
            variable.set_auto_maskandscale(False)
            variable[:] = values.ravel()
            variable.set_auto_maskandscale(True)
            return variable[:].reshape(values.shape)
