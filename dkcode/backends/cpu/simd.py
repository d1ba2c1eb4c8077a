"""Vector routines that numba cannot derive from loops, in portable LLVM IR.

A panel is as many atoms as fill two registers, stored column by column, so that one load gives
a coordinate of each. All routines take C-contiguous arrays and check no bounds.
"""

import functools
from collections.abc import Callable
from math import factorial, log
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_CONTEXT = cpu_target.target_context
_TRIPLE, _, _FEATURES = _CONTEXT.codegen().magic_tuple()
IS_X86 = _TRIPLE.startswith("x86")
_REGISTER_BYTES = 64 if "+avx512f," in _FEATURES else 32 if "+avx," in _FEATURES else 16
# Six rows by two registers make twelve running sums, which with their operands fill the sixteen
# registers of AVX2.
GROUP_ROWS = 6
PANEL_BYTES = 2 * _REGISTER_BYTES
MASK_BITS = types.intp.bitwidth
_CACHE_LINE_BITS = 512

_INT32, _INTP = ir.IntType(32), ir.IntType(MASK_BITS)


def padded(array: np.ndarray, dtype: Any, lanes: int) -> np.ndarray:
    """Widen the last axis to a multiple of `lanes`, with zeros."""
    *others, width = array.shape
    wider = np.zeros((*others, width + -width % lanes), dtype)
    wider[..., :width] = array
    return wider


def pack_panels(atoms: np.ndarray) -> np.ndarray:
    """Lay atoms (K, d) out as panels (n_panels, d, lanes), filling the last one with zeros."""
    (n_atoms, width), lanes = atoms.shape, PANEL_BYTES // atoms.itemsize
    whole = np.zeros((-(-n_atoms // lanes) * lanes, width), atoms.dtype)
    whole[:n_atoms] = atoms
    return np.ascontiguousarray(whole.reshape(-1, lanes, width).transpose(0, 2, 1))


class Array:
    """An array as a routine is given it."""

    def __init__(self, builder: Any, kind: Any, value: Any) -> None:
        array = _CONTEXT.make_array(kind)(_CONTEXT, builder, value)
        self._builder, self.dtype, self.data = builder, kind.dtype, array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.width = self.shape[-1]

    def row(self, index: Any) -> Any:
        """The address at which a row starts."""
        return self._builder.gep(self.data, [self._builder.mul(index, self.width)])


def routine(returns: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits instructions into one that compiled loops can call.

    It is given an IR builder, and then the call's arguments: each an `Array`, intp or float64.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = [
                Array(builder, kind, value) if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            return emit(builder, *arguments)

        @functools.wraps(emit)
        def typed(context: Any, *kinds: Any) -> Any:
            widest = {types.Integer: types.intp, types.Float: types.float64}
            return returns(*(widest.get(type(kind), kind) for kind in kinds)), generate

        return intrinsic(typed)

    return decorate


class Vectors:
    """Emits operations on vectors, by default as wide as a panel."""

    def __init__(self, builder: Any, dtype: Any, lanes: int = 0) -> None:
        self.builder, self.bits = builder, dtype.bitwidth
        self.lanes = lanes or PANEL_BYTES * 8 // self.bits
        self.type = ir.VectorType(_CONTEXT.get_value_type(dtype), self.lanes)
        self.integers = ir.VectorType(ir.IntType(self.bits), self.lanes)
        self.fraction_bits = 23 if self.bits == 32 else 52
        #: Ends the names of LLVM's functions of these floats.
        self.suffix = f"v{self.lanes}f{self.bits}"

    @property
    def rounder(self) -> Any:
        """Adding this to a number rounds it, and leaves the whole number in the lowest bits."""
        return self.constant(1.5 * 2.0**self.fraction_bits)

    def constant(self, value: float) -> Any:
        return self.type([self.type.element(value)] * self.lanes)

    def loop(self, stop: Any, start: int = 0) -> Any:
        """Emit a loop over columns, a vector at a time. Its `with` gives the column and a count."""
        return cgutils.for_range_slice(self.builder, _INTP(start), stop, _INTP(self.lanes))

    def _as_vector(self, data: Any, offset: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(data, [offset]), self.type.as_pointer())

    def load(self, data: Any, offset: Any) -> Any:
        return self.builder.load(self._as_vector(data, offset), align=1, typ=self.type)

    def load_first(self, data: Any, offset: Any, count: Any) -> Any:
        """Load `count` values, with zeros after them."""
        places = ir.VectorType(_INTP, self.lanes)(list(range(self.lanes)))
        mask = self.builder.icmp_signed("<", places, self.splat(count))
        arguments = self._as_vector(data, offset), _INT32(1), mask, self.constant(0)
        return self.call(f"llvm.masked.load.{self.suffix}.p0", self.type, *arguments)

    def store(self, vector: Any, data: Any, offset: Any) -> None:
        self.builder.store(vector, self._as_vector(data, offset), align=1)

    def splat(self, scalar: Any) -> Any:
        """Put a number in every lane. A float64 is rounded to the vectors' type."""
        if scalar.type == ir.DoubleType():
            scalar = self.builder.fptrunc(scalar, self.type.element)
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _INT32(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(_INT32, self.lanes)(None))

    def splat_at(self, data: Any, offset: Any) -> Any:
        return self.splat(self.builder.load(self.builder.gep(data, [offset])))

    def multiply_add(self, left: Any, right: Any, term: Any) -> Any:
        return self.call(f"llvm.fmuladd.{self.suffix}", self.type, left, right, term)

    def subtract_product(self, term: Any, left: Any, right: Any) -> Any:
        return self.multiply_add(self.builder.fneg(left), right, term)

    def call(self, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments, **options)


@routine()
def multiply_panel(
    builder: Any, tile: Array, row: Any, panels: Array, offsets: Array, column: Any, scores: Array
) -> None:
    """Set `GROUP_ROWS` rows and one panel's columns of `scores` to `offsets + tile @ atoms.T`."""
    vectors = Vectors(builder, tile.dtype)
    rows = [builder.add(row, _INTP(step)) for step in range(GROUP_ROWS)]
    starts = [tile.row(index) for index in rows]
    panel = builder.gep(panels.data, [builder.mul(column, tile.width)])
    offset = vectors.load(offsets.data, column)
    sums = [cgutils.alloca_once_value(builder, offset) for _ in rows]
    with cgutils.for_range(builder, tile.width) as loop:
        atoms = vectors.load(panel, builder.mul(loop.index, _INTP(vectors.lanes)))
        for start, total in zip(starts, sums, strict=True):
            value = vectors.splat_at(start, loop.index)
            builder.store(vectors.multiply_add(value, atoms, builder.load(total)), total)
    for index, total in zip(rows, sums, strict=True):
        vectors.store(builder.load(total), scores.row(index), column)


@routine(returns=types.intp)
def lowest_column(builder: Any, scores: Array, row: Any) -> Any:
    """Return the first column with the lowest score in a row of whole panels."""
    vectors, start = Vectors(builder, scores.dtype), scores.row(row)
    lanes, integers = vectors.lanes, vectors.integers
    # Each lane keeps its own lowest score, and the first column of the panel that had it.
    lowest = cgutils.alloca_once_value(builder, vectors.load(start, _INTP(0)))
    panel_of_lowest = cgutils.alloca_once_value(builder, integers(None))
    with vectors.loop(scores.width, start=lanes) as (column, _):
        new, old = vectors.load(start, column), builder.load(lowest)
        lower = builder.fcmp_ordered("<", new, old)
        builder.store(builder.select(lower, new, old), lowest)
        here = vectors.splat(builder.trunc(column, integers.element))
        builder.store(builder.select(lower, here, builder.load(panel_of_lowest)), panel_of_lowest)
    best, minimum = builder.load(lowest), f"llvm.vector.reduce.fmin.{vectors.suffix}"
    least = vectors.call(minimum, best.type.element, best, fastmath=("nnan",))
    columns = builder.add(builder.load(panel_of_lowest), integers(list(range(lanes))))
    losers = builder.fcmp_ordered(">", best, vectors.splat(least))
    tied = builder.select(losers, integers([-1] * lanes), columns)
    first = vectors.call(f"llvm.vector.reduce.umin.v{lanes}i{vectors.bits}", integers.element, tied)
    return builder.zext(first, _INTP)


@routine(returns=types.intp)
def columns_within(builder: Any, scores: Array, row: Any, first: Any, limit: Any) -> Any:
    """Return a bit for each score of one panel of a row that is not above the limit."""
    vectors = Vectors(builder, scores.dtype)
    own = vectors.load(scores.row(row), first)
    within = builder.fcmp_unordered("<=", own, vectors.splat(limit))
    return builder.zext(builder.bitcast(within, ir.IntType(vectors.lanes)), _INTP)


@routine(returns=types.intp)
def nonzero_columns(builder: Any, matrix: Array, row: Any, first: Any) -> Any:
    """Return a bit for each of `MASK_BITS` entries of a row that is not zero."""
    vectors = Vectors(builder, matrix.dtype, MASK_BITS)
    own = vectors.load(matrix.row(row), first)
    return builder.bitcast(builder.fcmp_unordered("!=", own, vectors.constant(0)), _INTP)


@routine(returns=types.intp)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@routine()
def prefetch(builder: Any, matrix: Array, row: Any) -> None:
    """Start to bring a row into the cache. The row need not exist."""
    lines = Vectors(builder, matrix.dtype, _CACHE_LINE_BITS // matrix.dtype.bitwidth)
    start, to_read_soon = matrix.row(row), (_INT32(0), _INT32(2), _INT32(1))
    with lines.loop(matrix.width) as (column, _):
        address = builder.bitcast(builder.gep(start, [column]), cgutils.voidptr_t)
        lines.call("llvm.prefetch.p0", ir.VoidType(), address, *to_read_soon)


@routine()
def exponentiate_row(builder: Any, scores: Array, row: Any, shift: Any) -> None:
    """Set a row of whole panels to 2 ** min(score − shift, 0), to within two units of rounding.

    Results stop at 2 ** −100, so that sums of them never meet slow subnormal numbers.
    """
    vectors = Vectors(builder, scores.dtype)
    start, shifts, constant = scores.row(row), vectors.splat(shift), vectors.constant
    degree = 6 if vectors.bits == 32 else 12
    taylor = [constant(log(2) ** order / factorial(order)) for order in range(degree + 1)]
    with vectors.loop(scores.width) as (column, _):
        power = builder.fsub(vectors.load(start, column), shifts)
        for test, bound in ((">", constant(-100.0)), ("<", constant(0.0))):
            power = builder.select(builder.fcmp_ordered(test, power, bound), power, bound)
        # The series gives 2 ** fraction, and the whole part is added to the float's exponent.
        whole = vectors.call(f"llvm.rint.{vectors.suffix}", vectors.type, power)
        fraction, result = builder.fsub(power, whole), taylor[-1]
        for term in reversed(taylor[:-1]):
            result = vectors.multiply_add(result, fraction, term)
        exponent = builder.bitcast(builder.fadd(whole, vectors.rounder), vectors.integers)
        exponent = builder.shl(exponent, vectors.integers([vectors.fraction_bits] * vectors.lanes))
        result = builder.add(builder.bitcast(result, vectors.integers), exponent)
        vectors.store(builder.bitcast(result, vectors.type), start, column)
