"""Orthogonal matching pursuit, in the order-recursive form that SPAMS also uses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dkcode.backends.cpu.compiled import compiled
from dkcode.backends.cpu.row_loops import padded
from dkcode.backends.cpu.simd import Vectors, lowest_column

# An atom with less than this share of its squared length outside the chosen ones' span is in it.
_INDEPENDENT = 1e-10
_NEGLIGIBLE_GAIN = 1e-18
_LANES = 16
# Rows of `state`. For each atom: its correlation with the residual, its squared length outside
# the span, the least of that which counts, and minus the error that choosing it would remove.
_RESIDUAL, _OUTSIDE, _LEAST, _SCORE = range(4)


def pursuit_encoder(gram: np.ndarray, n_chosen: int) -> Callable[[np.ndarray], np.ndarray]:
    """Add, `n_chosen` times, the atom that lowers the error most once all are refitted."""
    wide = padded(gram, np.float64, _LANES)
    return lambda correlations: _pursue(correlations, wide, min(n_chosen, len(gram)))


@intrinsic
def _extend(
    typing: Any,
    state: Any,
    basis: Any,
    size: Any,
    gram: Any,
    atom: Any,
    inverse: Any,
    coordinate: Any,
    overlaps: Any,
) -> Any:
    """In one loop, set basis[size] to the direction that `atom` adds, and update the state."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vectors = Vectors(context, builder, types.float64, _LANES)
        (states, width), (bases, _), (grams, _), (overlap_data, _) = (
            vectors.matrix(signature.args[place], values[place]) for place in (0, 1, 3, 7)
        )
        rows = [vectors.address(states, width.type(row), width) for row in range(4)]
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(_LANES)) as (at, _):
            own = vectors.load(vectors.address(grams, values[4], width), at)
            rest = cgutils.alloca_once_value(builder, own)
            with cgutils.for_range(builder, values[2]) as loop:
                overlap = vectors.splat(builder.load(builder.gep(overlap_data, [loop.index])))
                earlier = vectors.load(vectors.address(bases, loop.index, width), at)
                builder.store(vectors.subtract_product(builder.load(rest), overlap, earlier), rest)
            new = builder.fmul(builder.load(rest), vectors.splat(values[5]))
            vectors.store(new, vectors.address(bases, values[2], width), at)
            residual, outside, least = (vectors.load(row, at) for row in rows[:_SCORE])
            residual = vectors.subtract_product(residual, vectors.splat(values[6]), new)
            outside = vectors.subtract_product(outside, new, new)
            score = builder.fdiv(builder.fmul(builder.fneg(residual), residual), outside)
            counts = builder.fcmp_ordered(">", outside, least)
            vectors.store(builder.select(counts, score, vectors.type(None)), rows[_SCORE], at)
            vectors.store(residual, rows[_RESIDUAL], at)
            vectors.store(outside, rows[_OUTSIDE], at)

    index, real = types.intp, types.float64
    return types.void(state, basis, index, gram, index, real, real, overlaps), emit


@compiled
def _pursue(correlations: np.ndarray, gram: np.ndarray, n_chosen: int) -> np.ndarray:
    n_rows, n_atoms = correlations.shape
    codes, state = np.zeros((n_rows, n_atoms)), np.zeros((4, gram.shape[1]))
    # Row i holds every atom's coordinate along the i-th orthonormal direction of the span.
    basis, lengths = np.empty((n_chosen, gram.shape[1])), np.empty(n_atoms)
    chosen, inverses = np.empty(n_chosen, np.uintp), np.empty(n_chosen)
    coordinates, overlaps = np.empty(n_chosen), np.empty(n_chosen)
    for k in range(n_atoms):
        lengths[k], state[_LEAST, k] = gram[k, k], _INDEPENDENT * gram[k, k]

    for row in range(n_rows):
        for k in range(n_atoms):
            state[_RESIDUAL, k], state[_OUTSIDE, k] = correlations[row, k], lengths[k]
        # The first call adds no direction, and only scores the atoms.
        size, explained, atom, inverse, coordinate = 0, 0.0, 0, 0.0, 0.0
        while size < n_chosen:
            _extend(state, basis, max(size - 1, 0), gram, atom, inverse, coordinate, overlaps)
            atom = max(lowest_column(state, _SCORE), 0)
            if not -state[_SCORE, atom] > _NEGLIGIBLE_GAIN * explained:
                break
            explained -= state[_SCORE, atom]
            inverse, state[_OUTSIDE, atom] = 1 / np.sqrt(state[_OUTSIDE, atom]), 0.0
            coordinate = state[_RESIDUAL, atom] * inverse
            chosen[size], coordinates[size], inverses[size] = atom, coordinate, inverse
            for i in range(size):
                overlaps[i] = basis[i, atom]
            size += 1
        for j in range(size - 1, -1, -1):
            codes[row, chosen[j]] = value = coordinates[j] * inverses[j]
            for i in range(j):
                coordinates[i] -= value * basis[i, chosen[j]]
    return codes
