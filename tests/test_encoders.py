"""Every encoder against SciPy, brute force or a duality gap."""

import numpy as np
import pytest
from helpers import Simplex
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear, minimize, nnls
from sklearn.linear_model import Lasso as ReferenceLasso

from dkcode.backends.binding import CPU
from dkcode.codebooks import OMP, Lasso, Linear, LpBall, NonNegative
from dkcode.maths.tiles import Tiler


@st.composite
def problems(draw):
    """Atoms and rows, with K above or below d, and with the atoms that trouble solvers."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_atoms, width = draw(st.integers(1, 14)), draw(st.integers(1, 10))
    atoms = rng.normal(size=(n_atoms, width)) + draw(st.sampled_from([0, 3]))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    factor = draw(st.sampled_from([None, 1, -1, 0, 0.5]))
    if factor is not None:
        atoms[-1] = factor * atoms[0]
    rows = rng.normal(size=(6, width)) * draw(st.sampled_from([0.1, 1, 10]))
    rows[0], rows[1] = 0, atoms[0]
    return atoms, rows


def encode(codebook, atoms, rows):
    return np.vstack([tile.codes for tile in Tiler(CPU, codebook, atoms, sparse=False)(rows)])


def errors(atoms, rows, codes):
    return np.square(rows - codes @ atoms).sum(axis=1)


def assert_as_good(atoms, rows, codes, reference, tolerance=1e-9):
    slack = tolerance * np.square(rows).sum(axis=1)
    assert (errors(atoms, rows, codes) <= errors(atoms, rows, np.array(reference)) + slack).all()


@given(problems())
def test_linear_codes_are_least_squares_at_any_length_of_the_atoms(problem):
    atoms, rows = problem
    assert_as_good(atoms, rows, encode(Linear(), *problem), rows @ np.linalg.pinv(atoms, 1e-9))
    sizes = np.geomspace(1e-6, 1e6, len(atoms))
    codes = encode(Linear(), sizes[:, None] * atoms, rows) * sizes
    assert_allclose(codes, encode(Linear(), *problem), 1e-4, 1e-5)


@given(problems())
def test_non_negative_codes_equal_nnls(problem):
    atoms, rows = problem
    codes = encode(NonNegative(), *problem)
    assert codes.min() >= 0
    reference = [lsq_linear(atoms.T, row, (0, 1e6), "bvls").x for row in rows]
    assert_as_good(atoms, rows, codes, reference)


@given(problems(), st.sampled_from([0.05, 1, 30]))
def test_box_codes_equal_bounded_least_squares(problem, radius):
    atoms, rows = problem
    codes = encode(LpBall(np.inf, radius), *problem)
    assert np.abs(codes).max() <= radius
    reference = [lsq_linear(atoms.T, row, (-radius, radius), "bvls").x for row in rows]
    assert_as_good(atoms, rows, codes, reference)


@pytest.mark.parametrize("p", [1, 1.05, 1.5, 2, 3, 40, np.inf])
@settings(max_examples=25)
@given(problem=problems(), radius=st.sampled_from([0.05, 1, 5]))
def test_ball_codes_close_the_duality_gap(p, problem, radius):
    atoms, rows = problem
    codes = encode(LpBall(p, radius), *problem)
    assert np.linalg.norm(codes, p, axis=1).max() <= radius * (1 + 1e-9)
    slopes = (rows - codes @ atoms) @ atoms.T
    dual = np.inf if p == 1 else 1 if p == np.inf else p / (p - 1)
    gaps = radius * np.linalg.norm(slopes, dual, axis=1) - np.sum(slopes * codes, axis=1)
    assert (gaps <= 1e-7 * (np.square(rows).sum(axis=1) + radius**2)).all()


@given(problems(), st.sampled_from([0, 0.01, 0.3, 50]))
def test_lasso_codes_meet_the_optimality_conditions(problem, alpha):
    atoms, rows = problem
    codes = encode(Lasso(alpha), *problem)
    slopes = (rows - codes @ atoms) @ atoms.T
    assert np.abs(slopes).max() <= alpha + 1e-7
    assert_allclose(slopes[codes != 0], alpha * np.sign(codes[codes != 0]), atol=1e-7)


def test_alpha_has_scikit_learns_scaling():
    rng = np.random.default_rng(0)
    atoms, rows = rng.normal(size=(30, 12)), rng.normal(size=(5, 12))
    reference = ReferenceLasso(0.7 / 12, fit_intercept=False, tol=1e-12, max_iter=10**5)
    assert_allclose(
        encode(Lasso(0.7), atoms, rows), reference.fit(atoms.T, rows.T).coef_, atol=1e-7
    )


@given(problems(), st.integers(1, 5))
def test_pursuit_equals_brute_force_forward_selection(problem, n_chosen):
    atoms, rows = problem
    codes = encode(OMP(n_chosen), *problem)
    assert np.count_nonzero(codes, axis=1).max() <= n_chosen

    def error(row, chosen):
        return np.square(row - row @ np.linalg.pinv(atoms[chosen], 1e-9) @ atoms[chosen]).sum()

    for row, found in zip(rows, errors(atoms, rows, codes), strict=True):
        chosen = []
        for _ in range(n_chosen):
            chosen.append(min(range(len(atoms)), key=lambda k: error(row, [*chosen, k])))
        assert found == pytest.approx(error(row, chosen), abs=1e-9 * (row @ row))


@settings(max_examples=15)
@given(problems())
def test_a_users_projection_gives_what_slsqp_gives(problem):
    atoms, rows = problem
    codes = encode(Simplex(), *problem)
    assert codes.min() >= 0
    assert_allclose(codes.sum(axis=1), 1)
    for row, found in zip(rows, errors(atoms, rows, codes), strict=True):
        reference = minimize(
            lambda y, row=row: np.square(row - y @ atoms).sum(),
            np.full(len(atoms), 1 / len(atoms)),
            bounds=[(0, 1)] * len(atoms),
            constraints={"type": "eq", "fun": lambda y: y.sum() - 1},
        ).x
        assert found <= np.square(row - reference / reference.sum() @ atoms).sum() + 1e-8


@pytest.mark.parametrize(
    "codebook",
    [Linear(), NonNegative(), Lasso(0.1), OMP(3), Simplex()]
    + [LpBall(p, 2) for p in (1, 1.5, 2, np.inf)],
    ids=repr,
)
def test_a_code_does_not_depend_on_its_neighbours(codebook):
    rng = np.random.default_rng(0)
    atoms, rows = rng.normal(size=(11, 7)) / 3, rng.normal(size=(70, 7))
    atoms[3] = atoms[8]
    rows[::3] *= 100
    alone = np.vstack([encode(codebook, atoms, row[None]) for row in rows])
    assert_allclose(encode(codebook, atoms, rows), alone, atol=1e-9)


def test_nearly_parallel_atoms_get_exact_non_negative_codes():
    rng = np.random.default_rng(0)
    atoms = 1 + 1e-4 * rng.random((6, 20))
    rows = rng.random((40, 6)) @ atoms + 1e-5 * rng.normal(size=(40, 20))
    reference = [nnls(atoms.T, row)[0] for row in rows]
    assert_allclose(encode(NonNegative(), atoms, rows), reference, atol=1e-3)


def test_a_zero_row_has_a_zero_code():
    for codebook in (Linear(), NonNegative(), Lasso(0.1), OMP(2), LpBall(1.5)):
        assert_array_equal(encode(codebook, np.eye(3), np.zeros((2, 3))), 0)
