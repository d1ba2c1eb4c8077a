"""The means of groups of rows, which stand for the rows without showing any of them."""

import numpy as np
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.cpu import nearest
from dkcode.backends.cpu.products import transposed_product
from dkcode.maths.kernels.gram_sums import membership
from dkcode.maths.statistics import Points
from dkcode.matrices import Rows, for_entries, squared_lengths


def small_groups(
    rows: Rows, weights: np.ndarray, clusters: np.ndarray, is_row: np.ndarray
) -> np.ndarray:
    """Cut each cluster into groups, and return each row's group, numbered from 0 without gaps.

    `is_row` is False for earlier means, which may form groups of their own.
    """
    rng = np.random.default_rng(0)
    groups = _renumbered(clusters)
    # A mean of equal rows would reveal them, so each counts with the weight of them all.
    hashes = _along(rows, rng.normal(size=(1, rows.shape[1])), np.zeros_like(groups))
    twins = _renumbered(hashes)
    weight_of_equals = np.bincount(twins, np.where(is_row, weights, 0))[twins]
    for _ in range(tuning.GROUP_HALVINGS):
        if 2 * (n_groups := groups.max() + 1) * rows.shape[1] > tuning.GROUP_MOST_NUMBERS:
            break
        halves = _halves(rows, weights, groups, rng)
        largest = np.zeros(2 * n_groups)
        np.maximum.at(largest, halves, weight_of_equals)
        is_safe = largest <= tuning.GROUP_LARGEST_SHARE * np.bincount(halves, weights, 2 * n_groups)
        may_split = is_safe[::2] & is_safe[1::2]
        groups = _renumbered(np.where(may_split[groups], halves, 2 * groups))
    return groups


def means_of(rows: Rows, weights: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """In float64. An empty group's mean is zero."""
    shares = weights / np.bincount(groups, weights)[groups]
    return transposed_product(membership(groups, shares, n_groups), rows)


def group_means(
    centres: np.ndarray, rows: np.ndarray, weights: np.ndarray, is_row: np.ndarray
) -> Points:
    """Return the means of small groups within the centres' clusters, for dense rows."""
    groups = small_groups(rows, weights, nearest.assign(rows, weights, centres).labels, is_row)
    masses = np.bincount(groups, weights)
    means = means_of(rows, weights, groups, len(masses))
    return Points(means, masses, weights @ squared_lengths(rows - means[groups]))


def _renumbered(values: np.ndarray) -> np.ndarray:
    """Number the distinct values from 0."""
    return np.unique(values, return_inverse=True)[1]


def _halves(
    rows: Rows, weights: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Halve each group by 2-means from a random cut. Group g gives 2g and 2g + 1."""
    n_groups = groups.max() + 1
    middles = means_of(rows, weights, groups, n_groups)
    normals = rng.normal(size=middles.shape)
    for _ in range(tuning.GROUP_LLOYD_ROUNDS + 1):
        cuts = np.einsum("ij,ij->i", middles, normals)
        halves = 2 * groups + (_along(rows, normals, groups) > cuts[groups])
        means = means_of(rows, weights, halves, 2 * n_groups)
        middles, normals = (means[1::2] + means[::2]) / 2, means[1::2] - means[::2]
    return halves


def _along(rows: Rows, directions: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's product with its group's direction."""
    if not issparse(rows):
        return np.einsum("ij,ij->i", rows, directions[groups])
    terms = rows.data * directions[for_entries(rows, groups), rows.indices]
    return np.bincount(for_entries(rows, np.arange(len(groups))), terms, len(groups))
