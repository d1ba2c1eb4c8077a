"""The bounds are too loose for simulation to find a fault, so these tests redo the arithmetic."""

from math import log, sqrt

import dask.array as da
import numpy as np
import pytest
from helpers import Simplex, counted, mixtures, squared_distances, store
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel

import dkcode
from dkcode import NMF, PCA, KernelCoding, KernelKMeans, KMeans, SparseCoding, bounds, certify

ROWS, NEW = np.split(mixtures(1200, 6), 2)
M, R = len(ROWS), 40.0
QUICK = {"solver": "full", "max_iter": 2, "random_state": 0}
KERNEL = {"n_landmarks": 12, "random_state": 0}


def near(value):
    return pytest.approx(value, rel=1e-5)


def coded(k, delta, tau, c=1):
    return min(
        bounds.compact_codebook(M, k, delta, c),
        bounds.general_refined(M, k, delta, tau, 1),
        bounds.finite_dimensional(M, k, 6, delta, tau, 1),
    )


@pytest.mark.parametrize(
    ("model", "gap", "b"),
    [
        (KMeans(3, **QUICK), bounds.kmeans(M, 3, 0.05), 4),
        (KMeans(40, **QUICK), bounds.finite_dimensional(M, 40, 6, 0.05, 1, 4), 4),
        (PCA(2, center=False), bounds.pca(M, 2, 0.05), 1),
        (PCA(2), (sqrt(2) + 2) / sqrt(M) + sqrt(8 * log(20) / M), 4),
        (NMF(3, **QUICK), coded(3, 0.05, sqrt(3)), 1),
        (SparseCoding(4, **QUICK), coded(4, 0.05, 1), 1),
        (SparseCoding(4, p=2, **QUICK), coded(4, 0.05, 2), 1),
        (SparseCoding(4, p=np.inf, radius=2 * R, **QUICK), coded(4, 0.05, 8, c=4), 1),
        (SparseCoding(4, p=2, radius=R / 100, **QUICK), coded(4, 0.05, 1), 1),
        (dkcode.CodingScheme(2, **QUICK), bounds.pca(M, 2, 0.05), 1),
        (KernelKMeans(3, kernel="linear", **KERNEL), bounds.kmeans(M, 3, 0.05), 4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_stated_radius_scales_the_tightest_gap(model, gap, b):
    found = certify(model.fit(ROWS), ROWS, radius=R)
    assert found.gap == near(R**2 * gap)
    assert (
        model.reconstruction_error(R * ROWS / np.linalg.norm(ROWS, axis=1)[:, None]).max()
        <= found.cap
    )
    assert found.cap <= b * R**2 * (1 + 1e-5)
    assert found.upper == near(model.loss_ + R**2 * gap)
    assert (found.clipped, found.lower, found.n_passes, found.n_rows) == (False, None, 1, M)


def test_an_interval_spends_half_of_delta_on_each_side():
    rows = np.tile(np.eye(4), (5000, 1))
    found = certify(PCA(1, center=False).fit(rows), rows, 0.1, radius=1, two_sided=True)
    gap = bounds.pca(20_000, 1, 0.05)
    assert (found.lower, found.upper) == (near(0.75 - gap), near(0.75 + gap))
    assert "between" in str(found)


def test_a_radius_from_the_sample_bounds_the_clipped_loss():
    model, square = NMF(3, **QUICK).fit(ROWS), np.square(ROWS).sum(axis=1).max()
    gap = bounds.finite_dimensional(M - 1, 3, 6, 0.025, sqrt(3), 1)
    found = certify(model, ROWS)
    assert found.upper == near(M / (M - 1) * model.loss_ + square * (gap + log(40) / M))
    assert found.clipped
    assert "clipped at" in str(found)


def test_pilot_rows_set_the_origin_and_are_left_out():
    here, far = (certify(KMeans(3, **QUICK).fit(rows), rows) for rows in (ROWS, ROWS + 1e6))
    assert far.upper == near(here.upper)
    assert far.n_rows == M - M // 20
    m = far.n_rows
    gap = bounds.kmeans(m - 1, 3, 0.025) + 4 * log(40) / m
    assert far.upper == near(m / (m - 1) * far.empirical + far.radius**2 * gap)


def test_a_count_chosen_by_the_data_shares_delta_among_all_counts():
    model = PCA(0.9, center=False).fit(ROWS)
    expected = R**2 * bounds.pca(M, model.n_components_, 0.05 / 6)
    assert certify(model, ROWS, radius=R).gap == near(expected)


@pytest.mark.parametrize(
    ("model", "gap"),
    [
        (KernelKMeans(30, gamma=0.1, **KERNEL), bounds.kmeans(M, 30, 0.05)),
        (KernelKMeans(3, solver="full", **KERNEL), bounds.kmeans(M, 3, 0.05 / 2**63)),
        (KernelCoding(PCA(2), kernel="cosine", **KERNEL), bounds.centred_pca(M, 2, 0.05)),
        (
            KernelCoding(NMF(9, atoms="acute", **QUICK), kernel="laplacian", gamma=0.1, **KERNEL),
            bounds.general_refined(M, 9, 0.05, 3, 1),
        ),
        (KMeans(3, spherical=True, **QUICK), bounds.kmeans(M, 3, 0.05)),
    ],
)
def test_bounded_kernels_need_no_radius_and_ignore_the_width(model, gap):
    found = certify(model.fit(ROWS), ROWS)
    assert (found.gap, found.empirical, found.clipped) == (near(gap), near(model.loss_), False)


def test_unbounded_kernels_take_their_radius_from_the_diagonal():
    model = KernelKMeans(2, kernel="poly", degree=2, gamma=1, **KERNEL).fit(ROWS)
    assert certify(model, ROWS).radius == near(1 + np.square(ROWS).sum(axis=1).max())
    gram = 4 * rbf_kernel(ROWS)
    stored = KernelKMeans(2, kernel="precomputed", **KERNEL).fit(gram)
    found = certify(stored, gram)
    assert (found.radius, found.empirical, found.clipped) == (near(2), near(stored.loss_), True)


def test_rare_outliers_yield_no_false_certificate():
    rng, chance = np.random.default_rng(0), 1e-5
    for _ in range(10):
        rows, new = rng.choice([-1, 1, 1e4], (2, 10**4, 1), p=[0.5 - chance / 2] * 2 + [chance])
        model = KMeans(2, random_state=0).fit(rows)
        errors = squared_distances([[-1], [1], [1e4]], model.components_).min(axis=1)
        for found in (certify(model, rows), certify(model, new, held_out=True, cap=50)):
            assert found.clipped
            assert np.minimum(errors, found.cap) @ [0.5, 0.5, chance] <= found.upper


@pytest.mark.parametrize(
    "model",
    [
        KMeans(3, **QUICK),
        PCA(2),
        dkcode.DictionaryLearning(4, alpha=0.1, **QUICK),
        dkcode.DictionaryLearning(4, n_nonzero_coefs=2, **QUICK),
        dkcode.CodingScheme(3, codebook=Simplex(), **QUICK),
        KernelCoding(PCA(2), kernel="poly", **KERNEL),
    ],
    ids=lambda model: type(model).__name__,
)
def test_held_out_rows_give_the_bernstein_bound_of_the_clipped_loss(model):
    errors = model.fit(ROWS).reconstruction_error(NEW)
    for cap in (None, 2 * model.loss_):
        found = certify(model, da.from_array(NEW, 170), 0.02, held_out=True, cap=cap)
        clipped = np.minimum(errors, found.cap)
        gap = sqrt(2 * clipped.var(ddof=1) * log(100) / M) + 7 * found.cap * log(100) / (3 * M - 3)
        assert found.cap == near(cap or 20 * model.loss_)
        assert (found.empirical, found.gap) == (near(clipped.mean()), near(gap))
        assert (found.clipped, found.n_clipped) == (True, np.sum(errors > found.cap))


def test_a_radius_unclips_the_held_out_bound_where_the_codebook_allows():
    model = KMeans(3, **QUICK).fit(ROWS)
    found = certify(model, NEW, held_out=True, radius=R)
    assert not found.clipped
    assert found.cap == near((R + np.linalg.norm(model.components_, axis=1).min()) ** 2)
    own = dkcode.CodingScheme(3, codebook=Simplex(), **QUICK).fit(ROWS)
    assert certify(own, NEW, held_out=True, radius=R).clipped


def test_held_out_intervals_cover_a_known_risk():
    rng, model = np.random.default_rng(0), KMeans(3, **QUICK).fit(ROWS)
    errors = squared_distances(NEW, model.components_).min(axis=1)
    for _ in range(40):
        found = certify(model, rng.choice(NEW, 3000), 0.2, True, two_sided=True)
        assert found.lower <= np.minimum(errors, found.cap).mean() <= found.upper
        assert found.upper < 1.3 * found.empirical


def test_a_trivial_bound_says_how_many_rows_would_do():
    model = KMeans(20, **QUICK).fit(ROWS)
    found = certify(model, ROWS, radius=R)
    assert found.is_trivial
    assert f"{found.rows_needed:,} rows" in " ".join(str(found).split())
    for n_rows, is_trivial in ((found.rows_needed - 5, True), (found.rows_needed + 5, False)):
        assert certify(model, np.resize(ROWS, (n_rows, 6)), radius=R).is_trivial == is_trivial


def test_one_pass_in_float64_over_a_store_or_sparse_rows(tmp_path, cluster):
    rows = (ROWS + 1000).astype(np.float32)
    model = PCA(2, center=False).fit(rows)
    atoms = model.components_.astype(float)
    expected = np.square(rows - rows @ atoms.T @ atoms).sum(axis=1).mean()
    for data in (store(tmp_path / "x", rows, chunks=(100, 6)), csr_array(rows)):
        assert certify(model, data).empirical == pytest.approx(expected, 1e-6)


def test_each_chunk_is_read_once(tmp_path):
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(100, 6)))
    certify(KMeans(3, **QUICK).fit(ROWS), array, radius=R)
    assert set(reads.values()) == {1}


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (KMeans(2), {"radius": 1}, r"Row \d+ has length .* beyond radius=1\b"),
        (KMeans(2), {"radius": 1, "held_out": True}, "beyond radius"),
        (KMeans(2), {"held_out": True}, "seem to be its training rows"),
        (KMeans(2), {"delta": 5}, "delta must be"),
        (KMeans(2), {"cap": 5}, "only with held_out"),
        (KMeans(1, init=100 * ROWS[:1] + 99, max_iter=0), {}, "outside the rows' ball.*held_out"),
        (SparseCoding(init=9 * ROWS[:3], max_iter=0), {}, "longer than one.*held_out"),
        (NMF(init=[ROWS[0], -ROWS[0]], atoms="acute", max_iter=0), {}, "negative inner product"),
        (dkcode.DictionaryLearning(2, alpha=0.1, **QUICK), {}, "Lasso.*held_out=True"),
        (dkcode.DictionaryLearning(2, n_nonzero_coefs=1, **QUICK), {}, "OMP.*held_out=True"),
        (dkcode.CodingScheme(2, codebook=Simplex(), **QUICK), {}, "Simplex.*held_out=True"),
    ],
)
def test_what_cannot_be_certified_is_refused(model, settings, message):
    with pytest.raises(ValueError, match=message):
        certify(model.fit(ROWS), ROWS, **settings)


def test_bad_models_and_rows():
    with pytest.raises(NotFittedError):
        certify(KMeans(), ROWS)
    with pytest.raises(ValueError, match="at least 2 rows"):
        certify(PCA(1).fit(ROWS), ROWS[:1])
    with pytest.raises(ValueError, match="NaN at row 599"):
        certify(PCA(1).fit(ROWS), np.vstack([ROWS[1:], np.full(6, np.nan)]))
