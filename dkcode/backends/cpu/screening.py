"""Rule atoms out with 16-bit products, which x86 does faster than those of float32.

About a common origin, a row x and an atom t are each scaled to length `UNIT` and rounded. That
moves either by at most √d / 2, so their product gives a lower bound on (‖t‖² − 2x·t) / ‖x‖: the
atom's score. Only atoms whose score could beat the best distance need measuring.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.row_loops import round_row, squared_distance
from dkcode.backends.cpu.simd import GROUP_ROWS, IS_X86, PANEL_BYTES, Vectors

#: Every coordinate fits in 16 bits, and every product of two vectors in 32.
UNIT = 32000
LANES = PANEL_BYTES // 4
#: The columns that one instruction multiplies and adds up.
STEP = 2 if IS_X86 else 1
#: Covers, as a share of a squared length, the rounding of float32.
ROUNDING = 2e-6

_ONE_STEP, _SHORTS = ir.IntType(16 * STEP), ir.VectorType(ir.IntType(16), LANES * STEP)


def pack(atoms: np.ndarray, origin: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the rounded atoms in panels, their terms, and a scale that keeps squares in range.

    An atom's score is terms[0] / ‖x‖ + terms[1] · (rounded product + slack).
    """
    n_atoms, n_panels, n_steps = len(atoms), -(-len(atoms) // LANES), -(-width // STEP)
    rounded, lengths = _round_atoms(atoms, origin.astype(np.float64), n_panels * LANES)
    # As one number, the columns of a step are moved together.
    steps = rounded.view(f"i{2 * STEP}")[:, :n_steps].reshape(n_panels, LANES, n_steps)
    scale = 2.0 ** -np.ceil(np.log2(max(lengths.max(), 1e-30 if origin.itemsize == 4 else 1e-130)))
    terms = np.zeros((2, len(rounded)), np.float32)
    terms[0, :n_atoms], terms[0, n_atoms:] = (1 - ROUNDING) * (lengths * scale) ** 2, np.inf
    terms[1, :n_atoms] = lengths * (-2 * scale / UNIT**2)
    return np.ascontiguousarray(steps.transpose(0, 2, 1)), terms, scale


@compiled
def _round_atoms(
    atoms: np.ndarray, origin: np.ndarray, n_places: int
) -> tuple[np.ndarray, np.ndarray]:
    rounded, lengths = np.zeros((n_places, atoms.shape[1]), np.int16), np.empty(len(atoms))
    for atom in range(len(atoms)):
        lengths[atom] = np.sqrt(squared_distance(atoms, atom, origin, 0, 1.0))
        round_row(atoms, atom, origin, 1 / max(lengths[atom], 1e-150), UNIT, rounded, atom)
    return rounded, lengths


@intrinsic
def screen_panel(
    typing: Any,
    tile: Any,
    inverses: Any,
    row: Any,
    slack: Any,
    panels: Any,
    terms: Any,
    column: Any,
    scores: Any,
) -> Any:
    """Set `GROUP_ROWS` rows and one panel's columns of `scores`. `inverses` holds 1 / ‖x‖."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        floats, integers = (Vectors(context, builder, t) for t in (types.float32, types.int32))
        (tile_data, width), (inverse_data, _), (term_data, n_atoms), (score_data, _) = (
            floats.matrix(signature.args[place], values[place]) for place in (0, 1, 5, 7)
        )
        index, first_atom = width.type, values[6]
        rows = [builder.add(values[2], index(step)) for step in range(GROUP_ROWS)]
        starts = [floats.address(tile_data, each, width) for each in rows]
        packed = context.make_array(panels)(context, builder, values[4])
        n_steps = builder.extract_value(packed.shape, 1)
        panel = floats.address(packed.data, first_atom, n_steps)
        sums = [cgutils.alloca_once_value(builder, integers.splat(values[3])) for _ in rows]
        with cgutils.for_range(builder, n_steps) as loop:
            atoms = _load(builder, floats.address(panel, loop.index, index(LANES)), _SHORTS)
            for start, total in zip(starts, sums, strict=True):
                step = _load(builder, floats.address(start, loop.index, index(STEP)), _ONE_STEP)
                products = _products(builder, builder.bitcast(floats.splat(step), _SHORTS), atoms)
                builder.store(builder.add(builder.load(total), products), total)

        offsets = floats.load(term_data, first_atom)
        gains = floats.load(term_data, builder.add(first_atom, n_atoms))
        for each, total in zip(rows, sums, strict=True):
            inverse = floats.splat(builder.load(builder.gep(inverse_data, [each])))
            product = builder.fmul(builder.sitofp(builder.load(total), floats.type), gains)
            target = floats.address(score_data, each, n_atoms)
            floats.store(floats.multiply_add(offsets, inverse, product), target, first_atom)

    kinds = tile, inverses, types.intp, types.int32, panels, terms, types.intp, scores
    return types.void(*kinds), emit


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)


def _products(builder: Any, left: Any, right: Any) -> Any:
    """Multiply, and add up each `STEP` neighbours. This is pmaddwd on x86, and smlal on Arm."""
    wide, mask = (ir.VectorType(ir.IntType(32), size) for size in (LANES * STEP, LANES))
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    if STEP == 1:
        return products
    halves = (mask(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))
