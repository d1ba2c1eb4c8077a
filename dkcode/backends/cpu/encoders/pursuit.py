"""Orthogonal matching pursuit, in the order-recursive form that SPAMS also uses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import cgutils

from dkcode import tuning
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.simd import Array, Vectors, lowest_column, padded, routine

# An atom with less than this share of its squared length outside the chosen ones' span is in it.
_INDEPENDENT = 1e-10
_NEGLIGIBLE_GAIN = 1e-18  # as a share of the error that is already removed
_LANES = 16
# Rows of `state`. For each atom: its correlation with the residual, its squared length outside
# the span, the least of that which counts, and minus the error that choosing it would remove.
_RESIDUAL, _OUTSIDE, _LEAST, _SCORE = range(4)


def pursuit_encoder(gram: np.ndarray, n_chosen: int) -> Callable[[np.ndarray], np.ndarray]:
    """Add, `n_chosen` times, the atom that lowers the error most once all are refitted."""
    wide, work = padded(gram, np.float64, _LANES), tuning.encoding_work(len(gram), 0)

    def encode(correlations: np.ndarray) -> np.ndarray:
        n_rows, codes = len(correlations), np.empty(correlations.shape)
        return _pursue(n_rows, n_rows * work, codes, correlations, wide, min(n_chosen, len(gram)))

    return encode


@routine()
def _extend(
    builder: Any,
    state: Array,
    basis: Array,
    size: Any,
    gram: Array,
    atom: Any,
    inverse: Any,
    coordinate: Any,
    overlaps: Array,
) -> None:
    """In one loop, set basis[size] to the direction that `atom` adds, and update the state."""
    vectors = Vectors(builder, state.dtype, _LANES)
    rows = [state.row(size.type(row)) for row in range(4)]
    with vectors.loop(state.width) as (at, _):
        rest = cgutils.alloca_once_value(builder, vectors.load(gram.row(atom), at))
        with cgutils.for_range(builder, size) as loop:
            overlap = vectors.splat_at(overlaps.data, loop.index)
            earlier = vectors.load(basis.row(loop.index), at)
            builder.store(vectors.subtract_product(builder.load(rest), overlap, earlier), rest)
        new = builder.fmul(builder.load(rest), vectors.splat(inverse))
        vectors.store(new, basis.row(size), at)
        residual, outside, least = (vectors.load(row, at) for row in rows[:_SCORE])
        residual = vectors.subtract_product(residual, vectors.splat(coordinate), new)
        outside = vectors.subtract_product(outside, new, new)
        score = builder.fdiv(builder.fmul(builder.fneg(residual), residual), outside)
        is_independent = builder.fcmp_ordered(">", outside, least)
        vectors.store(builder.select(is_independent, score, vectors.constant(0)), rows[_SCORE], at)
        vectors.store(residual, rows[_RESIDUAL], at)
        vectors.store(outside, rows[_OUTSIDE], at)


@in_parts()
def _pursue(
    first: int,
    stop: int,
    out: np.ndarray,
    correlations: np.ndarray,
    gram: np.ndarray,
    n_chosen: int,
) -> None:
    codes, correlations = out[first:stop], correlations[first:stop]
    (n_rows, n_atoms), state = correlations.shape, np.zeros((4, gram.shape[1]))
    codes.fill(0)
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
