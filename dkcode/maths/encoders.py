"""Least-squares codes in plain NumPy, from XTᵀ and TTᵀ."""

from collections.abc import Callable

import numpy as np

#: Gives the codes of some rows, from their XTᵀ.
Encoder = Callable[[np.ndarray], np.ndarray]


class Ridge:
    """Least squares, free or within an ℓ2 ball. Of all the best codes, it gives the shortest."""

    def __init__(self, gram: np.ndarray) -> None:
        values, vectors = np.linalg.eigh(gram)
        spanned = values > 4 * len(gram) ** 0.5 * np.finfo(float).eps * values[-1]
        #: The Gram matrix's eigenvalues above rounding, and their vectors as columns.
        self.values, self.vectors = values[spanned], vectors[:, spanned]
        self.vectors[gram.diagonal() == 0] = 0  # so that a zero atom counts as unused

    def codes(self, correlations: np.ndarray, radius: float = np.inf) -> np.ndarray:
        targets = correlations @ self.vectors
        codes = targets / self.values
        rows = np.flatnonzero(np.linalg.norm(codes, axis=1) > radius)
        ridges = np.zeros((len(rows), 1))
        # 1 / ‖y‖ is concave in the ridge, so Newton's steps rise to the root without passing it.
        for _ in range(100):  # a guard: a few are enough
            if not len(rows):
                break
            shifted = self.values + ridges
            trial = targets[rows] / shifted
            lengths = np.linalg.norm(trial, axis=1, keepdims=True)
            trial /= lengths
            codes[rows] = radius * trial
            excess = lengths / radius - 1
            ridges += excess / np.sum(trial**2 / shifted, axis=1, keepdims=True)
            unsettled = excess[:, 0] > 1e-12
            rows, ridges = rows[unsettled], ridges[unsettled]
        return codes @ self.vectors.T
