import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition
from helpers import blobs, room_for_arrays
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from dkcode import PCA

SOLVERS = ["full", "krylov"]


def decaying(n_rows, width, seed=0):
    rng = np.random.default_rng(seed)
    rank = min(n_rows, width)
    return rng.normal(size=(n_rows, rank)) / np.arange(1, rank + 1) @ rng.normal(size=(rank, width))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(("shape", "k"), [((400, 60), 5), ((30, 200), 7), ((400, 60), 0.97)])
def test_equals_scikit_learns_exact_solver(solver, whiten, shape, k):
    rows = decaying(*shape) + 3
    ours = PCA(k, whiten=whiten, solver=solver, tol=1e-10, random_state=0).fit(rows)
    theirs = sklearn.decomposition.PCA(k, whiten=whiten, svd_solver="full").fit(rows)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-7, err_msg=name)
    codes = theirs.transform(rows)
    errors = np.square(rows - theirs.inverse_transform(codes)).sum(axis=1)
    assert_allclose(ours.transform(rows), codes, atol=1e-6)
    assert_allclose(ours.inverse_transform(codes), theirs.inverse_transform(codes), atol=1e-6)
    assert_allclose(ours.reconstruction_error(rows), errors, rtol=1e-6)
    assert ours.loss_ == pytest.approx(errors.mean())
    assert ours.converged_
    assert ours.n_passes_ == (1 if solver == "full" else ours.n_iter_)
    theirs.set_params(whiten=False)  # which changes its likelihood, though not its model
    assert_allclose(ours.score_samples(rows), theirs.score_samples(rows), rtol=1e-6)
    assert ours.score(rows) == pytest.approx(theirs.score(rows))


@given(st.integers(0, 999), st.integers(2, 40), st.integers(1, 40), st.sampled_from(SOLVERS))
def test_all_components_of_any_shape_rebuild_the_rows(seed, n_rows, width, solver):
    rows = decaying(n_rows, width, seed)
    model = PCA(solver=solver, random_state=0).fit(rows)
    atoms = model.components_
    assert_allclose(atoms @ atoms.T, np.eye(min(n_rows, width)), atol=1e-9)
    assert_allclose(model.inverse_transform(model.transform(rows)), rows, atol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_uncentred_is_the_truncated_svd(solver):
    rows = decaying(200, 50) + 1
    model = PCA(4, center=False, solver=solver, random_state=0).fit(da.from_array(rows, 30))
    _, values, vectors = np.linalg.svd(rows)
    assert_allclose(model.singular_values_, values[:4])
    assert_allclose(np.abs(model.components_ @ vectors[:4].T), np.eye(4), atol=1e-4)
    assert_allclose(model.transform(rows), rows @ model.components_.T)
    assert model.loss_ == pytest.approx(np.square(values[4:]).sum() / 200)


@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_are_repeats(solver):
    rows, weights = blobs(100), np.random.default_rng(0).integers(4, size=100)
    ours = PCA(3, solver=solver, random_state=0).fit(rows, sample_weight=weights)
    theirs = sklearn.decomposition.PCA(3).fit(np.repeat(rows, weights, axis=0))
    assert_allclose(ours.components_, theirs.components_)
    assert_allclose(ours.explained_variance_, theirs.explained_variance_)
    assert ours.noise_variance_ == pytest.approx(theirs.noise_variance_)


def test_equal_weights_that_sum_to_one_change_nothing():
    rows = blobs(100)
    weighted = PCA(3).fit(rows, sample_weight=np.full(100, 0.01))
    assert_allclose(weighted.explained_variance_, PCA(3).fit(rows).explained_variance_)


@pytest.mark.parametrize(("solver", "used"), [("auto", "gram"), ("krylov", "krylov")])
def test_wide_data_needs_no_square_matrix(solver, used):
    rows = decaying(200, 20_000).astype(np.float32)
    PCA(2, solver=solver).fit(rows[:, :3000])  # compiling is not part of the measure
    tracemalloc.start()
    model = PCA(5, solver=solver, random_state=0).fit(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    exact = np.linalg.svd(rows - rows.mean(axis=0, dtype=float), compute_uv=False)
    assert model.solver_ == used
    assert peak < 20_000**2 * 8 / 20
    assert_allclose(model.singular_values_, exact[:5], rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_krylov_converges_at_any_scale(scale):
    rows = np.random.default_rng(0).normal(size=(400, 120))
    model = PCA(2, solver="krylov", random_state=0).fit(scale * rows)
    expected = np.linalg.eigvalsh(np.cov(rows.T))[:-3:-1]
    assert_allclose(model.explained_variance_ / scale**2, expected, rtol=1e-5)


def test_a_small_budget_turns_auto_to_krylov():
    rows = decaying(300, 1000)
    with room_for_arrays("20MB"):
        model = PCA(0.9, random_state=0).fit(rows)
        with pytest.raises(MemoryError, match="explain only"):
            PCA(0.9999, random_state=0).fit(rows)
    assert model.solver_ == "krylov"
    assert_allclose(model.explained_variance_, PCA(0.9).fit(rows).explained_variance_, rtol=1e-6)


def test_an_unconverged_fit_warns_and_reports_its_true_loss():
    rows = np.random.default_rng(0).normal(size=(300, 200))
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = PCA(5, solver="krylov", max_iter=2, random_state=0).fit(rows)
    assert not model.converged_
    assert model.loss_ == pytest.approx(model.reconstruction_error(rows).mean())


def test_signs_are_fixed_when_entries_tie():
    column = np.random.default_rng(0).normal(size=(500, 1))
    rows = np.hstack([column, -column]) + np.array([0.1, 0.7])
    for size in (3, 50, 500):
        assert_allclose(
            PCA(1).fit(da.from_array(rows, size)).components_, [[0.5**0.5, -(0.5**0.5)]]
        )


@pytest.mark.parametrize(
    ("decay", "scale", "n_passes"), [(0.99, 1, 1), (0.3, 1, 2), (0.99, 1e-24, 2), (0.99, 1e17, 1)]
)
def test_float32_products_are_kept_only_if_they_are_within_tol(decay, scale, n_passes):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(256, 256))).Q
    rows = (scale * (rng.normal(size=(9000, 256)) * decay ** np.arange(256) @ turn + 3)).astype(
        "f4"
    )
    weights = rng.integers(3, size=9000)
    model, plain = (PCA(8, solver=s).fit(rows, sample_weight=weights) for s in ("auto", "full"))
    expected = np.linalg.eigvalsh(np.cov(rows.T, fweights=weights, dtype=float))[:-9:-1]
    assert_allclose(model.explained_variance_, expected, rtol=1e-6)
    assert_allclose(model.components_, plain.components_, atol=1e-4)
    assert model.loss_ == pytest.approx(plain.loss_, rel=1e-6)
    assert (model.n_passes_, plain.n_passes_) == (n_passes, 1)


def test_float32_products_serve_only_the_components_that_were_checked():
    rows = np.random.default_rng(0).normal(size=(9000, 256)).astype("f4")
    model = PCA(5).fit(rows).partial_fit(rows[:100])
    expected = np.linalg.eigvalsh(np.cov(np.vstack([rows, rows[:100]]).T, dtype=float))[:-6:-1]
    assert model.in_float32_
    assert_allclose(model.explained_variance_, expected, rtol=1e-6)
    with pytest.raises(ValueError, match="serves only its 5 components"):
        model.set_params(n_components=6).partial_fit(rows[:100])


RANKS = np.arange(1.0, 704)
SPECTRA = {
    "decaying": 1 / RANKS,
    "flat": 2 - RANKS / 703,
    "steep": 0.6**RANKS,
    "threes tie": 1 / np.ceil(RANKS / 3),
    "nine tie": np.where((RANKS > 3) & (RANKS < 13), 1 / 4, 1 / RANKS),
    "nine nearly tie": np.where((RANKS > 3) & (RANKS < 13), 1 / 4 - 1e-10 * RANKS, 1 / RANKS),
    "all tie": 0 * RANKS + 1,
    "rank under K": (RANKS < 8) / RANKS,
    "rank over K": (RANKS < 27) / RANKS,
    "no variance": 0 * RANKS,
}


@pytest.fixture(scope="module")
def turn():
    return np.linalg.qr(np.random.default_rng(0).normal(size=(703, 703))).Q


@pytest.mark.parametrize(
    ("name", "k"), [*((name, 20) for name in SPECTRA), ("flat", None), ("rank over K", 200)]
)
def test_components_of_a_large_matrix_are_exact(name, k, turn):
    values = SPECTRA[name]
    rows = np.sqrt(values)[:, None] * turn
    model = PCA(k, center=False).fit(rows)
    atoms, found = model.components_, model.singular_values_**2
    assert_allclose(found, values[:k], rtol=0, atol=1e-13)
    assert_allclose(atoms @ rows.T @ rows, found[:, None] * atoms, rtol=0, atol=1e-12)
    assert_allclose(atoms @ atoms.T, np.eye(len(atoms)), rtol=0, atol=1e-11)


def test_a_fraction_of_a_large_matrix_with_constant_columns():
    rows = np.random.default_rng(0).normal(size=(300, 703)) / RANKS**0.5 * (RANKS % 5 != 1)
    ours = PCA(0.8, solver="full").fit(rows)
    theirs = sklearn.decomposition.PCA(0.8, svd_solver="full").fit(rows)
    assert_allclose(ours.explained_variance_, theirs.explained_variance_)
    assert_allclose(ours.components_, theirs.components_, atol=1e-9)


@pytest.mark.parametrize(("width", "k"), [(1100, 5), (520, None), (12_000, 20)])
def test_any_number_of_threads_gives_the_same_bits(width, k):
    rng = np.random.default_rng(0)
    dense = (rng.random((300, width)) < 0.02) / np.arange(1, width + 1)
    rows, dense = scipy.sparse.csr_array(dense), dense - dense.mean(axis=0)
    models = []
    for n_threads in (1, 2, 5):
        with dask.config.set(num_workers=n_threads), threadpool_limits(n_threads):
            models.append(PCA(k, random_state=0).fit(rows))
    values = np.linalg.eigvalsh(dense @ dense.T)
    assert_allclose(models[0].singular_values_[:5] ** 2, values[:-6:-1])
    for model in models[1:]:
        assert_array_equal(model.components_, models[0].components_)
        assert model.loss_ == models[0].loss_
