"""Put refitted atoms in the order of the old ones, so that labels and codes keep their meaning."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array, issparse

from dkcode import tuning
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.operators import OperatorClass
from dkcode.matrices import Rows, squared_lengths, stack

# Iterative encoders and float32 atoms are this inexact.
_ROUNDING = 1e-3


def order_by_rows(
    old_labels: np.ndarray, new_labels: np.ndarray, weights: np.ndarray, n_clusters: int
) -> np.ndarray:
    """Return the order of the new clusters in which most weight keeps its label."""
    shared = np.zeros((n_clusters, n_clusters))
    np.add.at(shared, (old_labels, new_labels), weights)
    return linear_sum_assignment(shared, maximize=True)[1]


def like_old_atoms(
    codebook: Codebook, operators: OperatorClass, old: np.ndarray, new: np.ndarray, rows: Rows
) -> np.ndarray:
    """Return the new atoms in the order, and with the signs, that are nearest to the old ones.

    A scheme may tell its atoms apart by sign or by number. So a change is made only if the atoms
    stay allowed, and fit a few of the rows as well as before.
    """
    atoms, few = new.astype(np.float64), rows[:: -(-rows.shape[0] // tuning.RENUMBERING_ROWS)]
    few = stack([few, csr_array(atoms) if issparse(few) else atoms])  # so that every atom is used

    def loss(atoms: np.ndarray) -> float:
        return codebook.summarise(few, np.ones(few.shape[0]), atoms, 1).loss

    most_loss = (1 + _ROUNDING) * loss(atoms) + _ROUNDING**2 * squared_lengths(few).sum()
    for may_flip in (True, False):
        order, signs = _closest_pairs(old, atoms, may_flip)
        moved = atoms[order] * signs[:, None]
        gap = np.abs(operators.project(moved) - moved).max()
        if gap <= _ROUNDING * np.abs(moved).max() and loss(moved) <= most_loss:
            return moved.astype(new.dtype)
    return new


def _closest_pairs(
    old: np.ndarray, new: np.ndarray, may_flip: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The closest pair goes first: a best sum over all pairs could part an atom from its twin."""
    products = old @ new.T
    signs = np.where(products < 0, -1, 1) if may_flip else np.ones(products.shape, int)
    gaps = squared_lengths(old)[:, None] + squared_lengths(new) - 2 * signs * products
    order = np.empty(len(old), np.intp)
    for _ in range(len(old)):
        earlier, later = np.unravel_index(gaps.argmin(), gaps.shape)
        order[earlier], gaps[earlier], gaps[:, later] = later, np.inf, np.inf
    return order, signs[np.arange(len(old)), order]
