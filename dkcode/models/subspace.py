"""Coding rows with a fitted principal subspace."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import issparse

from dkcode.backends.cpu.products import product
from dkcode.matrices import Rows, dense, recentred, squared_lengths

# A variance under this share of the one that it is found beside is mostly rounding.
_ROUNDING = 1e-13
# An error under this share of the row's squared length cancels in products, so it is measured.
_CANCELLING = 1e-7
# The numbers of sparse rows that are made dense at once, to measure their errors.
_TILE_NUMBERS = 2**18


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
    #: Given if some columns dwarf the others: what rounding took from the mean. The fit has then
    #: set to zero every variance that was only rounding.
    mean_remainder: np.ndarray | None

    @property
    def _least_variance(self) -> float:
        """Below this, a variance is mostly the rounding of eigenvalues or of the rows."""
        if self.mean_remainder is not None:
            variances = np.append(self.variances, self.noise_variance)
            return _ROUNDING * min(variances[variances > 0], default=0.0)
        eps = float(np.finfo(self.components.dtype).eps)
        return max(_ROUNDING, (10 * eps) ** 2) * self.variances[0]

    @property
    def deviations(self) -> np.ndarray:
        """Of the codes; zero where that is lost in rounding."""
        return np.sqrt(self.variances * (self.variances > self._least_variance))

    def encode(self, rows: Rows) -> np.ndarray:
        rows, rest = self._recentred(rows)
        codes = self._sparse_codes(rows, rest) if issparse(rows) else rows @ self.components.T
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
        return self.project(rows)[1]

    def log_likelihoods(self, rows: Rows) -> np.ndarray:
        """Under the Gaussian model of Tipping and Bishop (1999)."""
        codes, errors = self.project(rows)
        floor = self._least_variance or np.finfo(float).tiny
        variances, noise = np.maximum(self.variances, floor), max(self.noise_variance, floor)
        n_outside = len(self.mean) - len(variances)
        total = np.square(codes / np.sqrt(variances)).sum(axis=1) + np.log(variances).sum()
        if n_outside:
            total += errors / noise + n_outside * np.log(noise)
        return -(total + len(self.mean) * np.log(2 * np.pi)) / 2

    def project(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes before whitening, and the squared errors."""
        shifted, rest = self._recentred(rows)
        if not issparse(rows):
            codes = shifted @ self.components.T
            shifted -= codes @ self.components
            if self.mean_remainder is not None:  # large columns' rounding lies in the subspace
                shifted -= (shifted @ self.components.T) @ self.components
            return codes, squared_lengths(shifted)
        # The residuals would be dense, so their lengths come from products.
        atoms = self.components.astype(np.float64)
        codes, lengths = self._sparse_codes(shifted, rest), squared_lengths(shifted) + rest @ rest
        errors = lengths - 2 * product(shifted, rest[:, None])[:, 0]
        errors += np.einsum("ij,ij->i", codes, codes @ (atoms @ atoms.T) - 2 * codes)
        close = np.flatnonzero(errors < _CANCELLING * lengths)
        size = max(_TILE_NUMBERS // len(self.mean), 1)
        for some in (close[first : first + size] for first in range(0, len(close), size)):
            errors[some] = self.project(dense(rows[some]))[1]
        return codes, errors

    def _recentred(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Also return the part of the mean that sparse rows have yet to lose."""
        shifted, taken = recentred(rows, self.mean)
        if self.mean_remainder is None:
            return shifted, self.mean - taken
        if not issparse(rows):
            shifted -= self.mean_remainder
        return shifted, (self.mean - taken) + self.mean_remainder

    def _sparse_codes(self, shifted: Rows, rest: np.ndarray) -> np.ndarray:
        atoms = self.components.astype(np.float64)
        return product(shifted, atoms.T) - atoms @ rest
