"""The coordinates of the columns, and the order in which another array holds the same columns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from dkcode.io.formats.layout import Layout, listed

# Coordinates that were computed in different ways differ in their last bits.
_ROUNDINGS = {np.dtype(np.float32): 1e-6, np.dtype(np.float64): 1e-12}


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: np.ndarray  # numbers, times or text


class Grid(NamedTuple):
    """The named dimensions that are flattened into columns, in that order."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coordinates: dict[str, Coordinate]

    @classmethod
    def of(cls, layout: Layout) -> Self | None:
        if not layout.dims or not layout.feature_shape:
            return None
        dims = layout.dims[len(layout.sample_shape) :]
        return cls.along(dims, layout.feature_shape, layout.coordinates)

    @classmethod
    def along(cls, dims: tuple[str, ...], shape: Sequence[int], find: Callable[[], Any]) -> Self:
        """Keep those of the coordinates that `find` returns which vary only along `dims`."""
        known = {}
        # Without xarray, or in a group that it cannot open, an array has no coordinates.
        with suppress(ImportError, KeyError, ValueError):
            known = find()
        coordinates = {}
        for name in known:
            own = tuple(map(str, known[name].dims))
            if own and {*own} <= {*dims} and (values := _storable(known[name].values)) is not None:
                coordinates[str(name)] = Coordinate(own, values)
        return cls(dims, tuple(map(int, shape)), coordinates)

    @classmethod
    def of_names(cls, names: Any, dim: str) -> Self:
        return cls((dim,), (len(names),), {dim: Coordinate((dim,), np.array(names, str))})

    @property
    def has_names(self) -> bool:
        """Whether it labels the columns as a table does."""
        own = self.coordinates.get(self.dims[0])
        return len(self.dims) == 1 and own is not None and own.values.dtype.kind == "U"

    @property
    def is_south_first(self) -> bool | None:
        """Whether the latitudes rise, or None if it is not a map."""
        own = self.coordinates.get(name := self.dims[0])
        if len(self.dims) != 2 or own is None or not name.lower().startswith("lat"):
            return None
        return bool(np.all(own.values[1:] > own.values[:-1]))

    def applied_to(self, layout: Layout) -> Layout:
        """Return the layout with these columns, and without the coordinates of its rows."""
        rows = (layout.dims or ("row",))[: len(layout.sample_shape)]
        return layout._replace(
            feature_shape=self.shape, dims=(*rows, *self.dims), coordinates=self.coordinates.copy
        )

    def narrowed(self, kept: np.ndarray) -> Self:
        """Return the grid of the columns that the mask `kept` selects. It has one dimension."""
        dims = self.dims[-1:]
        own = self.coordinates.items()
        coordinates = {name: Coordinate(dims, self._by_column(along)[kept]) for name, along in own}
        return type(self)(dims, (int(kept.sum()),), coordinates)

    def order_in(self, other: Self) -> np.ndarray | None:
        """Return the place in `other` of each of these columns, or None if it is the same.

        Raises ValueError unless both have the same columns, as far as their coordinates tell.
        """
        if len(self.dims) == len(other.dims) and {*self.dims} != {*other.dims}:
            other = other._renamed(self.dims)
        shared = [name for name in self.coordinates if name in other.coordinates]
        self._require_comparable(other, shared)
        labels = {k: _numbered(k, self.coordinates[k], other.coordinates[k]) for k in shared}
        moved = [name for name, (ours, theirs) in labels.items() if not _same(ours, theirs)]
        if self.dims == other.dims and not moved:
            return None
        pairs = list(labels.values())
        if {*self.dims} == {*other.dims}:
            # Along a dimension without coordinates, only the position tells columns apart.
            for dim in sorted({*self.dims} - {dim for ours, _ in pairs for dim in ours.dims}):
                place = Coordinate((dim,), np.arange(self.shape[self.dims.index(dim)]))
                pairs.append((place, place))
        ours = np.array([self._by_column(own) for own, _ in pairs])
        theirs = np.array([other._by_column(own) for _, own in pairs])
        if np.array_equal(ours, theirs):
            return None
        our_order, their_order = np.lexsort(ours), np.lexsort(theirs)
        ranked = ours[:, our_order]
        dims = listed(sorted({dim for name in moved for dim in self.coordinates[name].dims}))
        if not np.array_equal(ranked, theirs[:, their_order]):
            raise ValueError(
                f"The coordinates along {dims} are not those of the fit: the values of "
                f"{listed(moved)} are the same, but they are combined in other ways."
            )
        if not np.diff(ranked).any(axis=0).all():
            raise ValueError(
                f"The coordinates along {dims} are in another order than in the fit, and some are "
                "repeated, so the columns cannot be matched. Put them in the order of the fit."
            )
        order = np.empty_like(our_order)
        order[our_order] = their_order
        return order

    def _renamed(self, dims: tuple[str, ...]) -> Self:
        new = dict(zip(self.dims, dims, strict=True))
        coordinates = {
            new.get(name, name): Coordinate(tuple(new[dim] for dim in own.dims), own.values)
            for name, own in self.coordinates.items()
        }
        return self._replace(dims=dims, coordinates=coordinates)

    def _require_comparable(self, other: Self, shared: list[str]) -> None:
        sizes = dict(zip(other.dims, other.shape, strict=True))
        for dim, size in zip(self.dims, self.shape, strict=True):
            if len(self.dims) == len(other.dims) and sizes[dim] != size:
                raise ValueError(
                    f"A row has shape {other.shape}, not {self.shape}: the dimension {dim} has "
                    f"{sizes[dim]:,} entries, and had {size:,} in the fit."
                )
            ours, theirs = self._along(dim), other._along(dim)
            if len(self.dims) != len(other.dims):
                theirs = list(other.coordinates)
            if ours and theirs and not {*ours} & {*shared}:
                raise ValueError(
                    f"The dimension {dim} had the coordinates {listed(ours)} in the fit, but the "
                    f"data has {listed(theirs)}. Give them the same names, or drop them."
                )
        if prod(self.shape) != prod(other.shape):
            raise ValueError(
                f"A row has shape {other.shape} along {listed(other.dims)}, not {self.shape} along "
                f"{listed(self.dims)} as in the fit."
            )

    def _along(self, dim: str) -> list[str]:
        return [name for name, own in self.coordinates.items() if dim in own.dims]

    def _by_column(self, own: Coordinate) -> np.ndarray:
        values = own.values.transpose([own.dims.index(dim) for dim in self.dims if dim in own.dims])
        absent = tuple(axis for axis, dim in enumerate(self.dims) if dim not in own.dims)
        return np.broadcast_to(np.expand_dims(values, absent), self.shape).ravel()


def _storable(values: np.ndarray) -> np.ndarray | None:
    """A copy that a model file can hold, or None if the coordinate is not needed."""
    values = np.asarray(values)
    if values.dtype.kind in "biufmMU":
        return values.astype(values.dtype.str)  # without any metadata
    if values.size and isinstance(values.flat[0], tuple):
        return None  # a stacked dimension, whose levels are coordinates too
    texts = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]
    return np.array(texts, str).reshape(values.shape)


def _same(ours: Coordinate, theirs: Coordinate) -> bool:
    return ours.dims == theirs.dims and np.array_equal(ours.values, theirs.values)


def _numbered(name: str, ours: Coordinate, theirs: Coordinate) -> tuple[Coordinate, Coordinate]:
    """Replace each value by a whole number, which equal values share."""

    def refusal(fault: str) -> ValueError:
        along = "" if ours.dims == (name,) else f", along {listed(ours.dims)},"
        return ValueError(f"The coordinates of {name}{along} are not those of the fit: {fault}.")

    old, new = ours.values, theirs.values
    kinds = {old.dtype.kind, new.dtype.kind}
    if len(kinds) > 1 and not kinds <= {*"biuf"}:
        raise refusal(f"they are such as {new.flat[0]}, and were such as {old.flat[0]}")
    if "f" in kinds:
        dtype = np.float32 if _fits_float32(old) or _fits_float32(new) else np.float64
        with np.errstate(over="ignore"):
            old, new = old.astype(dtype), new.astype(dtype)
        new = _snapped(new, old)
    distinct, numbers = np.unique(np.append(old, new), return_inverse=True)
    old_numbers, new_numbers = numbers[: old.size], numbers[old.size :]
    for given, own, others, fault in (
        (theirs, new_numbers, old_numbers, "is new"),
        (ours, old_numbers, new_numbers, "is missing"),
    ):
        is_unknown = np.bincount(others, minlength=len(distinct))[own] == 0
        if is_unknown.any():
            raise refusal(f"{given.values.flat[is_unknown.argmax()]} {fault}")
    return (
        Coordinate(ours.dims, old_numbers.reshape(old.shape)),
        Coordinate(theirs.dims, new_numbers.reshape(new.shape)),
    )


def _fits_float32(values: np.ndarray) -> bool:
    """Whether they are float32, or may have been before they were widened."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return values.dtype.kind == "f" and np.array_equal(narrow, values, equal_nan=True)


def _snapped(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Move each value onto the old one from which it differs only by rounding."""
    known = np.unique(old[np.isfinite(old)])
    if not known.size:
        return new
    gaps = np.diff(known)
    rounding = _ROUNDINGS[old.dtype] * np.abs(known).max()
    tolerance = min(rounding, gaps.min(initial=np.inf) / 4)  # never as far as a neighbour
    nearest = known[np.minimum(np.searchsorted(known, new - tolerance), len(known) - 1)]
    return np.where(np.abs(new - nearest) <= tolerance, nearest, new)
