"""The means of groups of rows, which stand for the rows without showing any of them."""

import numpy as np
from scipy.sparse import issparse

from dkcode.backends.cpu import nearest
from dkcode.backends.cpu.products import transposed_product
from dkcode.maths.kernels.gram_sums import membership
from dkcode.maths.statistics import Points
from dkcode.matrices import Rows, for_entries, squared_lengths

# A cluster is halved this often, so that later centres can share it out in new ways.
_MOST_HALVINGS = 3
# The means must not dwarf a model that is already large.
_MOST_NUMBERS = 2**21
# A group is halved only if no row then makes up more than this share of a mean.
_LARGEST_SHARE = 1 / 8
_LLOYD_ROUNDS = 3


def small_groups(
    rows: Rows, weights: np.ndarray, clusters: np.ndarray, is_row: np.ndarray
) -> np.ndarray:
    """Cut each cluster into groups, and return each row's group, numbered from 0 without gaps.

    `is_row` is False for earlier means, which may form groups of their own.
    """
    rng = np.random.default_rng(0)
    groups = _without_gaps(clusters)
    # Equal rows would give themselves away together, so each counts with the weight of all.
    marks = _along(rows, rng.normal(size=(1, rows.shape[1])), 0 * groups)
    twins = _without_gaps(marks)
    exposed = np.bincount(twins, weights * is_row)[twins]
    for _ in range(_MOST_HALVINGS):
        if 2 * (n_groups := groups.max() + 1) * rows.shape[1] > _MOST_NUMBERS:
            break
        halves = _halves(rows, weights, groups, rng)
        largest = np.zeros(2 * n_groups)
        np.maximum.at(largest, halves, exposed)
        is_safe = largest <= _LARGEST_SHARE * np.bincount(halves, weights, 2 * n_groups)
        may_split = is_safe[::2] & is_safe[1::2]
        groups = _without_gaps(np.where(may_split[groups], halves, 2 * groups))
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


def _without_gaps(values: np.ndarray) -> np.ndarray:
    """Number the distinct values from 0."""
    return np.unique(values, return_inverse=True)[1]


def _halves(
    rows: Rows, weights: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Halve each group by 2-means from a random cut. Group g gives 2g and 2g + 1."""
    n_groups = groups.max() + 1
    middles = means_of(rows, weights, groups, n_groups)
    normals = rng.normal(size=middles.shape)
    for _ in range(_LLOYD_ROUNDS + 1):
        bars = np.einsum("ij,ij->i", middles, normals)
        halves = 2 * groups + (_along(rows, normals, groups) > bars[groups])
        means = means_of(rows, weights, halves, 2 * n_groups)
        middles, normals = (means[1::2] + means[::2]) / 2, means[1::2] - means[::2]
    return halves


def _along(rows: Rows, directions: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's product with its group's direction."""
    if not issparse(rows):
        return np.einsum("ij,ij->i", rows, directions[groups])
    terms = rows.data * directions[for_entries(rows, groups), rows.indices]
    return np.bincount(for_entries(rows, np.arange(len(groups))), terms, len(groups))
