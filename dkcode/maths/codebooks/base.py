"""What a codebook provides, and the statistics that follow from its codes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.sparse import issparse

from dkcode.backends.cpu.products import Correlator, compress, quadratic_forms, transposed_product
from dkcode.maths.statistics import Statistics, WorstRows
from dkcode.matrices import Rows, dense, entries_a_row, scaled, squared_lengths

Encoder = Callable[[np.ndarray], np.ndarray]
Summariser = Callable[[Rows, np.ndarray], Statistics]

# Up to this share of non-zeros, products with the codes are faster in sparse form.
_SPARSE_SHARE = 0.125
# An error under this share of the row's squared length cancels in products, so it is measured.
_CANCELLING = 1e-7


class Tile(NamedTuple):
    """Consecutive rows with their codes."""

    part: slice
    rows: Rows
    codes: np.ndarray
    correlations: np.ndarray
    squared_lengths: np.ndarray
    gram: np.ndarray
    atoms: np.ndarray

    def compact_codes(self) -> Rows:
        probe = self.codes[:32]
        is_sparse = len(self.gram) > 64 and np.count_nonzero(probe) < _SPARSE_SHARE * probe.size
        return compress(self.codes) if is_sparse else self.codes

    def errors(self, compact_codes: Rows) -> np.ndarray:
        errors = self.squared_lengths - 2 * np.einsum("ij,ij->i", self.codes, self.correlations)
        errors += quadratic_forms(compact_codes, self.gram)
        close = np.flatnonzero(errors < _CANCELLING * self.squared_lengths)
        size = max(2**18 // self.atoms.shape[1], 1)
        for some in (close[first : first + size] for first in range(0, len(close), size)):
            errors[some] = squared_lengths(dense(self.rows[some]) - self.codes[some] @ self.atoms)
        rounding = max(np.finfo(self.rows.dtype).eps, 1e-13) ** 2
        return np.where(errors > rounding * self.squared_lengths, errors, 0)


class Codebook(ABC):
    """Gives each row x the code y that minimises ½‖x − yT‖² + penalty(y) within a set."""

    #: False for a greedy encoder, under which a step of the fit can raise the loss.
    is_exact: ClassVar[bool] = True
    #: False if a code never uses two atoms, and `summariser` gives only the diagonal of YᵀY.
    mixes_atoms: ClassVar[bool] = True
    #: For the first minibatches. The more the codes overlap, the more momentum helps.
    momentum: ClassVar[float] = 0.5
    #: Whether atoms get stuck, so that a small fit should try other places for them.
    traps_atoms: ClassVar[bool] = True

    @abstractmethod
    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        """Return codes (m, K), given XTᵀ (m, K) and TTᵀ (K, K) in float64. Change neither."""

    def penalty(self, codes: np.ndarray) -> np.ndarray:
        """Return each code's penalty, shape (m,)."""
        return np.zeros(len(codes))

    @property
    def is_penalised(self) -> bool:
        return type(self).penalty is not Codebook.penalty

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def encoder(self, gram: np.ndarray) -> Encoder:
        """Override this to do once what all rows share, such as factorising `gram`."""
        return partial(self.encode, gram=gram)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        """About the time to encode and summarise one row, in float32 multiply-adds."""
        return 4 * n_atoms * (n_entries + n_atoms + 256)

    def scratch_bytes(self, n_atoms: int, width: int) -> int:
        """The memory that encoding takes, whatever the number of rows."""
        return 8 * (6 * _tile_numbers(n_atoms, width) + 4 * n_atoms * (width + n_atoms))

    def tiles(self, rows: Rows, atoms: np.ndarray) -> Iterator[Tile]:
        """Encode a few rows at a time, so that memory does not grow with rows × K."""
        correlate = Correlator(atoms, sparse=False)
        gram = correlate(np.ascontiguousarray(atoms))[0]
        if issparse(rows):
            correlate = Correlator(atoms, sparse=True)
        encode = self.encoder(gram)
        n_numbers = rows.shape[0] * (entries_a_row(rows) + 2 * len(atoms))
        size = -(-rows.shape[0] // -(-n_numbers // _tile_numbers(*atoms.shape)))
        for start in range(0, rows.shape[0], size):
            part = slice(start, start + size)
            tile = rows if size >= rows.shape[0] else rows[part]
            correlations, lengths = correlate(tile)
            codes = np.asarray(encode(correlations), np.float64)
            if codes.shape != correlations.shape or not np.isfinite(codes.sum()):
                raise ValueError(
                    f"{type(self).__name__} must give finite codes of shape {correlations.shape}. "
                    "dkcode.codebooks.check_codebook can tell what is wrong with it."
                )
            yield Tile(part, tile, codes, correlations, lengths, gram, atoms)

    def summariser(self, atoms: np.ndarray, n_worst: int, sparse: bool) -> Summariser:
        """Override this only to be faster. It runs once a step, and its result on each block.

        The result travels to the workers, so nothing in it may depend on this processor.
        """
        return partial(self.summarise, atoms=atoms, n_worst=n_worst)

    def summarise(
        self, rows: Rows, weights: np.ndarray, atoms: np.ndarray, n_worst: int
    ) -> Statistics:
        """Encode rows and sum what the codes imply."""
        code_gram, sums = np.zeros((len(atoms), len(atoms))), np.zeros(atoms.shape)
        errors, penalty = np.empty(len(weights)), 0.0
        for tile in self.tiles(rows, atoms):
            codes = tile.compact_codes()
            weighted = scaled(codes, weights[tile.part])
            code_gram += transposed_product(weighted, codes)
            sums += transposed_product(weighted, tile.rows)
            errors[tile.part] = tile.errors(codes)
            penalty += weights[tile.part] @ self.penalty(tile.codes)
        sums -= code_gram @ atoms
        worst = WorstRows.among(rows, weights, errors, n_worst)
        loss = weights @ errors + 2 * penalty
        return Statistics(code_gram, sums, loss, weights.sum(), worst, penalty)

    def recode(self, statistics: Statistics, atoms: np.ndarray, dead: np.ndarray) -> Statistics:
        """Override this to hand the worst rows to the `dead` atoms within the same step."""
        return statistics


def _tile_numbers(n_atoms: int, width: int) -> int:
    """The numbers in a tile: enough to dwarf the K × d sums that each tile adds to."""
    return max(2**19, 2 * n_atoms * width)
