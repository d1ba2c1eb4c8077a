import dask.array as da
import numpy as np
import pytest
import sklearn.cluster
import sklearn.datasets
from helpers import (
    ROOT,
    SOLVERS,
    blobs,
    room_for_arrays,
    squared_distances,
    store,
    true_loss,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import normalize

from dkcode import KMeans

SIPU = ROOT.parent / "shared" / "data" / "sipu"


def both_lloyds(rows, start, weights=None, **settings):
    ours = KMeans(len(start), solver="full", init=start, **settings)
    theirs = sklearn.cluster.KMeans(len(start), init=start, **settings)
    return ours.fit(rows, sample_weight=weights), theirs.fit(rows, sample_weight=weights)


@pytest.mark.parametrize("max_iter", [1, 2, 3, 7, 300])
@pytest.mark.parametrize("weighted", [False, True])
def test_full_is_scikit_learns_lloyd_at_every_iteration(max_iter, weighted):
    rows = blobs()
    weights = np.random.default_rng(1).random(len(rows)) if weighted else None
    ours, theirs = both_lloyds(rows, rows[:12], weights, max_iter=max_iter, tol=0)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-10)
    assert_array_equal(ours.labels_, theirs.labels_)
    assert ours.inertia_ == pytest.approx(theirs.inertia_)
    assert (ours.n_iter_, ours.n_passes_) == (theirs.n_iter_, theirs.n_iter_ + 1)
    assert ours.converged_ == (max_iter == 300)
    assert (np.diff(ours.history_) <= 1e-12).all()


@given(st.integers(0, 999), st.sampled_from([0, 1e-4, 1e-2]), st.integers(1, 9))
def test_full_stops_when_scikit_learn_does(seed, tol, n_clusters):
    rows = blobs(300, 3, seed=seed)
    ours, theirs = both_lloyds(rows, rows[:n_clusters], tol=tol)
    assert ours.n_iter_ == theirs.n_iter_
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-10)


@pytest.mark.parametrize("n_empty", [1, 3, 30])
def test_empty_clusters_are_repaired_as_scikit_learn_does(n_empty):
    rows = blobs()
    start = np.vstack([rows[:4], 1e3 + rows[:n_empty]])
    ours, theirs = both_lloyds(rows, start, max_iter=2)
    # scikit-learn hands the farthest rows to the empty clusters in no stated order.
    assert squared_distances(ours.cluster_centers_, theirs.cluster_centers_).min(1).max() < 1e-18
    assert len(set(ours.labels_)) == len(start)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("max_iter", [0, 1, None])
def test_results_describe_the_returned_centres(solver, max_iter):
    rows, weights = blobs(9000), np.random.default_rng(0).exponential(size=9000)
    model = KMeans(9, solver=solver, max_iter=max_iter, random_state=0)
    model.fit(rows, sample_weight=weights)
    distances = squared_distances(rows, model.components_)
    assert model.loss_ == pytest.approx(true_loss(rows, model.components_, weights))
    assert model.inertia_ == pytest.approx(weights @ distances.min(axis=1))
    assert model.score(rows, sample_weight=weights) == pytest.approx(-model.inertia_)
    assert_array_equal(model.labels_, distances.argmin(axis=1))
    assert_array_equal(model.predict(rows), model.labels_)
    assert_allclose(model.transform(rows) ** 2, distances, atol=1e-10)
    assert_allclose(model.reconstruction_error(rows), distances.min(axis=1))
    nearest = model.components_[model.labels_]
    assert_array_equal(model.inverse_transform(model.labels_), nearest)
    assert_array_equal(model.inverse_transform(model.transform(rows)), nearest)
    assert len(model.history_) == model.n_iter_


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_iterations_keep_the_given_centres(solver):
    rows = blobs(100)
    model = KMeans(3, solver=solver, init=rows[:3], max_iter=0).fit(rows[:2])
    assert_array_equal(model.cluster_centers_, rows[:3])
    assert model.n_passes_ == 1


@pytest.mark.parametrize(("n_rows", "width", "k"), [(500, 2, 20), (3000, 20, 30), (30000, 4, 25)])
def test_the_default_beats_scikit_learns_on_overlapping_data(n_rows, width, k):
    rows = blobs(n_rows, width, k)
    ours, theirs = (
        np.mean([kind(k, random_state=seed).fit(rows).inertia_ for seed in range(3)])
        for kind in (KMeans, sklearn.cluster.KMeans)
    )
    assert ours <= theirs


def test_many_far_rows_each_get_a_centre():
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.normal(size=(60_000, 16)), 100 * rng.normal(size=(20, 16))])
    labels = KMeans(32, random_state=0).fit(rows.astype(np.float32)).labels_
    assert (np.bincount(labels)[labels[-20:]] == 1).all()


def test_one_epoch_of_minibatches_beats_three_of_lloyd():
    rows = sklearn.datasets.load_digits().data
    lloyd = sklearn.cluster.KMeans(50, init="random", n_init=1, max_iter=3, random_state=0)
    ours = KMeans(50, solver="minibatch", max_iter=1, random_state=0).fit(rows)
    assert ours.inertia_ < lloyd.fit(rows).inertia_


def test_wide_clusters_are_all_found():
    """Here a seed is farther from its own cluster's rows than the mean of all rows is."""
    rng = np.random.default_rng(0)
    truth = 0.4 * rng.normal(size=(60, 256))
    rows = (np.tile(truth, (400, 1)) + rng.normal(size=(24_000, 256))).astype(np.float32)
    model = KMeans(60, random_state=0).fit(rows)
    assert len(set(squared_distances(truth, model.cluster_centers_).argmin(axis=1))) == 60
    assert model.loss_ < true_loss(rows, truth)


@pytest.mark.skipif(not SIPU.exists(), reason="the clustering sets are not beside the checkout")
@pytest.mark.parametrize("name", ["s3", "s4", "a3", "unbalance", "birch1", "birch2"])
def test_the_default_finds_every_cluster_of_the_published_sets(name):
    data = np.load(SIPU / f"{name}.npz")
    k = len(data["centers"])
    found = KMeans(k, random_state=0).fit(data["X"]).cluster_centers_
    distances = squared_distances(found, data["centers"])
    assert len(set(distances.argmin(axis=0))) == len(set(distances.argmin(axis=1))) == k


@pytest.mark.parametrize("solver", ["auto", "minibatch"])
def test_escapes_a_start_that_traps_lloyd(solver):
    noise = np.random.default_rng(0).normal(size=(3000, 1))
    rows = noise + np.repeat([0, 100, 120], 1000)[:, None]
    start = np.array([[-1.0], [1.0], [110.0]])
    assert KMeans(3, init=start, solver="full").fit(rows).loss_ > 60
    assert KMeans(3, init=start, solver=solver, random_state=0).fit(rows).loss_ < 1.1


@pytest.mark.parametrize("solver", ["auto", "minibatch"])
@pytest.mark.slow
def test_a_sorted_store_ten_times_the_budget_fits_as_well_as_a_shuffled_one(solver, tmp_path):
    rows = blobs(400_000, 16, 20, spread=1, dtype=np.float32)
    labels = squared_distances(rows, rows[:20]).argmin(axis=1)
    losses = []
    for name, ordered in (("shuffled", rows), ("sorted", rows[np.argsort(labels)])):
        path = store(tmp_path / name, ordered, chunks=(2000, 16), compressors=None)
        with room_for_arrays(rows.nbytes // 10):
            model = KMeans(20, solver=solver, random_state=0).fit(path)
        assert model.n_passes_ <= 8
        losses.append(model.loss_)
    assert losses[1] == pytest.approx(losses[0], rel=2e-3)
    assert losses[1] < 1.002 * KMeans(20, random_state=0).fit(rows).loss_


@pytest.mark.parametrize("solver", ["auto", "minibatch"])
def test_rare_far_rows_that_the_sample_misses_get_centres(solver):
    rows = blobs(1_000_000, 2)
    rows[[5, 500_000, 999_999]] = [[1e4, 0], [0, 1e4], [-1e4, -1e4]]
    model = KMeans(8, solver=solver, random_state=0).fit(rows)
    assert model.reconstruction_error(rows).max() < 100


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_few_heavy_rows_are_not_missed(solver):
    rows, weights = blobs(300_000, 2), np.ones(300_000)
    rows[:3], weights[:3] = [[50, 0], [0, 50], [-50, 0]], 1e6
    model = KMeans(4, solver=solver, random_state=0).fit(rows, sample_weight=weights)
    assert model.reconstruction_error(rows[:3]).max() < 1


@pytest.mark.parametrize("solver", SOLVERS)
def test_spherical_clusters_by_cosine_whatever_the_lengths(solver):
    rows = blobs()
    stretched = np.vstack([rows * np.geomspace(1e-3, 1e3, len(rows))[:, None], np.zeros((50, 5))])
    model = KMeans(6, solver=solver, spherical=True, random_state=0, tol=0, max_iter=200)
    centres = model.fit(stretched).cluster_centers_
    units = normalize(rows)
    labels = (units @ centres.T).argmax(axis=1)
    assert_array_equal(model.predict(rows), labels)
    assert_allclose(centres, normalize(np.eye(6)[labels].T @ units), atol=1e-9)
    assert model.loss_ == pytest.approx(true_loss(units, centres))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_seed_fixes_the_result(solver):
    rows = blobs(20_000)
    first, same, other = (
        KMeans(30, solver=solver, random_state=seed).fit(rows).components_ for seed in (1, 1, 2)
    )
    assert_array_equal(first, same)
    assert not np.allclose(first, other)


def test_without_a_seed_numpys_global_state_decides():
    rows = blobs(500)
    model = KMeans(5, init="random", max_iter=0, random_state=np.random.RandomState(3))
    expected = model.fit(rows).components_
    np.random.seed(3)  # noqa: NPY002
    assert_array_equal(model.set_params(random_state=None).fit(rows).components_, expected)
    assert not np.allclose(model.fit(rows).components_, expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_more_starts_give_a_lower_loss(solver):
    rows = blobs(600, 10, 40)
    one, many = (
        sum(
            KMeans(25, solver=solver, init="random", n_init=n, random_state=seed).fit(rows).loss_
            for seed in range(3)
        )
        for n in (1, 6)
    )
    assert many < one


def test_batch_size_changes_the_path_but_not_the_quality():
    rows = blobs(20_000)
    small, large = (
        KMeans(6, solver="minibatch", batch_size=size, random_state=0).fit(rows)
        for size in (256, 10**6)
    )
    assert not np.array_equal(small.components_, large.components_)
    assert small.loss_ == pytest.approx(large.loss_, rel=1e-3)


def test_results_for_lazy_data_are_lazy(tmp_path):
    rows = blobs(dtype=np.float32)
    path = store(tmp_path / "rows", rows, chunks=(300, 5))
    model = KMeans(4, random_state=0).fit(path)
    labels = store(tmp_path / "labels", model.predict(rows), chunks=(300,))
    for lazy, eager in [
        (model.labels_, model.predict(rows)),
        (model.transform(path), model.transform(rows)),
        (model.reconstruction_error(path), model.reconstruction_error(rows)),
        (model.inverse_transform(model.predict(path)), model.components_[model.predict(rows)]),
        (model.inverse_transform(labels), model.components_[model.predict(rows)]),
    ]:
        assert isinstance(lazy, da.Array)
        assert lazy.dtype == lazy.compute().dtype == eager.dtype
        assert_allclose(lazy.compute(), eager, rtol=1e-6)


def test_verbose_prints_each_iteration(capsys):
    model = KMeans(3, solver="full", verbose=1, random_state=0).fit(blobs())
    out, err = capsys.readouterr()
    assert not out
    assert len(err.splitlines()) == model.n_iter_
