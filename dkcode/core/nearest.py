"""Find each row's nearest atom and sum the residuals, one cached tile at a time."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from dkcode.core.compiled import compiled, helper
from dkcode.core.linear_algebra import subtract_rows
from dkcode.core.products import csr_parts
from dkcode.core.pruning import UNDECIDED, find_bounds, label_by_bounds
from dkcode.core.simd import GROUP_ROWS, PANEL_BYTES, lowest_column, multiply_panel
from dkcode.matrices import Rows, recentred

TILE_ROWS = 8 * GROUP_ROWS
# Scores are trusted while their rounding error is under this share of the row's own error.
_TRUSTED_SHARE = 1e-3


class Assignment(NamedTuple):
    """Rows matched with their nearest atoms. All but the labels are float64."""

    labels: np.ndarray  # (m,)
    errors: np.ndarray  # (m,) squared distances
    counts: np.ndarray  # (K,) the weight of each atom's rows
    residuals: np.ndarray  # (K, d) weighted sums of row minus atom


class Matcher:
    """Atoms laid out once, for many blocks of their own float type.

    A row's label does not depend on other rows.
    """

    def __init__(self, atoms: np.ndarray, sparse: bool) -> None:
        self.atoms = atoms = np.ascontiguousarray(atoms)
        # Scores are taken about a point amid the atoms: a median, which one far atom cannot drag.
        few = np.sort(atoms[:: -(-len(atoms) // 7)], axis=0)
        self._origin = few[len(few) // 2]
        if not sparse:
            self._panels, self._offsets, self._scale = _pack(atoms, self._origin)
            self._bounds = find_bounds(atoms, self._origin, self._scale)

    def __call__(self, rows: Rows, weights: np.ndarray) -> Assignment:
        if issparse(rows):
            rows, taken = recentred(rows, self._origin)
            return Assignment(*_assign_sparse(*csr_parts(rows), weights, self.atoms - taken))
        frame = (self._origin, self._scale, self._offsets)
        if self._bounds:
            known = label_by_bounds(rows, *frame, *self._bounds)
        else:
            known = np.full(len(rows), UNDECIDED, np.int32)
        return Assignment(*_assign(rows, weights, known, self.atoms, self._panels, *frame))


def assign(rows: Rows, weights: np.ndarray, atoms: np.ndarray) -> Assignment:
    return Matcher(atoms.astype(rows.dtype, copy=False), issparse(rows))(rows, weights)


def row_work(n_atoms: int, n_entries: int) -> int:
    """The time to match one row, in multiply-adds."""
    return (n_atoms + 32) * (n_entries + 8)


@helper
def _squared_distance(left: np.ndarray, i: int, right: np.ndarray, j: int) -> float:
    total = 0.0
    for column in range(left.shape[1]):
        difference = np.float64(left[i, column]) - np.float64(right[j, column])
        total += difference * difference
    return total


@compiled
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
    rows: np.ndarray,
    weights: np.ndarray,
    known: np.ndarray,
    atoms: np.ndarray,
    panels: np.ndarray,
    origin: np.ndarray,
    scale: float,
    offsets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    n_rows, width = rows.shape
    n_atoms = len(atoms)
    factor = rows.dtype.type(scale)
    precision = np.finfo(rows.dtype)
    rounding = precision.eps * (4 + np.sqrt(width))
    labels, errors = np.empty(n_rows, np.int32), np.empty(n_rows)
    counts, residuals = np.zeros(n_atoms), np.zeros((n_atoms, width))
    tile = np.zeros((TILE_ROWS, width), rows.dtype)
    scores = np.empty((TILE_ROWS, len(offsets)), rows.dtype)
    lowest = np.empty(TILE_ROWS, np.int32)

    for start in range(0, n_rows, TILE_ROWS):
        stop, size = min(start + TILE_ROWS, n_rows), 0
        for row in range(start, stop):
            if known[row] == UNDECIDED:
                for column in range(width):
                    tile[size, column] = (rows[row, column] - origin[column]) * factor
                size += 1
        for first_atom in range(0, n_atoms, panels.shape[2]):
            for i in range(0, size, GROUP_ROWS):
                multiply_panel(tile, i, panels, offsets, first_atom, scores)
        for i in range(size):
            lowest[i] = min(lowest_column(scores, i), n_atoms - 1)
        i = -1
        for row in range(start, stop):
            is_scored = known[row] == UNDECIDED
            i += is_scored
            label = lowest[i] if is_scored else known[row]
            error = _squared_distance(rows, row, atoms, label)
            noise = rounding * offsets[label] + width * precision.tiny
            if is_scored and 0 < error * scale * scale * _TRUSTED_SHARE < noise:
                # Rounding may have picked the wrong atom: measure the close rivals directly.
                limit = scores[i, label] + 4 * noise
                for rival in range(n_atoms):
                    if scores[i, rival] <= limit:
                        distance = _squared_distance(rows, row, atoms, rival)
                        if distance < error:
                            label, error = rival, distance
            labels[row], errors[row] = label, error
            weight = weights[row]
            counts[label] += weight
            for column in range(width):
                difference = np.float64(rows[row, column]) - np.float64(atoms[label, column])
                residuals[label, column] += weight * difference
    return labels, errors, counts, residuals


@compiled
def _assign_sparse(
    values: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    atoms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    n_rows, (n_atoms, width) = len(weights), atoms.shape
    labels, errors = np.empty(n_rows, np.int32), np.empty(n_rows)
    counts, residuals = np.zeros(n_atoms), np.zeros((n_atoms, width))
    doubled, norms, scores = np.empty((width, n_atoms)), np.zeros(n_atoms), np.empty(n_atoms)
    for column in range(width):
        for atom in range(n_atoms):
            doubled[column, atom] = 2 * atoms[atom, column]
            norms[atom] += atoms[atom, column] ** 2

    for row in range(n_rows):
        first, last = starts[row], starts[row + 1]
        for atom in range(n_atoms):
            scores[atom] = norms[atom]
        subtract_rows(scores, doubled, columns[first:last], values[first:last], last - first)
        label, length = np.argmin(scores), 0.0
        for entry in range(first, last):
            length += np.float64(values[entry]) ** 2
            residuals[label, columns[entry]] += weights[row] * values[entry]
        error = length + scores[label]
        labels[row], errors[row] = label, error if error > 1e-14 * length else 0.0
        counts[label] += weights[row]
    for atom in range(n_atoms):
        for column in range(width):
            residuals[atom, column] -= counts[atom] * atoms[atom, column]
    return labels, errors, counts, residuals
