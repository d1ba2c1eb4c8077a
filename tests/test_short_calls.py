"""Calls on few rows take short cuts, which must change no result."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, squared_distances, true_loss
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from dkcode import NMF, PCA, CodingScheme, KMeans, load
from dkcode.codebooks import NonNegative

ROWS = np.abs(blobs(3000, 40))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("model", [KMeans(5), PCA(5), PCA(5, whiten=True), NMF(5)], ids=repr)
def test_few_rows_get_what_many_do(model, dtype, tune):
    rows = ROWS.astype(dtype)
    expected = model.fit(rows[:300]).transform(da.from_array(rows, (50, -1))).compute()
    tune(PLAIN_TILE_NUMBERS=10_000, WORK_TO_SHARE=0)
    for n_rows in (1, 70, 3000):
        for few in (rows[:n_rows], scipy.sparse.coo_array(rows[:n_rows])):
            codes = model.transform(few)
            assert codes.dtype == dtype
            assert_allclose(codes, expected[:n_rows], atol=300 * np.finfo(dtype).eps ** 0.8)


def test_few_rows_are_checked():
    model = KMeans(3).fit(ROWS[:50])
    with pytest.raises(ValueError, match="NaN at row 1, column 0"):
        model.predict(ROWS[:2] * [[1], [np.nan]])
    with pytest.raises(ValueError, match="X has 39 features, but KMeans is expecting 40"):
        model.predict(ROWS[:2, 1:])


def test_centres_that_are_changed_in_place_count_at_once():
    model = KMeans(4, random_state=0).fit(ROWS[:200])
    for _ in range(2):
        distances = squared_distances(ROWS, model.cluster_centers_)
        assert_array_equal(model.predict(ROWS), distances.argmin(axis=1))
        assert_allclose(model.transform(ROWS), np.sqrt(distances))
        model.cluster_centers_[:] = ROWS[-4:] + 1


def test_blas_gets_its_threads_back_when_the_first_call_in_is_not_the_last_out():
    entered, may_leave = ([threading.Event(), threading.Event()] for _ in range(2))

    class Waiting(NonNegative):
        def encode(self, correlations, gram):
            if (turn := len(correlations) - 1) < 2:
                entered[turn].set()
                may_leave[turn].wait(30)
            return super().encode(correlations, gram)

    model = CodingScheme(init=ROWS[:3], codebook=Waiting(), max_iter=0).fit(ROWS[:9])
    before, calls = threadpool_info(), []
    with ThreadPoolExecutor(2) as pool:
        for turn in range(2):
            calls.append(pool.submit(model.transform, ROWS[: turn + 1]))
            assert entered[turn].wait(30)
        for turn in range(2):
            may_leave[turn].set()
            calls[turn].result()
    assert threadpool_info() == before


def test_a_batch_is_labelled_as_it_was_and_is_never_stored(tmp_path):
    model, buffer = KMeans(4, random_state=0).partial_fit(ROWS[:100]), ROWS[100:300].copy()
    model.partial_fit(buffer)
    buffer[:] = 0
    copy(model).save(tmp_path / "model.npz")
    assert not hasattr(load(tmp_path / "model.npz"), "labels_")
    pickled = pickle.dumps(copy(model))
    assert ROWS[150].tobytes() not in pickled
    for each in (pickle.loads(pickled), model):
        assert_array_equal(each.labels_, model.predict(ROWS[100:300]))
    assert len(model.partial_fit(ROWS[:7]).labels_) == 7
    assert len(model.partial_fit(ROWS[:7]).fit(ROWS[:50]).labels_) == 50
    assert not hasattr(KMeans(), "labels_")


def test_copies_of_a_stream_go_their_own_ways():
    def after(*batches):
        model = KMeans(4, random_state=0)
        for batch in batches:
            model.partial_fit(batch)
        return model

    first, second, other, last = ROWS[:100], ROWS[100:110], ROWS[110:120] + 9, ROWS[200:400]
    twin = copy(model := after(first))
    model.partial_fit(second)
    twin.partial_fit(other)
    expected = after(first, second, last).cluster_centers_
    assert_array_equal(model.partial_fit(last).cluster_centers_, expected)


@pytest.mark.parametrize("n_late", [3, 600])
def test_a_long_steady_stream_notices_a_late_cluster(n_late):
    rows = blobs(24_000, 4, n_blobs=5, spread=4)
    late = blobs(n_late, 4, n_blobs=1) + 1500 / n_late + 25
    everything, model = np.vstack([rows, late]), KMeans(6, random_state=0)
    for batch in np.split(everything, range(600, 24_001, 600)):
        model.partial_fit(batch)
    whole = KMeans(6, random_state=0).fit(everything).loss_
    assert true_loss(everything, model.cluster_centers_) < 1.02 * whole
    assert model.loss_ == pytest.approx(whole, rel=0.05)
