"""A loss that a budget leaves to an estimate, and a fit that is worse than the mean alone."""

import warnings

import numpy as np
import pytest
from helpers import Simplex, assert_same_model, counted, store
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import dkcode
from dkcode import NMF, PCA, CodingScheme, DictionaryLearning, KernelKMeans, KMeans, SparseCoding
from dkcode.codebooks import LpBall, NonNegative, OneHot
from dkcode.operators import FreeAtoms, FreeNonNegativeAtoms, NonNegativeAtoms

RNG = np.random.default_rng(0)
SORTED = np.repeat(20 * RNG.random((10, 12)), 600, axis=0) + RNG.random((6000, 12))
SPECTRA = 500 + RNG.dirichlet(np.ones(3), 100) @ (300 * RNG.random((3, 8))) + RNG.random((100, 8))
MODELS = [KMeans(6), NMF(4), DictionaryLearning(4), PCA(3), KernelKMeans(6, n_landmarks=12)]
QUICK = {"solver": "full", "max_iter": 5, "random_state": 0}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("sorted") / "x", SORTED, chunks=(200, 12))


def fitted(model, data, **settings):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return clone(model).set_params(random_state=0, **settings).fit(data)


def true_loss(model):
    return model.reconstruction_error(SORTED).mean()


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_fraction_of_a_sorted_store(model, path):
    array, reads = counted(path)
    model = fitted(model, array, solver="minibatch", max_iter=0.1)
    assert model.loss_is_estimate_
    assert model.loss_ == pytest.approx(true_loss(model), rel=0.3)
    n_blocks = 2 * 10 if isinstance(model, KernelKMeans) else 3 + 8  # a kernel needs 2,048 rows
    assert sum(reads.values()) == len(reads) == n_blocks


@pytest.mark.parametrize("model", MODELS[:2] + MODELS[3:], ids=repr)
@pytest.mark.parametrize("solver", ["full", "minibatch"])
def test_no_time_on_a_sorted_store(model, solver, path):
    model = fitted(model, path, solver=solver, max_time=1e-9)
    assert model.loss_is_estimate_
    assert model.loss_ == pytest.approx(true_loss(model), rel=0.3)


def test_one_pass_from_a_poor_start_reports_the_atoms_that_it_returns():
    model = fitted(KMeans(6, init=SORTED[:6]), SORTED, solver="full", max_time=1e-9)
    assert model.history_[0] > 2 * true_loss(model)
    assert model.loss_ == pytest.approx(true_loss(model), rel=0.1)


def test_ctrl_c_within_a_fraction_of_a_pass(path):
    class Impatient(NonNegative):
        steps = iter(range(3))

        def summariser(self, *arguments):
            if next(self.steps, None) is None:
                raise KeyboardInterrupt
            return super().summariser(*arguments)

    model = CodingScheme(3, codebook=Impatient(), solver="minibatch", max_iter=0.1, random_state=0)
    with pytest.raises(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
        model.fit(path)
    assert model.loss_ == pytest.approx(true_loss(model), rel=0.3)


def test_pca_remembers_the_loss_of_the_blocks_that_it_left_out(path):
    model = fitted(PCA(2), path, solver="minibatch", max_iter=0.1).partial_fit(SORTED[:1])
    assert model.loss_ == pytest.approx(true_loss(model), rel=0.3)


def test_a_checkpoint_gives_the_same_estimate(path, tmp_path):
    model = KMeans(6, solver="minibatch", max_iter=0.1, random_state=0)
    first = clone(model).fit(path, checkpoint=tmp_path / "c")
    assert_same_model(model.fit(path, checkpoint=tmp_path / "c"), first)


def bounded(codebook):
    return CodingScheme(3, codebook=codebook, operators=NonNegativeAtoms(), **QUICK)


FREED = {"operators": FreeNonNegativeAtoms()}


@pytest.mark.parametrize(
    ("model", "rows", "cause", "remedy"),
    [
        (bounded(Simplex()), SPECTRA, "FreeNonNegativeAtoms", FREED),
        (bounded(LpBall(2, 1)), SPECTRA, "FreeNonNegativeAtoms", FREED),
        (bounded(OneHot()), SPECTRA / 1e5, "FreeNonNegativeAtoms", FREED),
        (bounded(NonNegative()), -SPECTRA, "mean's direction", {"operators": FreeAtoms()}),
        (SparseCoding(3, radius=1, **QUICK), SPECTRA, "Raise the radius", {"radius": 2000}),
        (DictionaryLearning(3, **QUICK), SPECTRA / 1000, "penalty", {"alpha": 0.01}),
    ],
    ids=["simplex", "ball", "short rows", "signs", "radius", "penalty"],
)
def test_a_fit_that_is_worse_than_the_mean_says_why(model, rows, cause, remedy):
    variance = rows.var(axis=0).sum()
    with pytest.warns(ConvergenceWarning, match="worse than") as caught:
        model.fit(rows)
    assert cause in str(caught[0].message)
    assert f"the {variance:.3g} of using the mean" in str(caught[0].message)
    assert model.n_passes_ == model.n_iter_ + 2
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "The fit stopped at max_iter")
        assert model.set_params(**remedy).fit(rows).loss_ < variance


def test_a_stream_that_is_worse_than_the_mean_says_why():
    with pytest.warns(ConvergenceWarning, match="FreeNonNegativeAtoms"):
        bounded(LpBall(2, 1)).fit(iter([SPECTRA]))


@pytest.mark.parametrize(
    "model",
    [KMeans(3), PCA(1), CodingScheme(3, codebook=OneHot(), operators=FreeAtoms())],
    ids=repr,
)
def test_a_budget_that_leaves_a_fit_worse_than_the_mean_is_named(model, path):
    with pytest.warns(ConvergenceWarning, match="Raise max_iter or max_time") as caught:
        model.set_params(solver="minibatch", max_iter=0.03, random_state=0).fit(path)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("model", [NMF(3), DictionaryLearning(3, n_nonzero_coefs=2)], ids=repr)
def test_columns_that_codes_cannot_follow_are_named(model):
    rows = np.c_[SPECTRA, 1.7e12 + 6e4 * np.arange(100)]
    with pytest.warns(ConvergenceWarning, match="Column 8 .* 8 of the others"):
        model.set_params(**QUICK).fit(rows)
    residuals = rows - model.inverse_transform(model.transform(rows))
    assert model.loss_ == pytest.approx(np.square(residuals).sum(axis=1).mean(), rel=1e-4)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_an_exact_fit_is_no_cause_for_alarm():
    NMF(2, **QUICK).fit(np.outer(np.arange(1, 101), [0.3, 0.7, 0, 1e-3]))
    peaks = np.exp(-np.square(np.arange(60) - np.c_[[10, 20, 30]]) / 20)
    rounded = (SPECTRA[:, :3] @ peaks).astype("f4").astype("f8")
    DictionaryLearning(3, n_nonzero_coefs=3, **QUICK).fit(rounded)
    KMeans(3, spherical=True, random_state=0).partial_fit(np.ones((50, 4)))


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("rows", [SPECTRA, SPECTRA.astype("f4") + 1e6, 0 * SPECTRA + 3])
def test_one_atom_is_no_cause_for_alarm(rows):
    for model in (NMF(1), SparseCoding(1), DictionaryLearning(1, n_nonzero_coefs=1)):
        model.set_params(**QUICK).fit(rows)


def test_free_non_negative_atoms_are_saved_and_get_no_bound_for_short_atoms(tmp_path):
    model = bounded(LpBall(1, 1)).set_params(**FREED).fit(SPECTRA)
    model.save(tmp_path / "m")
    loaded = dkcode.load(tmp_path / "m")
    assert loaded.operators == FreeNonNegativeAtoms()
    assert loaded.components_.min() >= 0
    with pytest.raises(ValueError, match="longer than one"):
        dkcode.certify(loaded, SPECTRA)
    with pytest.raises(ValueError, match="no entries that could be non-negative"):
        dkcode.KernelCoding(model).fit(SPECTRA)
