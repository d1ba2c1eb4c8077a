"""Products of A = rows − origin with a few vectors, without forming A.

BLAS would need a centred copy, and takes longer to pack it than to multiply it by so few vectors.
The vectors must come in whole groups of `GROUP`. They and the origin have the type of the products.
"""

from itertools import product
from typing import Any

import numpy as np
from numba.core import cgutils

from dkcode.backends.cpu.compiled import compiled, helper
from dkcode.backends.cpu.simd import PANEL_BYTES, Array, Vectors, routine
from dkcode.backends.cpu.symmetric import add_total, prefetch_at

#: So many vectors share so many loads of A. With their sums, they fill the registers of AVX2.
GROUP, _LOADS = 4, 3
_REGISTER_BYTES, _CACHE_LINE_BITS = PANEL_BYTES // 2, 512
# So much of each vector, and of so many rows, stays in the nearest cache. Both are whole loads.
_STRIP_BYTES, _TILE_ROWS = 1920, 12


@compiled
def gram_times(
    rows: np.ndarray, origin: np.ndarray, vectors: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """Return these columns' share of A·Aᵀ·vectors, for vectors that are columns."""
    (n_rows, n_vectors), size = vectors.shape, _STRIP_BYTES // origin.itemsize
    images = np.zeros((n_rows + _LOADS, n_vectors), origin.dtype)
    mixes = np.empty((n_vectors, size), origin.dtype)
    for left in range(start, stop, size):
        strip = left, min(left + size, stop)
        mixes.fill(0)
        for top in range(0, n_rows, _TILE_ROWS):
            _add_mixes(rows[top : top + _TILE_ROWS], strip, origin, vectors[top:], mixes)
        _add_dots(rows, strip, origin, mixes, left, images)
    return images[:n_rows]


@compiled
def scatter_times(
    rows: np.ndarray, origin: np.ndarray, weights: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Return vectors·Aᵀ·W·A, for vectors that are rows."""
    (n_rows, width), images = rows.shape, np.zeros(vectors.shape, origin.dtype)
    size = 2 * _STRIP_BYTES // origin.itemsize
    dots = np.empty((_TILE_ROWS, len(vectors)), origin.dtype)
    for top in range(0, n_rows, _TILE_ROWS):
        tile = rows[top : top + _TILE_ROWS]
        dots.fill(0)
        for left in range(0, width, size):
            _add_dots(tile, (left, min(left + size, width)), origin, vectors, np.intp(0), dots)
        for row in range(len(tile)):
            for i in range(len(vectors)):
                dots[row, i] *= weights[top + row]
        _add_mixes(tile, (np.intp(0), width), origin, dots, images)
    return images


@compiled
def strip_times(
    rows: np.ndarray, origin: np.ndarray, vectors: np.ndarray, start: int
) -> np.ndarray:
    """Return A·vectorsᵀ, for float64 rows of the columns from `start` on."""
    found, stop = np.zeros((len(rows) + _LOADS, len(vectors))), start + vectors.shape[1]
    size = 2 * _STRIP_BYTES // origin.itemsize
    for left in range(start, stop, size):
        _add_dots(rows, (left, min(left + size, stop)), origin, vectors, start, found)
    return found[: len(rows)]


@helper
def _add_dots(
    rows: np.ndarray, strip: tuple, origin: np.ndarray, vectors: np.ndarray, offset: int, out: Any
) -> None:
    """out += A·vectorsᵀ within the strip. `out` has room for whole loads of rows."""
    start, stop = strip
    whole = stop - (stop - start) % (_REGISTER_BYTES // origin.itemsize)
    for row in range(0, len(rows), _LOADS):
        for first in range(0, len(vectors), GROUP):
            _add_group_of_dots(rows, row, start, whole, origin, vectors, first, offset, out)
    for column in range(whole, stop):
        for row in range(len(rows)):
            for i in range(len(vectors)):
                out[row, i] += (rows[row, column] - origin[column]) * vectors[i, column - offset]


@helper
def _add_mixes(
    rows: np.ndarray, strip: tuple, origin: np.ndarray, amounts: np.ndarray, out: Any
) -> None:
    """out += amountsᵀ·A. The columns of `out` are those of the strip."""
    start, stop = strip
    step = _LOADS * _REGISTER_BYTES // origin.itemsize
    whole = stop - (stop - start) % step
    for column in range(start, whole, step):
        for first in range(0, len(out), GROUP):
            _add_group_of_mixes(rows, column, origin, amounts, first, start, out)
    for column in range(whole, stop):
        for row in range(len(rows)):
            for i in range(len(out)):
                out[i, column - start] += (rows[row, column] - origin[column]) * amounts[row, i]


@routine()
def _add_group_of_dots(
    builder: Any,
    rows: Array,
    top: Any,
    start: Any,
    stop: Any,
    origin: Array,
    vectors: Array,
    first: Any,
    offset: Any,
    out: Array,
) -> None:
    """The last row stands in for any that are missing."""
    simd, last = _registers(builder, origin), builder.sub(rows.shape[0], top.type(1))
    places, group = _run(builder, top, _LOADS), _run(builder, first, GROUP)
    read = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in places]
    pairs = list(product(range(_LOADS), range(GROUP)))
    sums = {pair: cgutils.alloca_once_value(builder, simd.constant(0)) for pair in pairs}
    with cgutils.for_range_slice(builder, start, stop, top.type(simd.lanes)) as (column, _):
        entries = [_entries(simd, rows, row, column, origin) for row in read]
        for row in places:
            prefetch_at(simd, rows.row(builder.add(row, top.type(_LOADS))), column)
        own = builder.sub(column, offset)
        _add_products(simd, sums, entries, (simd.load(vectors.row(i), own) for i in group))
    for (r, i), total in sums.items():
        add_total(simd, builder.load(total), builder.gep(out.row(places[r]), [group[i]]))


@routine()
def _add_group_of_mixes(
    builder: Any,
    rows: Array,
    left: Any,
    origin: Array,
    amounts: Array,
    first: Any,
    offset: Any,
    out: Array,
) -> None:
    simd, height = _registers(builder, origin), rows.shape[0]
    columns, group = _run(builder, left, _LOADS, simd.lanes), _run(builder, first, GROUP)
    places = {
        (c, i): (out.row(group[i]), builder.sub(columns[c], offset))
        for c, i in product(range(_LOADS), range(GROUP))
    }
    sums = {pair: cgutils.alloca_once_value(builder, simd.load(*at)) for pair, at in places.items()}
    with cgutils.for_range(builder, height) as loop:
        row = loop.index
        entries = [_entries(simd, rows, row, column, origin) for column in columns]
        # The processor does not foresee the jump to the next tile.
        for column in columns[:: _CACHE_LINE_BITS // (simd.lanes * rows.dtype.bitwidth)]:
            prefetch_at(simd, rows.row(builder.add(row, height)), column)
        _add_products(simd, sums, entries, (simd.splat_at(amounts.row(row), i) for i in group))
    for pair, place in places.items():
        simd.store(builder.load(sums[pair]), *place)


def _registers(builder: Any, like: Array) -> Vectors:
    return Vectors(builder, like.dtype, 8 * _REGISTER_BYTES // like.dtype.bitwidth)


def _run(builder: Any, first: Any, count: int, step: int = 1) -> list[Any]:
    return [builder.add(first, first.type(step * i)) for i in range(count)]


def _entries(simd: Vectors, rows: Array, row: Any, column: Any, origin: Array) -> Any:
    """Emit a load of A."""
    own = Vectors(simd.builder, rows.dtype, simd.lanes).load(rows.row(row), column)
    wide = own if own.type == simd.type else simd.builder.fpext(own, simd.type)
    return simd.builder.fsub(wide, simd.load(origin.data, column))


def _add_products(simd: Vectors, sums: dict, entries: list[Any], factors: Any) -> None:
    """The factors are loaded one by one, as there is a register for only one."""
    for i, factor in enumerate(factors):
        for place, entry in enumerate(entries):
            total = sums[place, i]
            simd.builder.store(simd.multiply_add(entry, factor, simd.builder.load(total)), total)
