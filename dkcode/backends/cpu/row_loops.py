"""Vector loops over one row. Written out, they run and compile faster than numba's own.

The rows may have any width. Every other array is `padded` with zeros.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dkcode.backends.cpu.simd import Vectors

_PART = 8


def padded(array: np.ndarray, dtype: Any, part: int = _PART) -> np.ndarray:
    *others, width = array.shape
    wider = np.zeros((*others, width + -width % part), dtype)
    wider[..., :width] = array
    return wider


class _Row(Vectors):
    """Emits a loop over the parts of a row."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any, dtype: Any) -> None:
        super().__init__(context, builder, dtype, _PART)
        self._own, self._kinds, self._values = (
            Vectors(context, builder, kinds[0].dtype, _PART),
            kinds,
            values,
        )

    def start(self, place: int, row: Any) -> Any:
        """The address of a row of the argument in that place."""
        data, width = self.matrix(self._kinds[place], self._values[place])
        return self.address(data, row, width)

    def minus(self, other: Any, use: Callable[[Any, Any], None]) -> None:
        """Call `use` with the first column and the values of each part of row − other."""
        builder, own = self.builder, self._own
        data, width = self.matrix(self._kinds[0], self._values[0])
        start, whole = (
            self.address(data, self._values[1], width),
            builder.and_(width, width.type(-_PART)),
        )

        def part(column: Any, values: Any) -> None:
            values = builder.fpext(values, self.type) if own.bits < self.bits else values
            use(column, builder.fsub(values, self.load(other, column)))

        with cgutils.for_range_slice(builder, width.type(0), whole, width.type(_PART)) as (at, _):
            part(at, own.load(start, at))
        with builder.if_then(builder.icmp_signed("<", whole, width)):
            part(whole, own.load_first(start, whole, builder.sub(width, whole)))

    def sum_of_squares(self, other: Any, change: Callable[[Any, Any], Any]) -> Any:
        """Add up the squares of what `change` makes of each part of row − other."""
        builder = self.builder
        total = cgutils.alloca_once_value(builder, self.type(None))

        def add(column: Any, values: Any) -> None:
            values = change(column, values)
            builder.store(self.multiply_add(values, values, builder.load(total)), total)

        self.minus(other, add)
        name, real = f"llvm.vector.reduce.fadd.v{_PART}f{self.bits}", self.type.element
        return self.call(name, real, real(-0.0), builder.load(total), fastmath=("reassoc",))


@intrinsic
def squared_distance(typing: Any, rows: Any, row: Any, points: Any, point: Any, scale: Any) -> Any:
    """Return ‖scale · (rows[row] − points[point])‖², in the type of the points."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loop = _Row(context, builder, signature.args, values, points.dtype)
        scales = loop.splat(values[4])
        return loop.sum_of_squares(loop.start(2, values[3]), lambda _, v: builder.fmul(v, scales))

    return points.dtype(rows, types.intp, points, types.intp, points.dtype), emit


@intrinsic
def add_residual(
    typing: Any, rows: Any, row: Any, atoms: Any, atom: Any, weight: Any, sums: Any
) -> Any:
    """Add weight · (rows[row] − atoms[atom]) to sums[atom], and return the squared distance."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loop = _Row(context, builder, signature.args, values, atoms.dtype)
        weights, target = loop.splat(values[4]), loop.start(5, values[3])

        def add(column: Any, gap: Any) -> Any:
            loop.store(loop.multiply_add(gap, weights, loop.load(target, column)), target, column)
            return gap

        return loop.sum_of_squares(loop.start(2, values[3]), add)

    return atoms.dtype(rows, types.intp, atoms, types.intp, atoms.dtype, sums), emit


@intrinsic
def round_row(
    typing: Any, rows: Any, row: Any, origin: Any, scale: Any, factor: Any, tile: Any, i: Any
) -> Any:
    """Set tile[i], of int16, to (rows[row] − origin[0]) · scale · factor, rounded."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        loop = _Row(context, builder, signature.args, values, rows.dtype)
        shorts, target = Vectors(context, builder, types.int16, _PART), loop.start(5, values[6])
        scales, factors = loop.splat(values[3]), loop.splat(values[4])

        def store(column: Any, gap: Any) -> None:
            marked = loop.multiply_add(builder.fmul(gap, scales), factors, loop.marker)
            shorts.store(builder.trunc(loop.as_integers(marked), shorts.type), target, column)

        loop.minus(loop.start(2, values[1].type(0)), store)

    return types.void(rows, types.intp, origin, rows.dtype, rows.dtype, tile, types.intp), emit
