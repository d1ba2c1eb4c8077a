"""Packed and masked values, as the climate-and-forecast conventions declare them."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

# What NetCDF leaves where nothing was written, without saying so.
_NETCDF_FILLS = {"i2": -32767, "u2": 65535, "i4": 1 - 2**31} | dict.fromkeys(
    ("f4", "f8"), 15 * 2.0**119
)
# A store's own fill value may be data, such as 0, 1 or 255. From this size up it is a sentinel.
_SENTINEL_SIZE = 999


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
        marks = [m for name in ("_FillValue", "missing_value") for m in _numbers(attributes, name)]
        # In zarr format 2, xarray keeps _FillValue as the store's own.
        is_declared = "_ARRAY_DIMENSIONS" in attributes
        if fill_value is not None and (is_declared or abs(float(fill_value)) >= _SENTINEL_SIZE):
            marks.append(float(fill_value))
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        low, high = _numbers(attributes, "valid_range") or (
            *(_numbers(attributes, "valid_min") or [-np.inf]),
            *(_numbers(attributes, "valid_max") or [np.inf]),
        )
        # Files differ on whether the range of packed values is in stored units.
        is_packed = {"scale_factor", "add_offset"} & {*attributes}
        return cls(
            (_numbers(attributes, "scale_factor") or [1.0])[0],
            (_numbers(attributes, "add_offset") or [0.0])[0],
            tuple(mark for mark in marks if float(limits.min) <= mark <= float(limits.max)),
            dtype.kind == "i" and attributes.get("_Unsigned") in ("true", b"true"),
            (-np.inf, np.inf) if is_packed else (low, high),
        )

    def with_netcdf_fill(self, dtype: np.dtype) -> Self:
        fill = _NETCDF_FILLS.get(dtype.str[1:])
        return self._replace(marks=self.marks or (fill,)) if fill else self

    def dtype(self, stored: np.dtype) -> np.dtype:
        return stored if self == Packing() or stored.kind == "f" else np.dtype(np.float64)

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Missing values become NaN."""
        if self == Packing():
            return values
        missing = np.isin(values, np.array(self.marks).astype(values.dtype))
        dtype = self.dtype(values.dtype)
        if self.is_unsigned:
            values = values.astype(f"u{values.itemsize}")
        values = values.astype(dtype)
        if np.isfinite(self.valid).any():
            missing |= (values < self.valid[0]) | (values > self.valid[1])
        values[missing] = np.nan
        if (self.scale, self.offset) != (1, 0):
            values *= self.scale
            values += self.offset
        return values


def _numbers(attributes: Mapping[str, Any], name: str) -> list[float]:
    if (value := attributes.get(name)) is None:
        return []
    if isinstance(value, str) and value.endswith("="):  # as xarray writes a float in zarr format 3
        value = np.frombuffer(base64.b64decode(value), "<f8")
    return np.asarray(value, np.float64).ravel().tolist()
