"""Starting atoms, picked from rows in memory."""

import numpy as np


def random_rows(
    rows: np.ndarray, weights: np.ndarray, n_atoms: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw rows in proportion to their weights, repeating none until all are used."""
    order = np.argsort(rng.exponential(size=len(rows)) / weights)
    return rows[np.resize(order, n_atoms)]


def greedy_kmeans_plusplus(
    rows: np.ndarray, weights: np.ndarray, n_atoms: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw a few rows in proportion to their error, keep the one that helps most, and repeat.

    The method is Arthur and Vassilvitskii's (2007).
    """
    n_candidates = 2 + int(np.log(n_atoms))
    # With two more columns, one product gives squared distances.
    points = np.ones((len(rows), rows.shape[1] + 2))
    np.subtract(rows, rows[0], out=points[:, 2:], dtype=np.float64)
    points[:, 0] = np.einsum("ij,ij->i", points[:, 2:], points[:, 2:])
    chosen = np.empty(n_atoms, np.intp)
    errors, chances = np.full(len(rows), np.inf), weights
    for atom in range(n_atoms):
        running = np.cumsum(chances if chances.any() else weights)
        draws = rng.random(n_candidates if atom else 1) * running[-1]
        candidates = np.searchsorted(running[:-1], draws, side="right")
        picked = points[candidates]
        after = np.hstack([picked[:, 1::-1], -2 * picked[:, 2:]]) @ points.T
        np.minimum(after, errors, out=after)
        best = np.argmin(after @ weights)
        chosen[atom] = candidates[best]
        errors = np.maximum(after[best], 0)
        errors[chosen[atom]] = 0
        chances = weights * errors
    return rows[chosen]
