"""Vector loops over one row. Written out, they run and compile faster than numba's own.

The rows may have any width. Every other array is padded with zeros to a multiple of `ROW_LANES`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkcode.backends.cpu.simd import Array, Vectors, routine

ROW_LANES = 8


def _differences(vectors: Vectors, rows: Array, row: Any, other: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a column, and a vector of rows[row] − other from there on.

    It yields twice, so that the caller emits its code in the loop and again for the row's end.
    """
    builder, width, start = vectors.builder, rows.width, rows.row(row)
    own = Vectors(builder, rows.dtype, ROW_LANES)
    whole = builder.and_(width, width.type(-ROW_LANES))

    def minus_other(values: Any, column: Any) -> Any:
        return builder.fsub(builder.fpext(values, vectors.type), vectors.load(other, column))

    with vectors.loop(whole) as (column, _):
        yield column, minus_other(own.load(start, column), column)
    with builder.if_then(builder.icmp_signed("<", whole, width)):
        yield whole, minus_other(own.load_first(start, whole, builder.sub(width, whole)), whole)


def _sum_of_squares(vectors: Vectors, parts: Iterable[Any]) -> Any:
    builder, real = vectors.builder, vectors.type.element
    total = cgutils.alloca_once_value(builder, vectors.constant(0))
    for part in parts:
        builder.store(vectors.multiply_add(part, part, builder.load(total)), total)
    name = f"llvm.vector.reduce.fadd.{vectors.suffix}"
    result = vectors.call(name, real, real(-0.0), builder.load(total), fastmath=("reassoc",))
    return builder.fpext(result, ir.DoubleType())


@routine(returns=types.float64)
def squared_distance(
    builder: Any, rows: Array, row: Any, points: Array, point: Any, scale: Any
) -> Any:
    """Return ‖scale · (rows[row] − points[point])‖², summed in the type of the points."""
    vectors = Vectors(builder, points.dtype, ROW_LANES)
    scales, gaps = vectors.splat(scale), _differences(vectors, rows, row, points.row(point))
    return _sum_of_squares(vectors, (builder.fmul(gap, scales) for _, gap in gaps))


@routine(returns=types.float64)
def add_residual(
    builder: Any, rows: Array, row: Any, atoms: Array, atom: Any, weight: Any, sums: Array
) -> Any:
    """Add weight · (rows[row] − atoms[atom]) to sums[atom], and return the squared distance."""
    vectors = Vectors(builder, atoms.dtype, ROW_LANES)
    weights, target = vectors.splat(weight), sums.row(atom)

    def added() -> Iterator[Any]:
        for at, gap in _differences(vectors, rows, row, atoms.row(atom)):
            vectors.store(vectors.multiply_add(gap, weights, vectors.load(target, at)), target, at)
            yield gap

    return _sum_of_squares(vectors, added())


@routine()
def round_row(
    builder: Any, rows: Array, row: Any, origin: Array, scale: Any, factor: Any, tile: Array, i: Any
) -> None:
    """Set tile[i], of int16, to (rows[row] − origin[0]) · scale · factor, rounded."""
    vectors, shorts = (Vectors(builder, array.dtype, ROW_LANES) for array in (rows, tile))
    target, scales, factors = tile.row(i), vectors.splat(scale), vectors.splat(factor)
    for column, gap in _differences(vectors, rows, row, origin.data):
        rounded = vectors.multiply_add(builder.fmul(gap, scales), factors, vectors.rounder)
        whole = builder.bitcast(rounded, vectors.integers)
        shorts.store(builder.trunc(whole, shorts.type), target, column)
