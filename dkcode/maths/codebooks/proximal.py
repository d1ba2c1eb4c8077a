"""Codebooks given by a projection or a proximal map."""

import numpy as np

from dkcode import tuning
from dkcode.maths.codebooks.base import Codebook, Encoder
from dkcode.maths.encoders import ProximalGradient


class ProximalCodebook(Codebook):
    """A convex codebook of your own. Define `project`, or both `prox` and `penalty`."""

    def project(self, codes: np.ndarray) -> np.ndarray:
        """Return the nearest allowed code to each row of `codes` (m, K)."""
        raise NotImplementedError(f"{type(self).__name__} must define project or prox.")

    def prox(self, codes: np.ndarray, step: float) -> np.ndarray:
        """Return, for each row z of `codes`, the y that minimises ½‖y − z‖² + step·penalty(y)."""
        return self.project(codes)

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        return self.encoder(gram)(correlations)

    def encoder(self, gram: np.ndarray) -> Encoder:
        return ProximalGradient(gram, self.prox, self.penalty)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        steps = tuning.GRADIENT_EFFORT * super().row_work(n_atoms, 0)
        return super().row_work(n_atoms, n_entries) + steps
