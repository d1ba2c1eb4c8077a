"""Kernel tiles, their sums and Nyström features, against whole Gram matrices."""

import numpy as np
import pytest
from helpers import blobs
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel

from dkcode.maths.kernels import gram_sums
from dkcode.maths.kernels.features import choose_landmarks
from dkcode.maths.kernels.functions import KERNELS, Gaussian, Linear

seeds = st.integers(0, 2**32)


@pytest.mark.parametrize("name", ["rbf", "linear", "poly", "laplacian", "cosine", "chi2"])
@settings(max_examples=15)
@given(seed=seeds, n_rows=st.integers(1, 60), n_points=st.integers(1, 40), width=st.integers(1, 9))
def test_tiles_equal_scikit_learns(name, seed, n_rows, n_points, width):
    rng = np.random.default_rng(seed)
    rows, points = (np.maximum(rng.normal(size=(n, width)), 0) for n in (n_rows, n_points))
    kernel, options = (
        KERNELS[name](gamma=0.7),
        {"metric": name, "filter_params": True, "gamma": 0.7},
    )
    assert_allclose(kernel.against(points)(rows), pairwise_kernels(rows, points, **options), 1e-12)
    assert_allclose(kernel.diagonal(rows, 0), pairwise_kernels(rows, **options).diagonal())


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-7), (np.float64, 2e-15)])
def test_the_exponential_is_accurate_over_its_range(dtype, tolerance):
    rows = np.append(np.arange(0, 12, 1 / 256), 1e15)[:, None].astype(dtype)
    kernel = Gaussian(np.log(2), np.zeros(1, dtype))
    tile = kernel.against(rows[:1])(rows)
    assert tile.dtype == dtype
    expected = np.exp2(-np.square(rows, dtype=float))
    assert_allclose(tile, expected, rtol=tolerance * 100, atol=1e-30)
    assert_allclose(tile[:256], expected[:256], rtol=tolerance)


@settings(max_examples=25)
@given(seeds, st.integers(1, 70), st.integers(1, 70), st.integers(1, 6))
def test_sums_from_tiles_equal_those_of_the_gram_matrix(tune, seed, n_rows, n_others, n_clusters):
    rng = np.random.default_rng(seed)
    (rows, members), (others, theirs) = (
        (
            rng.normal(size=(n, 3)),
            gram_sums.membership(rng.integers(n_clusters, size=n), rng.random(n), n_clusters),
        )
        for n in (n_rows, n_others)
    )
    kernel, gram = Gaussian(0.3), rbf_kernel(rows, others, gamma=0.3)
    tune(GRAM_TILE_ROWS=12)
    here, there = gram_sums.mutual_sums(kernel, rows, members, others, theirs)
    within = np.add(*gram_sums.mutual_sums(kernel, rows, members))
    assert_allclose(gram_sums.sums_at(kernel, others, theirs, rows), here)
    assert_allclose(here, theirs.T @ gram.T)
    assert_allclose(there, members.T @ gram)
    assert_allclose(within, members.T @ rbf_kernel(rows, gamma=0.3))


def test_landmarks_stop_at_the_rank():
    rows = blobs(300, 4)
    features = choose_landmarks(Linear(), rows, np.ones(300), 100, np.random.default_rng(0))
    assert len(features.landmarks) == 4
    assert_allclose(features(rows) @ features(rows).T, rows @ rows.T, atol=1e-9)


def test_landmarks_find_rare_groups_that_uniform_ones_miss():
    rng = np.random.default_rng(0)
    rows = 0.1 * rng.normal(size=(2000, 2))
    rows[:40] += np.repeat(20 * np.arange(1, 11), 4)[:, None]
    features = choose_landmarks(Gaussian(), rows, np.ones(2000), 40, rng)
    assert cdist(rows, features.landmarks).min(axis=1).max() < 1
    outside = 1 - np.square(features(rows)).sum(axis=1)
    assert -1e-9 < outside.min() <= outside.mean() < 1e-3
