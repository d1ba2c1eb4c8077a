"""Every scheme, solver, kind of input, weighting and checkpoint works, or is refused."""

from functools import cache, partial
from itertools import product

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from dask.callbacks import Callback
from helpers import SOLVERS, assert_same_model, squared_distances, store
from scipy.optimize import nnls
from scipy.sparse import csr_array

from dkcode import (
    NMF,
    PCA,
    CodingScheme,
    DictionaryLearning,
    KernelCoding,
    KernelKMeans,
    KMeans,
    SparseCoding,
)


def three_classes():
    """Non-negative rows with zeros, and whole weights that favour the first class's far side."""
    rng = np.random.default_rng(0)
    centres = np.array([[4, 1, 0, 0], [0, 3, 2, 0], [0, 1, 1, 2]])
    rows = np.maximum(np.tile(centres, (16, 1)) + rng.normal(size=(48, 4)) / 2, 0)
    return rows, np.where(rows[:, 0] > 4, 6, rng.integers(1, 3, 48))


ROWS, WEIGHTS = three_classes()
# Far rows without weight, at the start, in the middle and at the end.
PLACES = [0, 20, 48]
SPOILT = np.insert(ROWS, PLACES, [0, 0, 900, 0], axis=0), np.insert(WEIGHTS, PLACES, 0)


def to_centres(model, rows):
    return squared_distances(rows, model.components_).min(axis=1)


def on_the_sphere(model, rows):
    return to_centres(model, rows / np.linalg.norm(rows, axis=1, keepdims=True))


def to_span(atoms, rows):
    return np.square(rows - rows @ np.linalg.pinv(atoms) @ atoms).sum(axis=1)


def to_cone(model, rows):
    return np.square([nnls(model.components_.T, row)[1] for row in rows])


def to_diamond(model, rows):
    """Two atoms with codes in an ℓ1 ball reach its inside, or else one of its four edges."""
    atoms = model.components_
    corners, errors = model.radius_ * np.vstack([atoms, -atoms]), []
    for start, edge in zip(corners, np.roll(corners, 1, axis=0) - corners, strict=True):
        along = np.clip((rows - start) @ edge / (edge @ edge), 0, 1)
        errors.append(np.square(rows - start - along[:, None] * edge).sum(axis=1))
    is_inside = np.abs(rows @ np.linalg.pinv(atoms)).sum(axis=1) <= model.radius_
    return np.where(is_inside, to_span(atoms, rows), np.min(errors, axis=0))


def of_lasso(model, rows):
    """Try every pattern of signs."""
    atoms, errors, objectives = model.components_, [], []
    for signs in map(np.array, product((-1, 0, 1), repeat=len(atoms))):
        used = atoms * np.abs(signs)[:, None]
        codes = (rows @ used.T - model.alpha * signs) @ np.linalg.pinv(used @ used.T)
        errors.append(np.square(rows - codes @ atoms).sum(axis=1))
        objectives.append(errors[-1] / 2 + model.alpha * np.abs(codes).sum(axis=1))
    return np.choose(np.argmin(objectives, axis=0), errors)


def to_lines(model, rows):
    return np.min([to_span(atom[None], rows) for atom in model.components_], axis=0)


def hilbert_products(model, rows, mixes):
    """The products of sums of landmarks with the rows, and with each other."""
    with_rows, among = (
        np.exp(-model.gamma_ * squared_distances(points, model.landmarks_)) @ mixes.T
        for points in (rows, model.landmarks_)
    )
    return with_rows, mixes @ among


def to_kernel_centres(model, rows):
    with_rows, among = hilbert_products(model, rows, model.components_)
    return (1 - 2 * with_rows + among.diagonal()).min(axis=1)


def to_kernel_plane(model, rows):
    mean = model.whitening_ @ model.estimator_.mean_
    with_rows, among = hilbert_products(model, rows, np.vstack([mean, model.components_]))
    codes = with_rows[:, 1:] - among[0, 1:]
    return 1 - 2 * with_rows[:, 0] + among[0, 0] - np.square(codes).sum(axis=1)


def kernel_pca(solver, random_state):
    return KernelCoding(PCA(2, solver=solver), n_landmarks=24, random_state=random_state)


#: What makes the estimator, its solvers, and its squared errors in plain NumPy and SciPy.
SCHEMES = {
    "kmeans": (partial(KMeans, 3), SOLVERS, to_centres),
    "spherical": (partial(KMeans, 3, spherical=True), SOLVERS, on_the_sphere),
    "pca": (
        partial(PCA, 2),
        [*SOLVERS, "krylov"],
        lambda model, rows: to_span(model.components_, rows - model.mean_),
    ),
    "nmf": (partial(NMF, 2, tol=1e-2), SOLVERS, to_cone),
    "sparse": (partial(SparseCoding, 2, tol=1e-2), SOLVERS, to_diamond),
    "lasso": (partial(DictionaryLearning, 2, alpha=0.2, tol=1e-2), SOLVERS, of_lasso),
    "omp": (partial(DictionaryLearning, 3, n_nonzero_coefs=1, tol=1e-2), SOLVERS, to_lines),
    "general": (
        partial(CodingScheme, 2, tol=1e-2),
        SOLVERS,
        lambda model, rows: to_span(model.components_, rows),
    ),
    "kernel-kmeans": (
        partial(KernelKMeans, 3, n_landmarks=24),
        [*SOLVERS, "exact", "nystroem"],
        to_kernel_centres,
    ),
    "kernel-pca": (kernel_pca, [*SOLVERS, "krylov"], to_kernel_plane),
}
KINDS = ("numpy", "csr", "zarr", "dask", "pandas", "iterator", "partial_fit")

ONE_PASS_IS_TOO_FEW = {("pca", "krylov"), ("kernel-kmeans", "exact")}
#: The first row that applies gives the error. Every other combination must work.
REFUSALS = [
    (
        lambda scheme, solver, kind, kept: (
            kind == "partial_fit" and (scheme, solver) in ONE_PASS_IS_TOO_FEW
        ),
        AttributeError,
        "has no attribute 'partial_fit'",
    ),
    (
        lambda scheme, solver, kind, kept: kind == "partial_fit" and kept,
        TypeError,
        "unexpected keyword argument 'checkpoint'",
    ),
    (
        lambda scheme, solver, kind, kept: kind == "iterator" and kept,
        ValueError,
        "cannot be read again, so its fit takes no checkpoint",
    ),
    (
        lambda scheme, solver, kind, kept: (
            kind == "iterator" and (scheme, solver) in ONE_PASS_IS_TOO_FEW
        ),
        ValueError,
        "needs several passes, so it takes no iterator",
    ),
    (
        lambda scheme, solver, kind, kept: kind == "csr" and scheme.startswith("kernel"),
        TypeError,
        "takes dense rows, not sparse ones",
    ),
]


@pytest.fixture
def quick_retries():
    """In place of conftest's, so that part of the table runs with nothing tuned."""


@pytest.fixture(autouse=True)
def short_training(tune, kind, is_kept):
    """Searches that are free on real data would take most of the time here."""
    if kind == "zarr" and not is_kept:  # every scheme and solver runs these as shipped
        return
    tune(SEARCH_FAILURES=0, MINIBATCH_STEPS=8, LEAST_MINIBATCH_ROUNDS=8)
    tune(KMEANS_MINIBATCH_STEPS=4, KMEANS_LEAST_MINIBATCH_ROUNDS=8)
    if kind == "dask":  # so few rows would otherwise make one block
        tune(BLOCK_BYTES=1000)


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    @cache
    def stored(is_weighted, which):
        array = SPOILT[which] if is_weighted else ROWS
        return store(tmp_path_factory.mktemp("data") / "x.zarr", array)

    def fit(model, kind, is_weighted, **checkpoint):
        rows, weights = SPOILT if is_weighted else (ROWS, None)
        batches = np.array_split(rows, 2)
        shares = np.array_split(weights, 2) if is_weighted else [None] * 2
        match kind:
            case "partial_fit":
                for batch, share in zip(batches, shares, strict=True):
                    model.partial_fit(batch, sample_weight=share, **checkpoint)
                return model
            case "iterator":
                rows, weights = iter(batches), iter(shares) if is_weighted else None
            case "csr":
                rows = csr_array(rows)
            case "zarr":
                rows, weights = stored(is_weighted, 0), stored(True, 1) if is_weighted else None
            case "dask":
                rows = da.from_array(rows, (20, 4))
                weights = da.from_array(weights, 30) if is_weighted else None
            case "pandas":
                rows = pd.DataFrame(rows, columns=list("abcd"))
                weights = pd.Series(weights) if is_weighted else None
        return model.fit(rows, sample_weight=weights, **checkpoint)

    return fit


@cache
def plain_loss(scheme, solver, is_weighted):
    """Of a fit to a NumPy array, with repeats in place of weights and without the far rows."""
    rows = np.repeat(ROWS, WEIGHTS, axis=0) if is_weighted else ROWS
    return SCHEMES[scheme][0](solver=solver, random_state=0).fit(rows).loss_


@pytest.mark.parametrize("is_kept", [False, True], ids=["unkept", "checkpoint"])
@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("scheme", "solver"), [(name, solver) for name in SCHEMES for solver in SCHEMES[name][1]]
)
def test_it_works_or_is_refused(scheme, solver, kind, is_weighted, is_kept, fit, tmp_path_factory):
    make, _, errors_of = SCHEMES[scheme]
    checkpoint = {"checkpoint": tmp_path_factory.mktemp("kept") / "c"} if is_kept else {}

    def run(seed):
        # A checkpoint does not tell generators apart, as it does whole numbers.
        model = make(solver=solver, random_state=np.random.default_rng(seed))
        return fit(model, kind, is_weighted, **checkpoint)

    for applies, error, message in REFUSALS:
        if applies(scheme, solver, kind, is_kept):
            with pytest.raises(error, match=message):
                run(0)
            return

    model = run(0)
    if is_kept:
        path, tasks = checkpoint["checkpoint"], []
        written = path.stat().st_mtime_ns
        with Callback(pretask=lambda key, *_: tasks.append(str(key))):
            assert_same_model(run(1), model)
        if getattr(model, "solver_", None) == "exact":  # it writes the state that it resumed from
            assert not any("-gram-" in task for task in tasks)
        else:  # a stage that was done again would have been written
            assert path.stat().st_mtime_ns == written

    loss = np.average(errors_of(model, ROWS), weights=WEIGHTS if is_weighted else None)
    is_estimate = kind in ("iterator", "partial_fit") and scheme != "pca"
    assert model.loss_is_estimate_ == is_estimate
    assert model.loss_ == pytest.approx(loss, rel=0.05 if is_estimate else 1e-6)
    assert loss == pytest.approx(plain_loss(scheme, solver, is_weighted), rel=0.05)
