"""Rule atoms out with 16-bit products, which x86 does twice as fast as those of float32.

About a common origin, a row x and an atom t are each scaled to length `UNIT` and rounded. That
moves either by at most √d / 2, so their product gives a lower bound on (‖t‖² − 2x·t) / ‖x‖: the
atom's score. Only atoms whose score could beat the best distance need measuring.

Atoms lie in panels of `LANES`. A row keeps two scores for each lane, and no others reach memory.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dkcode.core.compiled import compiled
from dkcode.core.row_loops import round_row, squared_distance
from dkcode.core.simd import GROUP_ROWS, IS_X86, PANEL_BYTES, Vectors

#: Every coordinate fits in 16 bits, and every product of two vectors in 32.
UNIT = 32000
LANES = PANEL_BYTES // 4
#: The columns that one instruction multiplies and adds up.
STEP = 2 if IS_X86 else 1
#: Covers, as a share of a squared length, the rounding of float32.
ROUNDING = 2e-6


def pack(atoms: np.ndarray, origin: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the rounded atoms in panels, their terms, and a scale that keeps squares in range.

    An atom's score is terms[0] / ‖x‖ + terms[1] · (rounded product + slack).
    """
    n_atoms, n_panels, n_steps = len(atoms), -(-len(atoms) // LANES), -(-width // STEP)
    rounded, lengths = _round_atoms(atoms, origin.astype(np.float64), n_panels * LANES)
    # As one number, the columns of a step are moved together.
    steps = rounded.view(f"i{2 * STEP}")[:, :n_steps].reshape(n_panels, LANES, n_steps)
    scale = 1 / max(lengths.max(), 1e-30 if origin.itemsize == 4 else 1e-130)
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
    panel: Any,
    kept: Any,
) -> Any:
    """Score one panel against `GROUP_ROWS` rounded rows, whose 1 / ‖x‖ are `inverses`.

    For each row, three rows of `kept` hold each lane's lowest score, minus its panel, and the
    second lowest score.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        floats, integers = (Vectors(context, builder, t) for t in (types.float32, types.int32))
        tile_data, width = floats.matrix(tile, values[0])
        index, number = width.type, values[6]
        rows = [builder.add(values[2], index(step)) for step in range(GROUP_ROWS)]
        starts = [floats.address(tile_data, each, width) for each in rows]
        packed = context.make_array(panels)(context, builder, values[4])
        first_atom, n_steps = (
            builder.mul(number, index(LANES)),
            builder.extract_value(packed.shape, 1),
        )
        atom_data = floats.address(packed.data, first_atom, n_steps)
        sums = [cgutils.alloca_once_value(builder, integers.splat(values[3])) for _ in rows]
        with cgutils.for_range(builder, n_steps) as loop:
            atoms = _load(builder, floats.address(atom_data, loop.index, index(LANES)), _SHORTS)
            for start, total in zip(starts, sums, strict=True):
                few = _load(
                    builder, floats.address(start, loop.index, index(STEP)), ir.IntType(16 * STEP)
                )
                products = _products(builder, builder.bitcast(floats.splat(few), _SHORTS), atoms)
                builder.store(builder.add(builder.load(total), products), total)

        term_data, n_terms = floats.matrix(terms, values[5])
        offsets = floats.load(term_data, first_atom)
        gains = floats.load(term_data, builder.add(first_atom, n_terms))
        inverse_data, kept_data = (
            floats.matrix(*pair)[0] for pair in ((inverses, values[1]), (kept, values[7]))
        )
        # Before the first panel, a row's three rows are those that stay infinite, after the tile's.
        n_rows = cgutils.unpack_tuple(
            builder, context.make_array(tile)(context, builder, values[0]).shape
        )[0]
        blank, is_first = (
            floats.address(kept_data, n_rows, index(3 * LANES)),
            cgutils.is_null(builder, number),
        )
        here = floats.splat(builder.sitofp(builder.neg(number), ir.FloatType()))
        for each, total in zip(rows, sums, strict=True):
            inverse = floats.splat(builder.load(builder.gep(inverse_data, [each])))
            product = builder.fmul(builder.sitofp(builder.load(total), floats.type), gains)
            score = floats.multiply_add(offsets, inverse, product)
            own, places = (
                floats.address(kept_data, each, index(3 * LANES)),
                range(0, 3 * LANES, LANES),
            )
            lowest, where, second = (
                floats.load(builder.select(is_first, blank, own), index(place)) for place in places
            )
            # Taking a minimum, not a choice, avoids masked stores, which are slow on AMD.
            mark = builder.select(builder.fcmp_ordered("<", score, lowest), here, floats.type(None))
            pairs = (lowest, score), (where, mark), (second, floats.extreme("max", lowest, score))
            for place, pair in zip(places, pairs, strict=True):
                floats.store(floats.extreme("min", *pair), own, index(place))

    kinds = tile, inverses, types.intp, types.int32, panels, terms, types.intp, kept
    return types.void(*kinds), emit


_SHORTS = ir.VectorType(ir.IntType(16), LANES * STEP)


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
