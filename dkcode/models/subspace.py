"""The model of PCA."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.backends.cpu.products import product
from dkcode.io.sources import Source
from dkcode.maths.tiles import by_tiles, cancelled
from dkcode.matrices import Block, Rows, dense, recentred, squared_lengths
from dkcode.models.base import Model

# A variance under this share of the one that it is found beside is mostly rounding.
_ROUNDING = 1e-13
# A mean whose square is within this many times the variance costs a product about one bit.
_NEAR = 4


@dataclass(frozen=True)
class Subspace(Model):
    atoms: np.ndarray  # (K, d), orthonormal
    mean: np.ndarray  # (d,)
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
        eps = float(np.finfo(self.atoms.dtype).eps)
        return max(_ROUNDING, (10 * eps) ** 2) * self.variances[0]

    @property
    def _is_near_zero(self) -> bool:
        """Whether the rows' products round little worse before they are centred than after."""
        length = np.einsum("i,i", self.mean, self.mean, dtype=float)
        return self.mean_remainder is None and length <= _NEAR * self.variances.sum()

    @property
    def deviations(self) -> np.ndarray:
        """Of the codes; zero where that is lost in rounding."""
        return np.sqrt(self.variances * (self.variances > self._least_variance))

    def encode(self, block: Block) -> np.ndarray:
        out = np.empty((len(block.weights), self.n_atoms), block.rows.dtype)
        rows, atoms = block.rows, self.atoms
        if issparse(rows) or len(rows) <= tuning.LEAST_TILE_ROWS or not self._is_near_zero:
            codes = by_tiles(self._codes, rows, out)
        else:  # this saves a copy of the rows, and so needs no small tiles
            columns = atoms.astype(np.result_type(atoms, rows), copy=False).T
            codes = by_tiles(lambda tile: tile @ columns, rows, out, tuning.TILE_NUMBERS)
            codes -= self.mean @ columns
        if self.whiten:
            codes /= np.where(self.deviations > 0, self.deviations, np.inf)
        return codes

    def decode(self, codes: Block) -> np.ndarray:
        atoms = self.atoms
        if self.whiten:
            atoms = (atoms * self.deviations[:, None]).astype(atoms.dtype)
        rows = codes.rows @ atoms
        rows += self.mean
        return rows.astype(codes.rows.dtype, copy=False)

    def errors(self, block: Block) -> np.ndarray:
        out = np.empty(len(block.weights), block.rows.dtype)
        return by_tiles(lambda tile: self.project(tile)[1], block.rows, out)

    def total_score(self, block: Block) -> float:
        return block.weights @ self.log_likelihoods(block)

    def log_likelihoods(self, block: Block) -> np.ndarray:
        """Under the Gaussian model of Tipping and Bishop (1999)."""
        out = np.empty(len(block.weights), block.rows.dtype)
        return by_tiles(self._log_likelihoods, block.rows, out)

    def _log_likelihoods(self, rows: Rows) -> np.ndarray:
        codes, errors = self.project(rows)
        floor = self._least_variance or np.finfo(float).tiny
        variances, noise = np.maximum(self.variances, floor), max(self.noise_variance, floor)
        n_outside = len(self.mean) - len(variances)
        total = np.square(codes / np.sqrt(variances)).sum(axis=1) + np.log(variances).sum()
        if n_outside:
            total += errors / noise + n_outside * np.log(noise)
        return -(total + len(self.mean) * np.log(2 * np.pi)) / 2

    def encoding_scratch(self, rows: Source) -> int:
        return self.n_atoms + (rows.row_entries if rows.is_sparse else len(self.mean))

    decoding_scratch = encoding_scratch

    def error_scratch(self, rows: Source) -> int:
        return 2 * self.encoding_scratch(rows)

    def project(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes before whitening, and the squared errors."""
        shifted, rest = self._recentred(rows)
        if not issparse(rows):
            codes = shifted @ self.atoms.T
            shifted -= codes @ self.atoms
            if self.mean_remainder is not None:  # large columns' rounding lies in the subspace
                shifted -= (shifted @ self.atoms.T) @ self.atoms
            return codes, squared_lengths(shifted)
        # The residuals would be dense, so their lengths come from products.
        atoms = self.atoms.astype(np.float64)
        codes, lengths = self._sparse_codes(shifted, rest), squared_lengths(shifted) + rest @ rest
        errors = lengths - 2 * product(shifted, rest[:, None])[:, 0]
        errors += np.einsum("ij,ij->i", codes, codes @ (atoms @ atoms.T) - 2 * codes)
        for some in cancelled(errors, lengths, len(self.mean)):
            errors[some] = self.project(dense(rows[some]))[1]
        return codes, errors

    def _codes(self, rows: Rows) -> np.ndarray:
        rows, rest = self._recentred(rows)
        return self._sparse_codes(rows, rest) if issparse(rows) else rows @ self.atoms.T

    def _recentred(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Also return the part of the mean that sparse rows have yet to lose."""
        shifted, taken = recentred(rows, self.mean)
        if self.mean_remainder is None:
            return shifted, self.mean - taken
        if not issparse(rows):
            shifted -= self.mean_remainder
        return shifted, (self.mean - taken) + self.mean_remainder

    def _sparse_codes(self, shifted: Rows, rest: np.ndarray) -> np.ndarray:
        atoms = self.atoms.astype(np.float64)
        return product(shifted, atoms.T) - atoms @ rest
