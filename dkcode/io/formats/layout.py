"""What to read from a source, and what its rows and columns stand for."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dkcode.io.sources import Source

#: Names in one message.
MOST_LISTED = 12
# Such as time, Time, valid_time, time_counter, time1 and t.
_TIME = re.compile(r"t|(.*_)?(date)?times?(_.*|\d*)", re.IGNORECASE)


class Reading(NamedTuple):
    """The options for reading data. `open_data` describes them."""

    key: str | None = None
    columns: list[Any] | None = None
    sample_dims: list[Any] | None = None
    header: bool | None = None
    decimal: str | None = None
    #: The order of a model's columns, which new data may store in another.
    feature_dims: list[str] | None = None
    #: The axes that a model's data had. Its numbered `sample_dims` hold only for as many.
    n_axes: int | None = None


class Layout(NamedTuple):
    """The dimensions that are flattened into rows and into columns, in that order."""

    sample_shape: tuple[int, ...]
    feature_shape: tuple[int, ...]
    dims: tuple[str, ...] | None = None
    feature_names: list[str] | None = None
    #: Returns xarray's coordinates.
    coordinates: Callable[[], Any] = dict


class Opened(NamedTuple):
    source: Source
    layout: Layout
    #: The options that had a meaning for this source.
    reading: Reading = Reading()


class Variable(NamedTuple):
    """An array with named dimensions in a file."""

    dims: tuple[str, ...]
    attributes: Mapping[str, Any]
    #: It has a shape and a type, and gives values as they are stored.
    stored: Any
    chunks: Sequence[int] | None = None


def table_of(source: Source, names: list[str] | None = None, **used: Any) -> Opened:
    return Opened(source, Layout(source.shape[:1], source.shape[1:], None, names), Reading(**used))


def arrange(
    shape: Sequence[int], dims: Sequence[Any] | None, reading: Reading, coordinates: Any = dict
) -> tuple[list[int], int, Layout, Reading]:
    """Return the axes in order, how many of them count rows, the layout, and the options used."""
    names = [str(name) for name in dims] if dims and None not in dims else None
    wanted = reading.sample_dims
    if names and reading.feature_dims and not {*(wanted or ())} <= {*names}:  # from a model
        wanted = [name for name in names if name not in reading.feature_dims]
        wanted = wanted if len(wanted) + len(reading.feature_dims) == len(names) else None
    is_named = not all(isinstance(dim, int) for dim in wanted or ())
    if (is_named and not names) or reading.n_axes not in (None, len(shape)):
        wanted = None
    if names and not wanted:
        _require_time_first(names)
    leading = [_axis(dim, names, len(shape)) for dim in wanted or [0]] if shape else []
    if len(set(leading)) < len(leading):
        raise ValueError(f"sample_dims names a dimension twice: {wanted}.")
    others = [axis for axis in range(len(shape)) if axis not in leading]
    if names and sorted(reading.feature_dims or ()) == sorted(names[axis] for axis in others):
        others = [names.index(name) for name in reading.feature_dims or ()]
    axes = leading + others
    layout = Layout(
        tuple(shape[axis] for axis in leading),
        tuple(shape[axis] for axis in others),
        tuple(names[axis] for axis in axes) if names else None,
        coordinates=coordinates,
    )
    if names:  # by name, so that a model finds its rows in any order of the dimensions
        wanted, features = [names[axis] for axis in leading], [names[axis] for axis in others]
        return axes, len(leading), layout, Reading(sample_dims=wanted, feature_dims=features)
    return axes, len(leading), layout, Reading(sample_dims=wanted, n_axes=len(shape))


def choose_key(place: str, key: str | None, keys: Sequence[str], matrices: Sequence[str]) -> str:
    """`matrices` are those of the `keys` that could hold rows."""
    if key is not None and key.strip("/") in keys:
        return key.strip("/")
    if key is None and len(matrices) == 1:
        return matrices[0]
    names = listed(sorted(matrices or keys))
    if not names:
        raise ValueError(f"{place} holds no array.")
    fault = "holds several arrays" if key is None else f"has no array {key!r}"
    raise ValueError(f"{place} {fault}. Choose one with key= (--key): {names}.")


def listed(names: Sequence[str], most: int = MOST_LISTED) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _require_time_first(names: list[str]) -> None:
    """If time is a later dimension, the default of rows along the first is hardly meant."""
    times = [name for name in names if _TIME.fullmatch(name)]
    if len(names) > 2 and times and names[0] not in times:
        others = [name for name in names if name != times[0]]
        raise ValueError(
            f"The data has the dimensions {listed(names)}, and {times[0]} is not the first. Say "
            f"which count rows, with open_data(..., sample_dims={times[0]!r}) "
            f"(--sample-dims {times[0]}) or sample_dims={others}."
        )


def _axis(dim: Any, names: list[str] | None, n_axes: int) -> int:
    if names and str(dim) in names:
        return names.index(str(dim))
    if isinstance(dim, int) and -n_axes <= dim < n_axes:
        return dim % n_axes
    has = f"the dimensions {listed(names)}" if names else f"{n_axes} axes"
    raise ValueError(f"sample_dims has {dim!r}, but the data has {has}.")
