"""Operator classes: the sets from which the atoms are taken."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.atom_updates import project_atoms, sweep_atoms
from dkcode.backends.cpu.encoders.active_set import bounded_codes
from dkcode.backends.cpu.sums import combination
from dkcode.maths.statistics import Statistics
from dkcode.matrices import unit_rows


class OperatorClass(ABC):
    """A constraint on the atoms. For one that holds atom by atom, define only `project`."""

    @abstractmethod
    def project(self, atoms: np.ndarray) -> np.ndarray:
        """Return the nearest allowed atom to each row of `atoms`, without changing them."""

    def adopt(self, rows: np.ndarray) -> np.ndarray:
        """Return allowed atoms that serve these rows well, as seeds or in place of dead atoms."""
        return self.project(rows)

    def update(self, atoms: np.ndarray, statistics: Statistics) -> np.ndarray:
        """Return allowed atoms, in any float type, whose loss on these statistics is no higher."""
        usage = np.where(statistics.usage > 0, statistics.usage, np.inf)[:, None]
        if statistics.code_gram.ndim == 1:
            return self.project(combination(1.0, atoms, 1 / usage[:, 0], statistics.residuals))
        # Atoms that share rows move in turn: moving all and then projecting can raise the loss.
        moved, shift = atoms.astype(np.float64), np.zeros(atoms.shape)
        for k in list(range(len(atoms))) * tuning.ATOM_SWEEPS:
            pull = statistics.residuals[k] - statistics.code_gram[k] @ shift
            moved[k] = self._best_atom(k, moved[k] + pull / usage[k], moved)
            shift[k] = moved[k] - atoms[k]
        return moved

    def _best_atom(self, k: int, wanted: np.ndarray, atoms: np.ndarray) -> np.ndarray:
        return self.project(wanted[None])[0]


class _LimitedAtoms(OperatorClass):
    """Bounds on each atom's length and entries, with a compiled update."""

    _lowest_entry: ClassVar[float] = -np.inf
    _lengths: ClassVar[tuple[float, float]] = (0.0, np.inf)

    def project(self, atoms: np.ndarray) -> np.ndarray:
        allowed, limits = (
            np.array(atoms, np.float64, order="C"),
            (self._lowest_entry, *self._lengths),
        )
        project_atoms(len(atoms), tuning.ENTRY_WORK * atoms.size, allowed, limits)
        return allowed.astype(np.result_type(atoms, np.float32), copy=False)

    def update(self, atoms: np.ndarray, statistics: Statistics) -> np.ndarray:
        if statistics.code_gram.ndim == 1:
            return super().update(atoms, statistics)
        parts = (atoms, statistics.code_gram, statistics.residuals)
        atoms, code_gram, residuals = (np.ascontiguousarray(part, np.float64) for part in parts)
        return sweep_atoms(atoms, code_gram, residuals, (self._lowest_entry, *self._lengths))


@dataclass(frozen=True)
class FreeAtoms(_LimitedAtoms):
    """Any atoms."""

    def project(self, atoms: np.ndarray) -> np.ndarray:
        return atoms


@dataclass(frozen=True)
class UnitAtoms(_LimitedAtoms):
    """Atoms of length one."""

    _lengths = (1.0, 1.0)


@dataclass(frozen=True)
class BoundedAtoms(_LimitedAtoms):
    """Atoms of length at most one."""

    _lengths = (0.0, 1.0)

    def adopt(self, rows: np.ndarray) -> np.ndarray:
        return UnitAtoms().project(rows)


@dataclass(frozen=True)
class NonNegativeAtoms(_LimitedAtoms):
    """Atoms of length one with no negative entry."""

    _lowest_entry = 0.0
    _lengths = (1.0, 1.0)


@dataclass(frozen=True)
class FreeNonNegativeAtoms(NonNegativeAtoms):
    """Atoms of any length with no negative entry, for codes that cannot scale them."""

    _lengths = (0.0, np.inf)


@dataclass(frozen=True)
class OrthonormalAtoms(OperatorClass):
    """Atoms of length one at right angles."""

    def project(self, atoms: np.ndarray) -> np.ndarray:
        if (k := len(atoms)) > (width := atoms.shape[1]):
            raise ValueError(f"{k} atoms cannot be orthonormal in n_features={width} columns.")
        return _polar(atoms).astype(np.result_type(atoms, np.float32))

    def update(self, atoms: np.ndarray, statistics: Statistics) -> np.ndarray:
        sums = statistics.residuals + statistics.absorbed(atoms)
        return _polar_near(sums, atoms.astype(np.float64))


@dataclass(frozen=True)
class AcuteAtoms(OperatorClass):
    """Atoms of length one with no negative inner product: Maurer and Pontil's class for NMF."""

    def project(self, atoms: np.ndarray) -> np.ndarray:
        """Move each atom as little as those before it allow."""
        moved = UnitAtoms().project(atoms.astype(np.float64))
        for k in range(1, len(moved)):
            moved[k] = _nearest_acute(moved[k], moved[:k], fallback=moved[0])
        return moved.astype(np.result_type(atoms, np.float32))

    def update(self, atoms: np.ndarray, statistics: Statistics) -> np.ndarray:
        live, moved = statistics.usage > 0, atoms.astype(np.float64)
        if live.any():  # dead atoms must not hold the others back
            moved[live] = self._update_live(moved[live], statistics.of_atoms(live))
        for k in np.flatnonzero(~live):
            if live.any():
                moved[k] = _nearest_acute(moved[k], moved[live], fallback=moved[live][0])
            live[k] = True
        return moved

    def _update_live(self, atoms: np.ndarray, statistics: Statistics) -> np.ndarray:
        # Atoms at right angles block each other if they move in turn, so first rotate them all.
        sums = statistics.residuals + statistics.absorbed(atoms)
        frame, coordinates = np.linalg.qr(atoms.T)
        turned = coordinates.T @ _polar_near(coordinates @ sums, frame.T)
        statistics = statistics.after(turned - atoms)
        if statistics.code_gram.ndim == 1:
            statistics = replace(statistics, code_gram=np.diag(statistics.code_gram))
        return super().update(turned, statistics)

    def _best_atom(self, k: int, wanted: np.ndarray, atoms: np.ndarray) -> np.ndarray:
        placed = _nearest_acute(wanted, np.delete(atoms, k, axis=0), fallback=atoms[k])
        # Rounding in the other atoms can shut this one out of where it already is.
        return placed if placed @ wanted >= atoms[k] @ wanted else atoms[k]


def _polar(matrix: np.ndarray) -> np.ndarray:
    """The nearest matrix with orthonormal rows."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def _polar_near(matrix: np.ndarray, old: np.ndarray) -> np.ndarray:
    """A trace of the old rows decides what `matrix` leaves open, and cannot raise the loss."""
    return _polar(matrix + 1e-9 * (np.abs(matrix).max() or 1) * old)


def _nearest_acute(wanted: np.ndarray, others: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Project on the cone that `others` allow and scale to length one, if that leaves anything."""
    overlaps, nearest = others @ wanted, wanted
    if (overlaps < 0).any():
        nearest = wanted + bounded_codes(-overlaps[None], others @ others.T, 0, np.inf)[0] @ others
    (unit,), _ = unit_rows(nearest[None])
    is_sound = nearest @ nearest > 1e-12 * (wanted @ wanted) and (others @ unit > -1e-9).all()
    return unit if is_sound else fallback
