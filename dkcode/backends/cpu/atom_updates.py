"""Project and update atoms under limits on their entries and lengths. All is in float64."""

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.compiled import compiled, helper
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.products import LANES
from dkcode.backends.cpu.simd import GROUP_ROWS, multiply_panel
from dkcode.backends.cpu.sums import times
from dkcode.threads import even_slices

#: The lowest entry, the shortest length and the longest length of an atom.
Limits = tuple[float, float, float]


@helper
def _project(atom: np.ndarray, limits: Limits) -> None:
    lowest_entry, shortest, longest = limits
    square, highest, top = 0.0, 0, -np.inf
    for column in range(len(atom)):
        square += max(atom[column], lowest_entry) ** 2
    if square == 0 and shortest > 0:  # nothing is left to scale, so take the nearest axis
        for column in range(len(atom)):
            if atom[column] > top:
                highest, top = column, atom[column]
        atom[highest], square = 1.0, 1.0
    length = np.sqrt(square)
    factor = min(max(length, shortest), longest) / length if length else 0.0
    for column in range(len(atom)):
        atom[column] = max(atom[column], lowest_entry) * factor


@in_parts()
def project_atoms(start: int, stop: int, atoms: np.ndarray, limits: Limits) -> None:
    for k in range(start, stop):
        _project(atoms[k], limits)


def sweep_atoms(
    atoms: np.ndarray, code_gram: np.ndarray, residuals: np.ndarray, limits: Limits
) -> np.ndarray:
    """Block coordinate descent: give each atom in turn its best place, with the others held.

    Many atoms move in stretches, and all threads find the pull of the others on each.
    """
    n_sweeps = tuning.atom_sweeps(len(atoms) * atoms.size, limits[0] == 0)
    if len(stretches := even_slices(len(atoms), tuning.atom_stretches(*atoms.shape))) == 1:
        return _sweep(atoms, code_gram, residuals, limits, n_sweeps, tuning.SETTLED_SWEEP)
    moved, shift = atoms.copy(), np.zeros(atoms.shape)
    for sweep in range(n_sweeps):
        for own in stretches:
            known = len(atoms) if sweep else own.start
            pull = residuals[own] - times(code_gram[own, :known], shift[:known])
            moved[own] = _sweep(moved[own], code_gram[own, own].copy(), pull, limits, 1, 0.0)
            np.subtract(moved[own], atoms[own], out=shift[own])
    return moved


@compiled
def _sweep(
    atoms: np.ndarray,
    code_gram: np.ndarray,
    residuals: np.ndarray,
    limits: Limits,
    n_sweeps: int,
    least_move: float,
) -> np.ndarray:
    (n_atoms, width), n_panels = atoms.shape, -(-atoms.shape[1] // LANES)
    moved, shift = atoms.copy(), np.zeros((n_panels, n_atoms, LANES))
    # One fast product gives a group's pulls, which then follow the moves within the group.
    gram, absorbed = np.zeros((GROUP_ROWS, n_atoms)), np.empty((GROUP_ROWS, n_panels * LANES))
    moves, pull = np.empty((GROUP_ROWS, width)), np.empty(width)
    zeros = np.zeros(n_panels * LANES)
    first_move = 0.0
    for _ in range(n_sweeps):
        move = 0.0
        for first in range(0, n_atoms, GROUP_ROWS):
            size = min(GROUP_ROWS, n_atoms - first)
            for i in range(size):
                for k in range(n_atoms):
                    gram[i, k] = code_gram[max(first + i, 0), k]
            for column in range(0, width, LANES):
                multiply_panel(gram, 0, shift, zeros, column, absorbed)
            for i in range(size):
                k = max(first + i, 0)
                for column in range(width):
                    pull[column] = residuals[k, column] - absorbed[i, column]
                for j in range(i):
                    overlap = gram[i, first + j]
                    for column in range(width):
                        pull[column] -= overlap * moves[j, column]
                step = 1 / code_gram[k, k] if code_gram[k, k] > 0 else 0.0
                for column in range(width):
                    pull[column] = moved[k, column] + step * pull[column]
                _project(pull, limits)
                for column in range(width):
                    moves[i, column], moved[k, column] = (
                        pull[column] - moved[k, column],
                        pull[column],
                    )
                    move += moves[i, column] ** 2
                for panel in range(n_panels):
                    for lane in range(min(LANES, width - panel * LANES)):
                        at = np.uintp(panel * LANES + lane)
                        shift[panel, k, lane] = moved[k, at] - atoms[k, at]
        if move <= least_move * (first_move := first_move or move):
            break
    return moved
