"""Rule most atoms out from a few coordinates, for wide rows.

Split a row x and an atom t into their parts inside and outside a small subspace that holds most
of the atoms. Then ‖x − t‖² ≥ ‖x_in − t_in‖² + (‖x_out‖ − ‖t_out‖)², so only the atoms whose bound
is under the best distance so far need measuring. The nearest atom is never ruled out.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from scipy.linalg import qr

from dkcode import tuning
from dkcode.backends.cpu.compiled import helper
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.simd import (
    GROUP_ROWS,
    PANEL_BYTES,
    lowest_column,
    multiply_panel,
    pack_panels,
    padded,
    prefetch,
)

#: The label of a row that is left to the full product.
UNDECIDED = -1
_last_subspace: dict[tuple, tuple[np.ndarray, float]] = {}


class Bounds(NamedTuple):
    """All in the rows' type, for atoms that are centred and scaled."""

    offsets: np.ndarray  # ‖t‖², and infinity to the end of the last panel
    atoms: np.ndarray  # (K, d)
    directions: np.ndarray  # the subspace's basis, in panels
    inside: np.ndarray  # −2 × the atoms' coordinates, in panels
    outside: np.ndarray  # (K,) 2‖t_out‖
    most_left: int  # a row whose bounds leave more atoms than this stays undecided


def find_bounds(atoms: np.ndarray, origin: np.ndarray, scale: float) -> Bounds | None:
    """Return None where pruning would not pay."""
    n_atoms, width = atoms.shape
    size = n_atoms * width // (n_atoms + width) // tuning.PRUNING_SPEED_UP
    size = min(size, tuning.PRUNING_MOST_DIRECTIONS)
    lanes = PANEL_BYTES // atoms.itemsize
    size -= size % max(lanes, 16)  # whole panels, and alike on most processors
    if size < tuning.PRUNING_LEAST_DIRECTIONS:
        return None
    atoms = atoms - origin
    atoms *= atoms.dtype.type(scale)
    squares = np.einsum("ij,ij->i", atoms, atoms)
    basis, inside, share = _subspace(atoms, size, float(squares.sum()) or 1)
    if not share > tuning.PRUNING_LEAST_INSIDE:
        return None
    rest = squares * (1 + _rounding(atoms)) - np.einsum("ij,ij->i", inside, inside)
    outside = np.sqrt(np.maximum(rest, 0)).astype(atoms.dtype)  # too long only loosens a bound
    offsets = padded(squares, atoms.dtype, lanes)
    offsets[n_atoms:] = np.inf
    directions, most_left = pack_panels(basis.T), int(tuning.PRUNING_MOST_LEFT * n_atoms)
    return Bounds(offsets, atoms, directions, pack_panels(-2 * inside), 2 * outside, most_left)


def _subspace(atoms: np.ndarray, size: int, total: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Return a basis, the atoms' coordinates in it, and the share of their squares in those.

    Labels do not depend on the basis, and a step moves atoms little, so the last often serves.
    """
    kind = atoms.shape, atoms.dtype
    if last := _last_subspace.get(kind):
        share = np.vdot(inside := atoms @ last[0], inside) / total
        if abs(share - last[1]) < tuning.PRUNING_DRIFT:
            return last[0], inside, share
    basis = atoms[np.arange(size) * len(atoms) // size].T
    for _ in range(tuning.PRUNING_POWER_STEPS):
        basis = qr(atoms.T @ (atoms @ basis), mode="economic", check_finite=False)[0]
    share = np.vdot(inside := atoms @ basis, inside) / total
    _last_subspace.clear()
    _last_subspace[kind] = basis, share
    return basis, inside, share


@register_jitable
def _rounding(rows: np.ndarray) -> float:
    """As a share of a squared length."""
    return np.finfo(rows.dtype).eps * 4 * (4 + np.sqrt(rows.shape[1]))


@helper
def _squared_distance(tile: np.ndarray, i: int, atoms: np.ndarray, atom: int) -> float:
    total = tile.dtype.type(0)
    for column in range(tile.shape[1]):
        difference = tile[i, column] - atoms[atom, column]
        total += difference * difference
    return total


@in_parts(GROUP_ROWS)
def label_by_bounds(
    first_row: int,
    stop: int,
    out: np.ndarray,
    rows: np.ndarray,
    origin: np.ndarray,
    scale: float,
    bounds: tuple,
) -> None:
    """Label each row, unless the bounds leave too many atoms or rounding could mislead them."""
    labels, rows = out[first_row:stop], rows[first_row:stop]
    offsets, atoms, directions, inside, outside, most_left = bounds
    (n_rows, width), n_atoms, lanes = rows.shape, len(atoms), directions.shape[2]
    real, size = rows.dtype.type, len(directions) * lanes
    rounding = _rounding(rows)
    zeros = np.zeros(size, rows.dtype)
    tile, lengths = np.zeros((GROUP_ROWS, width), rows.dtype), np.empty(GROUP_ROWS)
    coordinates = np.empty((GROUP_ROWS, size), rows.dtype)
    scores = np.empty((GROUP_ROWS, len(offsets)), rows.dtype)

    for start in range(0, n_rows, GROUP_ROWS):
        count = min(GROUP_ROWS, n_rows - start)
        for i in range(count):
            total = real(0)
            for column in range(width):
                value = (rows[start + i, column] - origin[column]) * real(scale)
                tile[i, column] = value
                total += value * value
            lengths[i] = total
        for first in range(0, size, lanes):
            multiply_panel(tile, 0, directions, zeros, first, coordinates)
        for first in range(0, n_atoms, lanes):
            multiply_panel(coordinates, 0, inside, offsets, first, scores)
        for i in range(count):
            prefetch(rows, start + i + GROUP_ROWS)
            label = min(lowest_column(scores, i), n_atoms - 1)
            best, rest = _squared_distance(tile, i, atoms, label), lengths[i]
            noise = rounding * (lengths[i] + offsets[label])
            if not 1e-20 < 100 * noise < best:  # underflow or rounding would decide
                continue
            for k in range(size):
                rest -= coordinates[i, k] ** 2
            row_outside, allowance = real(np.sqrt(max(rest, 0) + noise)), 4 * noise - lengths[i]
            scores[i, label], limit, n_left = np.inf, real(best + allowance), 0
            for atom in range(n_atoms):
                scores[i, atom] -= row_outside * outside[atom]
                n_left += scores[i, atom] <= limit
            if n_left > most_left:
                continue
            second = np.inf
            for _ in range(n_left):
                atom = lowest_column(scores, i)
                if not scores[i, atom] <= limit:
                    break
                gap, scores[i, atom] = _squared_distance(tile, i, atoms, atom), np.inf
                second = min(second, max(gap, best))
                if gap < best:
                    label, best, limit = atom, gap, real(gap + allowance)
            if second > best + noise:
                labels[start + i] = label
