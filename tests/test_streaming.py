"""solver="minibatch", budgets, partial_fit and iterators."""

import pickle
import threading
import time

import dask
import numpy as np
import pytest
import sklearn.cluster
import sklearn.decomposition
import zarr
from helpers import (
    Simplex,
    assert_same_model,
    blobs,
    counted,
    gathered_sizes,
    memory_limit,
    mixtures,
    no_free_memory,
    schemes,
    store,
    true_loss,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone, is_clusterer
from sklearn.exceptions import NotFittedError

import dkcode
from dkcode import NMF, PCA, KernelCoding, KernelKMeans, KMeans
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.run import Run


def in_classes(n_rows=12_000, n_classes=6, width=10, seed=0):
    """Overlapping non-negative classes, stored one after another."""
    rng = np.random.default_rng(seed)
    parts = rng.random((n_classes, width)) ** 3 * 6
    return np.repeat(parts, n_rows // n_classes, axis=0) + rng.random((n_rows, width))


ROWS = in_classes()
STREAMERS = [
    KMeans(6),
    KMeans(6, spherical=True),
    *(schemes(4)[index] for index in (0, 2, 5, 6)),
    KernelKMeans(6, gamma=0.05, n_landmarks=40, solver="nystroem"),
    KernelCoding(PCA(3), gamma=0.05, n_landmarks=40),
]


@pytest.fixture(autouse=True)
def short_searches(tune):
    tune(FREE_WORK=2**29)


def seeded(model, **changes):
    return clone(model).set_params(random_state=0, **changes)


def loss_on(model, rows):
    return model.reconstruction_error(rows).mean()


def in_batches(model, rows, size):
    for start in range(0, rows.shape[0], size):
        model.partial_fit(rows[start : start + size])
    return model


@pytest.mark.parametrize("model", [STREAMERS[0], STREAMERS[2], STREAMERS[4]], ids=repr)
def test_a_sorted_store_beyond_the_budget(model, tmp_path, monkeypatch, tune):
    tune(SAMPLE_ROWS=2000, TRAINING_ROWS_AN_ATOM=100, BLOCK_BYTES=30_000)
    no_free_memory(monkeypatch)
    losses = []
    for name, rows in (("sorted", ROWS), ("shuffled", np.random.default_rng(0).permutation(ROWS))):
        array, reads = counted(store(tmp_path / name, rows, chunks=(300, 10)))
        fitted = seeded(model, solver="minibatch", batch_size=200, tol=1e-3).fit(array)
        assert set(reads.values()) == {fitted.n_passes_}  # whole chunks, once a pass
        assert fitted.converged_
        assert fitted.loss_ == pytest.approx(loss_on(fitted, rows))
        losses.append(getattr(fitted, "objective_", fitted.loss_))
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.parametrize("model", [KMeans(6), NMF(4), PCA(3), STREAMERS[6]], ids=repr)
def test_a_fraction_of_a_pass(model, tmp_path, tune):
    tune(BLOCK_BYTES=30_000)
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(250, 10)))
    fitted = seeded(model, solver="minibatch", max_iter=0.25).fit(array)
    assert sum(reads.values()) == 12 + 12  # for training, and others for the loss
    assert fitted.loss_is_estimate_
    assert fitted.loss_ == pytest.approx(loss_on(fitted, ROWS), rel=0.25)
    assert loss_on(fitted, ROWS) < 1.25 * seeded(model).fit(ROWS).loss_


def test_a_budget_counts_the_rows_that_are_encoded():
    encoded = []

    class Counting(dkcode.codebooks.NonNegative):
        def summarise(self, rows, *others, **named):
            encoded.append(len(rows))
            return super().summarise(rows, *others, **named)

    parts = {"codebook": Counting(), "operators": dkcode.operators.NonNegativeAtoms()}
    for budget in (0.5, 1, 2.5):
        encoded.clear()
        model = seeded(dkcode.CodingScheme(4, solver="minibatch", max_iter=budget, **parts))
        model.fit(ROWS)
        assert 0.85 * budget <= sum(encoded) / len(ROWS) <= 1.01 * budget
        assert model.n_iter_ == np.ceil(budget)
    with pytest.raises(ValueError, match='use solver="minibatch"'):
        NMF(4, max_iter=0.5).fit(ROWS)


@pytest.mark.parametrize(
    "model",
    [
        KMeans(30, solver="full", tol=0),
        NMF(4, solver="minibatch"),
        PCA(2, solver="krylov", tol=0),
        KernelKMeans(30, solver="exact", init="random", n_landmarks=5),
    ],
    ids=repr,
)
def test_a_budget_in_seconds_gives_the_model_so_far(model):
    rows = np.abs(blobs(1500, 60))
    hurried, patient = (seeded(model, max_time=seconds).fit(rows) for seconds in (1e-9, 1e6))
    assert not hurried.converged_
    assert hurried.n_iter_ <= 1
    assert patient.loss_ < loss_on(hurried, rows) < 2 * np.square(rows).sum(axis=1).mean()
    assert not patient.loss_is_estimate_


@pytest.mark.parametrize("model", [KMeans(6), NMF(4), STREAMERS[6]], ids=repr)
@pytest.mark.slow
def test_on_a_cluster_only_statistics_reach_the_client(
    model, two_workers, tmp_path, monkeypatch, tune, tune_workers
):
    tune(BLOCK_BYTES=400_000)
    tune_workers()
    rows = in_classes(30_000)
    path, model = store(tmp_path / "x", rows, chunks=(2500, 10)), seeded(model, solver="minibatch")
    model.set_params(max_iter=1, batch_size=3000)
    expected, sizes = clone(model).fit(path), gathered_sizes(two_workers, monkeypatch)
    with dask.config.set(scheduler=two_workers):
        assert_same_model(model.fit(path), expected)
    is_kernel = hasattr(model, "landmarks_")  # its width and landmarks are chosen in the client
    assert is_kernel or max(sizes) < rows.nbytes / 50


def test_the_next_block_is_read_during_work_on_this_one(tmp_path, tune):
    tune(BLOCK_BYTES=1)
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(750, 10)))
    threads = set()

    def wait_for_the_next(block):
        threads.add(threading.get_ident())
        following, deadline = block.start // 750 + 1, time.monotonic() + 20
        while following % 4 and not reads[f"c/{following}/0"]:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return block.rows.sum()

    with dask.config.set(num_workers=1), Run("test") as run:
        blocks = Blocks.planned(dkcode.open_data(array).source, None, Demand(1), run)
        assert blocks.reduce(wait_for_the_next, run) == pytest.approx(ROWS.sum())
    assert len(threads) == 1


@pytest.mark.parametrize("model", STREAMERS, ids=repr)
@pytest.mark.slow
def test_partial_fit_on_sorted_rows(model):
    streamed = in_batches(seeded(model).partial_fit(ROWS[:2]), ROWS[2:], 2000)
    whole = seeded(model).fit(ROWS)
    assert loss_on(streamed, ROWS) < 1.1 * whole.loss_
    assert streamed.loss_is_estimate_
    assert streamed.loss_ == pytest.approx(loss_on(streamed, ROWS), rel=0.2)
    assert streamed.n_samples_seen_ == len(ROWS)


def test_four_blobs_in_label_order():
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.normal(size=(4, 2)) * 10, 2500, axis=0) + rng.normal(size=(10_000, 2))
    best = sklearn.cluster.KMeans(4, n_init=5, random_state=0).fit(rows).cluster_centers_
    streamed = in_batches(KMeans(4, random_state=0), rows, 250).cluster_centers_
    assert true_loss(rows, streamed) < 1.02 * true_loss(rows, best)


def test_a_small_late_cluster_gets_a_centre_and_keeps_it():
    common, rare = blobs(200_000, 2, 3, spread=6), 400 + blobs(10, 2, 1)
    model = in_batches(KMeans(4, random_state=0), common, 10_000)
    model.partial_fit(np.vstack([common[:240], rare]))
    assert loss_on(model, rare) < 5
    assert loss_on(in_batches(model, np.vstack([common] * 3), 20_000), rare) < 5


def test_uneven_batches_give_the_statistics_of_one():
    rows = mixtures(1000)
    for kind in (KMeans, NMF):
        parts, whole = (kind(3, init=rows[:3], max_iter=0) for _ in range(2))
        for part in np.split(rows, [10, 40]):
            parts.partial_fit(part)
        ours, theirs = parts._stream.memory, whole.partial_fit(rows)._stream.memory
        assert_allclose(ours.code_gram, theirs.code_gram)
        assert_allclose(ours.residuals, theirs.residuals, atol=1e-9)
        assert parts.loss_ == pytest.approx(loss_on(parts, rows))
        assert_array_equal(parts.components_, rows[:3])


@settings(max_examples=20)
@given(st.lists(st.integers(1, 299), max_size=6, unique=True), st.booleans(), st.booleans())
def test_pca_is_exact_for_any_batches(cuts, is_sparse, begins_with_fit):
    rows, model = blobs(300, 6) + 1e4, PCA(4)
    for index, part in enumerate(np.split(rows, sorted(cuts))):
        is_fit = begins_with_fit and not index and len(part) >= 4
        (model.fit if is_fit else model.partial_fit)(csr_array(part) if is_sparse else part)
    expected = sklearn.decomposition.PCA(4, svd_solver="full").fit(rows)
    assert_allclose(model.explained_variance_, expected.explained_variance_, rtol=1e-6)
    assert_allclose(model.components_, expected.components_, atol=1e-5)
    assert not model.loss_is_estimate_


def test_pca_without_its_scatter_matrix_says_so():
    model = PCA(2, solver="krylov").fit(ROWS)
    assert not hasattr(model, "partial_fit")
    with pytest.raises(ValueError, match="needs its scatter matrix"):
        model.set_params(solver="auto").partial_fit(ROWS)


@pytest.mark.parametrize("model", [KMeans(6), NMF(4), PCA(3), STREAMERS[6]], ids=repr)
@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_a_saved_model_goes_on_as_if_it_had_stayed(model, form, tmp_path):
    rows = (np.asarray if hasattr(model, "kernel") else form)(ROWS[::6])
    kept = in_batches(seeded(model), rows[:1000], 500)
    kept.save(tmp_path / "m", keep_rows=True)
    loaded = in_batches(dkcode.load(tmp_path / "m"), rows[1000:], 500)
    assert_same_model(loaded, in_batches(kept, rows[1000:], 500))


@pytest.mark.parametrize(
    ("model", "slack"),
    [
        (KMeans(6), 1.02),
        (PCA(3), 1 + 1e-9),
        (NMF(4), 1.1),
        (dkcode.CodingScheme(4, codebook=Simplex(), max_iter=2), 1.01),
        (STREAMERS[6], 1.1),
    ],
    ids=repr,
)
def test_a_store_that_has_grown(model, slack, tmp_path):
    """Half of the old rows' classes go on, and a new one begins."""
    rows = np.vstack([ROWS[:10_000:3], ROWS[5000::3]])
    path = store(tmp_path / "x", rows[:3334], chunks=(1000, 10))
    fitted = seeded(model).fit(path)
    zarr.open_array(path, mode="r+").append(rows[3334:])
    array, reads = counted(path)
    before = loss_on(fitted, rows)
    fitted.partial_fit(array, start=fitted.n_samples_seen_)
    assert min(reads) == "c/3/0"
    assert loss_on(fitted, rows) < min(before, slack * seeded(model).fit(rows).loss_)
    assert fitted.n_samples_seen_ == len(rows)
    with pytest.raises(ValueError, match="first new row is to be 9,000"):
        fitted.partial_fit(array, start=9000)


@pytest.mark.parametrize("model", [KMeans(6), NMF(4), PCA(3), STREAMERS[6]], ids=repr)
@pytest.mark.slow
def test_an_iterator_that_reuses_its_buffer(model, tune):
    tune(BATCH_BYTES=200_000)

    def batches():
        buffer = np.empty((100, 10))
        yield buffer[:0]
        for start in range(0, len(ROWS), 100):
            buffer[...] = ROWS[start : start + 100]
            yield buffer

    fitted = seeded(model).fit(batches())
    assert loss_on(fitted, ROWS) < 1.1 * seeded(model).fit(ROWS).loss_
    assert fitted.loss_is_estimate_ or isinstance(model, PCA)


def test_iterators_with_weights_and_with_faults():
    parts, weights = np.split(ROWS, 4), np.arange(len(ROWS)) % 3
    model = PCA(3).fit(iter(parts), sample_weight=iter(np.split(weights, 4)))
    assert_allclose(model.components_, PCA(3).fit(ROWS, sample_weight=weights).components_)
    for batches, message in (
        ([], "no rows"),
        ([ROWS[:2]], "more than the number of rows"),
        ([ROWS, ROWS[:, :4]], "4 features"),
        ([ROWS[:5].tolist(), ROWS[:5] * np.nan], "NaN at row 5"),
    ):
        with pytest.raises(ValueError, match=message):
            model.fit(iter(batches))
        assert model.n_samples_seen_ == len(ROWS)
    with pytest.raises(TypeError, match="only fit takes one"):
        model.transform(iter(parts))


@pytest.mark.parametrize("model", [KMeans(6), PCA(3), NMF(4), *STREAMERS[6:]], ids=repr)
def test_methods_that_read_twice_leave_an_iterator_unread(model):
    parts = iter([ROWS])
    for name in ("fit_transform", "fit_predict")[: 1 + is_clusterer(model)]:
        with pytest.raises(TypeError, match=f"{name} reads the rows again"):
            getattr(seeded(model), name)(parts)
    assert next(parts) is ROWS


@pytest.mark.parametrize(
    "model", [KMeans(3), KMeans(3, spherical=True), PCA(2), STREAMERS[6]], ids=repr
)
def test_batches_with_nothing_to_learn_are_passed_over(model):
    model = seeded(model).partial_fit(ROWS[:1], sample_weight=[0]).partial_fit(ROWS[::40])
    before = model.transform(ROWS[:9])
    model.partial_fit(ROWS[:0]).partial_fit(ROWS[:5], sample_weight=0)
    model.partial_fit(dkcode.open_data(ROWS[:2] * np.nan, drop_missing="rows"))
    assert_array_equal(model.transform(ROWS[:9]), before)
    assert model.n_samples_seen_ == 1 + 300 + 5 + 2


@pytest.mark.parametrize("model", [KernelKMeans(3), KernelCoding(PCA(3))], ids=repr)
def test_a_kernel_model_asks_for_more_rows(model, tmp_path):
    model = seeded(model).partial_fit(ROWS[:3])
    for use in (
        dkcode.plot.loss,
        lambda model: model.transform(ROWS),
        lambda model: model.save(tmp_path / "model.npz"),
        lambda model: clone(model).fit(iter([ROWS[:3]])),
    ):
        with pytest.raises(NotFittedError, match="needs more rows: of the 3 that"):
            use(model)
    assert model.partial_fit(ROWS[3::500]).transform(ROWS[:5]).shape == (5, 3)


def test_kernel_pca_waits_for_rows_that_differ():
    model = dkcode.KernelCoding(dkcode.PCA(3), random_state=0).partial_fit(ROWS[[0] * 10])
    assert model.partial_fit(ROWS[::100]).transform(ROWS[:5]).shape == (5, 3)
    assert model.n_passes_ == 1


def test_a_kernel_stream_checks_its_parameters():
    model = dkcode.KernelKMeans(3, random_state=0).partial_fit(ROWS[::100])
    with pytest.raises(ValueError, match="K has changed to 5"):
        model.set_params(n_clusters=5).partial_fit(ROWS[1::100])
    with pytest.raises(ValueError, match="solver must be one of"):
        dkcode.KernelKMeans(3, solver="x").partial_fit(ROWS[::100])


def test_zero_rows_do_not_count_in_a_spherical_stream():
    rows, model = ROWS[::20], dkcode.KMeans(3, spherical=True, random_state=0)
    for part in (rows[::2], 0 * rows, rows[1::2]):
        model.partial_fit(np.vstack([part, 0 * part]))
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert model.loss_ == pytest.approx(true_loss(units, model.cluster_centers_), rel=0.02)


@pytest.mark.parametrize("model", [STREAMERS[0], STREAMERS[6]], ids=repr)
def test_clusters_keep_their_numbers(model):
    labels = seeded(model).fit(ROWS[::20]).labels_
    model = seeded(model).fit(ROWS[::20])
    for first in range(1, 4):
        assert np.mean(model.partial_fit(ROWS[first::20]).predict(ROWS[::20]) == labels) > 0.95


def test_a_wider_type_widens_the_model():
    rows = ROWS[::10] + 1e8
    model = KMeans(6, random_state=0).partial_fit(rows[:1].astype("f4")).partial_fit(rows)
    assert loss_on(model, rows) < 1.5 * KMeans(6, random_state=0).fit(rows).loss_


def test_a_slow_endless_iterator_ends_at_max_time():
    model = KMeans(2, max_time=0.05).fit(time.sleep(0.02) or ROWS[:3] for _ in iter(int, 1))
    assert model.n_samples_seen_ <= 9


def test_a_budget_on_weighted_rows_finds_the_weight(tmp_path):
    path = store(tmp_path / "x", ROWS, chunks=(250, 10))
    model = KMeans(1, solver="minibatch", max_iter=0.05, half_life=10, random_state=0).fit(path)
    assert loss_on(model, ROWS[-1000:]) < 3


def test_what_is_kept_does_not_grow_with_the_stream():
    rows, model, sizes = blobs(20_000), KMeans(6, random_state=0), []
    with memory_limit("1GB"):
        for _ in range(30):
            sizes.append(len(pickle.dumps(model.partial_fit(rows))))
    assert max(sizes[20:]) < 1.3 * max(sizes[:3])
    assert loss_on(model, rows) < 1.005 * KMeans(6, random_state=0).fit(rows).loss_


def test_forgetting_follows_drift():
    old = blobs(6000, 2, 3, spread=8)
    rows = np.vstack([old, old + 30])
    best = KMeans(3, random_state=0).fit(old).loss_
    assert loss_on(in_batches(KMeans(3, random_state=0), rows, 500), old + 30) > 2 * best
    forgetful = KMeans(3, half_life=300, random_state=0)
    for model in (in_batches(clone(forgetful), rows, 500), forgetful.fit(rows)):
        assert loss_on(model, old + 30) < 1.1 * best


def test_a_half_life_is_a_weight():
    weights = 0.5 ** (np.arange(len(ROWS))[::-1] / 3000)
    expected = PCA(3).fit(ROWS, sample_weight=weights)
    for model in (PCA(3, half_life=3000).fit(ROWS), in_batches(PCA(3, half_life=3000), ROWS, 700)):
        assert_allclose(model.components_, expected.components_, atol=1e-9)
        assert model.loss_ == pytest.approx(expected.loss_)
