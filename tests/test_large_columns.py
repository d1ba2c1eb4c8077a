"""PCA beside columns that dwarf the others, against arithmetic of 80 digits."""

from decimal import Decimal, localcontext
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg.lapack import dgejsv
from scipy.sparse import csr_array

import dkcode
from dkcode import PCA

N_ROWS = 60
#: From a size and two normal columns to what is added to two columns of ordinary rows.
KINDS = {
    "one": lambda size, a, b: (size * a, 0),
    "sorted times": lambda size, a, b: (size * (50 + np.sort(a)), np.sort(a)),
    "correlated": lambda size, a, b: (size * a, size * (a + b / 2)),
    "two sizes": lambda size, a, b: (size * a, size**0.5 * (a + b)),
    "start and end": lambda size, a, b: (min(size, 1e10) * a, min(size, 1e10) * a + 30 * b),
    "offset": lambda size, a, b: (size, 0),
    "two offsets": lambda size, a, b: (min(size, 1e10), min(size, 1e10) / 3),
}
ROUTES = ["full", "krylov", "sparse", "sparse krylov", "partial_fit"]


def with_large_columns(kind, size, seed=0):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(N_ROWS, 5)) * [5, 4, 3, 2, 1] @ np.linalg.qr(rng.normal(size=(5, 5))).Q
    additions = KINDS[kind](size, *rng.normal(size=(2, N_ROWS)))
    for column, added in zip(rng.permutation(5), additions, strict=False):
        rows[:, column] += added
    return rows


def exact_codes(rows, weights, center):
    """Turn pairs of columns until all are orthogonal, which leaves the rows' codes."""
    with localcontext(prec=80):
        codes = np.vectorize(Decimal)(rows.astype(float))
        weights = weights.astype(object)
        if center:
            codes -= weights @ codes / weights.sum()
        for i, j in list(combinations(range(rows.shape[1]), 2)) * 6:
            a, b = codes[:, i], codes[:, j]
            if product := weights @ (a * b):
                ratio = weights @ (b * b - a * a) / (2 * product)
                tangent = 1 / (ratio + (1 + ratio * ratio).sqrt().copy_sign(ratio))
                cosine = 1 / (1 + tangent * tangent).sqrt()
                codes[:, i], codes[:, j] = cosine * (a - tangent * b), cosine * (b + tangent * a)
    codes = codes.astype(float)
    return codes[:, np.argsort(-(weights @ codes**2))]


def check(rows, route, center=True, weights=None):
    counts = np.ones(N_ROWS, int) if weights is None else weights
    solver = "krylov" if "krylov" in route else "auto"
    model = PCA(3, center=center, whiten=True, solver=solver, random_state=0)
    data = csr_array(rows) if "sparse" in route else rows
    if route == "partial_fit":
        for start, stop in pairwise([0, 1, 2, 3, 5, 30, 31, N_ROWS]):
            model.partial_fit(rows[start:stop], sample_weight=counts[start:stop])
    else:
        model.fit(data, sample_weight=weights)
    codes = exact_codes(rows, counts, center)
    variances = counts @ codes**2 / (counts.sum() - 1)
    errors, noise = np.square(codes[:, 3:]).sum(axis=1), variances[3:].mean()
    white, found = codes[:, :3] / np.sqrt(variances[:3]), model.transform(data)
    logs = np.log(2 * np.pi * np.append(variances[:3], [noise] * 2)).sum()
    likelihoods = -(np.square(white).sum(axis=1) + errors / noise + logs) / 2
    assert found.dtype == rows.dtype
    assert_allclose(model.explained_variance_, variances[:3], rtol=1e-5)
    assert model.loss_ == pytest.approx(np.average(errors, weights=counts), rel=1e-5)
    assert model.noise_variance_ == pytest.approx(noise, rel=1e-5)
    assert_allclose(found * np.sign((found * white).sum(axis=0)), white, atol=1e-3)
    assert_allclose(model.reconstruction_error(data), errors, atol=1e-3 * errors.mean())
    assert model.score(data) == pytest.approx(likelihoods.mean(), abs=1e-3)


@pytest.mark.parametrize(
    "route", [*ROUTES[:3], *(pytest.param(route, marks=pytest.mark.slow) for route in ROUTES[3:])]
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_result_is_exact(kind, route):
    check(with_large_columns(kind, 1e15), route)


@settings(max_examples=15)
@given(
    kind=st.sampled_from(list(KINDS)),
    route=st.sampled_from(ROUTES),
    exponent=st.integers(3, 15),
    center=st.booleans(),
    dtype=st.sampled_from(["f4", "f8"]),
    seed=st.integers(0, 999),
)
def test_any_size_in_weighted_blocks(tune, kind, route, exponent, center, dtype, seed):
    size = 10.0 ** min(exponent, 6 if dtype == "f4" else 15)  # float32 has only seven digits
    weights = np.random.default_rng(seed).integers(3, size=N_ROWS)
    tune(BLOCK_BYTES=1500)
    check(with_large_columns(kind, size, seed).astype(dtype), route, center, weights)


@pytest.mark.parametrize(
    ("shape", "n_large", "rank", "solver", "dtype"),
    [
        ((40, 2500), 3, 3, "auto", "f8"),
        ((200, 160), 70, 2, "full", "f8"),
        ((200, 160), 70, 2, "krylov", "f8"),
        ((600, 256), 2, 2, "auto", "f4"),
    ],
)
def test_wide_rows(shape, n_large, rank, solver, dtype, tune):
    tune(BLOCK_BYTES=600_000)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=shape) * (1 + 9 * (np.arange(shape[1]) < 6))
    rows[:, -n_large:] += (
        1e8 * rng.normal(size=(len(rows), rank)) @ rng.normal(size=(rank, n_large))
    )
    rows = rows.astype(dtype)
    centred = rows - rows.mean(axis=0, dtype=float)
    lengths, *_ = dgejsv(centred if shape[0] > shape[1] else centred.T, joba=2, jobu=3, jobv=3)
    model = PCA(5, solver=solver, random_state=0).fit(rows)
    assert_allclose(model.singular_values_, lengths[:5], rtol=1e-6)
    assert model.loss_ == pytest.approx(np.square(lengths[5:]).sum() / len(rows))
    assert model.reconstruction_error(rows).mean() == pytest.approx(model.loss_, rel=1e-5)
    assert not model.in_float32_


@pytest.mark.parametrize("solver", ["full", "krylov", "minibatch"])
def test_a_fraction_of_the_variance(solver):
    rows = with_large_columns("correlated", 1e12)
    model = PCA(0.99, solver=solver, random_state=0).fit(rows)
    rest = exact_codes(rows, np.ones(N_ROWS, int), True)[:, 2:]
    assert model.n_components_ == 2
    assert model.loss_ == pytest.approx(np.square(rest).sum() / N_ROWS)


@pytest.mark.parametrize("solver", ["full", "krylov"])
def test_whitening_drops_only_the_columns_that_add_nothing(solver):
    rows = with_large_columns("one", 1e13)
    rows = np.column_stack([rows, rows[:, rows.var(axis=0).argmax()], np.full(N_ROWS, 1e9)])
    with pytest.warns(UserWarning, match="drops components 5 to 6"):
        codes = PCA(whiten=True, solver=solver, random_state=0).fit_transform(rows)
    assert_allclose(codes.var(axis=0, ddof=1), [1, 1, 1, 1, 1, 0, 0], atol=1e-3)


def test_a_saved_model_goes_on_exactly(tmp_path):
    rows = with_large_columns("start and end", 1e10) + 1e12
    kept = PCA(3, whiten=True).fit(rows[:30])
    kept.save(tmp_path / "m")
    loaded = dkcode.load(tmp_path / "m")
    assert_array_equal(loaded.transform(rows), kept.transform(rows))
    expected = exact_codes(rows, np.ones(N_ROWS, int), True).var(axis=0, ddof=1)[:3]
    assert_allclose(loaded.partial_fit(rows[30:]).explained_variance_, expected, rtol=1e-6)


def test_ordinary_float32_rows_give_a_float32_model():
    rows, model = with_large_columns("one", 1).astype("f4"), PCA(2)
    for row in rows:
        model.partial_fit(row[None])
    assert model.components_.dtype == PCA(2).fit(rows).components_.dtype == np.float32


@pytest.mark.parametrize(
    "shared",
    [1e9 * np.arange(N_ROWS), 1e10 * (np.arange(N_ROWS) == 40), 1e10 * (np.arange(N_ROWS) > 30)],
    ids=["times", "a far row", "a jump"],
)
def test_every_column_is_large_in_the_same_way(shared):
    rows = with_large_columns("one", 1) + shared[:, None]
    check(rows, "full")
    check(rows, "sparse")
    streamed = PCA(3).partial_fit(rows[:10]).partial_fit(rows[10:31]).partial_fit(rows[31:])
    assert_allclose(streamed.explained_variance_, PCA(3).fit(rows).explained_variance_, rtol=1e-5)
