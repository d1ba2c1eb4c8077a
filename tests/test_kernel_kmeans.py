import os
import shutil
import signal
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from helpers import ROOT, blobs, gathered_sizes, in_mid_fit, local_cluster, memory_limit, store
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs, make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel

import dkcode
from dkcode import KernelKMeans, KMeans

ROWS = np.abs(blobs(300, 4))
WEIGHTS = np.arange(300) % 3 * 1.0
LABELS = np.random.default_rng(0).integers(5, size=300)
SOLVERS = ["exact", "nystroem", "minibatch", "full"]


@pytest.fixture
def bands(tune):
    return lambda count: tune(n_bands=lambda n_rows: count, PARCEL_BYTES=2000)


def distances_to_means(gram, labels, weights):
    members = np.eye(labels.max() + 1)[labels] * weights[:, None]
    members /= members.sum(axis=0)
    return gram.diagonal()[:, None] - 2 * gram @ members + np.diag(members.T @ gram @ members)


def brute_force(gram, labels, weights):
    """Yield the labels and Bauckhage's objective, before each iteration."""
    while True:
        distances = distances_to_means(gram, labels, weights)
        yield labels, weights @ distances[np.arange(len(labels)), labels]
        labels = distances.argmin(axis=1)


def true_distances(model, rows):
    """From the published attributes alone."""
    kernel = partial(rbf_kernel, gamma=model.gamma_)
    landmarks, atoms = model.landmarks_.astype(float), model.components_
    norms = np.diag(atoms @ kernel(landmarks) @ atoms.T)
    return 1 - 2 * kernel(rows.astype(float), landmarks) @ atoms.T + norms


@pytest.mark.parametrize(
    ("kernel", "n_bands", "chunks"),
    [
        *[("rbf", 1, 300), ("rbf", 2, 7), ("rbf", 5, (100, 3)), ("rbf", 6, 41)],
        *[(name, 4, 90) for name in ("linear", "poly", "laplacian", "cosine", "chi2")],
        *[("own", 3, 90), ("precomputed", 1, 70), ("precomputed", 1, (300, 40))],
    ],
)
def test_every_iteration_equals_brute_force(kernel, n_bands, chunks, bands, tmp_path, tune):
    bands(n_bands)
    tune(BLOCK_BYTES=200_000)
    metric = "rbf" if kernel in ("own", "precomputed") else kernel
    gram = pairwise_kernels(ROWS, metric=metric, filter_params=True, gamma=0.2)
    rows = gram if kernel == "precomputed" else ROWS
    path = store(tmp_path / "x", rows, chunks=chunks if np.ndim(chunks) else (chunks, len(rows.T)))
    kernel = partial(rbf_kernel, gamma=0.2) if kernel == "own" else kernel
    gamma, objectives = 0.2 if kernel in ("rbf", "poly", "laplacian", "chi2") else None, []
    for n_iter, (labels, objective) in enumerate(brute_force(gram, LABELS, WEIGHTS)):
        model = KernelKMeans(5, kernel=kernel, gamma=gamma, init=LABELS, max_iter=n_iter)
        model.fit(path, sample_weight=WEIGHTS)
        assert_array_equal(model.labels_, labels)
        assert model.inertia_ == pytest.approx(objective, 1e-10)
        assert_allclose(model.history_ * WEIGHTS.sum(), objectives)
        objectives.append(objective)
        if n_iter == 4:
            break
    distances = distances_to_means(gram, labels, WEIGHTS)
    assert_array_equal(model.predict(path), distances.argmin(axis=1))
    assert model.loss_ == pytest.approx(np.average(distances.min(axis=1), weights=WEIGHTS))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_objective_never_rises_and_ends_at_a_fixed_point(dtype):
    rows = blobs(2500, 3, dtype=dtype)
    model = KernelKMeans(9, init=np.arange(2500) % 9).fit(rows)
    assert model.converged_
    assert model.n_iter_ > 10
    assert (np.diff(model.history_) < 0).all()
    assert_array_equal(model.predict(rows), model.labels_)
    _, objective = next(
        brute_force(
            rbf_kernel(rows.astype(float), gamma=model.gamma_), model.labels_, np.ones(2500)
        )
    )
    assert model.inertia_ == pytest.approx(objective, 1e-6)
    assert KernelKMeans(9, init=np.arange(2500) % 9, tol=1e-2).fit(rows).n_iter_ < model.n_iter_


def test_entries_are_computed_once_in_small_tiles_and_then_only_for_moved_rows(bands):
    bands(4)
    rows, sizes = blobs(9000, 2), []

    def kernel(left, right):
        sizes.append(len(left) * len(right))
        return left @ right.T

    start = KMeans(4, solver="full", max_iter=3, random_state=0).fit(rows).labels_
    KernelKMeans(4, kernel=kernel, init=start, max_iter=0).fit(rows)
    sweep = sum(sizes)
    moved = KernelKMeans(4, kernel=kernel, init=start, max_iter=1).fit(rows).labels_ != start
    assert sweep < 0.6 * 9000**2
    assert sum(sizes) - 2 * sweep == moved.sum() * 9000 > 0
    assert max(sizes) < 2**20


def test_tasks_do_not_grow_with_the_square_of_the_blocks(tune):
    tune(BLOCK_BYTES=500)
    data, tasks = da.from_array(blobs(3000, 2), 10), []
    with Callback(pretask=lambda key, *_: tasks.append(key)):
        KernelKMeans(3, init=np.arange(3000) % 3, max_iter=3).fit(data)
    assert len(tasks) < 3 * 300


@pytest.mark.parametrize(("solver", "lag"), [("exact", 1), ("full", 0)])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_the_linear_kernel_gives_kmeans(solver, lag, offset):
    rows = ROWS + offset
    expected = KMeans(5, solver="full", init=rows[:5], max_iter=4, tol=0).fit(rows)
    model = KernelKMeans(5, kernel="linear", solver=solver, init=rows[:5], max_iter=4 - lag, tol=0)
    assert_allclose(model.fit_transform(rows), expected.transform(rows), atol=1e-6)
    assert model.loss_ == pytest.approx(expected.loss_)


def test_nystroem_with_every_row_a_landmark_is_exact():
    settings = {"init": ROWS[:5], "n_landmarks": 300, "tol": 0}
    exact, spanned = (KernelKMeans(5, solver=s, **settings).fit(ROWS) for s in ("exact", "full"))
    assert_array_equal(spanned.labels_, exact.labels_)
    assert spanned.inertia_ == pytest.approx(exact.inertia_, 1e-8)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_losses_include_what_lies_outside_the_span(solver, dtype):
    rows = ROWS.astype(dtype)
    model = KernelKMeans(4, solver=solver, n_landmarks=8, max_iter=2, random_state=0)
    distances = true_distances(model.fit(rows, sample_weight=WEIGHTS), rows)
    assert model.solver_ == solver
    assert model.loss_ == pytest.approx(np.average(distances.min(axis=1), weights=WEIGHTS), 1e-5)
    assert model.score(rows) == pytest.approx(-distances.min(axis=1).sum(), 1e-5)
    assert_allclose(model.transform(rows) ** 2, distances, atol=1e-5)
    assert_allclose(model.reconstruction_error(rows), distances.min(axis=1), atol=1e-5)
    assert model.transform(rows).dtype == dtype


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_saved_model_predicts_without_its_store(solver, tmp_path):
    path = store(tmp_path / "x", ROWS, chunks=(70, 4))
    model = KernelKMeans(4, solver=solver, n_landmarks=30, random_state=0).fit(path)
    model.save(tmp_path / "m")
    shutil.rmtree(path)
    new = blobs(200, 4, seed=1)
    labels = dkcode.load(tmp_path / "m").predict(da.from_array(new, 60))
    assert_array_equal(labels.compute(), true_distances(model, new).argmin(axis=1))


def test_a_kernel_function_is_passed_to_load(tmp_path):
    kernel = partial(rbf_kernel, gamma=0.5)
    model = KernelKMeans(3, kernel=kernel, n_landmarks=20).fit(ROWS)
    model.save(path := tmp_path / "m")
    assert_array_equal(dkcode.load(path, kernel=kernel).predict(ROWS), model.labels_)
    with pytest.raises(ValueError, match=r"load\(path, kernel="):
        dkcode.load(path).predict(ROWS)
    with pytest.raises(ValueError, match=r"gamma=0\.5.*not.*gamma=1"):
        dkcode.load(path, kernel=partial(rbf_kernel, gamma=1))


@pytest.mark.parametrize("solver", ["exact", "nystroem"])
def test_a_stored_gram_matrix_fits_as_well_as_its_rows(solver, tmp_path):
    path = store(tmp_path / "gram", rbf_kernel(ROWS, gamma=0.2).astype("f4"), chunks=(64, 64))
    settings = {"solver": solver, "n_landmarks": 60, "random_state": 0}
    stored = KernelKMeans(3, kernel="precomputed", **settings).fit(path, sample_weight=WEIGHTS)
    direct = KernelKMeans(3, gamma=0.2, **settings).fit(ROWS, sample_weight=WEIGHTS)
    assert stored.loss_ == pytest.approx(direct.loss_, 5e-3)
    assert_array_equal(stored.predict(rbf_kernel(ROWS[:9], ROWS, gamma=0.2)), stored.labels_[:9])
    with pytest.raises(ValueError, match=r"k\(x, x\)"):
        stored.transform(path)


def test_rings_that_kmeans_cannot_split_are_split():
    rows, rings = make_circles(500, factor=0.3, noise=0.05, random_state=0)
    assert adjusted_rand_score(rings, KMeans(2, random_state=0).fit_predict(rows)) < 0.1
    fits = (KernelKMeans(2, gamma=5, n_landmarks=64, random_state=seed) for seed in range(20))
    assert sum(adjusted_rand_score(rings, fit.fit_predict(rows)) == 1 for fit in fits) >= 19


def test_the_default_width_finds_blobs_in_many_columns():
    rows, truth = make_blobs(500, 1000, centers=3, random_state=0)
    assert adjusted_rand_score(truth, KernelKMeans(3, random_state=0).fit_predict(rows)) == 1


@pytest.mark.parametrize(
    ("kernel", "shift"), [("rbf", 1e7), ("laplacian", 1e7), ("poly", 0), ("chi2", 0)]
)
def test_units_change_nothing(kernel, shift):
    model = KernelKMeans(4, kernel=kernel, n_landmarks=40, random_state=0)
    labels, loss = model.fit(ROWS).labels_, model.loss_
    assert_array_equal(model.fit(1000 * ROWS + shift).labels_, labels)
    assert model.loss_ == pytest.approx(loss)


def test_float32_rows_keep_fine_clusters_in_groups_far_apart():
    rows = blobs(400, 2, dtype=np.float32)
    rows[::2] += 3000
    model = KernelKMeans(6, gamma=0.1, init=np.arange(400) % 6).fit(rows)
    gram = np.exp(-0.1 * cdist(rows, rows, "sqeuclidean"))
    assert model.inertia_ == pytest.approx(next(brute_force(gram, model.labels_, np.ones(400)))[1])


def test_pendigits_reach_the_published_score():
    path = ROOT.parent / "shared" / "data" / "real" / "pendigits.npz"
    if not path.exists():
        pytest.skip(f"there is no {path}")
    rows, digits = (np.load(path)[name][:7494] for name in "Xy")
    model = KernelKMeans(10, gamma=0.25 / rows.var(axis=0).sum(), n_landmarks=90, random_state=0)
    assert normalized_mutual_info_score(digits, model.fit_predict(rows)) > 0.67


def test_empty_clusters_are_filled():
    model = KernelKMeans(5, init=np.zeros(300, int), random_state=0).fit(ROWS)
    assert np.bincount(model.labels_).astype(bool).sum() == 5
    assert (np.diff(model.history_) < 0).all()
    model = KernelKMeans(5, solver="full", init=np.tile(ROWS[0], (5, 1)), random_state=0).fit(ROWS)
    assert np.bincount(model.labels_).astype(bool).sum() == 5


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("n_distinct", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fewer_distinct_rows_than_clusters(solver, n_distinct, dtype):
    rows = np.tile(ROWS[:n_distinct], (20, 1)).astype(dtype)
    with pytest.warns(ConvergenceWarning, match=f"only {n_distinct} distinct row"):
        model = KernelKMeans(5, solver=solver, random_state=0).fit(rows)
    assert model.loss_ < 1e-6
    assert model.n_iter_ < 5
    assert np.isfinite(model.transform(rows)).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_rows_without_weight_change_nothing(solver):
    rows = np.vstack([ROWS, np.full((5, 4), 1e6)])
    model = KernelKMeans(3, solver=solver, n_landmarks=20, random_state=0)
    expected = model.fit(ROWS).transform(ROWS)
    assert_allclose(model.fit(rows, sample_weight=np.arange(305) < 300).transform(ROWS), expected)


def test_auto_chooses_by_cost_and_by_memory(tune):
    model = KernelKMeans(3, n_landmarks=20)
    assert model.fit(ROWS).solver_ == "exact"
    tune(CHEAP_GRAM_WORK=10**6)
    assert model.fit(ROWS).solver_ == "nystroem"
    with memory_limit("1GB"), pytest.raises(MemoryError, match='solver="nystroem"'):
        model.set_params(solver="exact").fit(da.ones((10**7, 20), chunks=(10**4, 20)))


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_a_fit_of_hours_says_so_before_it_starts():
    rows = np.random.default_rng(0).random((6_000_000, 1), np.float32)
    with dask.config.set(num_workers=1), pytest.raises(UserWarning, match=r"about [\d,.]+ hours"):
        KernelKMeans(2, solver="exact").fit(rows)


@pytest.mark.parametrize(("gamma", "fault"), [(1e4, "too large"), (1e-12, "too small")])
def test_a_degenerate_width_is_named(gamma, fault):
    with pytest.warns(UserWarning, match=f"{fault}.*default for this data"):
        KernelKMeans(2, gamma=gamma, n_landmarks=20).fit(ROWS)


def test_a_degenerate_gram_matrix_is_named():
    with pytest.warns(UserWarning, match="nearly 0 between different rows"):
        KernelKMeans(2, kernel="precomputed").fit(rbf_kernel(ROWS, gamma=1e4))


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_many_tight_groups_are_not_taken_for_a_degenerate_width():
    rows, groups = make_blobs(1500, 10, centers=500, cluster_std=0.01, random_state=0)
    assert KernelKMeans(500, gamma=1, init=groups).fit(rows).loss_ < 0.01


def test_landmarks_reach_rows_too_rare_for_the_sample():
    rows = np.pad(np.random.default_rng(0).normal(size=(300_000, 2)), ((0, 0), (0, 1)))
    rows[:2, 2] = 1e4
    for seed in range(3):
        model = KernelKMeans(
            3, kernel="linear", solver="minibatch", n_landmarks=9, random_state=seed
        )
        assert model.fit(rows).loss_ < 1.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("far", [slice(1), slice(None, None, 20)])
def test_far_rows_spoil_neither_the_width_nor_the_entries(dtype, far):
    rows = ROWS.astype(dtype)
    rows[far, 0] = 999_999_999
    model = KernelKMeans(5, n_landmarks=30, random_state=0).fit(rows)
    assert model.gamma_ == pytest.approx(1 / ROWS.var(axis=0).sum(), 0.1)
    gram = np.exp(-model.gamma_ * cdist(rows, rows, "sqeuclidean"))
    assert model.inertia_ == pytest.approx(
        next(brute_force(gram, model.labels_, np.ones(300)))[1], 1e-5
    )


@pytest.mark.parametrize("weight", [1, 1e-200, 1e160])
def test_a_far_row_leaves_the_linear_fit_of_the_others_exact(weight):
    rows = np.vstack([np.full(4, 1e9), ROWS])
    model = KernelKMeans(5, kernel="linear", init=rows[:5]).fit(rows, sample_weight=weight)
    expected = KMeans(5, solver="full", init=rows[:5], tol=0).fit(rows)
    assert_array_equal(model.labels_, expected.labels_)
    assert model.inertia_ / weight == pytest.approx(expected.inertia_)


def test_a_rounded_gram_matrix_is_taken():
    gram, model = (
        rbf_kernel(ROWS, gamma=0.05),
        KernelKMeans(3, kernel="precomputed", random_state=0),
    )
    expected = model.fit(gram).loss_
    for rounded in (gram.astype(np.float16), gram.round(3)):
        assert model.fit(rounded).loss_ == pytest.approx(expected, 0.02)


def sound_only_near_zero(left, right):
    far = np.outer(left[:, 0] > 50, right[:, 0] > 50)
    return np.where(far, -5, rbf_kernel(left, right))


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"kernel": cdist}, ROWS, "not positive semi-definite.*eigenvalue"),
        ({"kernel": lambda a, b: np.tanh(a @ b.T - 9)}, ROWS, "not positive semi-definite"),
        ({"kernel": lambda a, b: a @ (b + 1).T}, ROWS, r"differs from k\(y, x\)"),
        ({"kernel": sound_only_near_zero}, np.vstack([blobs(5000, 2), [99, 0]]), "not positive"),
        ({"kernel": lambda a, b: 1.0}, ROWS, "two blocks of rows"),
        ({"kernel": "precomputed"}, cdist(ROWS, ROWS), "not positive semi-definite"),
        ({"kernel": "precomputed"}, ROWS, "must be square"),
        ({"kernel": "chi2"}, -ROWS, "Negative values.*row 0, column 0"),
        ({"kernel": "poly", "degree": 400, "gamma": 10}, ROWS, "overflows"),
        ({"kernel": "sigmoid"}, ROWS, "kernel must be one of"),
        ({"gamma": 0}, ROWS, "gamma must be above 0"),
        ({"init": LABELS}, ROWS, "whole numbers from 0 to 1"),
        ({"init": LABELS % 2, "solver": "full"}, ROWS, 'need solver="exact"'),
        ({}, csr_array(ROWS), "not sparse"),
        ({}, np.where(np.arange(300)[:, None] == 77, np.nan, ROWS), "NaN at row 77"),
    ],
)
def test_bad_input_is_named(settings, rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        KernelKMeans(2, n_landmarks=20, random_state=0, **settings).fit(rows)


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_any_number_of_threads_gives_the_same_bits(kernel, tune):
    tune(n_bands=lambda n_rows: 2, GRAM_TILE_ROWS=48, threads_worth_waking=lambda work: 99)
    rows, found = blobs(900, 3, dtype=np.float32), []
    for n_threads in (1, 2, 5):
        model = KernelKMeans(9, kernel=kernel, init=np.arange(900) % 9, random_state=0)
        with dask.config.set(num_workers=n_threads):
            found.append((list(model.fit(rows).history_), list(model.labels_), model.loss_))
            model.set_params(init="random", solver="full", n_landmarks=99, max_iter=1).fit(rows)
            found[-1] += (model.loss_,)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("are_short", [True, False])
def test_a_cluster_is_waited_for_at_most_once_an_iteration(
    are_short, bands, cluster, tune, monkeypatch
):
    bands(6)
    tune(SHORT_STEP_WORK=2**32 * are_short)
    waits, counts = gathered_sizes(cluster, monkeypatch), []
    for max_iter in (0, 3):
        model = KernelKMeans(5, init=LABELS, max_iter=max_iter, random_state=0).fit(ROWS)
        counts.append(len(waits) - sum(counts))
    assert counts[0] <= 5
    assert counts[1] - counts[0] == (1 if are_short else 3)
    found = list(model.history_), model.loss_
    with dask.config.set(scheduler="threads"):
        assert (list(model.fit(ROWS).history_), model.loss_) == found


@pytest.mark.slow
@pytest.mark.parametrize("are_short", [True, False])
def test_workers_give_the_same_bits_and_the_sums_outlive_one(are_short, bands, tmp_path, tune):
    bands(4)
    tune(SHORT_STEP_WORK=2**32 * are_short, SHORT_STEPS_A_TASK=2)
    path = store(tmp_path / "x", ROWS, chunks=(70, 4))
    exact = KernelKMeans(5, init=LABELS, max_iter=5, random_state=0, verbose=1)
    spanned = KernelKMeans(5, solver="full", n_landmarks=20, max_iter=3, random_state=0)
    expected = [model.fit(path).history_ for model in (exact, spanned)]
    with local_cluster(2) as client, dask.config.set(scheduler=client):

        def kill_a_holder():
            sums = {
                w: [k for k in keys if "moved" in k[0]] for w, keys in client.has_what().items()
            }
            worker = max(sums, key=lambda worker: len(sums[worker]))
            assert sums[worker]
            os.kill(client.run(os.getpid)[worker], signal.SIGKILL)

        with in_mid_fit(kill_a_holder, "iteration 2"):
            for model, history in zip((exact, spanned), expected, strict=True):
                assert_array_equal(model.fit(path).history_, history)
