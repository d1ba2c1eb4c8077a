"""Vector routines that numba cannot derive from loops, in portable LLVM IR.

All take C-contiguous arrays and check no bounds.
"""

from math import factorial, log
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
IS_X86 = _TRIPLE.startswith("x86")
_REGISTER_BYTES = 64 if "+avx512f," in _FEATURES else 32 if "+avx," in _FEATURES else 16
# Six rows by two registers make twelve running sums, which with their operands fill the sixteen
# registers of AVX2.
GROUP_ROWS = 6
PANEL_BYTES = 2 * _REGISTER_BYTES
MASK_BITS = types.intp.bitwidth

_INDEX = ir.IntType(32)


def pack_panels(atoms: np.ndarray) -> np.ndarray:
    """Lay atoms (K, d) out as `multiply_panel` takes them, filling the last panel with zeros."""
    (n_atoms, width), lanes = atoms.shape, PANEL_BYTES // atoms.itemsize
    padded = np.zeros((-(-n_atoms // lanes) * lanes, width), atoms.dtype)
    padded[:n_atoms] = atoms
    return np.ascontiguousarray(padded.reshape(-1, lanes, width).transpose(0, 2, 1))


class Vectors:
    """Emits operations on vectors, by default as wide as a panel."""

    def __init__(self, context: Any, builder: Any, dtype: Any, lanes: int = 0) -> None:
        self.context, self.builder = context, builder
        self.bits = dtype.bitwidth
        self.lanes = lanes or PANEL_BYTES * 8 // self.bits
        self.type = ir.VectorType(context.get_value_type(dtype), self.lanes)

    @property
    def fraction_bits(self) -> int:
        return 23 if self.bits == 32 else 52

    @property
    def marker(self) -> Any:
        """Adding this to a number rounds it, and leaves the whole number in the lowest bits."""
        return self.constant(1.5 * 2.0**self.fraction_bits)

    def constant(self, value: float) -> Any:
        return self.type([self.type.element(value)] * self.lanes)

    def as_integers(self, vector: Any) -> Any:
        return self.builder.bitcast(vector, ir.VectorType(ir.IntType(self.bits), self.lanes))

    def matrix(self, array_type: Any, value: Any) -> tuple[Any, Any]:
        """Return an array's first address and the length of its last axis."""
        array = self.context.make_array(array_type)(self.context, self.builder, value)
        return array.data, cgutils.unpack_tuple(self.builder, array.shape)[-1]

    def address(self, data: Any, row: Any, width: Any) -> Any:
        return self.builder.gep(data, [self.builder.mul(row, width)])

    def _as_vector(self, data: Any, offset: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(data, [offset]), self.type.as_pointer())

    def load(self, data: Any, offset: Any) -> Any:
        return self.builder.load(self._as_vector(data, offset), align=1, typ=self.type)

    def load_first(self, data: Any, offset: Any, count: Any) -> Any:
        """Load `count` values, with zeros after them."""
        places = ir.VectorType(count.type, self.lanes)(list(range(self.lanes)))
        mask = self.builder.icmp_signed("<", places, self.splat(count))
        name, address = (
            f"llvm.masked.load.v{self.lanes}f{self.bits}.p0",
            self._as_vector(data, offset),
        )
        return self.call(name, self.type, address, _INDEX(1), mask, self.type(None))

    def store(self, vector: Any, data: Any, offset: Any) -> None:
        self.builder.store(vector, self._as_vector(data, offset), align=1)

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _INDEX(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(_INDEX, self.lanes)(None))

    def multiply_add(self, left: Any, right: Any, term: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{self.lanes}f{self.bits}", self.type, left, right, term)

    def subtract_product(self, term: Any, left: Any, right: Any) -> Any:
        return self.multiply_add(self.builder.fneg(left), right, term)

    def call(self, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments, **options)


@intrinsic
def multiply_panel(
    typing: Any, tile: Any, row: Any, panels: Any, offsets: Any, column: Any, scores: Any
) -> Any:
    """Set `GROUP_ROWS` rows and one panel's columns of `scores` to `offsets + tile @ atoms.T`.

    `panels` holds the atoms with shape (n_panels, d, lanes); `column` is a multiple of lanes.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vectors = Vectors(context, builder, tile.dtype)
        tile_data, width = vectors.matrix(tile, values[0])
        panel_data, lanes = vectors.matrix(panels, values[2])
        offset_data, _ = vectors.matrix(offsets, values[3])
        score_data, score_width = vectors.matrix(scores, values[5])
        first_column = values[4]
        rows = [builder.add(values[1], width.type(step)) for step in range(GROUP_ROWS)]
        starts = [vectors.address(tile_data, index, width) for index in rows]
        panel = vectors.address(panel_data, first_column, width)
        offset = vectors.load(offset_data, first_column)
        sums = [cgutils.alloca_once_value(builder, offset) for _ in rows]
        with cgutils.for_range(builder, width) as loop:
            atoms = vectors.load(panel, builder.mul(loop.index, lanes.type(vectors.lanes)))
            for start, total in zip(starts, sums, strict=True):
                value = vectors.splat(builder.load(builder.gep(start, [loop.index])))
                builder.store(vectors.multiply_add(value, atoms, builder.load(total)), total)
        for index, total in zip(rows, sums, strict=True):
            target = vectors.address(score_data, index, score_width)
            vectors.store(builder.load(total), target, first_column)

    return types.void(tile, types.intp, panels, offsets, types.intp, scores), emit


@intrinsic
def lowest_column(typing: Any, scores: Any, row: Any) -> Any:
    """Return the first column with the lowest score in a row of whole panels."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = Vectors(context, builder, scores.dtype)
        data, width = vectors.matrix(scores, values[0])
        start = vectors.address(data, values[1], width)
        lanes, bits = vectors.lanes, vectors.bits
        integer = ir.IntType(bits)
        integers = ir.VectorType(integer, lanes)
        lowest = cgutils.alloca_once_value(builder, vectors.load(start, width.type(0)))
        panel_of_lowest = cgutils.alloca_once_value(builder, integers(None))
        step = width.type(lanes)
        with cgutils.for_range_slice(builder, step, width, step) as (column, _):
            new, old = vectors.load(start, column), builder.load(lowest)
            lower = builder.fcmp_ordered("<", new, old)
            builder.store(builder.select(lower, new, old), lowest)
            here = vectors.splat(builder.trunc(column, integer))
            chosen = builder.select(lower, here, builder.load(panel_of_lowest))
            builder.store(chosen, panel_of_lowest)
        best = builder.load(lowest)
        least = vectors.call(
            f"llvm.vector.reduce.fmin.v{lanes}f{bits}", best.type.element, best, fastmath=("nnan",)
        )
        columns = builder.add(builder.load(panel_of_lowest), integers(list(range(lanes))))
        losers = builder.fcmp_ordered(">", best, vectors.splat(least))
        winners = builder.select(losers, integers([-1] * lanes), columns)
        first = vectors.call(f"llvm.vector.reduce.umin.v{lanes}i{bits}", integer, winners)
        return builder.zext(first, width.type)

    return types.intp(scores, types.intp), emit


@intrinsic
def columns_within(typing: Any, scores: Any, row: Any, first: Any, limit: Any) -> Any:
    """Return a bit for each score of one panel of a row that is not above the limit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = Vectors(context, builder, scores.dtype)
        data, width = vectors.matrix(scores, values[0])
        own = vectors.load(vectors.address(data, values[1], width), values[2])
        within = builder.fcmp_unordered("<=", own, vectors.splat(values[3]))
        return builder.zext(builder.bitcast(within, ir.IntType(vectors.lanes)), width.type)

    return types.intp(scores, types.intp, types.intp, scores.dtype), emit


@intrinsic
def nonzero_columns(typing: Any, matrix: Any, row: Any, first: Any) -> Any:
    """Return a bit for each of `MASK_BITS` entries of a row that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = Vectors(context, builder, matrix.dtype, MASK_BITS)
        data, width = vectors.matrix(matrix, values[0])
        own = vectors.load(vectors.address(data, values[1], width), values[2])
        return builder.bitcast(builder.fcmp_unordered("!=", own, vectors.type(None)), width.type)

    return types.intp(matrix, types.intp, types.intp), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.true_bit)

    return types.intp(types.intp), emit


@intrinsic
def prefetch(typing: Any, matrix: Any, row: Any) -> Any:
    """Start to bring a row into the cache. The row need not exist."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vectors = Vectors(context, builder, matrix.dtype)
        data, width = vectors.matrix(matrix, values[0])
        start, line = vectors.address(data, values[1], width), width.type(512 // vectors.bits)
        with cgutils.for_range_slice(builder, width.type(0), width, line) as (column, _):
            address = builder.bitcast(builder.gep(start, [column]), cgutils.voidptr_t)
            to_read_soon = _INDEX(0), _INDEX(2), _INDEX(1)
            vectors.call("llvm.prefetch.p0", ir.VoidType(), address, *to_read_soon)

    return types.void(matrix, types.intp), emit


@intrinsic
def exponentiate_row(typing: Any, scores: Any, row: Any, shift: Any) -> Any:
    """Set a row of whole panels to 2 ** min(score − shift, 0), to within two units of rounding.

    Results stop at 2 ** −100, so that sums of them never meet slow subnormal numbers.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vectors = Vectors(context, builder, scores.dtype)
        data, width = vectors.matrix(scores, values[0])
        start, shifts = vectors.address(data, values[1], width), vectors.splat(values[2])
        lanes, constant = vectors.lanes, vectors.constant
        degree, kind = 6 if vectors.bits == 32 else 12, f"v{lanes}f{vectors.bits}"
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(lanes)) as (at, _):
            power = builder.fsub(vectors.load(start, at), shifts)
            for test, bound in ((">", constant(-100.0)), ("<", constant(0.0))):
                power = builder.select(builder.fcmp_ordered(test, power, bound), power, bound)
            whole = vectors.call(f"llvm.rint.{kind}", vectors.type, power)
            rest, result = (
                builder.fsub(power, whole),
                constant(log(2) ** degree / factorial(degree)),
            )
            for order in reversed(range(degree)):
                term = constant(log(2) ** order / factorial(order))
                result = vectors.multiply_add(result, rest, term)
            exponent = vectors.as_integers(builder.fadd(whole, vectors.marker))
            exponent = builder.shl(exponent, exponent.type([vectors.fraction_bits] * lanes))
            result = builder.add(vectors.as_integers(result), exponent)
            vectors.store(builder.bitcast(result, vectors.type), start, at)

    return types.void(scores, types.intp, scores.dtype), emit
