"""Rule atoms out with 16-bit products, which x86 does faster than those of float32.

About a common origin, a row x and an atom t are each scaled to length `UNIT` and rounded. That
moves either by at most √d / 2, so their product gives a lower bound on (‖t‖² − 2x·t) / ‖x‖: the
atom's score. Only atoms whose score could beat the best distance need measuring.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.row_loops import ROW_LANES, round_row, squared_distance
from dkcode.backends.cpu.simd import (
    GROUP_ROWS,
    IS_X86,
    PANEL_BYTES,
    Array,
    Vectors,
    padded,
    routine,
)

#: Every coordinate fits in 16 bits, and every product of two vectors in 32.
UNIT = 32000
LANES = PANEL_BYTES // 4
#: The columns that one instruction multiplies and adds up.
STEP = 2 if IS_X86 else 1
_ONE_STEP = ir.IntType(16 * STEP)
#: Covers, as a share of a squared length, the rounding of float32.
ROUNDING = 2e-6


class Screen(NamedTuple):
    """An atom's score is terms[0] / ‖x‖ + terms[1] · (rounded product + slack)."""

    atoms: np.ndarray  # padded, in float64
    origin: np.ndarray  # one padded row
    panels: np.ndarray  # the rounded atoms
    terms: np.ndarray
    scale: float  # a power of two that keeps squares in range


def make_screen(atoms: np.ndarray, origin: np.ndarray) -> Screen:
    n_atoms, n_panels, n_steps = len(atoms), -(-len(atoms) // LANES), -(-atoms.shape[1] // STEP)
    wide = padded(atoms, np.float64, ROW_LANES)
    origin = padded(origin[None], atoms.dtype, ROW_LANES)
    rounded, lengths = _round_atoms(wide, origin.astype(np.float64), n_panels * LANES)
    # As one number, the columns of a step are moved together.
    steps = rounded.view(f"i{2 * STEP}")[:, :n_steps].reshape(n_panels, LANES, n_steps)
    shortest = 1e-30 if atoms.itemsize == 4 else 1e-130  # or the scale itself would overflow
    scale = 2.0 ** -np.ceil(np.log2(max(lengths.max(), shortest)))
    terms = np.zeros((2, len(rounded)), np.float32)
    terms[0, :n_atoms], terms[0, n_atoms:] = (1 - ROUNDING) * (lengths * scale) ** 2, np.inf
    terms[1, :n_atoms] = lengths * (-2 * scale / UNIT**2)
    return Screen(wide, origin, np.ascontiguousarray(steps.transpose(0, 2, 1)), terms, scale)


@compiled
def _round_atoms(
    atoms: np.ndarray, origin: np.ndarray, n_places: int
) -> tuple[np.ndarray, np.ndarray]:
    rounded, lengths = np.zeros((n_places, atoms.shape[1]), np.int16), np.empty(len(atoms))
    for atom in range(len(atoms)):
        lengths[atom] = np.sqrt(squared_distance(atoms, atom, origin, 0, 1.0))
        round_row(atoms, atom, origin, 1 / max(lengths[atom], 1e-150), float(UNIT), rounded, atom)
    return rounded, lengths


@routine()
def screen_panel(
    builder: Any,
    tile: Array,
    inverses: Array,
    row: Any,
    slack: Any,
    panels: Array,
    terms: Array,
    column: Any,
    scores: Array,
) -> None:
    """Set `GROUP_ROWS` rows and one panel's columns of `scores`. `inverses` holds 1 / ‖x‖."""
    floats, shorts = Vectors(builder, types.float32), Vectors(builder, types.int16, LANES * STEP)
    index, n_steps = row.type, panels.shape[1]
    rows = [builder.add(row, index(step)) for step in range(GROUP_ROWS)]
    starts = [tile.row(each) for each in rows]
    panel = builder.gep(panels.data, [builder.mul(column, n_steps)])
    slacks = floats.splat(builder.trunc(slack, floats.integers.element))
    sums = [cgutils.alloca_once_value(builder, slacks) for _ in rows]
    with cgutils.for_range(builder, n_steps) as loop:
        atoms = shorts.load(panel, builder.mul(loop.index, index(LANES)))
        for start, total in zip(starts, sums, strict=True):
            address = builder.gep(start, [builder.mul(loop.index, index(STEP))])
            step = builder.load(builder.bitcast(address, _ONE_STEP.as_pointer()), align=1)
            products = _products(builder, builder.bitcast(floats.splat(step), shorts.type), atoms)
            builder.store(builder.add(builder.load(total), products), total)

    offsets, gains = (floats.load(terms.row(index(term)), column) for term in (0, 1))
    for each, total in zip(rows, sums, strict=True):
        inverse = floats.splat_at(inverses.data, each)
        product = builder.fmul(builder.sitofp(builder.load(total), floats.type), gains)
        target = builder.gep(scores.data, [builder.mul(each, terms.width)])
        floats.store(floats.multiply_add(offsets, inverse, product), target, column)


def _products(builder: Any, left: Any, right: Any) -> Any:
    """Multiply, and add up each `STEP` neighbours. This is pmaddwd on x86, and smlal on Arm."""
    wide, mask = (ir.VectorType(ir.IntType(32), size) for size in (LANES * STEP, LANES))
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    if STEP == 1:
        return products
    halves = (mask(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))
