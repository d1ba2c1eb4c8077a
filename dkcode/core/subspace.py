"""Coding rows with a fitted principal subspace."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import issparse

from dkcode.core.products import product
from dkcode.matrices import Rows, recentred, squared_lengths


def fix_signs(components: np.ndarray) -> np.ndarray:
    """Make each row's largest entry positive; of near ties, which rounding reorders, the first."""
    sizes = np.abs(components)
    leaders = np.argmax(sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-6), axis=1)
    return components * np.sign(components[np.arange(len(components)), leaders])[:, None]


@dataclass(frozen=True)
class Subspace:
    mean: np.ndarray  # (d,)
    components: np.ndarray  # (K, d)
    variances: np.ndarray  # (K,)
    noise_variance: float  # in each direction outside the subspace
    whiten: bool

    @property
    def _least_variance(self) -> float:
        """Below this, a variance is mostly the rounding of eigenvalues or of the rows."""
        eps = float(np.finfo(self.components.dtype).eps)
        return max(1e-13, (10 * eps) ** 2) * self.variances[0]

    @property
    def deviations(self) -> np.ndarray:
        """Of the codes; zero where that is lost in rounding."""
        return np.sqrt(self.variances * (self.variances > self._least_variance))

    def encode(self, rows: Rows) -> np.ndarray:
        codes = self._project(rows)[0] if issparse(rows) else (rows - self.mean) @ self.components.T
        if self.whiten:
            codes /= np.where(self.deviations > 0, self.deviations, np.inf)
        return codes

    def decode(self, codes: Rows) -> np.ndarray:
        atoms = self.components
        if self.whiten:
            atoms = (atoms * self.deviations[:, None]).astype(atoms.dtype)
        rows = codes @ atoms
        rows += self.mean
        return rows

    def errors(self, rows: Rows) -> np.ndarray:
        return self._project(rows)[1]

    def log_likelihoods(self, rows: Rows) -> np.ndarray:
        """Under the Gaussian model of Tipping and Bishop (1999)."""
        codes, errors = self._project(rows)
        floor = self._least_variance or np.finfo(float).tiny
        variances, noise = np.maximum(self.variances, floor), max(self.noise_variance, floor)
        n_outside = len(self.mean) - len(variances)
        total = np.square(codes / np.sqrt(variances)).sum(axis=1) + np.log(variances).sum()
        if n_outside:
            total += errors / noise + n_outside * np.log(noise)
        return -(total + len(self.mean) * np.log(2 * np.pi)) / 2

    def _project(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        rows, taken = recentred(rows, self.mean)
        if not issparse(rows):
            codes = rows @ self.components.T
            rows -= codes @ self.components
            return codes, squared_lengths(rows)
        # The residuals would be dense, so their lengths come from products.
        atoms, rest = self.components.astype(np.float64), self.mean - taken
        codes = product(rows, atoms.T) - atoms @ rest
        errors = squared_lengths(rows) - 2 * product(rows, rest[:, None])[:, 0] + rest @ rest
        errors += np.einsum("ij,ij->i", codes, codes @ (atoms @ atoms.T) - 2 * codes)
        return codes, np.maximum(errors, 0)
