"""Find each row's nearest atom and sum the residuals, one cached tile at a time."""

from typing import NamedTuple

import numpy as np

from dkcode.core.compiled import compiled, helper
from dkcode.core.simd import GROUP_ROWS, PANEL_BYTES, lowest_column, multiply_panel

TILE_ROWS = 8 * GROUP_ROWS
# Scores are trusted while their rounding error is under this share of the row's own error.
_TRUSTED_SHARE = 1e-3


class Assignment(NamedTuple):
    """Rows matched with their nearest atoms. All but the labels are float64."""

    labels: np.ndarray  # (m,)
    errors: np.ndarray  # (m,) squared distances
    counts: np.ndarray  # (K,) the weight of each atom's rows
    residuals: np.ndarray  # (K, d) weighted sums of row minus atom


def assign(rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray) -> Assignment:
    """Match C-contiguous `rows` with `atoms`. A row's label does not depend on other rows."""
    atoms = np.ascontiguousarray(atoms, dtype=rows.dtype)
    # Scores are taken about a point amid the atoms: a median, which one far atom cannot drag.
    few = np.sort(atoms[:: -(-len(atoms) // 7)], axis=0)
    return Assignment(*_assign(rows, weights, atoms, few[len(few) // 2]))


def row_work(n_atoms: int, width: int) -> int:
    """The time to match one row, in multiply-adds."""
    return (n_atoms + 32) * (width + 8)


def scratch_bytes(n_atoms: int, width: int) -> int:
    """The memory that matching rows with atoms takes, whatever the number of rows."""
    return 8 * (3 * n_atoms * width + TILE_ROWS * (n_atoms + width))


@helper
def _squared_distance(left: np.ndarray, i: int, right: np.ndarray, j: int) -> float:
    total = 0.0
    for column in range(left.shape[1]):
        difference = np.float64(left[i, column]) - np.float64(right[j, column])
        total += difference * difference
    return total


@helper
def _pack(atoms: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Lay the atoms out so that score = |atom|² − 2 row·atom, in units that cannot overflow."""
    n_atoms, width = atoms.shape
    lanes = PANEL_BYTES // atoms.itemsize
    n_panels = -(-n_atoms // lanes)
    norms = np.empty(n_atoms)
    largest = 0.0
    for atom in range(n_atoms):
        norms[atom] = _squared_distance(atoms, atom, origin.reshape(1, width), 0)
        largest = max(largest, norms[atom])
    scale = 2.0 ** min(-np.floor(0.5 * np.log2(largest)), 100.0) if largest > 0 else 1.0
    panels = np.zeros((n_panels, width, lanes), atoms.dtype)
    offsets = np.full(n_panels * lanes, np.inf, atoms.dtype)
    factor = atoms.dtype.type(-2 * scale)
    for atom in range(n_atoms):
        offsets[atom] = norms[atom] * scale * scale
        panel, lane = atom // lanes, atom % lanes
        for column in range(width):
            panels[panel, column, lane] = (atoms[atom, column] - origin[column]) * factor
    return panels, offsets, scale


@compiled
def _assign(
    rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray, origin: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    n_rows, width = rows.shape
    n_atoms = len(atoms)
    panels, offsets, scale = _pack(atoms, origin)
    factor = rows.dtype.type(scale)
    precision = np.finfo(rows.dtype)
    rounding = precision.eps * (4 + np.sqrt(width))
    labels, errors = np.empty(n_rows, np.int32), np.empty(n_rows)
    counts, residuals = np.zeros(n_atoms), np.zeros((n_atoms, width))
    tile = np.zeros((TILE_ROWS, width), rows.dtype)
    scores = np.empty((TILE_ROWS, len(offsets)), rows.dtype)

    for start in range(0, n_rows, TILE_ROWS):
        size = min(TILE_ROWS, n_rows - start)
        for i in range(size):
            for column in range(width):
                tile[i, column] = (rows[start + i, column] - origin[column]) * factor
        for first_atom in range(0, n_atoms, panels.shape[2]):
            for i in range(0, size, GROUP_ROWS):
                multiply_panel(tile, i, panels, offsets, first_atom, scores)
        for i in range(size):
            labels[start + i] = min(lowest_column(scores, i), n_atoms - 1)
        for i in range(size):
            row = start + i
            label = labels[row]
            error = _squared_distance(rows, row, atoms, label)
            noise = rounding * offsets[label] + width * precision.tiny
            if 0 < error * scale * scale * _TRUSTED_SHARE < noise:
                # Rounding may have picked the wrong atom: measure the close rivals directly.
                limit = scores[i, label] + 4 * noise
                for rival in range(n_atoms):
                    if scores[i, rival] <= limit:
                        distance = _squared_distance(rows, row, atoms, rival)
                        if distance < error:
                            label, error = rival, distance
                labels[row] = label
            errors[row] = error
            weight = weights[row]
            counts[label] += weight
            for column in range(width):
                difference = np.float64(rows[row, column]) - np.float64(atoms[label, column])
                residuals[label, column] += weight * difference
    return labels, errors, counts, residuals
