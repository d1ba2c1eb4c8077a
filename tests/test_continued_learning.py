"""New kinds of rows are learnt, old ones are not forgotten, and atoms keep their numbers."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone

from dkcode import NMF, PCA, DictionaryLearning, KernelCoding, KernelKMeans, KMeans, SparseCoding

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_searches(tune):
    tune(FREE_WORK=2**28)


def kind_of_rows(seed, n_rows, n_parts=3, width=16):
    """Mixes of two out of a few parts, which differ with the seed."""
    rng = np.random.default_rng(seed)
    parts = rng.random((n_parts, width)) ** 6
    is_used = np.argsort(rng.random((n_rows, n_parts))) < 2
    rows = (rng.exponential(size=is_used.shape) * is_used) @ parts
    return rows + 0.1 * rng.random((n_rows, width))


def clusters(places, size):
    rng = np.random.default_rng(0)
    return np.repeat(places, size, axis=0) + rng.normal(size=(len(places) * size, len(places[0])))


def loss_on(model, rows):
    return model.reconstruction_error(rows).mean()


def reloaded(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    ("n_old", "n_new", "scale", "form"),
    [
        (400, 400, 1, np.asarray),
        pytest.param(1000, 60, 1, csr_array, marks=slow),
        pytest.param(60, 1000, 1, np.asarray, marks=slow),
        pytest.param(400, 400, 0.3, np.asarray, marks=slow),
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        NMF(6),
        SparseCoding(6),
        DictionaryLearning(6, alpha=0.05),
        DictionaryLearning(6, n_nonzero_coefs=2),
        KMeans(6),
    ],
    ids=repr,
)
def test_new_kinds_of_rows_after_a_fit(model, n_old, n_new, scale, form):
    old, new = kind_of_rows(1, n_old), scale * kind_of_rows(2, n_new)
    rows, model = np.vstack([old, new]), clone(model).set_params(random_state=0)
    updated = reloaded(clone(model).fit(form(old))).partial_fit(form(new))
    assert loss_on(updated, rows) < 1.2 * model.fit(rows).loss_
    assert updated.loss_ == pytest.approx(loss_on(updated, rows), rel=0.4)


@pytest.mark.parametrize("half_life", [None, pytest.param(300, marks=slow)])
@pytest.mark.parametrize(
    "model",
    [
        KMeans(4),
        NMF(3),
        KernelKMeans(4, n_landmarks=30),
        KernelCoding(PCA(2), gamma=0.01, n_landmarks=30),
        pytest.param(KernelKMeans(4, kernel="linear"), marks=slow),
        pytest.param(KernelCoding(NMF(3, atoms="acute"), gamma=0.01, n_landmarks=20), marks=slow),
    ],
    ids=repr,
)
def test_a_chain_of_saved_models_ends_near_an_unsaved_one(model, half_life):
    rows = clusters(5 + 8 * np.eye(6)[:4], 200)
    kept = clone(model).set_params(random_state=0, half_life=half_life)
    saved = clone(kept)
    for batch in np.split(rows, 5):
        kept, saved = kept.partial_fit(batch), reloaded(saved.partial_fit(batch))
    weights = 0.5 ** (np.arange(len(rows))[::-1] / (half_life or np.inf))
    ours, theirs = (
        np.average(m.reconstruction_error(rows), weights=weights) for m in (saved, kept)
    )
    assert ours == pytest.approx(theirs, rel=0.2)
    assert saved.loss_ == pytest.approx(ours, rel=0.4)


@pytest.mark.parametrize("between", [lambda model: model, reloaded], ids=["kept", "saved"])
@pytest.mark.parametrize("model", [KMeans(5), KernelKMeans(5, n_landmarks=30)], ids=repr)
def test_clusters_keep_their_numbers_when_larger_ones_arrive(model, between):
    old = clusters([[0, 0], [30, 0], [0, 30]], 60)
    model = clone(model).set_params(random_state=0).partial_fit(old)
    before = model.predict(old).reshape(3, -1)
    model = between(model).partial_fit(clusters([[60, 0], [0, 60]], 150))
    commonest = [np.bincount(labels).argmax() for labels in before]
    assert_array_equal(model.predict(old), np.repeat(commonest, 60))


@pytest.mark.parametrize(
    "model",
    [
        NMF(4),
        DictionaryLearning(4, n_nonzero_coefs=1),
        KernelCoding(DictionaryLearning(4, n_nonzero_coefs=1), gamma=0.02, n_landmarks=20),
    ],
    ids=repr,
)
def test_atoms_keep_their_numbers_and_signs(model):
    places = 0.5 + 20 * np.eye(6)[:4]
    old, new = np.abs(clusters(places[:3], 50)), np.abs(clusters(places[3:], 400))
    model = clone(model).set_params(random_state=0).partial_fit(old)
    before, after = model.transform(old), model.partial_fit(new).transform(old)
    # The spare atom shares one kind of rows with another, and only one of those two lives on.
    agreement = np.einsum("ij,ij->j", before, after) / np.square(before).sum(axis=0)
    assert np.sort(agreement)[1] > 0.9
    assert loss_on(model, new) < 2 * loss_on(model, old)


def test_kernel_components_keep_their_signs():
    rows = np.random.default_rng(0).normal(size=(1200, 3)) * [3, 2, 0.1]
    model = KernelCoding(PCA(2), gamma=0.01, n_landmarks=20, random_state=0)
    first = model.partial_fit(rows[:150]).transform(rows)
    for batch in np.split(rows[150:], [150, 450]):
        assert (np.einsum("ij,ij->j", first, model.partial_fit(batch).transform(rows)) > 0).all()


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_earlier_rows_on_the_sphere_pull_only_as_hard_as_their_mean(method):
    """Scattered directions have a short mean, though their centre has length one."""
    rng = np.random.default_rng(0)
    old, new = (0.3 * rng.normal(size=(2000, 200)) + np.eye(200)[axis] for axis in (0, 1))
    model = reloaded(getattr(KMeans(1, spherical=True, random_state=0), method)(old))
    both = np.vstack([old, new])
    mean = (both / np.linalg.norm(both, axis=1, keepdims=True)).mean(axis=0)
    found = model.partial_fit(new).cluster_centers_[0]
    assert found == pytest.approx(mean / np.linalg.norm(mean), abs=1e-3)


def test_rows_without_weight_age_the_earlier_ones():
    model = KMeans(1, half_life=100, random_state=0).partial_fit(np.zeros((100, 1)))
    model.partial_fit(np.zeros((1000, 1)), sample_weight=np.zeros(1000))
    model.partial_fit(np.ones((100, 1)))
    assert model.cluster_centers_[0, 0] == pytest.approx(1 / (1 + 2**-11))
