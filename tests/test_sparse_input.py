import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import blobs, mixtures, schemes, squared_distances
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import dkcode
from dkcode import NMF, PCA, KMeans, SparseCoding
from dkcode.backends.cpu.nearest import assign
from dkcode.maths.moves import propose_splits

ROWS = mixtures(300, 12) * (np.random.default_rng(0).random((300, 12)) < 0.4)
ROWS[:, 0] += 2
ROWS[7] = 0
FROM_ONE_START = {"solver": "full", "init": ROWS[:3], "max_iter": 4}
MODELS = [
    *schemes(**FROM_ONE_START),
    KMeans(3, **FROM_ONE_START),
    KMeans(3, spherical=True, **FROM_ONE_START),
    KMeans(3, random_state=0),
    PCA(3, whiten=True),
    PCA(3, center=False),
    PCA(2, solver="krylov", tol=1e-10, random_state=0),
]


@pytest.fixture(autouse=True)
def small_blocks(tune, request):
    if "wide" not in request.node.name:
        tune(BLOCK_BYTES=10_000)


def lazy(rows, chunks=(70, -1), kind=sp.csr_matrix):
    return da.from_array(rows, chunks).map_blocks(kind)


def unsorted_with_repeats(rows):
    halves = sp.csr_array(rows[:, ::-1] / 2)
    columns = np.repeat(rows.shape[1] - 1 - halves.indices, 2)
    return sp.csr_array((np.repeat(halves.data, 2), columns, 2 * halves.indptr), shape=rows.shape)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("wrap", [sp.csr_array, lazy])
def test_sparse_rows_give_the_dense_result(model, wrap):
    weights, data = np.arange(len(ROWS)) % 3, wrap(ROWS)
    expected = clone(model).fit(ROWS, sample_weight=weights)
    model = clone(model).fit(data, sample_weight=weights)
    assert_allclose(model.components_, expected.components_, atol=1e-8)
    assert model.loss_ == pytest.approx(expected.loss_)
    assert model.score(data) == pytest.approx(expected.score(ROWS))
    for method in ("transform", "reconstruction_error"):
        assert_allclose(getattr(model, method)(data), getattr(expected, method)(ROWS), atol=1e-6)


@pytest.mark.parametrize(
    "wrap",
    [
        *(sp.csc_matrix, sp.coo_array, sp.lil_array, sp.dok_matrix, unsorted_with_repeats),
        lambda rows: lazy(rows, (50, 5), sp.csc_array),
        lambda rows: lazy(rows, ((0, 100, 0, 200), 12)),
    ],
)
def test_every_format(wrap):
    model = NMF(**FROM_ONE_START)
    assert_allclose(model.fit(wrap(ROWS)).components_, model.fit(ROWS).components_, atol=1e-9)


def test_sparse_chunks_that_dask_takes_for_dense_are_named():
    with pytest.raises(ValueError, match="declares dense chunks"):
        PCA(2).fit(da.from_array(ROWS, 70).map_blocks(sp.csr_array, meta=ROWS[:0]))


def test_the_input_is_not_changed():
    data = unsorted_with_repeats(ROWS)
    before = data.data.copy(), data.indices.copy()
    KMeans(3, spherical=True).fit(data)
    assert_array_equal(data.data, before[0])
    assert_array_equal(data.indices, before[1])


@given(st.integers(0, 2**32), st.sampled_from([0, 1e9]), st.sampled_from([0.05, 0.5]))
def test_sparse_assignment_and_splits_equal_the_dense_ones(seed, offset, density):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(60, 9)) * (rng.random((60, 9)) < density)
    rows[:, 2] = offset + rng.normal(size=60)
    atoms, weights = rows[:5] + rng.normal(size=(5, 9)), rng.random(60)
    found = assign(sp.csr_array(rows), weights, atoms)
    assert_array_equal(found.labels, squared_distances(rows, atoms).argmin(axis=1))
    for ours, expected in zip(found, assign(rows, weights, atoms), strict=True):
        assert_allclose(ours, expected, atol=1e-9)
    sparse, dense = (propose_splits(form, weights, atoms) for form in (sp.csr_array(rows), rows))
    assert_allclose(sparse.gains, dense.gains, atol=1e-4)


@pytest.mark.parametrize("solver", ["full", "krylov"])
def test_pca_of_a_column_far_from_zero(solver):
    rows = ROWS.copy()
    rows[:, 3] = 1e9 + 3 * blobs(300, 1)[:, 0]
    model = PCA(2, solver=solver).fit(sp.csr_array(rows))
    assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(rows.T))[:-3:-1], 1e-6)
    assert model.reconstruction_error(sp.csr_array(rows)).mean() == pytest.approx(model.loss_)


@pytest.mark.parametrize("model", [KMeans(4), PCA(2), NMF(4), SparseCoding(4)])
@pytest.mark.slow
def test_wide_rows_are_never_made_dense(model):
    rng, (n_rows, width) = np.random.default_rng(0), (20_000, 10_000)  # 1.6 GB if dense
    topics = np.repeat(rng.choice(4, n_rows, p=[0.4, 0.3, 0.2, 0.1]), 5)
    columns = topics * 2000 + rng.zipf(1.5, 5 * n_rows) % 2000
    data = sp.csr_array((np.ones(5 * n_rows), columns, np.arange(n_rows + 1) * 5), (n_rows, width))
    clone(model).fit(data[:50])  # compiling allocates too
    tracemalloc.start()
    try:
        model = clone(model).set_params(random_state=0).fit(data)
        errors = model.reconstruction_error(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100e6
    assert errors.mean() == pytest.approx(model.loss_)
    assert model.loss_ < 0.7 * data.multiply(data).sum() / n_rows


@pytest.mark.parametrize("model", [PCA(2), NMF(2, max_iter=1, solver="full")])
def test_integer_counts_give_float_codes(model, tmp_path):
    counts = np.round(4 * ROWS).astype(np.int32)
    codes = model.fit(sp.csr_matrix(counts)).transform(lazy(counts))
    written = dkcode.write_zarr(codes, tmp_path / "codes")
    assert written.dtype == codes.dtype == np.float64
    assert_allclose(written[:], model.transform(counts), atol=1e-10)


@pytest.mark.parametrize("wrap", [sp.csr_array, lambda rows: lazy(rows, (200, -1))])
def test_sparse_rows_are_written_whole(wrap, tmp_path, tune):
    tune(BLOCK_BYTES=5000)
    assert_array_equal(dkcode.write_zarr(wrap(ROWS), tmp_path / "x")[:], ROWS)


@pytest.mark.parametrize("wrap", [sp.csr_array, lazy])
def test_workers_take_sparse_rows(wrap, cluster):
    model = KMeans(3, **FROM_ONE_START)
    with dask.config.set(scheduler="threads"):
        expected = model.fit(ROWS).components_
    assert_allclose(model.fit(wrap(ROWS)).components_, expected)


@pytest.mark.parametrize("model", [KMeans(2), PCA(2), NMF(2)])
def test_bad_sparse_input_is_named(model):
    rows = ROWS.copy()
    rows[211, 4] = np.nan
    with pytest.raises(ValueError, match="NaN at row 211, column 4"):
        model.fit(sp.csr_array(rows))
    broken = sp.csr_array(ROWS)
    broken.indices[-1] = 10**6
    with pytest.raises(ValueError, match="must be <"):
        model.fit(broken)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [KMeans(2), PCA(2), NMF(2), SparseCoding(2)])
def test_a_matrix_with_no_entries(model):
    assert model.fit(sp.csr_array((30, 5))).loss_ == 0
