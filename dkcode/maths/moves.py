"""Moves that take k-means out of a local optimum: merge two clusters, and reuse the freed atom."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.products import products_with
from dkcode.backends.cpu.splitting import halve
from dkcode.maths.statistics import WorstRows
from dkcode.matrices import Rows, slices


class Proposals(NamedTuple):
    """Places where one more atom would lower the loss by `gains`."""

    gains: np.ndarray  # (n,)
    places: np.ndarray  # (n, d)
    #: For splits, where the atom of the split cluster goes; there is then one proposal an atom.
    remainders: np.ndarray | None = None


def propose_splits(rows: Rows, weights: np.ndarray, atoms: np.ndarray) -> Proposals:
    """Cut every cluster in two, by a few rounds of 2-means.

    The first cut passes through the atom, and faces the cluster's farthest row.
    """
    like_rows = np.ascontiguousarray(atoms, rows.dtype)
    counts, halves = halve(rows, weights, like_rows)
    gaps = halves[:, 0] - halves[:, 1]
    gains = _ward_factor(counts[:, 0], counts[:, 1]) * np.einsum("ij,ij->i", gaps, gaps)
    return Proposals(gains, atoms + halves[:, 1], atoms + halves[:, 0])


def propose_outliers(worst: WorstRows) -> Proposals:
    """Offer the worst rows as atoms, each credited with the error that no earlier one removes."""
    errors = worst.errors.copy()
    gains = np.zeros(len(errors))
    for start, distances in _distance_tiles(worst.rows):
        for row, to_others in enumerate(distances, start):
            if errors[row] == worst.errors[row]:
                lowered = np.minimum(errors, to_others)
                gains[row], errors = worst.weights @ (errors - lowered), lowered
    return Proposals(gains, worst.rows)


def move_atoms(
    atoms: np.ndarray,
    counts: np.ndarray,
    proposals: Proposals,
    *,
    discount: float = 1.0,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Pair the cheapest merges with the best proposals, while gain > discount × cost.

    With no discount, and atoms at their clusters' means, the loss can only fall. With
    `rng`, make one likely move whatever it costs. Returns `atoms` itself if nothing moves.
    """
    partners, costs = _merges_with_nearest(atoms, counts)
    gains = proposals.gains
    if rng:
        costs = costs * rng.lognormal(sigma=tuning.MOVE_NOISE, size=len(costs))
        gains, discount = gains * rng.lognormal(sigma=tuning.MOVE_NOISE, size=len(gains)), 0.0
    moved, touched = atoms.copy(), np.zeros(len(atoms), bool)
    gained = np.zeros(len(atoms))  # the weight that each atom has taken over
    merges = iter(np.argsort(costs, kind="stable"))
    n_moves = 0

    def may_merge(k: int) -> bool:
        # A large cluster barely moves as it takes in small ones, so it may take several.
        into = partners[k]
        has_room = 0 < gained[into] < tuning.MERGE_MOST_GAINED * counts[into] - counts[k]
        return not touched[k] and (has_room or not touched[into] or not counts[k])

    for proposal in np.argsort(-gains, kind="stable"):
        if proposals.remainders is not None:
            if touched[proposal]:
                continue
            touched[proposal] = True
        freed = next(filter(may_merge, merges), None)
        if freed is None or gains[proposal] <= discount * costs[freed]:
            break
        partner = partners[freed]
        if counts[freed] > 0:
            gained[partner] += counts[freed]
            share = counts[freed] / (gained[partner] + counts[partner])
            moved[partner] += share * (atoms[freed] - moved[partner])
            touched[partner] = True
        moved[freed], touched[freed] = proposals.places[proposal], True
        if proposals.remainders is not None:
            moved[proposal] = proposals.remainders[proposal]
        n_moves += 1
        if rng:
            break
    return moved if n_moves else atoms


def _ward_factor(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Merging clusters of these weights costs this times their squared distance."""
    return left * (right / np.maximum(left + right, np.finfo(float).tiny))


def _merges_with_nearest(atoms: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    partners, costs = np.empty(len(atoms), np.intp), np.empty(len(atoms))
    for start, distances in _distance_tiles(atoms):
        part = np.arange(start, start + len(distances))
        distances[:, counts == 0] = distances[part - start, part] = np.inf
        partners[part], costs[part] = distances.argmin(axis=1), distances.min(axis=1)
    has_partner = np.isfinite(costs)
    costs[has_partner] *= _ward_factor(counts, counts[partners])[has_partner]
    return partners, costs


def _distance_tiles(points: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the squared distances among points, a few rows of the matrix at a time."""
    centred = points - points[:1].astype(np.float64)
    norms = np.einsum("ij,ij->i", centred, centred)
    products_of = products_with(centred, len(points))
    size = -(-tuning.DISTANCE_TILE_ENTRIES // max(len(points), 1))
    for part in slices(len(points), size):
        products = products_of(centred[part])
        yield part.start, np.maximum(norms[part, None] + norms - 2 * products, 0)
