"""Ways to pick the rows that the atoms start from. Each returns row numbers."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.cpu.products import product
from dkcode.matrices import Rows, dense, recentred, squared_lengths


def random_rows(rows: Rows, weights: np.ndarray, n_atoms: int, rng: Generator) -> np.ndarray:
    """Draw rows in proportion to their weights, repeating none until all are used."""
    order = np.argsort(rng.exponential(size=len(weights)) / weights)
    return np.resize(order, n_atoms)


def greedy_kmeans_plusplus(
    rows: Rows, weights: np.ndarray, n_atoms: int, rng: Generator
) -> np.ndarray:
    """Draw a few rows in proportion to their error, keep the one that helps most, and repeat.

    The method is Arthur and Vassilvitskii's (2007).
    """
    n_candidates = tuning.seeding_candidates(n_atoms, n_atoms * rows.size)
    distances_from = _distances_among(rows, n_atoms * n_candidates)
    chosen = np.empty(n_atoms, np.intp)
    errors, chances = np.full(len(weights), np.inf), weights
    for atom in range(n_atoms):
        running = np.cumsum(chances if chances.any() else weights)
        draws = rng.random(n_candidates if atom else 1) * running[-1]
        candidates = np.searchsorted(running[:-1], draws, side="right")
        after = distances_from(candidates)
        np.minimum(after, errors, out=after)
        best = np.argmin(after @ weights)
        chosen[atom] = candidates[best]
        errors = np.maximum(after[best], 0)
        errors[chosen[atom]] = 0
        chances = weights * errors
    return chosen


SEEDINGS = {"k-means++": greedy_kmeans_plusplus, "random": random_rows}


def _distances_among(rows: Rows, n_wanted: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from row numbers to those rows' squared distances to every row."""
    rows, _ = recentred(rows, dense(rows[:1])[0].astype(np.float64))
    lengths = squared_lengths(rows)
    if issparse(rows):
        return lambda few: lengths[few, None] + lengths - 2 * product(rows, dense(rows[few]).T).T
    # With two more columns, one product gives squared distances.
    points = np.column_stack([lengths, np.ones(len(rows)), rows])

    def distances(few: np.ndarray) -> np.ndarray:
        return np.hstack([points[few, 1::-1], -2 * points[few, 2:]]) @ points.T

    if len(rows) <= min(tuning.SEEDING_TABLE_SPEED_UP * n_wanted, tuning.SEEDING_TABLE_ROWS):
        return distances(np.arange(len(rows))).__getitem__
    return distances
