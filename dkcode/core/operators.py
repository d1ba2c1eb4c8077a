"""Operator classes: the sets from which the atoms are taken."""

from abc import ABC, abstractmethod

import numpy as np

from dkcode.core.statistics import Statistics


class OperatorClass(ABC):
    """A constraint on each atom."""

    @abstractmethod
    def project(self, atoms: np.ndarray) -> np.ndarray:
        """Return the nearest allowed atoms."""

    def update(self, atoms: np.ndarray, statistics: Statistics) -> np.ndarray:
        """Return atoms whose loss on these statistics is no higher."""
        usage = np.where(statistics.usage > 0, statistics.usage, np.inf)[:, None]
        if statistics.code_gram.ndim == 1:
            return self.project(atoms + statistics.residuals / usage).astype(atoms.dtype)
        # Atoms that share rows move in turn: moving all and then projecting can raise the loss.
        shift = np.zeros(atoms.shape)
        for k, overlap in enumerate(statistics.code_gram):
            free = atoms[k] + (statistics.residuals[k] - overlap @ shift) / usage[k]
            shift[k] = self.project(free[None])[0] - atoms[k]
        return (atoms + shift).astype(atoms.dtype)


class FreeAtoms(OperatorClass):
    """Any atoms."""

    def project(self, atoms: np.ndarray) -> np.ndarray:
        return atoms


class UnitAtoms(OperatorClass):
    """Atoms of length one."""

    def project(self, atoms: np.ndarray) -> np.ndarray:
        units, has_direction = unit_rows(atoms)
        units[~has_direction, 0] = 1  # all directions are equally near zero
        return units


def unit_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rows scaled to length one, and which were not zero. Zero rows stay zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    has_direction = lengths > 0
    units = np.empty_like(rows)
    np.divide(rows, np.where(has_direction, lengths, 1)[:, None], out=units, casting="same_kind")
    return units, has_direction
