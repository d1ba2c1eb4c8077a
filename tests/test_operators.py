import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dkcode import operators
from dkcode.maths.statistics import Statistics, WorstRows


class Box(operators.OperatorClass):
    def project(self, atoms):
        return np.clip(atoms, -0.5, 0.5)


def lengths(atoms):
    return np.linalg.norm(atoms, axis=1)


CLASSES = {
    operators.FreeAtoms: lambda atoms: np.isfinite(atoms).all(),
    operators.UnitAtoms: lambda atoms: np.allclose(lengths(atoms), 1),
    operators.BoundedAtoms: lambda atoms: lengths(atoms).max() <= 1 + 1e-12,
    operators.NonNegativeAtoms: lambda atoms: np.allclose(lengths(atoms), 1) and atoms.min() >= 0,
    operators.FreeNonNegativeAtoms: lambda atoms: atoms.min() >= 0,
    operators.OrthonormalAtoms: lambda atoms: np.allclose(atoms @ atoms.T, np.eye(len(atoms))),
    operators.AcuteAtoms: lambda t: np.allclose(lengths(t), 1) and (t @ t.T).min() > -1e-8,
    Box: lambda atoms: np.abs(atoms).max() <= 0.5,
}


def statistics(rows, codes, atoms):
    nothing = WorstRows(rows[:0], np.empty(0), np.empty(0), 0)
    return Statistics(codes.T @ codes, codes.T @ (rows - codes @ atoms), 0.0, len(rows), nothing)


@pytest.mark.parametrize("kind", CLASSES)
@settings(max_examples=30)
@given(seed=st.integers(0, 2**32), n_atoms=st.integers(1, 6), has_dead=st.booleans())
def test_an_update_stays_in_the_class_and_never_raises_the_loss(kind, seed, n_atoms, has_dead):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(30, 6))
    codes = rng.normal(size=(30, 1)) + 0.3 * rng.normal(size=(30, n_atoms))  # correlated
    codes[:, 0] *= not has_dead
    atoms = kind().project(rng.normal(size=(n_atoms, 6)))
    moved = kind().update(atoms, statistics(rows, codes, atoms))
    assert CLASSES[kind](atoms)
    assert CLASSES[kind](moved)
    assert np.square(rows - codes @ moved).sum() <= np.square(rows - codes @ atoms).sum() + 1e-9


def test_acute_atoms_at_right_angles_turn_together():
    rows, atoms = np.array([[1, -0.6], [-0.1, 1]]), np.eye(2)
    for _ in range(20):
        atoms = operators.AcuteAtoms().update(atoms, statistics(rows, np.eye(2), atoms))
    # The wanted atoms are obtuse, so the best allowed pair is some rotation of the axes.
    angles = np.linspace(-np.pi, np.pi, 200_001)
    best = (2 * np.cos(angles) - 0.5 * np.sin(angles)).max()
    assert np.sum(atoms * rows) == pytest.approx(best)
    assert -np.square(np.sum(atoms * rows, axis=1)).sum() < -2.13
