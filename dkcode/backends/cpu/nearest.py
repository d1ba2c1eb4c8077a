"""Find each row's nearest atom and sum the residuals, one cached tile at a time."""

import threading
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.cpu.parts import count_parts, in_parts
from dkcode.backends.cpu.products import TILE_ROWS, Csr, csr_parts, subtract_rows
from dkcode.backends.cpu.pruning import UNDECIDED, Bounds, find_bounds, label_by_bounds
from dkcode.backends.cpu.row_loops import add_residual, round_row, squared_distance
from dkcode.backends.cpu.screening import LANES, ROUNDING, UNIT, Screen, make_screen, screen_panel
from dkcode.backends.cpu.simd import GROUP_ROWS, columns_within, lowest_bit, lowest_column, prefetch
from dkcode.matrices import Rows, recentred, squared_lengths

# More than a score can lose by underflow.
_TINY = np.float32(1e-20)
_ROWS_AHEAD = 4  # that are on their way to the cache


class Assignment(NamedTuple):
    """Rows matched with their nearest atoms. All but the labels are float64."""

    labels: np.ndarray  # (m,)
    errors: np.ndarray  # (m,) squared distances
    counts: np.ndarray  # (K,) the weight of each atom's rows
    residuals: np.ndarray  # (K, d) weighted sums of row minus atom


class _Layout(NamedTuple):
    """Atoms arranged for this processor's vectors. On another, it would give wrong labels."""

    screen: Screen
    bounds: Bounds | None


class Matcher:
    """Matches many blocks, of the atoms' own float type. A row's label depends on no other row.

    It lays out the atoms for this processor at its first dense block, and cannot be pickled.
    """

    def __init__(self, atoms: np.ndarray) -> None:
        self._atoms = atoms = np.ascontiguousarray(atoms)
        # Scores are taken about a point amid the atoms: a median, which one far atom cannot drag.
        few = np.sort(atoms[:: -(-len(atoms) // tuning.ATOMS_FOR_ORIGIN)], axis=0)
        self._origin = few[len(few) // 2]
        self._layout: _Layout | None = None
        self._lock = threading.Lock()

    def __call__(self, rows: Rows, weights: np.ndarray) -> Assignment:
        if issparse(rows):
            return _match_sparse(*recentred(rows, self._origin), weights, self._atoms)
        # Threads share out the rows, and then the atoms. One alone adds rows while it has them.
        is_alone = count_parts(len(rows) // TILE_ROWS, self._work(rows)) < 2
        out, atoms = self._label(rows, weights, is_alone), self._laid_out().screen.atoms
        if not is_alone:
            _add_rows(len(atoms), tuning.ENTRY_WORK * rows.size, out, rows, weights, atoms)
        return Assignment._make((*out[:3], np.ascontiguousarray(out[3][:, : rows.shape[1]])))

    def labels(self, rows: np.ndarray) -> np.ndarray:
        return self._label(rows, np.empty(0), adds=False)[0]

    def _label(self, rows: np.ndarray, weights: np.ndarray, adds: bool) -> tuple[np.ndarray, ...]:
        (screen, bounds), n_rows, work = self._laid_out(), len(rows), self._work(rows)
        labels = np.full(n_rows, UNDECIDED, np.int32)
        if bounds:
            label_by_bounds(n_rows, work, labels, rows, self._origin, screen.scale, tuple(bounds))
        out = labels, np.empty(n_rows), np.zeros(len(screen.atoms)), np.empty(screen.atoms.shape)
        return _assign(n_rows, 0 if adds else work, out, rows, weights, tuple(screen), adds)

    def _work(self, rows: np.ndarray) -> int:
        return len(rows) * tuning.matching_work(*self._atoms.shape)

    def _laid_out(self) -> _Layout:
        with self._lock:
            if self._layout is None:
                screen = make_screen(self._atoms, self._origin)
                self._layout = _Layout(screen, find_bounds(self._atoms, self._origin, screen.scale))
            return self._layout


def assign(rows: Rows, weights: np.ndarray, atoms: np.ndarray) -> Assignment:
    return Matcher(atoms.astype(rows.dtype, copy=False))(rows, weights)


@in_parts(TILE_ROWS)
def _assign(
    first_row: int,
    stop: int,
    out: tuple,
    rows: np.ndarray,
    weights: np.ndarray,
    screen: tuple,
    adds: bool,
) -> None:
    """Label the rows that are undecided; and if it `adds`, fill the rest of an `Assignment`.

    Each stage is a loop of its own over a tile, so that the processor overlaps its rows.
    """
    (atoms, origin, panels, terms, scale), (labels, errors, counts, residuals) = screen, out
    n_atoms, real, single = len(atoms), rows.dtype.type, np.float32
    if adds:
        residuals.fill(0)
    tile, undecided = np.zeros((TILE_ROWS, atoms.shape[1]), np.int16), np.empty(TILE_ROWS, np.uintp)
    squares, inverses = np.zeros(TILE_ROWS, rows.dtype), np.empty(TILE_ROWS, np.float32)
    scores, limits = np.empty((TILE_ROWS, terms.shape[1]), single), np.empty(TILE_ROWS, single)
    # What rounding can take from a squared length, and from a 16-bit product.
    shrunk = 1 - ROUNDING * np.sqrt(rows.shape[1])
    slack = np.int32(UNIT * (np.sqrt(rows.shape[1]) + 1) + rows.shape[1])

    for start in range(first_row, stop, TILE_ROWS):
        tile_rows, size = range(max(start, 0), min(start + TILE_ROWS, stop)), 0
        for row in tile_rows:
            undecided[size] = row
            size += labels[row] == UNDECIDED
        for i in range(size):
            squares[i] = squared_distance(rows, undecided[i], origin, 0, scale)
        for i in range(TILE_ROWS):
            inverses[i] = real(1) / np.sqrt(max(squares[i], real(1e-30)))
        for i in range(size):
            round_row(rows, undecided[i], origin, scale, inverses[i] * single(UNIT), tile, i)
        for first in range(0, n_atoms, LANES):
            for i in range(0, size, GROUP_ROWS):
                screen_panel(tile, inverses, i, slack, panels, terms, first, scores)
        for i in range(size):
            labels[undecided[i]] = min(lowest_column(scores, i), n_atoms - 1)
        for i in range(size):
            # Bound the best atom's true score from above, unless the row is too long to square.
            label = max(labels[undecided[i]], 0)
            margin = terms[0, label] * inverses[i] * single(3 * ROUNDING) + _TINY
            margin -= terms[1, label] * single(2 * slack)
            limits[i] = scores[i, label] + margin if inverses[i] > single(1e-30) else single(np.inf)
            scores[i, label] = np.inf
        for i in range(size):  # measure the atoms that the screen could not rule out
            row, limit, least = undecided[i], limits[i], np.inf
            for first in range(0, n_atoms, LANES):
                rivals = columns_within(scores, i, first, limit)
                while rivals:
                    rival = min(first + lowest_bit(rivals), n_atoms - 1)
                    rivals &= rivals - 1
                    if least == np.inf:
                        least = squared_distance(rows, row, atoms, labels[row], 1.0)
                    measured = (least * scale * scale - shrunk * squares[i]) * inverses[i] + _TINY
                    if limit == np.inf or scores[i, rival] <= measured:
                        error = squared_distance(rows, row, atoms, rival, 1.0)
                        if error < least or (error == least and rival < labels[row]):
                            labels[row], least = rival, error
        for row in tile_rows:
            if adds or size:
                prefetch(rows, row + 2 * TILE_ROWS)
            if adds:
                label = max(labels[row], 0)
                counts[label] += weights[row]
                errors[row] = add_residual(rows, row, atoms, label, weights[row], residuals)


@in_parts(reads_all=True)
def _add_rows(
    first: int, stop: int, out: tuple, rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray
) -> None:
    """Each atom's rows are added in their order, so the sums are those of one thread."""
    labels, errors, counts, residuals = out
    own, size = np.zeros(len(rows) + _ROWS_AHEAD + 1, np.uintp), 0
    for row in range(len(rows)):
        own[size] = row
        size += first <= max(labels[row], 0) < stop
    residuals[first:stop].fill(0)
    for i in range(size):
        prefetch(rows, own[i + _ROWS_AHEAD])
        row = own[i]
        label = max(labels[row], 0)
        counts[label] += weights[row]
        errors[row] = add_residual(rows, row, atoms, label, weights[row], residuals)


def _match_sparse(
    rows: Rows, taken: np.ndarray, weights: np.ndarray, atoms: np.ndarray
) -> Assignment:
    """`taken` has been subtracted from the rows."""
    labels, errors = np.empty(len(weights), np.int32), np.empty(len(weights))
    atoms, parts, work = atoms - taken, csr_parts(rows), tuning.ENTRY_WORK * atoms.size
    doubled = _doubled_columns(atoms.shape[1], work, np.empty(atoms.shape[::-1]), atoms)
    label_work, norms = tuning.SPARSE_EFFORT * rows.nnz * len(atoms), squared_lengths(atoms)
    _label_sparse(len(labels), label_work, (labels, errors), parts, doubled, norms)
    out = np.zeros(len(atoms)), np.empty(atoms.shape)
    work += tuning.ENTRY_WORK * rows.nnz
    return Assignment(
        labels, errors, *_add_sparse(len(atoms), work, out, parts, weights, labels, atoms)
    )


@in_parts()
def _doubled_columns(first: int, stop: int, doubled: np.ndarray, atoms: np.ndarray) -> None:
    for column in range(max(first, 0), stop):
        for atom in range(len(atoms)):
            doubled[column, atom] = 2 * atoms[atom, column]


@in_parts()
def _label_sparse(
    first_row: int, stop: int, out: tuple, rows: Csr, doubled: np.ndarray, norms: np.ndarray
) -> None:
    (labels, errors), (values, columns, starts), scores = out, rows, np.empty(len(norms))
    for row in range(max(first_row, 0), stop):
        first, last = starts[row], starts[row + 1]
        for atom in range(len(norms)):
            scores[atom] = norms[atom]
        subtract_rows(scores, doubled, columns[first:last], values[first:last], last - first)
        label, length = np.argmin(scores), 0.0
        for entry in range(first, last):
            length += np.float64(values[entry]) ** 2
        error = length + scores[label]
        labels[row], errors[row] = label, error if error > 1e-14 * length else 0.0  # else rounding


@in_parts(reads_all=True)
def _add_sparse(
    first: int,
    stop: int,
    out: tuple,
    rows: Csr,
    weights: np.ndarray,
    labels: np.ndarray,
    atoms: np.ndarray,
) -> None:
    (counts, residuals), (values, columns, starts) = out, rows
    residuals[first:stop].fill(0)
    for row, label in enumerate(labels):
        if first <= label < stop:
            counts[label] += weights[row]
            for entry in range(starts[row], starts[row + 1]):
                residuals[label, columns[entry]] += weights[row] * values[entry]
    for atom in range(max(first, 0), stop):
        for column in range(atoms.shape[1]):
            residuals[atom, column] -= counts[atom] * atoms[atom, column]
