"""Least squares, free or within an ℓ2 ball, from one eigendecomposition of the Gram matrix."""

import numpy as np

_NEWTON_STEPS = 100


class Ridge:
    """Of all the best codes, gives the shortest."""

    def __init__(self, gram: np.ndarray) -> None:
        values, vectors = np.linalg.eigh(gram)
        #: The Gram matrix's largest eigenvalue.
        self.largest = float(values[-1])
        spanned = values > 4 * len(gram) ** 0.5 * np.finfo(float).eps * self.largest
        self._values, self._vectors = values[spanned], vectors[:, spanned]
        self._vectors[gram.diagonal() == 0] = 0  # so that a zero atom counts as unused

    def codes(self, correlations: np.ndarray, radius: float = np.inf) -> np.ndarray:
        targets = correlations @ self._vectors
        codes = targets / self._values
        rows = np.flatnonzero(np.linalg.norm(codes, axis=1) > radius)
        ridges = np.zeros((len(rows), 1))
        # 1 / ‖y‖ is concave in the ridge, so Newton's steps rise to the root without passing it.
        for _ in range(_NEWTON_STEPS):
            if not len(rows):
                break
            shifted = self._values + ridges
            trial = targets[rows] / shifted
            lengths = np.linalg.norm(trial, axis=1, keepdims=True)
            trial /= lengths
            codes[rows] = radius * trial
            excess = lengths / radius - 1
            ridges += excess / np.sum(trial**2 / shifted, axis=1, keepdims=True)
            unsettled = excess[:, 0] > 1e-12
            rows, ridges = rows[unsettled], ridges[unsettled]
        return codes @ self._vectors.T
