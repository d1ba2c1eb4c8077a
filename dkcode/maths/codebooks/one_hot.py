"""The codebook of k-means, with its fused path."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from dkcode.backends.cpu import nearest
from dkcode.maths.codebooks.base import Codebook, Summariser
from dkcode.maths.statistics import Statistics, WorstRows
from dkcode.matrices import Rows


@dataclass(frozen=True)
class OneHot(Codebook):
    """Each row is stood for by one atom."""

    mixes_atoms: ClassVar[bool] = False
    momentum: ClassVar[float] = 0.0

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        labels = np.argmin(gram.diagonal() - 2 * correlations, axis=1)
        return (labels[:, None] == np.arange(len(gram))).astype(np.float64)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        return nearest.row_work(n_atoms, n_entries)

    def scratch_bytes(self, n_atoms: int, width: int) -> int:
        return 8 * (4 * n_atoms * (width + 8) + nearest.TILE_ROWS * (n_atoms + width))

    def summariser(self, atoms: np.ndarray, n_worst: int, sparse: bool) -> Summariser:
        return partial(_summarise, nearest.Matcher(atoms), n_worst)

    def recode(self, statistics: Statistics, atoms: np.ndarray, dead: np.ndarray) -> Statistics:
        """As in scikit-learn, the clusters that give up a row move without it."""
        worst = statistics.worst.first(len(dead))
        dead = dead[: len(worst.rows)]
        if not len(dead):
            return statistics
        _, _, lost, lost_residuals = nearest.assign(worst.rows, worst.weights, atoms)
        counts, residuals = statistics.usage - lost, statistics.residuals - lost_residuals
        # An atom that gave up all its rows must keep no trace of rounding.
        emptied = lost >= statistics.usage * (1 - 1e-12)
        counts[emptied] = residuals[emptied] = 0
        counts[dead] = worst.weights
        residuals[dead] = worst.weights[:, None] * (worst.rows - atoms[dead].astype(np.float64))
        return replace(statistics, code_gram=counts, residuals=residuals)


def _summarise(match: nearest.Matcher, n_worst: int, rows: Rows, weights: np.ndarray) -> Statistics:
    _, errors, counts, residuals = match(rows, weights)
    worst = WorstRows.among(rows, weights, errors, n_worst)
    return Statistics(counts, residuals, weights @ errors, counts.sum(), worst)
