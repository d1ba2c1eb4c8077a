"""Ways to pick the rows that the atoms start from. Each returns row numbers."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.cpu.products import product, products_with
from dkcode.backends.cpu.seeds import choose_seeds
from dkcode.matrices import Rows, dense, recentred, squared_lengths


def random_rows(rows: Rows, weights: np.ndarray, n_atoms: int, rng: Generator) -> np.ndarray:
    """Draw rows in proportion to their weights, repeating none until all are used."""
    order = np.argsort(rng.exponential(size=len(weights)) / weights)
    return np.resize(order, n_atoms)


def greedy_kmeans_plusplus(
    rows: Rows, weights: np.ndarray, n_atoms: int, rng: Generator
) -> np.ndarray:
    """Draw a few rows in proportion to their error, keep the one that helps most, and repeat.

    The method is Arthur and Vassilvitskii's (2007). Rows are drawn for several seeds at once, so
    that one large product serves them all. A row is then passed over by as much as its error has
    fallen since, which gives it the chance that it would have had.
    """
    group_size = tuning.seeding_candidates(n_atoms, n_atoms * rows.size)
    rows, _ = recentred(rows, dense(rows[:1])[0].astype(np.float64))
    lengths, products_of = squared_lengths(rows), _products_among(rows, n_atoms * group_size)
    room = max(tuning.SEEDING_PRODUCTS, rows.size) // (group_size * max(rows.shape))
    chosen, errors = list[int](), np.full(len(weights), np.inf)
    while n_left := n_atoms - len(chosen):
        chances = weights * errors
        is_plain = not (chosen and chances.any())
        n_groups = (
            1 if is_plain else max(min(len(chosen) // tuning.SEEDING_GROWTH, room, n_left), 1)
        )
        size, running = group_size if chosen else 1, np.cumsum(weights if is_plain else chances)
        draws = rng.random(n_groups * size) * running[-1]
        candidates = np.searchsorted(running[:-1], draws, side="right")
        bars = errors[candidates] * rng.random(len(draws)) if n_groups > 1 else np.zeros(len(draws))
        bars[:size] = -1  # the first group is up to date
        known = lengths, weights, errors
        new, errors = choose_seeds(candidates, bars, *products_of(candidates), known, size, n_left)
        chosen += new.tolist()
    return np.array(chosen)


SEEDINGS = {"k-means++": greedy_kmeans_plusplus, "random": random_rows}


def _products_among(rows: Rows, n_wanted: int) -> Callable[[np.ndarray], tuple]:
    """From row numbers to a matrix with those rows' products with every row, and their places."""
    if issparse(rows):
        return lambda few: (product(rows, dense(rows[few]).T).T.copy(), np.arange(len(few)))
    products_of = products_with(rows, min(n_wanted, len(rows)))
    if len(rows) <= min(n_wanted, tuning.SEEDING_TABLE_ROWS):
        table = products_of(rows)
        return lambda few: (table, few)
    return lambda few: (products_of(rows[few]), np.arange(len(few)))
