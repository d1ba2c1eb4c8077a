"""Products of sparse rows with a dense matrix, in strips of its columns that fill registers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.simd import Array, Vectors, padded, routine

#: The widths of the strips, widest first. A matrix has whole strips of the last.
_STRIPS = 32, 16, 8, 4


def widened(matrix: np.ndarray) -> np.ndarray:
    """As the loops take it. They add in float64, but read float32 faster."""
    dtype = np.result_type(matrix, np.float32)
    if matrix.shape[1] % _STRIPS[-1]:
        return padded(matrix, dtype, _STRIPS[-1])
    return np.ascontiguousarray(matrix, dtype)


@in_parts()
def multiply(start: int, stop: int, out: tuple, rows: tuple, matrix: np.ndarray) -> None:
    """Fill rows @ matrix, and the rows' squared lengths."""
    (products, lengths), (values, columns, starts), own = out, rows, np.empty(matrix.shape[1])
    for row in range(max(start, 0), stop):
        first, end, length = max(starts[row], 0), starts[row + 1], 0.0
        _gather(values, columns, first, end, matrix, own)
        for k in range(products.shape[1]):
            products[row, k] = own[k]
        for entry in range(first, end):
            length += np.float64(values[entry]) ** 2
        lengths[row] = length


@in_parts(reads_all=True)
def multiply_transposed(
    start: int, stop: int, out: np.ndarray, rows: tuple, matrix: np.ndarray
) -> None:
    """Fill these rows of rowsᵀ @ matrix."""
    values, columns, starts = rows
    out[start:stop].fill(0)
    for row in range(len(matrix)):
        _scatter(values, columns, starts[row], starts[row + 1], matrix, row, start, stop, out)


@routine()
def _gather(
    builder: Any, values: Array, columns: Array, first: Any, end: Any, matrix: Array, out: Array
) -> None:
    def strip(wide: Vectors, at: Any) -> None:
        total = cgutils.alloca_once(builder, wide.type)
        builder.store(wide.constant(0), total)
        with cgutils.for_range_slice(builder, first, end, first.type(1)) as (entry, _):
            own = _load(wide, matrix, _read(builder, columns, entry, types.intp), at)
            value = wide.splat(_read(builder, values, entry, types.float64))
            builder.store(wide.multiply_add(value, own, builder.load(total)), total)
        wide.store(builder.load(total), out.data, at)

    _for_strips(builder, matrix.width, strip)


@routine()
def _scatter(
    builder: Any,
    values: Array,
    columns: Array,
    first: Any,
    end: Any,
    matrix: Array,
    row: Any,
    start: Any,
    stop: Any,
    out: Array,
) -> None:
    def strip(wide: Vectors, at: Any) -> None:
        own = _load(wide, matrix, row, at)
        with cgutils.for_range_slice(builder, first, end, first.type(1)) as (entry, _):
            column = _read(builder, columns, entry, types.intp)
            place, count = builder.sub(column, start), builder.sub(stop, start)
            with builder.if_then(builder.icmp_unsigned("<", place, count)):
                value = wide.splat(_read(builder, values, entry, types.float64))
                total = wide.multiply_add(value, own, wide.load(out.row(column), at))
                wide.store(total, out.row(column), at)

    _for_strips(builder, matrix.width, strip)


def _for_strips(builder: Any, width: Any, emit: Callable[[Vectors, Any], None]) -> None:
    done = width.type(0)
    for lanes in _STRIPS:
        whole = builder.and_(width, width.type(-lanes))
        with cgutils.for_range_slice(builder, done, whole, width.type(lanes)) as (at, _):
            emit(Vectors(builder, types.float64, lanes), at)
        done = whole


def _load(wide: Vectors, matrix: Array, row: Any, at: Any) -> Any:
    own = Vectors(wide.builder, matrix.dtype, wide.lanes).load(matrix.row(row), at)
    return wide.builder.fpext(own, wide.type)


def _read(builder: Any, array: Array, place: Any, kind: Any) -> Any:
    number = builder.load(builder.gep(array.data, [place]))
    return cpu_target.target_context.cast(builder, number, array.dtype, kind)
