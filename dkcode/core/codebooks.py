"""Codebooks: the sets from which a row's code is taken."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from dkcode.core.nearest import assign
from dkcode.core.statistics import Statistics, WorstRows


class Codebook(ABC):
    """Gives each row x the code y that minimises ‖x − yT‖² within a set."""

    @abstractmethod
    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        """Return codes (m, K), given XTᵀ (m, K) and TTᵀ (K, K)."""

    def summarise(
        self, rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray, n_worst: int
    ) -> Statistics:
        """Encode rows and sum what the codes imply. Override this only to be faster."""
        codes = self.encode(rows @ atoms.T, atoms @ atoms.T).astype(np.float64)
        residuals = rows - codes @ atoms
        errors = np.einsum("ij,ij->i", residuals, residuals)
        weighted = codes.T * weights
        worst = WorstRows.among(rows, weights, errors, n_worst)
        return Statistics(
            weighted @ codes, weighted @ residuals, weights @ errors, weights.sum(), worst
        )

    def revive(self, statistics: Statistics, atoms: np.ndarray, dead: np.ndarray) -> Statistics:
        """Recode the worst rows, so that each belongs to one of the `dead` atoms alone."""
        worst = statistics.worst.first(len(dead))
        dead = dead[: len(worst.rows)]
        if not len(dead):
            return statistics
        taken = self.summarise(worst.rows, worst.weights, atoms, 0)
        code_gram = statistics.code_gram - taken.code_gram
        residuals = statistics.residuals - taken.residuals
        # An atom that gave up all its rows must keep no trace of rounding.
        emptied = taken.usage >= statistics.usage * (1 - 1e-12)
        code_gram[emptied] = code_gram.T[emptied] = residuals[emptied] = 0
        code_gram[(dead,) * code_gram.ndim] = worst.weights
        residuals[dead] = worst.weights[:, None] * (worst.rows - atoms[dead].astype(np.float64))
        return replace(statistics, code_gram=code_gram, residuals=residuals)


class OneHot(Codebook):
    """The codebook of k-means: each row is stood for by one atom."""

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        labels = np.argmin(gram.diagonal() - 2 * correlations, axis=1)
        return np.eye(len(gram), dtype=gram.dtype)[labels]

    def summarise(
        self, rows: np.ndarray, weights: np.ndarray, atoms: np.ndarray, n_worst: int
    ) -> Statistics:
        _, errors, counts, residuals = assign(rows, weights, atoms)
        worst = WorstRows.among(rows, weights, errors, n_worst)
        return Statistics(counts, residuals, weights @ errors, counts.sum(), worst)
