"""PCA without a scatter matrix, by the rows' Gram matrix and by Lanczos, against NumPy's SVD."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import assert_same_model, counted, in_mid_fit, room_for_arrays, store
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg.lapack import dgejsv
from scipy.sparse import csr_array, random_array
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from zarr import open_array
from zarr.storage import LocalStore

from dkcode import PCA, select_k
from dkcode.cli.main import main


def decaying(n_rows, width, seed=0, rank=None, ratio=0.9):
    rng, rank = np.random.default_rng(seed), rank or min(n_rows, width)
    return (
        rng.normal(size=(n_rows, rank)) * ratio ** np.arange(rank) @ rng.normal(size=(rank, width))
    )


WIDE = decaying(40, 2101) + 280


@pytest.fixture
def small_bands(tune):
    """Five bands of two blocks."""
    tune(BLOCK_BYTES=4 * WIDE[0].nbytes, band_rows=lambda row_bytes: 8)


@pytest.fixture
def lanczos(tune):
    """Small arrays in memory are treated as large ones are."""
    tune(PCA_NARROW_WIDTH=0, lanczos_cost=lambda *sizes: 0)


def assert_is_the_svd(model, rows, weights=None, tol=1e-9):
    rows = np.repeat(rows, 1 if weights is None else weights, axis=0).astype(float)
    mean = rows.mean(axis=0) * model.center
    squares = np.square(np.linalg.svd(centred := rows - mean, compute_uv=False))
    atoms, k = model.components_.astype(float), model.n_components_
    rounding = tol * squares[0] + 1e-20
    assert_allclose(model.singular_values_**2, squares[:k], rtol=0, atol=rounding)
    assert_allclose(atoms @ atoms.T, np.eye(k), rtol=0, atol=tol)
    images = atoms @ centred.T @ centred
    assert_allclose(images, squares[:k, None] * atoms, rtol=0, atol=rounding)
    assert_allclose(model.mean_, mean, rtol=tol, atol=tol)
    assert model.loss_ == pytest.approx(squares[k:].sum() / len(rows), abs=rounding)
    assert_allclose(model.explained_variance_ * max(len(rows) - 1, 1), squares[:k], atol=rounding)


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 50), st.integers(1, 700)),
    rank=st.none() | st.integers(1, 5),
    wanted=st.sampled_from([1, None, 0.9]),
    kind=st.sampled_from([np.asarray, csr_array, lambda rows: da.from_array(rows, (7, 300))]),
    dtype=st.sampled_from(["f4", "f8", "i8"]),
    center=st.booleans(),
    is_weighted=st.booleans(),
    seed=st.integers(0, 999),
)
def test_the_gram_matrix_gives_the_svd(
    tune, shape, rank, wanted, kind, dtype, center, is_weighted, seed
):
    tune(BLOCK_BYTES=30_000, band_rows=lambda row_bytes: 12)
    rng = np.random.default_rng(seed)
    rows = (9 * decaying(*shape, seed, rank) + 30).astype(dtype)
    rows[:, ::2] *= rng.random(rows[:, ::2].shape) < 0.3 * (rank is None)
    weights = np.append(rng.integers(3, size=len(rows) - 1), 2) if is_weighted else None
    model = PCA(wanted, center=center, solver="gram").fit(kind(rows), sample_weight=weights)
    assert_is_the_svd(model, rows, weights, 1e-6 if dtype == "f4" else 1e-9)
    if wanted == 0.9 and model.singular_values_[0]:
        ratios = model.explained_variance_ratio_
        assert ratios[:-1].sum() <= 0.9 < ratios.sum()


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(160, 270), st.integers(160, 270)),
    k=st.integers(1, 8),
    kind=st.sampled_from([np.asarray, csr_array]),
    dtype=st.sampled_from(["f4", "f8"]),
    center=st.booleans(),
    is_weighted=st.booleans(),
    seed=st.integers(0, 999),
)
def test_lanczos_gives_the_svd(lanczos, shape, k, kind, dtype, center, is_weighted, seed):
    rows = (decaying(*shape, seed, ratio=0.99) + 3).astype(dtype)
    weights = np.random.default_rng(seed).integers(3, size=len(rows)) if is_weighted else None
    model = PCA(k, center=center, tol=1e-10, random_state=seed)
    assert model.fit(kind(rows), sample_weight=weights).solver_ == "lanczos"
    assert_is_the_svd(model, rows, weights, 1e-6 if dtype == "f4" else 1e-9)


def test_auto_chooses_by_shape_and_place():
    sparse = random_array((3000, 2100), density=0.02, format="csr", rng=0)
    sparse.data *= 100 / (1 + sparse.indices)
    assert PCA(3).fit(WIDE).solver_ == PCA().fit(da.from_array(WIDE, 10)).solver_ == "gram"
    assert PCA(3).fit(sparse).solver_ == "lanczos"
    assert not hasattr(PCA(solver="gram"), "partial_fit")


def test_partial_fit_goes_on_after_few_rows_of_up_to_2048_columns():
    rows = WIDE[:, :1000]
    model = PCA(10).fit(rows[:30])
    assert_is_the_svd(model, rows[:30])
    assert_is_the_svd(model.partial_fit(rows[30:]), rows)


def test_lanczos_multiplies_in_float32_only_where_that_rounds_little(lanczos):
    rows = np.random.default_rng(0).normal(size=(200, 3000)).astype("f4")
    sloped = rows * np.arange(1, 201, dtype="f4")[:, None] ** -0.15
    for own in (rows, sloped, rows.T.copy(), rows.astype(float)):
        for scale, tol, is_rough in ((1, 1e-5, True), (1, 1e-9, False), (1e-24, 1e-5, False)):
            model = PCA(5, tol=tol, random_state=0).fit(data := np.float32(scale) * own)
            lengths = np.linalg.svd(data - data.mean(axis=0, dtype=float), compute_uv=False)
            assert model.in_float32_ == is_rough
            assert_allclose(model.singular_values_, lengths[:5], rtol=1e-7)


def test_sparse_rows_with_unsorted_and_repeated_columns(lanczos):
    rng = np.random.default_rng(0)
    columns = (200 * rng.random(9000) ** 4).astype(np.int64)
    rows = csr_array((np.ones(9000, int), columns, 30 * np.arange(301)), shape=(300, 200))
    for solver in ("auto", "full", "krylov", "gram"):
        model = PCA(4, solver=solver, tol=1e-10, random_state=0).fit(rows)
        assert_is_the_svd(model, rows.toarray())


def test_whitened_codes_of_a_steep_spectrum():
    rows = decaying(30, 2100, ratio=0.5)
    model = PCA(18, whiten=True).fit(rows)
    lengths = np.linalg.svd(rows - rows.mean(axis=0), compute_uv=False)
    assert model.solver_ == "gram"
    assert_allclose(model.singular_values_, lengths[:18], rtol=1e-8)
    assert_allclose(np.cov(model.transform(rows).T), np.eye(18), atol=1e-5)


@pytest.mark.parametrize("solver", ["gram", "auto"])
@pytest.mark.parametrize(
    ("offset", "spread", "center", "stays"),
    [(1e12, 1, True, True), (0, 1e3, True, True), (0, 1e12, True, False), (1e9, 1, False, False)],
)
def test_large_columns_are_never_rounded_away(lanczos, solver, offset, spread, center, stays):
    rows = decaying(170, 200)
    rows[:, 7] = offset + spread * rows[:, 7]
    shifted = rows - rows[0] if center else rows
    lengths, *_ = dgejsv((shifted - center * shifted.mean(axis=0)).T, joba=2, jobu=3, jobv=3)
    model = PCA(4, center=center, solver=solver, random_state=0).fit(rows)
    assert (model.solver_ in ("gram", "lanczos")) == stays
    assert_allclose(model.singular_values_, lengths[:4], rtol=1e-7)
    assert_allclose(np.linalg.norm(model.transform(rows), axis=0), lengths[:4], rtol=1e-7)
    assert model.loss_ == pytest.approx(np.square(lengths[4:]).sum() / len(rows))


def test_large_columns_with_no_room_for_another_solver():
    with room_for_arrays("4MB"), pytest.raises(MemoryError, match="Scale the columns"):
        PCA(3).fit(WIDE * np.append(1e12, np.ones(2100)))


def test_a_fraction_that_needs_more_components_than_fit():
    rows = np.random.default_rng(0).normal(size=(60, 20_000))
    with room_for_arrays("16MB"):
        assert PCA(0.1).fit(rows).solver_ == "gram"
        with pytest.raises(MemoryError, match="needs a memory limit"):
            PCA(0.99).fit(rows)


@pytest.mark.parametrize("k", [5, 20])
def test_lanczos_misses_no_copy_of_an_eigenvalue(lanczos, k):
    sizes = np.maximum(np.arange(240), 15) ** -1.0
    rows = np.linalg.qr(decaying(300, 240)).Q * sizes
    assert_is_the_svd(PCA(k, center=False, tol=1e-10, random_state=0).fit(rows), rows)


@pytest.mark.parametrize("shape", [(200, 300), (300, 200)])
def test_lanczos_that_ends_early_reports_its_true_loss(lanczos, shape):
    rows = np.random.default_rng(0).normal(size=shape)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        capped = PCA(5, max_iter=2, random_state=0).fit(rows)
    timed = PCA(5, max_time=1e-9, random_state=0).fit(rows)
    assert (capped.n_iter_, timed.n_iter_) == (2, 1)
    for model in (capped, timed):
        assert (model.solver_, model.converged_) == ("lanczos", False)
        assert model.loss_ == pytest.approx(model.reconstruction_error(rows).mean())


@pytest.mark.parametrize("budget", [{"solver": "minibatch", "max_iter": 0.5}, {"max_time": 1e-9}])
def test_a_budget_reads_a_part_of_the_rows(tmp_path, budget):
    model = PCA(3, **budget).fit(store(tmp_path / "x", WIDE, chunks=(1, 2101)))
    assert (model.solver_, model.loss_is_estimate_) == ("gram", True)
    assert model.loss_ == pytest.approx(model.reconstruction_error(WIDE).mean(), rel=0.2)
    assert np.square(model.mean_ - WIDE.mean(axis=0)).sum() < WIDE.var(axis=0).sum() / 10


def test_several_k_share_the_gram_matrix():
    for k, model in select_k(PCA(), WIDE, [1, 3]).models.items():
        assert (model.solver_, model.n_components_) == ("gram", k)


def test_bad_values_are_found(small_bands):
    rows = WIDE.copy()
    rows[37, 5] = np.nan
    with pytest.raises(ValueError, match="row 37, column 5"):
        PCA(2).fit(rows)


def test_a_store_larger_than_the_budget(tmp_path, capsys):
    rows = decaying(240, 20_000, rank=30).astype("f4")
    path = store(tmp_path / "x.zarr", rows, chunks=(1, 20_000), compressors=None)
    expected = PCA(5).fit(rows)  # compiling is not part of the measure
    with room_for_arrays("16MB"):
        assert main(["fit", "pca", str(path), "-k", "5", "-o", f"{path}.npz", "--dry-run"]) == 0
        PCA(1).fit(open_array(path)[:8])
        tracemalloc.start()
        model = PCA(5).fit(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert "gram" in capsys.readouterr().out
    assert peak < 16e6 < rows.nbytes
    assert_allclose(model.components_, expected.components_, atol=1e-7)


def test_threads_and_workers_give_the_same_bits(small_bands, two_workers, tmp_path):
    path, weights = store(tmp_path / "x", WIDE, chunks=(2, 2101)), np.arange(40) % 3
    models = []
    for config in ({"num_workers": 1}, {"num_workers": 3}, {"scheduler": two_workers}):
        with dask.config.set(config):
            models.append(PCA(4).fit(path, sample_weight=weights))
        assert_same_model(models[-1], models[0])
    assert (models[0].solver_, models[0].n_passes_) == ("gram", 4)
    assert_is_the_svd(models[0], WIDE, weights)


@pytest.mark.parametrize("shape", [(200, 3000), (3000, 200)])
def test_lanczos_gives_the_same_bits_anywhere(lanczos, two_workers, shape):
    rows, models = decaying(*shape, rank=60), []
    for config in ({"num_workers": 1}, {"num_workers": 3}, {"scheduler": two_workers}):
        with dask.config.set(config):
            models.append(PCA(4, random_state=0).fit(rows))
        assert_same_model(models[-1], models[0])


class Stop(BaseException):
    """Unwinds a fit, as a signal does."""


def stop():
    raise Stop


def test_a_sweep_resumes_from_its_checkpoint(small_bands, tune, tmp_path):
    class Failing(LocalStore):
        n_left = 25

        async def get(self, key, *args, **kwargs):
            Failing.n_left -= key.startswith("c/")
            if Failing.n_left < 0:
                raise MemoryError
            return await super().get(key, *args, **kwargs)

    tune(WORK_PER_CHECKPOINT=1e-9)
    array, reads = counted(path := store(tmp_path / "x", WIDE, chunks=(4, 2101)))
    expected, n_reads = PCA(3).fit(array, checkpoint=tmp_path / "whole"), reads.total()
    Failing.n_left = n_reads - 20
    with pytest.raises(MemoryError):
        PCA(3).fit(open_array(Failing(path), mode="r"), checkpoint=tmp_path / "c")
    for most_reads in (n_reads - 10, n_reads - 35):  # the second time, the fit has ended
        reads.clear()
        assert_same_model(PCA(3).fit(array, checkpoint=tmp_path / "c"), expected)
        assert reads.total() < most_reads


@pytest.mark.parametrize(("large", "words"), [(1, "iteration 4"), (1e12, "iteration 1")])
def test_lanczos_resumes_from_its_checkpoint(lanczos, large, words, tmp_path):
    rows = np.random.default_rng(0).normal(size=(160, 2000)) * np.append(large, np.ones(1999))
    model = PCA(3, random_state=0, verbose=1)
    with in_mid_fit(stop, words), pytest.raises(Stop):
        clone(model).fit(rows, checkpoint=tmp_path / "c")
    assert_same_model(clone(model).fit(rows, checkpoint=tmp_path / "c"), model.fit(rows))
