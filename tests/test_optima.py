"""Default fits of small or awkward data reach the optimum, and say when they were stopped short."""

import warnings
from itertools import product

import numpy as np
import pytest
import scipy.sparse
from helpers import blobs, true_loss
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls
from sklearn import cluster, datasets, decomposition
from sklearn.exceptions import ConvergenceWarning

from dkcode import NMF, DictionaryLearning, KMeans


def least_loss(rows, weights, n_clusters):
    """Over every partition."""
    labels = np.array(list(product(range(n_clusters), repeat=len(rows) - 1)))
    members = np.eye(n_clusters)[np.pad(labels, [(0, 0), (1, 0)])] * weights[:, None]
    sums, counts = np.einsum("pik,ij->pkj", members, rows), members.sum(axis=1)
    explained = (np.square(sums).sum(axis=2) / np.maximum(counts, 1e-300)).sum(axis=1)
    return (weights @ np.square(rows).sum(axis=1) - explained.max()) / weights.sum()


def nmf_loss(rows, atoms):
    frame, triangle = np.linalg.qr(atoms.T.astype(float))
    inside = rows @ frame
    outside = np.square(rows).sum() - np.square(inside).sum()
    return (outside + sum(nnls(triangle, row)[1] ** 2 for row in inside)) / len(rows)


def topics(n_rows, n_topics, seed):
    """Each row draws its words from one topic. The first topics are the commonest."""
    rng = np.random.default_rng(seed)
    words = rng.dirichlet(np.full(300, 0.03), n_topics)
    return rng.multinomial(30, words[(n_topics * rng.random(n_rows) ** 2).astype(int)]) * 1.0


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(0, 10**6), st.integers(2, 3), st.integers(1, 6), st.sampled_from([1e-60, 1, 1e60])
)
def test_k_means_finds_the_best_of_all_partitions(seed, n_clusters, width, scale):
    rng = np.random.default_rng(seed)
    rows, weights = rng.normal(size=(9, width)), rng.lognormal(size=9)
    model = KMeans(n_clusters, random_state=seed).fit(scale * (rows + 100), sample_weight=weights)
    assert model.loss_ / scale**2 == pytest.approx(least_loss(rows, weights, n_clusters), rel=1e-3)


@pytest.mark.parametrize(("name", "k"), [("iris", 10), ("wine", 5), ("wine", 8), ("diabetes", 5)])
def test_k_means_is_no_worse_than_ten_starts(name, k):
    rows = getattr(datasets, f"load_{name}")().data
    peer = cluster.KMeans(k, n_init=10, random_state=0).fit(rows).inertia_ / len(rows)
    for given_rows in (rows, scipy.sparse.csr_array(rows)):
        centres = KMeans(k, random_state=0).fit(given_rows).cluster_centers_
        assert true_loss(rows, centres) <= peer * (1 + 1e-9)


def test_few_wide_rows_do_not_all_join_one_cluster(tune):
    rows = np.random.default_rng(0).normal(size=(600, 1200))
    tune(FREE_WORK=2**28, TASK_WORK=2**22, RELOCATION_ROWS=0)  # as for thousands of each
    peer = cluster.KMeans(6, random_state=0).fit(rows).inertia_ / len(rows)
    assert KMeans(6, random_state=0).fit(rows).loss_ < peer * 1.001


@pytest.mark.parametrize("seed", range(3))
def test_nmf_picks_the_heaviest_topics(seed):
    rows = topics(1500, 16, seed)
    peer = decomposition.NMF(6, random_state=0, max_iter=1000).fit(rows).components_
    model = NMF(6, random_state=seed).fit(scipy.sparse.csr_array(rows))
    assert model.loss_ == pytest.approx(nmf_loss(rows, model.components_))
    assert model.loss_ < nmf_loss(rows, peer) * (1 + 2e-4)


@pytest.mark.parametrize("rank", [1, 2])
def test_nmf_takes_more_atoms_than_the_rows_span(rank):
    rng = np.random.default_rng(0)
    rows = rng.random((60, rank)) @ rng.random((rank, 7))
    assert NMF(5, random_state=0).fit(rows).loss_ < 1e-8


@pytest.mark.slow
def test_nmf_ends_where_it_converges():
    from dkcode.cli.demo import photograph_patches

    rows = photograph_patches()
    model = NMF(16, random_state=0).fit(rows)
    later = NMF(init=model.components_, solver="full", max_iter=300, tol=0).fit(rows)
    assert model.loss_ < 1.001 * later.loss_


@pytest.mark.parametrize("offset", [0, 0.3, 30])
def test_the_codes_of_a_stream_lose_little_more_than_the_best(offset):
    """The further the rows lie from zero, the nearer the atoms are to being dependent."""
    rows = datasets.load_digits().data[:700] / 16 + offset
    model = NMF(8, random_state=0).partial_fit(rows)
    assert model.loss_ == pytest.approx(nmf_loss(rows, model.components_), rel=2e-3)
    whole = NMF(8, random_state=0).fit(rows)
    assert whole.history_[-1] == pytest.approx(whole.loss_, rel=1e-3)


@pytest.mark.parametrize("offset", [3, 30])
def test_nmf_far_from_zero_is_as_good_as_a_subspace(offset):
    rows = datasets.load_digits().data[:700] / 16 + offset
    least = np.square(np.linalg.svd(rows, compute_uv=False)[8:]).sum() / len(rows)
    assert NMF(8, random_state=0).fit(rows).loss_ < 1.002 * least


@pytest.mark.parametrize("kind", [NMF, DictionaryLearning])
def test_a_fit_that_max_iter_stops_while_it_gains_warns(kind):
    rows = np.abs(blobs(300, 12))
    with pytest.warns(ConvergenceWarning, match="stopped at max_iter=2 .* Raise max_iter"):
        kind(4, solver="full", max_iter=2, random_state=0).fit(rows)
    with warnings.catch_warnings(action="error"):
        assert kind(4, solver="full", max_iter=5000, tol=1e-3).fit(rows).converged_
        kind(4, solver="full", max_iter=2, tol=0).fit(rows)
        kind(init=rows[:4], max_iter=0).fit(rows)
        KMeans(4, solver="full", max_iter=1).fit(rows)  # as in scikit-learn
