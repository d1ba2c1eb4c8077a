"""The product of a symmetric matrix with a few vectors, which reads half of the matrix once."""

from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.simd import PANEL_BYTES, Array, Vectors, routine

#: The vectors of a product, and the rows that share each load of them. Their sums fill registers.
N_VECTORS = _ROWS = 4
_LANES = PANEL_BYTES // 16  # one register of float64


@compiled
def symmetric_share(matrix: np.ndarray, vectors: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return what these rows of the lower triangle, and their mirror, add to vectors @ matrix."""
    images = np.zeros(vectors.shape)
    for first in range(start, stop, _ROWS):
        done = first - first % _LANES if first + _ROWS <= stop else 0
        if done:
            _add_rows(matrix, first, done, vectors, images)
        for row in range(first, min(first + _ROWS, stop)):
            for i in range(N_VECTORS):
                total = matrix[row, row] * vectors[i, row]
                for column in range(done, row):
                    total += matrix[row, column] * vectors[i, column]
                    images[i, column] += matrix[row, column] * vectors[i, row]
                images[i, row] += total
    return images


@routine()
def _add_rows(
    builder: Any, matrix: Array, first: Any, stop: Any, vectors: Array, images: Array
) -> None:
    """The same for `_ROWS` rows, up to a column that ends a register."""
    simd, number = Vectors(builder, matrix.dtype, _LANES), first.type
    rows = [builder.add(first, number(step)) for step in range(2 * _ROWS)]
    ins, outs = ([array.row(number(i)) for i in range(N_VECTORS)] for array in (vectors, images))
    pairs = list(product(range(_ROWS), range(N_VECTORS)))
    amounts = {(r, i): simd.splat_at(ins[i], rows[r]) for r, i in pairs}
    sums = {pair: cgutils.alloca_once_value(builder, simd.constant(0)) for pair in pairs}
    with simd.loop(stop) as (column, _):
        entries = [simd.load(matrix.row(row), column) for row in rows[:_ROWS]]
        for row in rows[_ROWS:]:  # asking for the next rows saves a third; they need not exist
            prefetch_at(simd, matrix.row(row), column)
        for i in range(N_VECTORS):
            given, image = simd.load(ins[i], column), simd.load(outs[i], column)
            for r, entry in enumerate(entries):
                builder.store(simd.multiply_add(entry, given, builder.load(sums[r, i])), sums[r, i])
                image = simd.multiply_add(entry, amounts[r, i], image)
            simd.store(image, outs[i], column)
    for (r, i), total in sums.items():
        add_total(simd, builder.load(total), builder.gep(outs[i], [rows[r]]))


def prefetch_at(simd: Vectors, data: Any, offset: Any) -> None:
    """Emit a request for one cache line, which need not exist."""
    address = simd.builder.bitcast(simd.builder.gep(data, [offset]), cgutils.voidptr_t)
    to_read_soon = [ir.IntType(32)(flag) for flag in (0, 2, 1)]
    simd.call("llvm.prefetch.p0", ir.VoidType(), address, *to_read_soon)


def add_total(simd: Vectors, vector: Any, place: Any) -> None:
    """Emit the addition of all of a vector's lanes to one number."""
    name, terms = f"llvm.vector.reduce.fadd.{simd.suffix}", (simd.builder.load(place), vector)
    simd.builder.store(simd.call(name, simd.type.element, *terms, fastmath=("reassoc",)), place)
