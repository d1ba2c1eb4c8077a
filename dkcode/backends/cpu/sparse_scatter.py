"""XᵀWX of sparse rows, and its product with a few vectors, in float64."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from dkcode.backends.cpu.compiled import compiled, helper
from dkcode.backends.cpu.products import Csr
from dkcode.backends.cpu.simd import Array, Vectors, routine
from dkcode.backends.cpu.symmetric import prefetch_at

#: The vectors that are multiplied at once. Their entries for one column fill one cache line.
LINE = 8
# So many entries are sorted by column at once: they stay in cache, and dwarf a sweep of XᵀWX.
_TILE_ENTRIES = 2**18
_MIRROR_TILE = 32


@compiled
def sparse_scatter_times(rows: Csr, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return XᵀWX·vectors, for vectors that are columns. A row is used twice while it is near."""
    (values, columns, starts), (width, n_vectors) = rows, vectors.shape
    images, given, found = np.empty(vectors.shape), _lines(width), _lines(width)
    for first in range(0, n_vectors, LINE):
        count = min(LINE, n_vectors - first)
        for column in range(width):
            for i in range(LINE):
                given[column, i] = vectors[column, first + i] if i < count else 0.0
                found[column, i] = 0
        for row in range(len(weights)):
            _add_row(values, columns, starts[row], starts[row + 1], weights[row], given, found)
        for column in range(width):
            for i in range(count):
                images[column, first + i] = found[column, i]
    return images


@compiled
def sparse_scatter(rows: Csr, weights: np.ndarray, width: int) -> np.ndarray:
    """Return XᵀWX. No row may repeat a column."""
    starts, scatter, top = rows[2], np.zeros((width, width)), 0
    while top < len(weights):
        bottom = top + 1
        while bottom < len(weights) and starts[bottom] - starts[top] < _TILE_ENTRIES:
            bottom += 1
        _add_pairs(rows, weights, top, bottom, scatter)
        top = bottom
    for top in range(0, width, _MIRROR_TILE):
        for left in range(0, top + 1, _MIRROR_TILE):
            for row in range(top, min(top + _MIRROR_TILE, width)):
                for column in range(left, min(left + _MIRROR_TILE, row)):
                    both = scatter[row, column] + scatter[column, row]
                    scatter[row, column] = scatter[column, row] = both
    return scatter


@helper
def _add_pairs(rows: Csr, weights: np.ndarray, top: int, bottom: int, out: Any) -> None:
    """Add the product of each entry with itself, and with the later ones in its row.

    The entries are taken column by column, so that one row of `out` stays in the nearest cache.
    """
    starts, tile = rows[2], slice(rows[2][top], rows[2][bottom])
    values, columns = rows[0][tile].astype(np.float64), rows[1][tile].astype(np.uint32)
    places = np.zeros(len(out) + 1, np.intp)
    for column in columns:
        places[column + 1] += 1
    places = np.cumsum(places)
    # Each entry, the end of its row, and its weighted value; and two more for the look ahead.
    spans, amounts = np.zeros((len(values) + 2, 2), np.uint32), np.empty(len(values))
    for row in range(top, bottom):
        end = starts[row + 1] - starts[top]
        for entry in range(starts[row] - starts[top], end):
            place = places[columns[entry]]
            spans[place, 0], spans[place, 1] = entry, end
            amounts[place] = weights[row] * values[entry]
            places[columns[entry]] += 1
    for place in range(len(values)):
        for line in range(4):
            _prefetch(values, np.intp(spans[place + 2, 0]) + LINE * line)
        _prefetch(columns, np.intp(spans[place + 2, 0]))
        first, end = np.uintp(spans[place, 0]), np.uintp(spans[place, 1])
        _add_entries(out[columns[first]], amounts[place], values, columns, first, end)


@helper
def _add_entries(out: Any, amount: float, values: Any, columns: Any, first: Any, end: Any) -> None:
    """Four at a time, which cannot meet. Unsigned, so that numba looks for no negative place."""
    one, two, three, four = np.uintp(1), np.uintp(2), np.uintp(3), np.uintp(4)
    while first + four <= end:
        a, b = columns[first], columns[first + one]
        c, d = columns[first + two], columns[first + three]
        out[a], out[b], out[c], out[d] = (
            out[a] + amount * values[first],
            out[b] + amount * values[first + one],
            out[c] + amount * values[first + two],
            out[d] + amount * values[first + three],
        )
        first += four
    for entry in range(first, end):
        out[columns[entry]] += amount * values[entry]


@helper
def _lines(count: int) -> np.ndarray:
    """An empty array whose rows are whole cache lines."""
    room = np.empty((count + 1) * LINE)
    skipped = -(np.intp(room.ctypes.data) // room.itemsize) % LINE
    return room[skipped : skipped + count * LINE].reshape(count, LINE)


@routine()
def _prefetch(builder: Any, array: Array, place: Any) -> None:
    prefetch_at(Vectors(builder, types.float64), array.data, place)


@routine()
def _add_row(
    builder: Any,
    values: Array,
    columns: Array,
    first: Any,
    end: Any,
    weight: Any,
    given: Array,
    found: Array,
) -> None:
    simd = Vectors(builder, types.float64, LINE)

    def read(array: Array, place: Any, kind: Any) -> Any:
        number = builder.load(builder.gep(array.data, [place]))
        return cpu_target.target_context.cast(builder, number, array.dtype, kind)

    def entry(place: Any) -> tuple[Any, Any]:
        line = builder.mul(read(columns, place, types.intp), place.type(LINE))
        return simd.splat(read(values, place, types.float64)), line

    codes = cgutils.alloca_once_value(builder, simd.constant(0))
    with cgutils.for_range_slice(builder, first, end, first.type(1)) as (place, _):
        value, line = entry(place)
        total = simd.multiply_add(value, simd.load(given.data, line), builder.load(codes))
        builder.store(total, codes)
    weighted = builder.fmul(builder.load(codes), simd.splat(weight))
    with cgutils.for_range_slice(builder, first, end, first.type(1)) as (place, _):
        value, line = entry(place)
        total = simd.multiply_add(value, weighted, simd.load(found.data, line))
        simd.store(total, found.data, line)
