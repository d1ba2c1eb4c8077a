"""A move for k-means on few rows: hundreds of random relocations, each judged by transfers."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dkcode import threads, tuning
from dkcode.backends.cpu.transfers import transfer_rows


class _Trial(NamedTuple):
    partition: tuple
    #: The rows' squares, less the loss.
    explained: float
    work: int

    @property
    def centres(self) -> np.ndarray:
        _, counts, sums, last, *_ = self.partition
        return np.divide(sums, counts[:, None], out=last.copy(), where=counts[:, None] > 0)


def relocated(
    rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray, work: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the best centres that a few chains of trials find, each within about this work."""
    weights = weights / weights.sum()
    rows = rows - (mean := weights @ rows)
    chain = partial(_chain, rows, weights, atoms - mean, work)
    seeds = rng.integers(2**63, size=tuning.RELOCATION_CHAINS)
    best = max(threads.each(chain, seeds.tolist()), key=attrgetter("explained"))
    return (best.centres + mean).astype(atoms.dtype)


def _chain(
    rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray, work: int, seed: int
) -> _Trial:
    rng, n_atoms = np.random.default_rng(seed), len(atoms)
    total = float(np.einsum("i,ij,ij->", weights, rows, rows))

    def attempt(start: tuple, places: np.ndarray, record: float) -> _Trial:
        least_gain = tuning.TRANSFER_TOL * (total - record) if record else 0.0
        limits = least_gain, record, float(tuning.TRANSFER_PATIENCE)
        return _Trial._make(transfer_rows(rows, weights, start, places, limits))

    best = attempt(_one_cluster(rows, weights, atoms), atoms, 0.0)
    centres, chances, n_failures = best.centres, _running_chances(best, weights), 0
    while work > 0 and n_failures < tuning.relocation_failures(n_atoms):
        count = tuning.n_relocated(n_atoms, rng.random())
        places, drawn = centres.copy(), chances[:-1].searchsorted(rng.random(count) * chances[-1])
        places[rng.permutation(n_atoms)[:count]] = rows[drawn]
        trial = attempt(best.partition, places, best.explained)
        work, n_failures = work - trial.work - tuning.TRIAL_OVERHEAD, n_failures + 1
        if trial.explained - best.explained > tuning.TRANSFER_TOL * (total - best.explained):
            best, n_failures = trial, 0
            centres, chances = best.centres, _running_chances(best, weights)
    return best


def _one_cluster(rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray) -> tuple:
    """A partition with all rows in the first cluster, and bounds that say nothing."""
    (n_rows, n_atoms), sums = (len(rows), len(atoms)), np.zeros(atoms.shape)
    counts, sums[0] = np.eye(1, n_atoms)[0] * weights.sum(), weights @ rows
    bounds = np.zeros((n_rows, n_atoms)), np.full(n_rows, np.inf)
    return np.zeros(n_rows, np.intp), counts, sums, atoms, np.zeros(n_atoms), *bounds


def _running_chances(trial: _Trial, weights: np.ndarray) -> np.ndarray:
    """In proportion to the bounds on the rows' distances."""
    labels, *_, ways, _, upper = trial.partition
    return np.cumsum(weights * np.maximum(upper + ways[labels], 0))
