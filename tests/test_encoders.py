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
from dkcode.codebooks import OMP, Lasso, Linear, LpBall, NonNegative, ProximalCodebook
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


def lengths(rows, p):
    largest = np.abs(rows).max(axis=1) + 1e-300
    return largest * np.linalg.norm(rows / largest[:, None], p, axis=1)


def assert_gaps_closed(atoms, rows, codes, p, radius):
    assert lengths(codes, p).max() <= radius * (1 + 1e-9)
    slopes = (rows - codes @ atoms) @ atoms.T
    dual = np.inf if p == 1 else 1 if p == np.inf else p / (p - 1)
    gaps = radius * lengths(slopes, dual) - np.sum(slopes * codes, axis=1)
    assert (gaps <= 1e-7 * (np.square(rows).sum(axis=1) + radius**2)).all()


class HalfBall(ProximalCodebook):
    def project(self, codes):
        codes = np.maximum(codes, 0)
        return codes / np.maximum(np.linalg.norm(codes, axis=1, keepdims=True), 1)

    def support(self, slopes):
        return np.linalg.norm(np.maximum(slopes, 0), axis=1)


class Box(ProximalCodebook):
    def __init__(self, lower, upper):
        self.lower, self.upper = lower, upper

    def project(self, codes):
        return np.clip(codes, self.lower, self.upper)

    def support(self, slopes):
        return np.maximum(self.lower * slopes, self.upper * slopes).sum(axis=1)


class ShiftedSimplex(Simplex):
    def project(self, codes):
        return 3 * super().project((codes + 0.1) / 3) - 0.1

    def support(self, slopes):
        return 3 * slopes.max(axis=1) - 0.1 * slopes.sum(axis=1)


class UnderSimplex(Simplex):
    def project(self, codes):
        clipped = np.maximum(codes, 0)
        return np.where(clipped.sum(axis=1, keepdims=True) > 1, super().project(codes), clipped)

    def support(self, slopes):
        return slopes.max(axis=1, initial=0)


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
    assert_gaps_closed(atoms, rows, codes, p, radius)


@settings(max_examples=60)
@given(problems(), st.floats(-11, 11), st.sampled_from([0.05, 1, 5]))
def test_a_ball_of_any_exponent_closes_the_gap(problem, power, radius):
    p = 1 + 10**power
    assert_gaps_closed(*problem, encode(LpBall(p, radius), *problem), p, radius)


@pytest.mark.parametrize("p", [1.01, 1.5, 3, 100])
@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_ball_codes_hold_at_any_scale(p, scale):
    rng = np.random.default_rng(0)
    atoms, rows = rng.normal(size=(20, 9)) / 3, rng.normal(size=(15, 9))
    codes = encode(LpBall(p), scale * atoms, scale * rows)
    assert_gaps_closed(atoms, rows, codes, p, 1)
    assert_gaps_closed(atoms, rows, encode(LpBall(p, scale), atoms, scale * rows) / scale, p, 1)


@pytest.mark.parametrize("codebook", [LpBall(1.5), HalfBall()], ids=repr)
def test_codes_that_do_not_settle_are_allowed_and_give_a_warning(codebook, tune):
    tune(SPLITTING_MOST_STEPS=3)
    rng = np.random.default_rng(0)
    with pytest.warns(RuntimeWarning, match="had not settled after 3 steps"):
        codes = encode(codebook, rng.normal(size=(20, 9)), 5 * rng.normal(size=(15, 9)))
    assert 0 < np.linalg.norm(codes, axis=1).max() <= 1 + 1e-12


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
    "codebook", [HalfBall(), Box(-1, 2), Box(0.1, 1), ShiftedSimplex(), UnderSimplex()], ids=repr
)
@settings(max_examples=20)
@given(problem=problems())
def test_a_users_codes_close_the_duality_gap(codebook, problem):
    atoms, rows = problem
    codes = encode(codebook, *problem)
    assert_allclose(codebook.project(codes), codes, atol=1e-12)
    slopes = (rows - codes @ atoms) @ atoms.T
    gaps = codebook.support(slopes) - np.sum(slopes * codes, axis=1)
    assert (gaps <= 1e-7 * (np.square(rows).sum(axis=1) + 1)).all()


@pytest.mark.parametrize(
    ("codebook", "most_calls"),
    [(Simplex(), 1), (ShiftedSimplex(), 1), (UnderSimplex(), 1), (Box(0, 1), 1), (HalfBall(), 60)],
    ids=repr,
)
def test_one_huge_eigenvalue_costs_few_projections(codebook, most_calls):
    class Counting(ProximalCodebook):
        def project(self, codes):
            sizes.append(len(codes))
            return codebook.project(codes)

    rng, sizes = np.random.default_rng(0), []
    atoms = 5 + rng.random((8, 30))
    rows = rng.dirichlet(np.ones(8), 200) @ atoms + rng.normal(size=(200, 30))
    encoder = Counting().encoder(atoms @ atoms.T)
    sizes.clear()
    encoder(rows @ atoms.T)
    assert sum(sizes) <= most_calls * len(rows)


@pytest.mark.filterwarnings("error")
def test_one_huge_atom_does_not_spoil_codes_on_a_simplex():
    rng = np.random.default_rng(0)
    atoms, rows = rng.random((16, 40)), rng.random((300, 40))
    without = np.pad(encode(Simplex(), atoms[1:], rows), [(0, 0), (1, 0)])
    atoms[0] *= 1e5
    assert_as_good(atoms, rows, encode(Simplex(), atoms, rows), without, 1e-7)


@pytest.mark.filterwarnings("error")
def test_a_projection_in_float32_settles():
    class Rounded(HalfBall):
        def project(self, codes):
            return super().project(codes.astype(np.float32))

    rng = np.random.default_rng(0)
    problem = rng.random((8, 12)), 3 * rng.random((30, 12))
    assert_allclose(encode(Rounded(), *problem), encode(HalfBall(), *problem), atol=1e-4)


@pytest.mark.parametrize("p", [1 + 1e-9, 1 + 1e-5, 1e9])
def test_extreme_exponents_close_the_gap(p):
    rng = np.random.default_rng(0)
    atoms, rows = rng.normal(size=(24, 12)) / 3, rng.normal(size=(50, 12))
    assert_gaps_closed(atoms, rows, encode(LpBall(p), atoms, rows), p, 1)


def test_a_set_that_only_looks_like_a_box_gets_its_own_codes():
    class Chipped(ProximalCodebook):
        """The square of side two about zero, less a tiny corner."""

        def project(self, codes):
            clipped, along = np.clip(codes, -1, 1), np.clip(codes.mean(axis=1), -1e-6, 1e-6)
            on_chip = along[:, None] + (1 - 1e-6) * np.array([1, -1])
            return np.where(clipped[:, :1] - clipped[:, 1:] > 2 - 2e-6, on_chip, clipped)

    codes = encode(Chipped(), np.eye(2), np.array([[3, -3.0], [3, 0.5]]))
    assert_allclose(codes, [[1 - 1e-6, 1e-6 - 1], [1, 0.5]], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "codebook",
    [Linear(), NonNegative(), Lasso(0.1), OMP(3), Simplex(), HalfBall()]
    + [LpBall(p, 2) for p in (1, 1.5, 2, 3, np.inf)],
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
