"""NMF, sparse coding, dictionary learning and the general form."""

import dask
import dask.array as da
import numpy as np
import pytest
import sklearn.decomposition
from helpers import SOLVERS, Simplex, blobs, counted, memory_limit, mixtures, schemes, store
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import nnls
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

import dkcode
from dkcode import NMF, PCA, CodingScheme, DictionaryLearning, KMeans, SparseCoding
from dkcode.codebooks import Codebook, Linear, OneHot
from dkcode.operators import FreeAtoms, OrthonormalAtoms

ROWS = mixtures()
each_scheme = pytest.mark.parametrize("model", schemes(), ids=repr)


def adjusted(model, **settings):
    return clone(model).set_params(**settings)


@each_scheme
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_reported_losses_are_those_of_the_returned_atoms(model, solver):
    weights = np.arange(len(ROWS)) % 3
    model = adjusted(model, solver=solver, max_iter=2).fit(ROWS, sample_weight=weights)
    codes = model.transform(ROWS)
    errors = np.square(ROWS - codes @ model.components_).sum(axis=1)
    loss = np.average(errors, weights=weights)
    assert_allclose(model.reconstruction_error(ROWS), errors, atol=1e-10)
    assert_allclose(model.inverse_transform(codes), codes @ model.components_)
    assert_allclose([model.loss_, -model.score(ROWS, sample_weight=weights)], loss)
    if getattr(model, "alpha", 1) != 1:
        loss = loss / 2 + model.alpha * np.average(np.abs(codes).sum(axis=1), weights=weights)
    assert model.objective_ == pytest.approx(loss)
    if solver != "minibatch":  # whose short history is of averages over a few batches
        assert model.objective_ <= model.history_.min() * (1 + 1e-9)


@pytest.mark.parametrize(
    "model",
    [
        *schemes(10)[:-1],
        SparseCoding(3, p=1.5, random_state=0),
        CodingScheme(4, codebook=Simplex(), operators=FreeAtoms(), random_state=0),
    ],
    ids=repr,
)
def test_full_passes_never_raise_the_objective(model):
    model = adjusted(model, solver="full", max_iter=12, tol=0).fit(ROWS[:150])
    objectives = np.append(model.history_, model.objective_)
    assert (np.diff(objectives) <= 1e-9 * objectives[0]).all()
    assert objectives[-1] < 0.9999 * objectives[0]


def test_omp_returns_its_best_iterate():
    rows, rises = blobs(150, 6), 0
    for seed in range(6):
        settings = {"solver": "full", "max_iter": 40, "tol": 0, "random_state": seed}
        model = DictionaryLearning(12, n_nonzero_coefs=3, **settings).fit(rows)
        rises += model.history_[-1] > model.history_.min()
        assert model.reconstruction_error(rows).mean() <= model.history_.min() * (1 + 1e-12)
    assert rises


@each_scheme
def test_a_weight_of_two_counts_a_row_twice(model):
    weights = np.arange(len(ROWS)) % 3
    model = adjusted(model, solver="full", init=ROWS[:3], max_iter=4)
    expected = model.fit(np.repeat(ROWS, weights, axis=0)).components_
    assert_allclose(model.fit(ROWS, sample_weight=weights).components_, expected, atol=1e-9)


@each_scheme
def test_given_atoms_encode_without_training(model):
    atoms = 3 * ROWS[:5]
    model = adjusted(model, n_components=None, init=atoms, max_iter=0).fit(ROWS[:2].astype("f4"))
    assert_array_equal(model.components_, atoms)
    assert model.n_iter_ == 0
    assert model.transform(ROWS).shape == (len(ROWS), 5)


@each_scheme
def test_a_store_gives_lazy_results_equal_to_those_in_memory(model, tmp_path, tune):
    tune(BLOCK_BYTES=10_000)
    rows = ROWS.astype(np.float32)
    array, reads = counted(store(tmp_path / "x", rows, chunks=(70, 8)))
    model = adjusted(model, solver="full", init=rows[:3], max_iter=3)
    expected = model.fit_transform(rows)
    model.fit(array).save(tmp_path / "model.npz")
    model, n_reads = dkcode.load(tmp_path / "model.npz"), reads.total()
    codes = model.transform(array)
    restored = model.inverse_transform(codes)
    assert reads.total() == n_reads
    assert codes.dtype == restored.dtype == model.components_.dtype == np.float32
    assert_allclose(codes.compute(), expected, atol=1e-3)
    assert_allclose(restored.compute(), expected @ model.components_, atol=1e-3)


@pytest.mark.parametrize("model", [NMF(4), SparseCoding(4), DictionaryLearning(4, alpha=0.1)])
def test_a_sorted_store_beyond_the_budget_fits_as_well_as_rows_in_memory(model, tmp_path):
    rows = mixtures(60_000, 16, 6, dtype=np.float32)
    rows = rows[np.argsort(rows[:, 0] / rows.sum(axis=1))]
    array, reads = counted(store(tmp_path / "x", rows, chunks=(1000, 16)))
    model = adjusted(model, random_state=0)
    expected = model.fit(rows[::10]).score(rows)
    with memory_limit("452MB"), pytest.raises(MemoryError, match="needs a memory limit") as refusal:
        model.fit(array)
    with memory_limit(str(refusal.value).split("limit of ")[1].split()[0]):
        model.fit(array)
    assert model.loss_ < -1.02 * expected
    assert max(reads.values()) == model.n_passes_ <= 9


@pytest.mark.parametrize(
    "model",
    [*schemes()[::3], CodingScheme(3, codebook=Simplex(), operators=FreeAtoms(), random_state=0)],
    ids=repr,
)
def test_workers_give_the_bits_that_threads_give(model, cluster, tmp_path, tune):
    tune(BLOCK_BYTES=10_000)
    path = store(tmp_path / "x", ROWS, chunks=(100, 8))
    model = adjusted(model, solver="full", max_iter=3)
    with dask.config.set(scheduler="threads"):
        expected = model.fit_transform(path).compute()
    assert_array_equal(model.fit_transform(path).compute(), expected)


@each_scheme
def test_dead_atoms_are_revived(model):
    rows = np.pad(ROWS, ((0, 0), (0, 2)))
    start = np.vstack([rows[0], np.eye(10)[-2:]])  # no row has anything in the last columns
    model = adjusted(model, solver="full", init=start, max_iter=5).fit(rows)
    assert np.abs(model.transform(rows)).sum(axis=0).min() > 0.1


class PlainOneHot(Codebook):
    encode = OneHot.encode


@pytest.mark.parametrize("codebook", [OneHot(), PlainOneHot()])
def test_the_one_hot_codebook_gives_kmeans(codebook):
    rows, settings = blobs(), {"solver": "full", "init": blobs()[:6], "max_iter": 5, "tol": 0}
    expected = KMeans(6, **settings).fit(rows)
    model = CodingScheme(codebook=codebook, operators=FreeAtoms(), **settings).fit(rows)
    assert_allclose(model.components_, expected.cluster_centers_)
    assert_allclose(model.history_, expected.history_)
    assert_array_equal(model.transform(rows).argmax(axis=1), expected.labels_)


@pytest.mark.parametrize("solver", ["auto", "full"])
def test_the_linear_codebook_gives_uncentred_pca(solver):
    rows = blobs(600, 7) * [6, 5, 4, 1, 1, 1, 1]
    expected = PCA(3, center=False).fit(rows)
    parts = {"codebook": Linear(), "operators": OrthonormalAtoms()}
    model = CodingScheme(3, **parts, solver=solver, tol=1e-12, random_state=0).fit(rows)
    assert model.loss_ == pytest.approx(expected.loss_, rel=1e-5)
    assert_allclose(np.linalg.svd(model.components_ @ expected.components_.T)[1], 1, atol=1e-4)


def worst_match(planted, model):
    return np.abs(planted @ model.components_.T).max(axis=1).min()


@pytest.mark.parametrize("seed", [0, 1, 4])  # about one in ten leaves SparseCoding an atom short
@pytest.mark.parametrize(
    "model",
    [
        DictionaryLearning(30, alpha=0.2),
        DictionaryLearning(30, n_nonzero_coefs=3),
        SparseCoding(30),
    ],
    ids=repr,
)
def test_a_planted_overcomplete_dictionary_is_recovered(model, seed):
    rng = np.random.default_rng(seed)
    atoms = rng.normal(size=(30, 20))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    codes = rng.normal(size=(3000, 30)) * (rng.random((3000, 30)).argsort(axis=1) < 3)
    rows = codes @ atoms + 0.01 * rng.normal(size=(3000, 20))
    assert worst_match(atoms, adjusted(model, random_state=seed).fit(rows)) > 0.97


@pytest.mark.parametrize("kind", ["nonnegative", "acute"])
def test_planted_parts_are_recovered(kind):
    rng = np.random.default_rng(0)
    atoms = rng.random((5, 30)) * (np.arange(30) % 5 == np.arange(5)[:, None])
    if kind == "acute":
        atoms = atoms @ np.linalg.qr(rng.normal(size=(30, 30))).Q
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    rows = (rng.random((1000, 5)) * (rng.random((1000, 5)) < 0.5)) @ atoms
    model = NMF(5, atoms=kind, random_state=0).fit(rows)
    assert worst_match(atoms, model) > 0.999
    assert (model.components_ @ model.components_.T).min() > -1e-8


@pytest.mark.filterwarnings("ignore")
def test_default_nmf_is_no_worse_than_scikit_learns():
    rows = load_digits().data
    reference = sklearn.decomposition.NMF(10, random_state=0).fit(rows).reconstruction_err_
    assert NMF(10, random_state=0).fit(rows).reconstruction_err_ <= 1.001 * reference


@pytest.mark.parametrize("chunks", [1, 7, 30])
def test_nearly_collinear_rows_get_the_codes_of_nnls(chunks):
    rng = np.random.default_rng(0)
    rows = rng.random((30, 1)) * [1, 2, 3] + 1e-3 * rng.random((30, 3))
    model = NMF(2, random_state=0)
    codes = model.fit_transform(da.from_array(rows, chunks)).compute()
    assert_allclose(codes, model.transform(rows))
    assert_allclose(codes, [nnls(model.components_.T, row)[0] for row in rows], atol=1e-7)


@pytest.mark.parametrize("wrap", [np.asarray, csr_array])
def test_the_loss_is_true_beside_a_huge_column(wrap):
    rows = ROWS.copy()
    rows[:, 0] = 1.7e9 + 1e6 * rows[:, 0]
    model = NMF(3, solver="full", max_iter=3, random_state=0).fit(wrap(rows))
    errors = np.square(rows - model.transform(wrap(rows)) @ model.components_).sum(axis=1)
    assert model.loss_ == pytest.approx(errors.mean(), 1e-4)


def test_the_automatic_radius_is_the_root_mean_square_length():
    weights = np.arange(len(ROWS)) % 4
    model = SparseCoding(12, solver="full", max_iter=2).fit(ROWS, sample_weight=weights)
    assert model.radius_**2 == pytest.approx(np.average((ROWS**2).sum(axis=1), weights=weights))
    assert np.abs(model.transform(10 * ROWS)).sum(axis=1).max() == pytest.approx(model.radius_)


@pytest.mark.parametrize("model", [SparseCoding(12), DictionaryLearning(12, alpha=0.1)])
def test_csr_codes(model, tmp_path):
    model = adjusted(model, solver="full", max_iter=2).fit(ROWS)
    expected = model.transform(ROWS)
    codes = model.set_params(sparse_output=True).transform(ROWS)
    lazy = model.transform(da.from_array(ROWS, 90))
    assert isinstance(codes, csr_array)
    assert codes.nnz == np.count_nonzero(expected) < 0.6 * expected.size
    for found in (
        codes.toarray(),
        lazy.compute().toarray(),
        dkcode.write_zarr(lazy, tmp_path / "y"),
    ):
        assert_array_equal(found, expected)
    for given in (codes, lazy):
        assert_allclose(model.inverse_transform(given), expected @ model.components_, atol=1e-12)


@each_scheme
@pytest.mark.parametrize("rows", [np.zeros((20, 4)), np.tile(np.eye(4)[:2], (10, 1))])
def test_fewer_distinct_rows_than_atoms(model, rows):
    model = adjusted(model, solver="full").fit(rows)
    assert np.isfinite(model.components_).all()
    assert model.converged_
    assert model.loss_ <= 0.13 * np.square(rows).sum(axis=1).mean()


@pytest.mark.parametrize("model", [NMF(3, random_state=0), SparseCoding(3, random_state=0)])
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_datas_units_do_not_matter(model, scale):
    rows = ROWS.astype(np.float32)
    assert model.fit(scale * rows).loss_ / scale**2 == pytest.approx(model.fit(rows).loss_, 1e-3)


@pytest.mark.parametrize("wrap", [np.asarray, csr_array, lambda rows: da.from_array(rows, 50)])
def test_negative_data_is_refused_with_its_place(wrap):
    rows = ROWS.copy()
    rows[321, 5] = -2
    message = r'-2 at row 321, column 5.*atoms="acute"'
    with pytest.raises(ValueError, match=message):
        NMF(2).fit(wrap(rows))
    with pytest.raises(ValueError, match=message):
        np.asarray(NMF(init=ROWS[:2], max_iter=0).fit(ROWS).transform(wrap(rows)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (SparseCoding(2, p=0.5), "not convex"),
        (SparseCoding(2, p=np.nan), "p must be"),
        (SparseCoding(2, radius=0), "radius must be above 0"),
        (SparseCoding(2, radius="big"), "radius must be"),
        (SparseCoding(2, sparse_output="yes"), "sparse_output must be"),
        (DictionaryLearning(2, alpha=-1), "alpha must be"),
        (DictionaryLearning(2, n_nonzero_coefs=0), "n_nonzero_coefs must be"),
        (DictionaryLearning(2, alpha=0.1, n_nonzero_coefs=1), "not both"),
        (NMF(2, atoms="signed"), "atoms must be one of"),
        (NMF(2, init=-ROWS[:2]), "init has negative"),
        (NMF(3, init=ROWS[:2]), "init has shape"),
        (NMF(401), "more than the number of rows"),
        (CodingScheme(9, operators=OrthonormalAtoms()), "cannot be orthonormal"),
        (CodingScheme(2, codebook=Linear), "must be an instance"),
    ],
)
def test_bad_parameters_are_named(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(ROWS)


def test_a_penalty_that_zeroes_every_code_is_reported():
    with pytest.warns(ConvergenceWarning, match="Every code is zero"):
        DictionaryLearning(3).fit(ROWS / 1000)
