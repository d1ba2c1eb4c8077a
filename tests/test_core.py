import numpy as np
import pytest
from helpers import blobs, squared_distances, true_loss
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dkcode.backends.cpu.nearest import Matcher, assign
from dkcode.codebooks import OneHot
from dkcode.maths.moments import Moments, centred
from dkcode.maths.moves import move_atoms, propose_splits
from dkcode.maths.objectives import objective_of
from dkcode.maths.statistics import WorstRows
from dkcode.matrices import Block
from dkcode.operators import FreeAtoms, UnitAtoms

seeds = st.integers(0, 2**32)
dtypes = st.sampled_from([np.float32, np.float64])


@given(
    seeds,
    st.integers(1, 120),
    st.integers(1, 70),
    st.integers(1, 70),
    dtypes,
    st.sampled_from([1e-25, 1, 1e15]),
    st.sampled_from([0, 1e4]),
)
def test_assign_equals_brute_force(seed, n_rows, width, n_atoms, dtype, scale, offset):
    rng = np.random.default_rng(seed)
    rows, atoms = (
        (scale * (rng.normal(size=(n, width)) + offset)).astype(dtype) for n in (n_rows, n_atoms)
    )
    weights = rng.random(n_rows)
    labels, errors, counts, residuals = assign(rows, weights, atoms)
    distances = squared_distances(rows, atoms)
    assert_allclose(errors, distances[np.arange(n_rows), labels], rtol=1e-12)
    assert_allclose(errors, distances.min(axis=1), rtol=1e-12)
    codes = np.eye(n_atoms)[labels] * weights[:, None]
    assert_allclose(counts, codes.sum(axis=0))
    assert_allclose(residuals, codes.T @ (rows.astype(float) - atoms[labels]), atol=1e-11 * scale)


@settings(max_examples=30)
@given(seeds, dtypes, st.sampled_from([1e-25, 1, 1e12]), st.sampled_from([1e-4, 0.3, 3]))
def test_pruning_never_rules_out_the_nearest_atom(seed, dtype, scale, noise):
    rng = np.random.default_rng(seed)
    shapes = rng.normal(size=(90, 700)) / np.arange(1, 91)[:, None]
    atoms = rng.normal(size=(250, 90)) @ shapes + 5
    atoms[200:] = atoms[:50]
    rows = atoms[:203] + noise * (rng.normal(size=(203, 90)) @ shapes + rng.normal(size=(203, 700)))
    rows[0] *= 1e4
    rows, atoms = (scale * rows).astype(dtype), (scale * atoms).astype(dtype)
    match = Matcher(atoms)
    assert match._laid_out().bounds
    found = match(rows, np.ones(len(rows)))
    assert_allclose(found.errors, squared_distances(rows, atoms).min(axis=1), rtol=1e-12)
    assert found.labels.max() < 200


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pruning_gives_ties_to_the_first_atom(dtype):
    atoms = np.outer(2 * np.random.default_rng(0).permutation(400), np.ones(401)).astype(dtype)
    rows, match = atoms + 1, Matcher(atoms)
    assert match._laid_out().bounds
    expected = squared_distances(rows, atoms).argmin(axis=1)
    assert_array_equal(match(rows, np.ones(400)).labels, expected)


@given(seeds, dtypes, st.integers(1, 300), st.sampled_from([1e-7, 1e-5, 1e-3]))
def test_screening_keeps_atoms_closer_than_its_rounding(seed, dtype, width, gap):
    """Bunches of atoms that round alike, of very different lengths, in shared and other lanes."""
    rng = np.random.default_rng(seed)
    bunches = rng.normal(size=(7, width)) * 10.0 ** rng.integers(-3, 4, size=(7, 1))
    atoms, rows = (
        (bunches[rng.integers(7, size=n)] * (1 + spread * rng.normal(size=(n, width)))).astype(
            dtype
        )
        for n, spread in ((rng.integers(1, 60), gap), (50, rng.choice([gap, 1])))
    )
    found = assign(rows, np.ones(50), atoms)
    assert_allclose(found.errors, squared_distances(rows, atoms).min(axis=1), rtol=1e-12)


@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 1e17), (np.float64, 1e130)])
@pytest.mark.parametrize("far_one", ["row", "atom"])
def test_assign_at_the_ends_of_the_range(dtype, far, far_one):
    rows = (blobs(60, 9) / far).astype(dtype)
    atoms = rows[:37] * dtype(0.9)
    (rows if far_one == "row" else atoms)[5] = far
    rows[6] = 0
    found = assign(rows, np.ones(60), atoms)
    assert_allclose(found.errors, squared_distances(rows, atoms).min(axis=1), rtol=1e-12)


@given(seeds, st.integers(0, 3000), st.integers(0, 40), st.sampled_from([3, 10**6]))
def test_worst_rows_equal_a_sort(seed, n_rows, limit, n_levels):
    rng = np.random.default_rng(seed)
    errors, weights = (rng.integers(n, size=n_rows).astype(float) for n in (n_levels, 3))
    found = WorstRows.among(np.arange(n_rows)[:, None], weights, errors, limit)
    expected = sorted(np.flatnonzero(errors * weights), key=lambda row: -errors[row])
    assert found.rows[:, 0].tolist() == expected[:limit]


def test_assign_separates_fine_clusters_in_groups_far_apart():
    rows = blobs(3000, 4, dtype=np.float32)
    rows[::2] += 3e4
    labels = assign(rows, np.ones(len(rows)), rows[:40]).labels
    assert_array_equal(labels, squared_distances(rows, rows[:40]).argmin(axis=1))


def test_equal_atoms_give_the_first_label():
    rows = blobs(100, 3)
    assert assign(rows, np.ones(100), np.tile(rows[:3], (20, 1))).labels.max() == 2


def test_a_label_does_not_depend_on_other_rows():
    rows = np.random.default_rng(0).integers(4, size=(500, 3)).astype(np.float32) / 3
    atoms, ones = rows[:20] + np.float32(1 / 6), np.ones(500)
    alone = [assign(row[None], ones[:1], atoms).labels[0] for row in rows]
    assert_array_equal(assign(rows, ones, atoms).labels, alone)


@given(seeds, st.integers(1, 12))
def test_fused_one_hot_equals_the_generic_path(seed, n_atoms):
    rng = np.random.default_rng(seed)
    rows, atoms, weights = blobs(200, seed=seed), rng.normal(size=(n_atoms, 5)), rng.random(200)
    summarise = objective_of(OneHot(), FreeAtoms()).summariser(atoms, 5, sparse=False)
    fused = summarise(Block(rows, weights, 0))
    generic = OneHot().summarise(rows, weights, atoms, 5)
    assert_allclose(np.diag(fused.code_gram), generic.code_gram)
    assert_allclose(fused.residuals, generic.residuals, atol=1e-10)
    assert_allclose([fused.loss, fused.weight], [generic.loss, generic.weight])
    assert_array_equal(fused.worst.rows, generic.worst.rows)
    for operators in (FreeAtoms(), UnitAtoms()):
        assert_allclose(operators.update(atoms, fused), operators.update(atoms, generic))


def test_statistics_of_uneven_batches_add_up_to_one_batch():
    rows, weights = blobs(1000), np.random.default_rng(0).random(1000)
    whole, *parts = (
        OneHot().summarise(rows[part], weights[part], rows[:7], 4)
        for part in (slice(None), slice(10), slice(10, 40), slice(40, None))
    )
    total = parts[0] + parts[1] + parts[2]
    assert_allclose(total.code_gram, whole.code_gram)
    assert_allclose(total.residuals, whole.residuals)
    assert total.loss == pytest.approx(whole.loss)
    assert_array_equal(total.worst.rows, whole.worst.rows)


@given(seeds, st.integers(1, 49), st.booleans())
def test_merged_moments_equal_numpys(seed, cut, probed):
    rng = np.random.default_rng(seed)
    rows, weights = rng.normal(size=(50, 4)) + 1e6, rng.integers(3, size=50).astype(float)
    probe = rng.normal(size=(4, 2)) if probed else None
    parts = (centred(rows[part], weights[part]) for part in (slice(cut), slice(cut, None)))
    total = Moments.of(next(parts), probe) + Moments.of(next(parts), probe)
    scatter = np.cov(rows.T, aweights=weights, ddof=0) * weights.sum()
    assert_allclose(total.mean, np.average(rows, axis=0, weights=weights), rtol=1e-14)
    assert_allclose(total.scatter, scatter @ probe if probed else scatter, atol=1e-6)
    assert total.trace == pytest.approx(np.trace(scatter))


@given(seeds)
def test_cautious_moves_never_raise_the_loss(seed):
    from sklearn.cluster import KMeans

    rows, ones = blobs(400, 2, 10, spread=8, seed=seed), np.ones(400)
    optimum = KMeans(10, init=rows[:10], tol=0).fit(rows)
    atoms, labels = optimum.cluster_centers_, optimum.labels_
    splits = propose_splits(rows, ones, atoms)
    moved = move_atoms(atoms, np.bincount(labels).astype(float), splits)
    assert moved is atoms or true_loss(rows, moved) < true_loss(rows, atoms)
