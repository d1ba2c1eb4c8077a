"""`open_data`, and the lazy matrix that it returns."""

import os
from copy import copy
from operator import attrgetter
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import zarr

from dkcode import parameters
from dkcode.datasets.cleaning import SCALINGS, Cleaning
from dkcode.extras import require
from dkcode.io.formats import Opened, Reading, open_any
from dkcode.io.formats.layout import listed
from dkcode.io.grid import Coordinate, Grid
from dkcode.io.sources import DaskSource, Source
from dkcode.io.watch import watches_for
from dkcode.matrices import Rows, dense
from dkcode.runtime import Blocks, Demand, Run

#: Begins the name of a dask array of rows whose columns are scaled.
SCALED_ROWS = "dkcode-scaled-rows"


class Recipe(NamedTuple):
    """How a model's rows are made from data. It is saved with the model."""

    reading: Reading = Reading()
    cleaning: Cleaning = Cleaning()
    feature_shape: tuple[int, ...] = ()
    #: Whether a row is a map whose latitudes rise.
    is_south_first: bool | None = None
    #: In place of `last_rows`, a model of format 1 has a checksum of one row.
    last_row: int | None = None
    grid: Grid | None = None
    #: A checksum of the last rows seen, by which the model knows a store that has grown.
    last_rows: int | None = None


class Table:
    """A lazy matrix of rows. Every estimator takes it, and remembers how it was made.

    Attributes
    ----------
    shape : (n_rows, n_columns)
        Dropped columns do not count. Dropped rows do, so that results stay aligned.
    dtype : the type that rows are computed in
    feature_names : list of str, or None
    """

    ndim = 2

    def __init__(self, opened: Opened, cleaning: Cleaning = Cleaning()) -> None:  # noqa: B008
        self.opened, self.cleaning, self.layout = opened, cleaning, opened.layout
        self.source = cleaning.applied(opened.source)
        self.shape, self.dtype = self.source.shape, self.source.dtype
        self.feature_names = names = self.layout.feature_names
        if names and cleaning.kept is not None:
            self.feature_names = [names[place] for place in np.flatnonzero(cleaning.kept)]

    @property
    def recipe(self) -> Recipe:
        shape, grid = tuple(map(int, self.layout.feature_shape)), Grid.of(self.layout)
        rises = grid.is_south_first if grid else None
        return Recipe(self.opened.reading, self.cleaning, shape, rises, grid=grid)

    def to_dask(self) -> da.Array:
        """Return the rows as a dask array, after scaling, with NaN where values are missing."""
        source = copy(self.source)
        source.is_checked = source.skips_missing = False
        if source.array.dtype.kind in "biu":
            source.dtype = source.array.dtype
        blocks = Blocks.planned(source, None, Demand(1), Run("open_data"))
        meta = source.like(np.empty((0, self.shape[1]), source.dtype))
        name = "rows" if self.cleaning.spread is None else SCALED_ROWS
        return blocks.lazily(attrgetter("rows"), name, meta)

    def without_dropped(self) -> Opened:
        """Return the rows, after cleaning, as if they had been stored so."""
        if self.cleaning.kept is None:
            return Opened(self.source, self.layout, self.opened.reading)
        names = self.feature_names
        layout = self.layout._replace(feature_shape=self.shape[1:], feature_names=names)
        if grid := Grid.of(self.layout):
            layout = grid.narrowed(self.cleaning.kept).applied_to(layout)
        return Opened(self.source, layout)

    def compute(self) -> Rows:
        """Load every row."""
        return self.to_dask().compute()

    def label_codes(self, codes: Any) -> Any:
        """Return a result with one entry or one code a row as a DataArray, with coordinates."""
        if codes.shape[0] != self.shape[0]:
            raise ValueError(f"Expected {self.shape[0]} rows of codes, not {codes.shape[0]}.")
        shape, extra = self.layout.sample_shape, codes.shape[1:]
        dims = (*self._dims[: len(shape)], *["atom"] * len(extra))
        return self._labelled(codes.reshape(*shape, *extra), dims)

    def label_atoms(self, atoms: Any) -> Any:
        """Return `components_` as a DataArray with coordinates, and NaN in dropped columns."""
        atoms = np.atleast_2d(dense(atoms))
        if atoms.shape[1] != self.shape[1]:
            raise ValueError(f"Expected atoms of width {self.shape[1]}, not {atoms.shape[1]}.")
        maps = self.cleaning.widened(atoms).reshape(-1, *self.layout.feature_shape)
        return self._labelled(maps, ("atom", *self._dims[len(self.layout.sample_shape) :]))

    @property
    def _dims(self) -> tuple[str, ...]:
        def names(word: str, count: int) -> list[str]:
            return [word] if count == 1 else [f"{word}_{axis}" for axis in range(count)]

        counts = len(self.layout.sample_shape), len(self.layout.feature_shape)
        return self.layout.dims or (*names("row", counts[0]), *names("column", counts[1]))

    def _labelled(self, values: Any, dims: tuple[str, ...]) -> Any:
        xarray = require("xarray", "Labelling results", "io")
        known = self.layout.coordinates()
        coordinates = {
            name: own if isinstance(own, Coordinate) else own.variable
            for name, own in known.items()
            if {*own.dims} <= {*dims}
        }
        if self.layout.feature_names and "column" in dims:
            coordinates["column"] = self.layout.feature_names
        return xarray.DataArray(values, coordinates, dims)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """A choice of rows is a Table with the same scaling. Any other index gives a dask array."""
        rows, *rest = index if isinstance(index, tuple) else (index,)
        is_whole = all(part is ... or repr(part) == repr(slice(None)) for part in rest)
        if is_whole and (isinstance(rows, slice) or np.ndim(rows) == 1):
            return self.with_rows(Table(self.opened).to_dask()[rows])
        return self.to_dask()[index]

    def with_rows(self, raw: da.Array) -> Table:
        """`raw` holds some of the rows as they were read, before any dropping or scaling."""
        base = self.opened.source
        source = DaskSource(raw, base.row_entries if base.is_sparse else None)
        source.watches = base.watches
        dims = self.layout.dims and ("row", *self.layout.dims[len(self.layout.sample_shape) :])
        layout = self.layout._replace(sample_shape=source.shape[:1], dims=dims)
        return Table(Opened(source, layout, self.opened.reading), self.cleaning)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(dense(self.compute()), dtype)

    def __repr__(self) -> str:
        names = f"; columns {listed(self.feature_names, 6)}" if self.feature_names else ""
        kind, dtype = "sparse " if self.source.is_sparse else "", self.opened.source.array.dtype
        return f"{self.shape[0]:,} × {self.shape[1]:,} {kind}{dtype}{names}"


def open_data(
    source: Any,
    key: str | None = None,
    *,
    columns: Any = None,
    sample_dims: Any = None,
    header: bool | None = None,
    decimal: str | None = None,
    drop_missing: str | None = None,
    scale: str | None = None,
) -> Table:
    """Open data as a lazy matrix of rows. Packed and masked values are decoded.

    Parameters
    ----------
    source : path, URL or object
        zarr (also zipped), .npy, HDF5, NetCDF, AnnData, Parquet, CSV, or a folder of .npy or of
        Parquet files; or an array, an xarray object or a data frame.
    key : str, optional
        The array to read, where there are several. For AnnData it is "X" by default.
    columns : list of names, optional
        The columns of a table to read. By default all, which must then be numbers.
    sample_dims : name, axis number or list of them, optional
        The dimensions that count rows: by default the first. The others are flattened.
    header : bool, optional
        Whether a CSV file's first line names the columns. By default it does if it is text.
    decimal : {".", ","}, optional
        A CSV file's decimal mark, where its numbers do not show it.
    drop_missing : {"columns", "rows"}, optional
        Leave out those that have a missing value. A dropped row's code is NaN, and its label −1.
    scale : {"standard", "deviation", "unit"}, optional
        "deviation" divides each column by its standard deviation, and "standard" centres it
        first, unless the data is sparse. "unit" gives each row length one.
    """
    if decimal is not None:
        parameters.choice("decimal", decimal, (".", ","))
    if drop_missing is not None:
        parameters.choice("drop_missing", drop_missing, ("columns", "rows"))
    if scale is not None:
        parameters.choice("scale", scale, SCALINGS)
    if isinstance(source, Table):
        raise TypeError("This data is open already. Give all the options to one open_data call.")
    asked = Reading(key, _as_list(columns), _as_list(sample_dims), header, decimal)
    opened = open_matrix(source, asked)
    for name, value in asked._asdict().items():
        if value is not None and getattr(opened.reading, name) is None:
            raise ValueError(f"{name}={value!r} does not apply to this kind of data.")
    return Table(opened, Cleaning.learnt(opened.source, drop_missing, scale))


def open_watched(data: Any, reading: Reading) -> Opened:
    """Open an array of any shape. From now on, a change of its files is an error."""
    opened = open_any(data, reading)
    if (source := opened.source) is data or not source.lazy:
        return opened
    source.watches, source.is_from_place = watches_for(source), isinstance(data, str | os.PathLike)
    is_store = isinstance(data, zarr.Array | zarr.Group) or (
        isinstance(data, da.Array) and data.name.startswith("from-zarr-")
    )
    if source.is_from_place or is_store:
        used = opened.reading._replace(n_axes=None)._asdict()
        source.options = {name: value for name, value in used.items() if value is not None}
    return opened


def open_matrix(data: Any, reading: Reading) -> Opened:
    opened = open_watched(data, reading)
    require_matrix(opened.source)
    # A frame's columns may stand for wavelengths or times. Whole numbers may merely count them.
    labels = np.asarray(getattr(data, "columns", ()))
    if labels.dtype.kind in "fmM" and len(labels) == opened.source.shape[1] and not reading.columns:
        grid = Grid(("column",), labels.shape, {"column": Coordinate(("column",), labels)})
        return opened._replace(layout=grid.applied_to(opened.layout))
    return opened


def require_matrix(source: Source) -> None:
    if len(source.shape) != 2:
        raise ValueError(
            f"Expected a 2D array of rows, but the data has shape {source.shape}. "
            "Reshape your data to (rows, columns)."
        )
    if 0 in source.shape:
        what, unit = ("no rows", "sample") if source.shape[0] == 0 else ("no columns", "feature")
        found = f"0 {unit}(s) (shape={source.shape})"  # in the words that scikit-learn checks for
        raise ValueError(f"The data has {what}: {found} while a minimum of 1 is required.")


def _as_list(value: Any) -> list[Any] | None:
    if value is None:
        return None
    values: list[Any] = [value] if np.isscalar(value) else list(value)
    return [item if isinstance(item, str) else int(item) for item in values]
