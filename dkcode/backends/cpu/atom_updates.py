"""Project and update atoms under limits on their entries and lengths. All is in float64."""

import numpy as np

from dkcode.backends.cpu.compiled import compiled, helper
from dkcode.backends.cpu.products import subtract_rows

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


@compiled
def project_atoms(atoms: np.ndarray, limits: Limits) -> np.ndarray:
    allowed = atoms.copy()
    for k in range(len(allowed)):
        _project(allowed[k], limits)
    return allowed


@compiled
def sweep_atoms(
    atoms: np.ndarray, code_gram: np.ndarray, residuals: np.ndarray, limits: Limits, n_sweeps: int
) -> np.ndarray:
    """Block coordinate descent: give each atom in turn its best place, with the others held."""
    n_atoms, width = atoms.shape
    moved, shift = atoms.copy(), np.zeros((n_atoms, width))
    pull, every = np.empty(width), np.arange(n_atoms)
    for sweep in range(n_sweeps):
        for k in range(n_atoms):
            if code_gram[k, k] > 0:
                for column in range(width):
                    pull[column] = residuals[k, column]
                subtract_rows(pull, shift, every, code_gram[k], n_atoms if sweep else k)
                for column in range(width):
                    moved[k, column] += pull[column] / code_gram[k, k]
            _project(moved[k], limits)
            for column in range(width):
                shift[k, column] = moved[k, column] - atoms[k, column]
    return moved
