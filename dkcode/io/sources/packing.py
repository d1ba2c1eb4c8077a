"""Packed and masked values, as the climate-and-forecast conventions declare them."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from dkcode import tuning

#: The attributes that turn stored values into others.
SCALING = ("scale_factor", "add_offset")
MARKS = ("_FillValue", "missing_value")
RANGES = ("valid_range", "valid_min", "valid_max")
DECODING = (*SCALING, *MARKS, *RANGES, "_Unsigned")


class Packing(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    marks: tuple[float, ...] = ()  # stored values that stand for missing ones
    is_unsigned: bool = False
    valid: tuple[float, float] = (-np.inf, np.inf)

    @classmethod
    def of(cls, attributes: Mapping[str, Any], dtype: np.dtype, fill_value: Any = None) -> Self:
        if dtype.kind not in "iuf":
            return cls()
        marks = [mark for name in MARKS for mark in _numbers(attributes, name)]
        # In zarr format 2, xarray keeps _FillValue as the store's own.
        is_mark = "_ARRAY_DIMENSIONS" in attributes
        if fill_value is not None and (is_mark or abs(float(fill_value)) >= tuning.LEAST_SENTINEL):
            marks.append(np.asarray(fill_value).item())
        sign = attributes.get("_Unsigned")
        is_unsigned = dtype.kind == "i" and sign in ("true", "True", b"true", b"True")
        low, high = _valid_range(attributes, dtype)
        if is_unsigned:  # the attributes have the signed type too, or else the unsigned one
            low, high, *marks = (_unsigned(number, dtype) for number in (low, high, *marks))
            dtype = np.dtype(f"u{dtype.itemsize}")
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        least, most = np.array([limits.min, limits.max], dtype).tolist()
        return cls(
            (_numbers(attributes, "scale_factor") or [1.0])[0],
            (_numbers(attributes, "add_offset") or [0.0])[0],
            tuple(mark for mark in marks if least <= mark <= most),
            is_unsigned,
            (low, high),
        )

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def dtype(self, stored: np.dtype) -> np.dtype:
        return stored if self == AS_STORED or stored.kind == "f" else np.dtype(np.float64)

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Missing values become NaN."""
        if self == AS_STORED:
            return values
        dtype = self.dtype(values.dtype)
        if self.is_unsigned:
            values = values.astype(f"u{values.itemsize}")
        missing = np.isin(values, np.array(self.marks, values.dtype))
        values = values.astype(dtype)
        if np.isfinite(self.valid).any():
            missing |= (values < self.valid[0]) | (values > self.valid[1])
        values[missing] = np.nan
        if self.is_scaled:
            values *= self.scale
            values += self.offset
        return values


#: Of values that need no decoding.
AS_STORED = Packing()


def _valid_range(attributes: Mapping[str, Any], dtype: np.dtype) -> tuple[float, float]:
    """In stored units."""
    ends = _numbers(attributes, "valid_range")
    if len(ends) != 2:
        lows, highs = _numbers(attributes, "valid_min"), _numbers(attributes, "valid_max")
        ends = [lows[0] if lows else -np.inf, highs[0] if highs else np.inf]
    # Beside packed integers, some files give a range of floats, in the units of either.
    is_packed = dtype.kind != "f" and any(name in attributes for name in SCALING)
    if is_packed and any(isinstance(end, float) and np.isfinite(end) for end in ends):
        return -np.inf, np.inf
    return ends[0], ends[1]


def _unsigned(number: float, signed: np.dtype) -> float:
    return number + 256**signed.itemsize if np.iinfo(signed).min <= number < 0 else number


def _numbers(attributes: Mapping[str, Any], name: str) -> list[float]:
    if (value := attributes.get(name)) is None:
        return []
    if isinstance(value, str) and value.endswith("="):  # as xarray writes a float in zarr format 3
        value = np.frombuffer(base64.b64decode(value), "<f8")
    numbers = np.ravel(value)
    # Integers stay so: a float cannot tell the largest of 64 bits apart.
    return (numbers if numbers.dtype.kind in "iu" else numbers.astype(np.float64)).tolist()
