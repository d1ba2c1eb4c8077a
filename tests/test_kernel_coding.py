import warnings
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import Simplex, blobs, store
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import KernelPCA
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel

import dkcode
from dkcode import NMF, PCA, CodingScheme, DictionaryLearning, KernelCoding, KMeans, SparseCoding

ROWS, NEW = np.abs(blobs(200, 4)), np.abs(blobs(30, 4, seed=1))
QUICK = {"solver": "full", "max_iter": 3}


@pytest.mark.parametrize("kernel", ["rbf", "poly", "cosine", "precomputed"])
def test_kernel_pca_equals_scikit_learns(kernel):
    rows, new = ROWS, NEW
    if kernel == "precomputed":
        rows, new = rbf_kernel(ROWS), rbf_kernel(NEW, ROWS)
    reference = KernelPCA(3, kernel=kernel, gamma=0.1, eigen_solver="dense").fit(rows)
    model = KernelCoding(
        PCA(3), kernel=kernel, gamma=0.1 if kernel in ("rbf", "poly") else None
    ).fit(rows)
    codes, expected = model.transform(new), reference.transform(new)
    assert_allclose(codes * np.sign(codes[0] * expected[0]), expected, atol=1e-5)
    assert_allclose(model.estimator_.singular_values_**2, reference.eigenvalues_, rtol=1e-7)


@pytest.mark.parametrize(
    "inner",
    [
        PCA(3, center=False),
        NMF(3, atoms="acute", **QUICK),
        SparseCoding(5, init=ROWS[:5], **QUICK),
        DictionaryLearning(5, alpha=0.05, solver="minibatch"),
    ],
    ids=repr,
)
def test_errors_are_those_of_the_whole_hilbert_space(inner, tmp_path):
    weights, path = np.arange(200) % 3, store(tmp_path / "x", ROWS, chunks=(70, 4))
    model = KernelCoding(inner, n_landmarks=12, random_state=0).fit(path, sample_weight=weights)
    model.save(tmp_path / "m")
    model = dkcode.load(tmp_path / "m")
    codes = model.transform(path)
    assert isinstance(codes, da.Array)
    kernel, mixes = partial(rbf_kernel, gamma=model.gamma_), codes.compute() @ model.components_
    errors = 1 + np.sum(
        mixes * (mixes @ kernel(model.landmarks_) - 2 * kernel(ROWS, model.landmarks_)), 1
    )
    assert_allclose(model.reconstruction_error(ROWS), errors, atol=1e-9)
    assert model.loss_ == pytest.approx(np.average(errors, weights=weights))
    assert model.score(ROWS) == pytest.approx(-errors.mean())
    assert model.estimator_.loss_ < model.loss_ < 0.6
    assert not hasattr(inner, "loss_")


def test_the_linear_kernel_gives_the_plain_scheme():
    inner = DictionaryLearning(6, alpha=0.2, init=ROWS[:6], **QUICK)
    model = KernelCoding(inner, kernel="linear").fit(ROWS)
    assert_allclose(model.transform(NEW), inner.fit(ROWS).transform(NEW), atol=1e-7)
    assert_allclose(model.history_, inner.history_)


@pytest.mark.filterwarnings("error:Column")
@pytest.mark.parametrize("large", [np.s_[:, 0], np.s_[7]], ids=["column", "row"])
def test_float32_rows_beside_large_values_have_their_true_loss(large):
    rows = np.random.default_rng(0).normal(size=(500, 6)).astype(np.float32)
    rows[large] *= 2e5
    spectrum = np.linalg.svd(rows - rows.mean(axis=0, dtype=float), compute_uv=False)
    expected = pytest.approx(np.sum(spectrum[2:] ** 2) / len(rows), rel=1e-3)
    model = KernelCoding(PCA(2), kernel="linear", random_state=0).fit(rows)
    assert model.loss_ == expected
    assert model.reconstruction_error(rows).mean() == expected


def test_the_rounding_of_one_far_row_is_not_taken_for_loss():
    rows = (np.random.default_rng(1).normal(size=(30_000, 8)) * np.arange(1, 9)).astype(np.float32)
    rows[-7] = 1e13
    model = KernelCoding(PCA(3), kernel="linear", random_state=1).fit(rows)
    assert model.loss_ == pytest.approx(PCA(3).fit(rows).loss_, rel=1e-3)


@pytest.mark.parametrize("kernel", ["linear", "cosine", "poly"])
def test_a_column_that_drowns_the_others_is_named_and_the_advice_works(kernel):
    rows, model = ROWS * [1, 1, 1e9, 1], KernelCoding(PCA(1), kernel=kernel, random_state=0)
    with pytest.warns(UserWarning, match=r"Column 2 .* 3 of the others"):
        model.fit(rows)
    with warnings.catch_warnings(action="error"):
        loss = model.fit(dkcode.open_data(rows, scale="standard")).loss_
    assert loss == pytest.approx(model.fit((ROWS - ROWS.mean(0)) / ROWS.std(0)).loss_)


def test_an_own_codebook_in_an_own_kernel_on_workers(cluster, tmp_path):
    inner = CodingScheme(3, codebook=Simplex(), **QUICK)
    model = KernelCoding(inner, kernel=rbf_kernel, n_landmarks=10, random_state=0)
    data = da.from_array(ROWS, 60)
    with dask.config.set(scheduler="threads"):
        expected = model.fit_transform(data).compute()
    model.fit(data).save(tmp_path / "m")
    loaded = dkcode.load(tmp_path / "m", codebook=Simplex(), kernel=rbf_kernel)
    assert_array_equal(loaded.transform(data).compute(), expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KernelCoding(NMF(2)), 'atoms="acute"'),
        (KernelCoding(KMeans(2)), "use KernelKMeans"),
        (KernelCoding(PCA(5), kernel="linear"), "4 dimensions that the landmarks span"),
        (KernelCoding(SparseCoding(init=np.eye(3))), "init has 3 columns"),
    ],
)
def test_mistakes_are_named(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(ROWS)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-1, "Negative")])
def test_bad_rows_are_named_in_transform(value, message):
    rows = ROWS.copy()
    rows[150, 2] = value
    with pytest.raises(ValueError, match=f"{message}.* row 150, column 2"):
        KernelCoding(PCA(2), kernel="chi2").fit(ROWS).transform(rows)


def test_an_iterator_of_too_few_rows_gives_no_model():
    with pytest.raises(NotFittedError, match="needs more rows"):
        KernelCoding(PCA(5)).fit(iter([np.eye(3, 4)]))
