"""Kinds of fault that users have reported against other libraries."""

import shutil
import subprocess
import sys
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.stats
import sklearn.cluster
from helpers import SOLVERS, blobs, local_cluster, room_for_arrays, store
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import dkcode
from dkcode import PCA, KMeans

PCA_SOLVERS = ["full", "krylov"]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def assert_same_models(data, rows, k):
    """Every solver gives for `data` what it gives for `rows` in memory."""
    for model in (
        *(PCA(k, solver=solver, tol=1e-10, random_state=0) for solver in PCA_SOLVERS),
        *(KMeans(k, solver=solver, random_state=0) for solver in SOLVERS),
    ):
        expected, codes = model.fit(rows).components_, model.transform(rows)
        assert_allclose(model.fit(data).components_, expected, atol=1e-8)
        assert_allclose(model.transform(data), codes, atol=1e-6)


def peak_bytes(function):
    function()  # compiling is not part of the measure
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("solver", PCA_SOLVERS)
def test_pca_far_from_the_origin(solver):
    rows = (normal(2000, 3) * [3, 2, 1] + 1e4).astype(np.float32)
    model = PCA(3, solver=solver).fit(da.from_array(rows, 100))
    assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(rows.T))[::-1], rtol=1e-6)
    assert_allclose(model.transform(rows).var(axis=0), [9, 4, 1], rtol=0.1)


@pytest.mark.parametrize("solver", SOLVERS)
def test_kmeans_far_from_the_origin(solver):
    far = (normal(2000, 3) * [3, 2, 1] + 1e4).astype(np.float32)
    near = far - np.float32(1e4)
    fits = [
        KMeans(4, solver=solver, init=rows[:4], random_state=0).fit(rows) for rows in (near, far)
    ]
    assert adjusted_rand_score(fits[0].labels_, fits[1].labels_) > 0.99
    assert fits[1].loss_ == pytest.approx(fits[0].loss_, rel=1e-4)


@pytest.mark.parametrize("solver", PCA_SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whitening_drops_and_names_what_it_cannot_scale(solver, dtype):
    rotation = scipy.stats.ortho_group.rvs(10, random_state=0)
    rows = (normal(1000, 10) * np.logspace(0, -9, 10) @ rotation).astype(dtype)
    with pytest.warns(UserWarning, match=r"drops components \d to 9") as caught:
        variances = PCA(whiten=True, solver=solver).fit_transform(rows).var(axis=0, ddof=1)
    kept = np.count_nonzero(variances)
    assert kept >= 5
    assert f"components {kept} to" in str(caught[0].message)
    assert_allclose(variances[:kept], 1, rtol=1e-2)


@pytest.mark.parametrize("solver", PCA_SOLVERS)
def test_a_flat_spectrum_is_exact(solver):
    rows = normal(600, 100)
    model = PCA(5, solver=solver, random_state=0).fit(rows)
    assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(rows.T))[:-6:-1])


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((300, 6), 7),
        ((300, 6), 100),
        ((300, 6), 300),
        ((101, 8), 10),
        ((101, 8), ((1, 100), 8)),
        ((10, 6), ((0, 5, 0, 5), 6)),
        ((200, 60), (50, 20)),
    ],
)
@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.slow
def test_chunks_change_nothing(shape, chunks, joined, tune):
    if not joined:
        tune(BLOCK_BYTES=1)
    rows = normal(*shape)
    assert_same_models(da.from_array(rows, chunks), rows, 5)


def test_a_filtered_array_of_unknown_length():
    rows = normal(300, 6)
    lazy = da.from_array(rows, 20)
    filtered = lazy[lazy[:, 0] > 1]
    assert_same_models(filtered, rows[rows[:, 0] > 1], 3)
    assert np.isnan(filtered.shape[0])
    assert PCA(2).fit(filtered).n_passes_ == 2


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize(("n_distinct", "repeats"), [(3, 100), (1, 100), (3, 50_000)])
def test_fewer_distinct_rows_than_clusters(solver, init, n_distinct, repeats):
    rows = np.tile(normal(n_distinct, 4), (repeats, 1))
    with pytest.warns(ConvergenceWarning, match=f"only {n_distinct} distinct row"):
        model = KMeans(5, solver=solver, init=init, random_state=0).fit(rows)
    assert model.loss_ == 0
    assert model.n_iter_ <= 4


@pytest.mark.parametrize("solver", PCA_SOLVERS)
@pytest.mark.parametrize("k", [2, 0.9])
def test_pca_of_equal_rows(solver, k):
    rows = np.tile(normal(1, 4), (100, 1))
    model = PCA(k, solver=solver).fit(rows)
    assert model.loss_ == 0
    assert not model.explained_variance_ratio_.any()
    assert not model.transform(rows).any()


@pytest.mark.parametrize("solver", SOLVERS)
def test_weights_count_and_weight_zero_never_seeds(solver):
    rows = np.repeat([0, 10, 1e6], [100, 100, 1])[:, None]
    weights = np.repeat([1, 9, 0], [100, 100, 1])
    model = KMeans(1, solver=solver).fit(rows, sample_weight=weights)
    assert model.cluster_centers_[0, 0] == pytest.approx(9)
    assert PCA(1).fit(rows, sample_weight=weights).mean_[0] == pytest.approx(9)
    for seed in range(10):
        for init in ("k-means++", "random"):
            seeded = KMeans(2, solver=solver, init=init, max_iter=0, random_state=seed)
            assert seeded.fit(rows, sample_weight=weights).cluster_centers_.max() == 10


@pytest.mark.parametrize("model", [PCA(2), *(KMeans(4, solver=s, random_state=0) for s in SOLVERS)])
def test_bytes_give_the_float64_answer(model):
    rows = np.random.default_rng(0).integers(256, size=(300_000, 3), dtype=np.uint8)
    expected = model.fit(rows.astype(float)).components_
    assert_allclose(model.fit(rows).components_, expected, rtol=1e-10)


@pytest.mark.parametrize("solver", SOLVERS)
def test_blobs_in_label_order_streamed_in_small_chunks(solver, tmp_path):
    rows = normal(20_000, 2) + np.repeat([[0, 0], [9, 0], [0, 9], [9, 9]], 5000, axis=0)
    best = sklearn.cluster.KMeans(4, n_init=3, random_state=0).fit(rows).inertia_
    with room_for_arrays("200kB"):
        model = KMeans(4, solver=solver, batch_size=250, random_state=0)
        model.fit(store(tmp_path / "rows", rows, chunks=(250, 2)))
    assert model.inertia_ < 1.001 * best


def test_wide_blobs_are_found():
    labels = np.arange(500) % 4
    rows = normal(500, 1000) + 3 * np.random.default_rng(1).normal(size=(4, 1000))[labels]
    assert adjusted_rand_score(labels, KMeans(4, random_state=0).fit_predict(rows)) == 1


@pytest.mark.parametrize("model", [PCA(2), KMeans(2, random_state=0)])
def test_codes_of_integers_are_written_as_floats(model, tmp_path):
    rows = (blobs() * 10).astype(np.int32)
    codes = model.fit(rows).transform(da.from_array(rows, 100))
    written = dkcode.write_zarr(codes, tmp_path / "codes")
    assert written.dtype == codes.dtype == np.float64
    assert_allclose(written[:], model.transform(rows))


@pytest.mark.slow
def test_a_model_outlives_its_cluster_and_its_data(tmp_path):
    rows = blobs()
    path = store(tmp_path / "rows", rows, chunks=(100, 5))
    np.save(tmp_path / "rows.npy", rows)
    with local_cluster(1) as client, dask.config.set(scheduler=client):
        models = {"kmeans": KMeans(4).fit(path), "pca": PCA(2).fit(path)}
        for name, model in models.items():
            model.save(tmp_path / name)
    shutil.rmtree(path)
    script = (
        "import dkcode, numpy as np\n"
        "for name in ('kmeans', 'pca'):\n"
        "    np.save(name, dkcode.load(name).transform(np.load('rows.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for name, model in models.items():
        assert_array_equal(np.load(tmp_path / f"{name}.npy"), model.transform(rows))


@pytest.mark.slow
def test_many_clusters_make_no_distance_matrix():
    data = da.from_array(normal(250_000, 2).astype(np.float32), -1)
    tracemalloc.start()
    model = KMeans(6000, solver="full", max_iter=1, random_state=0).fit(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    distances = model.transform(data)
    assert max(distances.chunks[0]) * 6000 * distances.itemsize < 300e6


@pytest.mark.parametrize("model", [PCA(3), KMeans(3, max_iter=1, random_state=0)])
def test_a_half_precision_memmap_is_converted_block_by_block(model, tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float16, "w+", shape=(1_000_000, 100))
    rows.reshape(1000, 1000, 100)[:] = normal(1000, 100).astype(np.float16)
    with room_for_arrays("100MB"):
        assert peak_bytes(lambda: model.fit(rows)) < 100e6
    assert model.components_.dtype == np.float32
    assert model.loss_ == pytest.approx(model.reconstruction_error(rows[:1000]).mean(), rel=1e-5)


@pytest.mark.slow
def test_ties_give_identical_bits_on_any_number_of_workers(tmp_path):
    rows = np.random.default_rng(0).integers(6, size=(400_000, 8)).astype(np.float32)
    path = store(tmp_path / "rows", rows, chunks=(10_000, 8))

    def fit_all():
        models = [KMeans(200, solver=s, max_iter=2, random_state=0) for s in SOLVERS[:2]]
        models += [PCA(3, solver=solver, random_state=0) for solver in PCA_SOLVERS]
        return [(model.fit(path).components_.tobytes(), model.loss_) for model in models]

    with dask.config.set(scheduler="sync"):
        expected = fit_all()
    with dask.config.set(num_workers=4):
        assert fit_all() == expected
    with local_cluster(1) as client:
        for n_workers in (1, 2, 4):
            client.cluster.scale(n_workers)
            client.wait_for_workers(n_workers)
            with dask.config.set(scheduler=client):
                assert fit_all() == expected
