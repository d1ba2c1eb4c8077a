"""Orthogonal matching pursuit, in the order-recursive form that SPAMS also uses."""

import numpy as np

from dkcode.core.compiled import compiled
from dkcode.core.linear_algebra import subtract_rows
from dkcode.core.products import LANES
from dkcode.core.simd import lowest_column

# An atom with less than this share of its squared length outside the chosen ones' span is in it.
_INDEPENDENT = 1e-10
_NEGLIGIBLE_GAIN = 1e-18


@compiled
def pursue(correlations: np.ndarray, gram: np.ndarray, n_chosen: int) -> np.ndarray:
    """Add, `n_chosen` times, the atom that lowers the error most once all are refitted."""
    n_rows, n_atoms = correlations.shape
    codes, scores = np.zeros((n_rows, n_atoms)), np.zeros((1, -(-n_atoms // LANES) * LANES))
    # Row i holds every atom's coordinate along the i-th orthonormal direction of the span.
    basis, direction = np.empty((n_chosen, n_atoms)), np.empty(n_atoms)
    chosen, every = np.empty(n_chosen, np.intp), np.arange(n_chosen)
    coordinates, overlaps = np.empty(n_chosen), np.empty(n_chosen)
    residual, outside, lengths = np.empty(n_atoms), np.empty(n_atoms), np.empty(n_atoms)
    for atom in range(n_atoms):
        lengths[atom] = gram[atom, atom]

    for row in range(n_rows):
        for k in range(n_atoms):
            residual[k], outside[k] = correlations[row, k], lengths[k]
        size, explained = 0, 0.0
        while size < n_chosen:
            for k in range(n_atoms):
                gain = residual[k] * residual[k] / outside[k]
                scores[0, k] = -gain if outside[k] > _INDEPENDENT * lengths[k] else 0.0
            atom = lowest_column(scores, 0)
            if not -scores[0, atom] > _NEGLIGIBLE_GAIN * explained:
                break
            explained -= scores[0, atom]
            inverse = 1 / np.sqrt(outside[atom])
            coordinate = residual[atom] * inverse
            chosen[size], coordinates[size] = atom, coordinate
            for i in range(size):
                overlaps[i] = basis[i, atom]
            for k in range(n_atoms):
                direction[k] = gram[atom, k]
            subtract_rows(direction, basis, every, overlaps, size)
            for k in range(n_atoms):
                value = direction[k] * inverse
                basis[size, k] = value
                residual[k] -= coordinate * value
                outside[k] -= value * value
            outside[atom] = 0.0
            size += 1
        for i in range(size - 1, -1, -1):
            value = coordinates[i]
            for j in range(i + 1, size):
                value -= basis[i, chosen[j]] * codes[row, chosen[j]]
            codes[row, chosen[i]] = value / basis[i, chosen[i]]
    return codes
