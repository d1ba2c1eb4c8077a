"""Files and pickles hold no training rows beyond those that encoding needs."""

import copy
import json
import pickle
import stat

import dask.array as da
import numpy as np
import pytest
from helpers import assert_same_model, mixtures
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone

import dkcode
from dkcode import NMF, PCA, KernelCoding, KernelKMeans, KMeans
from dkcode.cli.main import main

ROWS = np.random.default_rng(0).random((240, 5)) + np.repeat(4 * np.eye(5)[:3], 80, axis=0)
QUICK = {"solver": "full", "max_iter": 3}
#: Each with the number of rows that it needs.
MODELS = [
    (KMeans(3, init=ROWS[::80]), 0),
    (NMF(init=ROWS[::80], **QUICK), 0),
    (PCA(2), 0),
    (KernelKMeans(3, solver="nystroem", init=ROWS[::80], n_landmarks=12, random_state=0), 12),
    (KernelCoding(PCA(2), n_landmarks=12, random_state=0), 12),
    (KernelCoding(NMF(atoms="acute", init=ROWS[::80], **QUICK), n_landmarks=12), 12),
]


@pytest.fixture(autouse=True)
def short_searches(tune):
    tune(FREE_WORK=2**24)


def n_rows_in(stored, rows=ROWS):
    return sum(row.tobytes() in stored for row in rows)


def is_private(path):
    return stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(("model", "n_needed"), MODELS, ids=lambda value: type(value).__name__)
def test_only_needed_rows_are_saved_unless_asked(model, n_needed, method, tmp_path, capsys):
    model, path = getattr(clone(model), method)(ROWS), tmp_path / "m"
    for keep_rows in (False, True):
        path.touch()
        path.chmod(0o644)
        model.save(path, keep_rows=keep_rows)
        n_found = n_rows_in(path.read_bytes())
        assert n_found >= n_needed if keep_rows else n_found == n_needed
        assert is_private(path) == (n_found > 0)
        assert main(["info", str(path), "--json"]) == 0
        # The three rows of init are counted on their own.
        assert json.loads(capsys.readouterr().out)["training_rows_held"] - n_found in (0, 3)
        assert_array_equal(dkcode.load(path).transform(ROWS), model.transform(ROWS))
    assert n_rows_in(stored := pickle.dumps(model)) == n_needed
    assert pickle.loads(stored).partial_fit(ROWS[:1]).transform(ROWS).shape[1] in (2, 3)
    assert_same_model(dkcode.load(path).partial_fit(ROWS + 1), model.partial_fit(ROWS + 1))


def duplicate(model):
    return pickle.loads(pickle.dumps(model))


def test_a_deep_copy_leaves_nothing_out():
    model = KMeans(3, init=ROWS[:3]).fit(da.from_array(ROWS, 80))
    assert_array_equal(copy.deepcopy(model).labels_, model.labels_)
    twin = copy.deepcopy(model.partial_fit(ROWS + 1))
    assert_array_equal(twin.init, ROWS[:3])
    assert_same_model(twin.partial_fit(ROWS + 9), model.partial_fit(ROWS + 9))


def test_lazy_labels_and_a_lazy_init_stay_behind():
    data = da.from_array(ROWS, 80)
    model = KMeans(3, init=data[::80]).fit(data)
    twin = duplicate(model)
    assert not hasattr(twin, "labels_")
    assert twin.init == "k-means++"
    assert not n_rows_in(pickle.dumps(model))
    assert_array_equal(twin.predict(ROWS), model.labels_)
    assert copy.copy(model).labels_ is model.labels_
    assert_array_equal(duplicate(model.fit(ROWS)).labels_, model.labels_)
    assert_array_equal(duplicate(clone(model)).init, ROWS[::80])


def test_atoms_that_were_given_stay(tmp_path):
    atoms = mixtures(3, 5)
    NMF(init=atoms, max_iter=0).fit(ROWS).save(tmp_path / "m")
    assert_array_equal(dkcode.load(tmp_path / "m").fit(ROWS).components_, atoms)


def test_an_exact_model_gives_up_rows_that_came_later(tmp_path):
    model = KernelKMeans(3, n_landmarks=12, random_state=0).fit(ROWS[::2])
    model.partial_fit(ROWS[1::40]).save(tmp_path / "m")
    assert model.solver_ == "exact"
    assert n_rows_in((tmp_path / "m").read_bytes()) == 120
    loaded = dkcode.load(tmp_path / "m").partial_fit(ROWS[1::2])
    assert_array_equal(loaded.predict(ROWS), model.predict(ROWS))


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_no_mean_is_a_repeated_or_a_heavy_row(form):
    rows, weights = np.repeat(ROWS[::4], 20, axis=0), np.ones(1200)
    weights[::100] = 1e4
    model = KMeans(1, random_state=0).partial_fit(form(rows), sample_weight=weights)
    model = pickle.loads(pickle.dumps(model))
    gaps = np.abs(model._stream.anchor.points[:, None] - rows).max(axis=2)
    assert gaps.min() > 0.01
