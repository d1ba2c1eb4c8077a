import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, counted, mixtures, room_for_arrays, store
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone

import dkcode
from dkcode import NMF, PCA, KernelCoding, KernelKMeans, KMeans, certify, select_k, split

ROWS = mixtures(500, 6)
QUICK = {"solver": "full", "max_iter": 3, "random_state": 0}


def test_a_split_is_lazy_whole_and_the_same_for_any_layout(tmp_path, tune):
    tune(BLOCK_BYTES=20_000)
    rows = np.arange(6000.0).reshape(-1, 2)
    array, reads = counted(store(tmp_path / "x", rows, chunks=(170, 2)))
    training, held = split(array, 0.3, seed=1)
    assert not reads
    assert held.shape == held.compute().shape
    assert_array_equal(np.sort(np.vstack([training.compute(), held.compute()]), axis=0), rows)
    assert np.histogram(held.compute()[:, 0], 3)[0] == pytest.approx([300] * 3, rel=0.2)
    assert_array_equal(split(da.from_array(rows, 999), 0.3, seed=1)[1], held)
    assert_array_equal(split(csr_array(rows), 0.3, seed=1)[1].compute().toarray(), held)
    fewer = split(rows[:1000], 0.3, seed=1)[1].compute()
    assert_array_equal(fewer, held.compute()[: len(fewer)])
    assert not np.array_equal(split(rows, 0.3, seed=2)[1].compute(), held.compute())


@pytest.mark.parametrize(("true_k", "width"), [(3, 2), (5, 2), (7, 10)])
def test_the_planted_k_is_recommended(true_k, width):
    angles = 2 * np.pi * np.arange(true_k) / true_k
    rows = np.random.default_rng(0).normal(size=(200 * true_k, width))
    rows[:, :2] += 15 * np.repeat(np.c_[np.cos(angles), np.sin(angles)], 200, axis=0)
    found = select_k(KMeans(random_state=0), rows, range(2, 10))
    assert found.k == true_k
    assert f"K = {true_k} is the elbow" in str(found)


def test_the_planted_rank_is_recommended():
    rows = blobs(600, 4) @ np.random.default_rng(0).normal(size=(4, 20)) + 0.1 * blobs(600, 20, 1)
    assert select_k(PCA(), rows, range(1, 9)).k == 4


@pytest.mark.parametrize("ks", [range(1, 7), [2, 4, 8, 16], [2, 3]])
def test_data_without_structure_has_no_clear_answer(ks):
    found = select_k(KMeans(random_state=0), blobs(1500, 3, 1), ks)
    assert found.k is None
    assert found.reason.startswith("No clear answer")


def test_a_target_is_met_by_the_bound_and_not_by_the_mean():
    table = select_k(PCA(), ROWS, [1, 2, 3]).table
    assert select_k(PCA(), ROWS, [1, 2, 3], target=table[1].upper).k == 2
    assert select_k(PCA(), ROWS, [1, 2, 3], target=0.999 * table[1].upper).k == 3
    assert select_k(PCA(), ROWS, [1, 2, 3], target=1.001 * table[2].held_out_loss).k is None


@pytest.mark.parametrize(
    "estimator",
    [
        KMeans(n_init=2, **QUICK),
        PCA(),
        NMF(solver="minibatch", random_state=0),
        dkcode.SparseCoding(**QUICK),
        dkcode.DictionaryLearning(n_nonzero_coefs=1, **QUICK),
        KernelKMeans(n_landmarks=15, random_state=0),
        KernelKMeans(n_landmarks=15, **QUICK),
        KernelCoding(PCA(), n_landmarks=15, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_the_table_is_true_of_the_models_and_shares_delta(estimator, tmp_path):
    found = select_k(estimator, ROWS, [4, 2, 3], delta=0.06)
    training, held = (part.compute() for part in split(ROWS))
    for row in found.table:
        found.models[row.k].save(tmp_path / "m")
        model = dkcode.load(tmp_path / "m")
        assert len(model.components_) == row.k
        assert row.training_loss == pytest.approx(model.reconstruction_error(training).mean())
        assert row.held_out_loss == pytest.approx(model.reconstruction_error(held).mean())
        alone = certify(model, held, 0.02, held_out=True, two_sided=True)
        assert_allclose([row.lower, row.upper], [alone.lower, alone.upper])
    assert list(pd.DataFrame(found.table).k) == [2, 3, 4]
    assert not hasattr(estimator, "loss_")


def test_column_names_reach_the_models():
    frame = pd.DataFrame(ROWS, columns=list("abcdef"))
    assert list(select_k(PCA(), frame, [1, 2]).models[1].feature_names_in_) == list("abcdef")


@pytest.mark.parametrize("estimator", [KMeans(5, random_state=0), PCA(5)])
def test_eight_values_take_at_most_twice_the_reads_of_one_fit(estimator, tmp_path):
    rows = blobs(300_000, 16, 5, spread=9, dtype=np.float32)
    array, reads = counted(store(tmp_path / "x", rows, chunks=(5000, 16)))
    with room_for_arrays("15MB"):
        alone = clone(estimator).fit(array)
        one = max(reads.values())
        reads.clear()
        found = select_k(estimator, array, range(2, 10))
    assert one == alone.n_passes_
    assert max(reads.values()) == found.n_passes <= 2 * one
    assert found.models[5].loss_ == pytest.approx(alone.loss_, 5e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ks": []}, "at least one K"),
        ({"ks": [1.5]}, "Each K must be"),
        ({"ks": [2], "held_out": 1}, "held_out must be"),
        ({"ks": [2], "held_out": 1e-9}, "would be held out"),
        ({"ks": [2, 450]}, "more than the number of rows"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        select_k(KMeans(), ROWS, **settings)
