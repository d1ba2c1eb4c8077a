"""Encode a few rows at a time, so that memory does not grow with rows × K."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from dkcode import threads, tuning
from dkcode.backends.binding import Backend
from dkcode.backends.cpu.products import compress, quadratic_forms, transposed_product
from dkcode.backends.cpu.sums import combination, l1_lengths, row_products, times
from dkcode.maths.statistics import Statistics, WorstRows
from dkcode.matrices import Rows, between, dense, entries_a_row, scaled, slices, squared_lengths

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
        probe = self.codes[: tuning.SPARSE_CODES_PROBE]
        is_sparse = np.count_nonzero(probe) < tuning.SPARSE_CODES_SHARE * probe.size
        is_wide = len(self.gram) > tuning.SPARSE_CODES_K
        return compress(self.codes) if is_wide and is_sparse else self.codes

    def errors(self, compact_codes: Rows) -> np.ndarray:
        errors = self.squared_lengths - 2 * row_products(self.codes, self.correlations)
        errors += quadratic_forms(compact_codes, self.gram)
        for some in cancelled(errors, self.squared_lengths, self.atoms.shape[1]):
            errors[some] = squared_lengths(dense(self.rows[some]) - self.codes[some] @ self.atoms)
        rounding = max(np.finfo(self.rows.dtype).eps, 1e-13) ** 2
        return np.where(errors > rounding * self.squared_lengths, errors, 0)


class Tiler:
    """Encodes rows with a codebook and these atoms. It is bound, so it stays in its process."""

    def __init__(self, backend: Backend, codebook: Any, atoms: np.ndarray, sparse: bool) -> None:
        self._codebook, self._atoms = codebook, atoms
        self._wide_atoms = atoms.astype(np.float64, copy=False)
        correlate = backend.correlator(atoms, False)
        self._gram = correlate(np.ascontiguousarray(atoms))[0]
        self._correlate = backend.correlator(atoms, True) if sparse else correlate

    def __call__(self, rows: Rows) -> Iterator[Tile]:
        atoms, encode = self._atoms, self._encoder()
        n_numbers = rows.shape[0] * (entries_a_row(rows) + 2 * len(atoms))
        size = -(-rows.shape[0] // max(round(n_numbers / _tile_numbers(*atoms.shape)), 1))
        for part in slices(rows.shape[0], size):
            tile = rows if size >= rows.shape[0] else between(rows, part)
            correlations, lengths = self._correlate(tile)
            codes = np.ascontiguousarray(encode(correlations, lengths), np.float64)
            shape = correlations.shape
            if codes.shape != shape or not np.isfinite(l1_lengths(codes).sum()):
                raise ValueError(
                    f"{type(self._codebook).__name__} must give finite codes of shape {shape}. "
                    "dkcode.codebooks.check_codebook can tell what is wrong with it."
                )
            yield Tile(part, tile, codes, correlations, lengths, self._gram, atoms)

    def statistics(self, rows: Rows, weights: np.ndarray, n_worst: int) -> Statistics:
        """Encode rows, and sum what the codes imply."""
        totals: list[np.ndarray] = []
        errors, penalty = np.empty(len(weights)), 0.0
        for tile in self(rows):
            codes = tile.compact_codes()
            weighted = scaled(codes, weights[tile.part])
            own = [transposed_product(weighted, codes), transposed_product(weighted, tile.rows)]
            totals = [combination(1, a, 1, b) for a, b in zip(totals, own, strict=False)] or own
            errors[tile.part] = tile.errors(codes)
            penalty += weights[tile.part] @ self._codebook.penalty(tile.codes)
        code_gram, sums = totals
        sums = combination(1, sums, -1, times(code_gram, self._wide_atoms))
        worst = WorstRows.among(rows, weights, errors, n_worst)
        loss = weights @ errors + 2 * penalty
        return Statistics(code_gram, sums, loss, weights.sum(), worst, penalty)

    def _encoder(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """It takes XTᵀ and the rows' squared lengths. A user's may not bear two threads."""
        encode = self._codebook.encoder(self._gram)
        return lambda correlations, lengths: encode(correlations)


def by_tiles(
    function: Callable[[Rows], np.ndarray], rows: Rows, out: np.ndarray, size: int = 0
) -> np.ndarray:
    """Fill `out` with a function of rows, in tiles that threads share. Sparse rows are one tile.

    A tile has about `size` numbers, by default few enough for several arrays to stay in cache.
    """
    n_numbers = entries_a_row(rows) + out[0].size
    most = max((size or tuning.PLAIN_TILE_NUMBERS) // n_numbers, tuning.LEAST_TILE_ROWS)
    if issparse(rows) or len(rows) <= most:
        return function(rows).astype(out.dtype, copy=False)

    def fill(part: slice) -> None:
        out[part] = function(rows[part])

    threads.each(fill, threads.even_slices(len(rows), 2 * -(-len(rows) // (2 * most))))
    return out


def cancelled(errors: np.ndarray, squares: np.ndarray, width: int) -> list[np.ndarray]:
    """List the rows whose errors must be measured, in runs small enough to be made dense."""
    (close,) = (errors < _CANCELLING * squares).nonzero()
    return [close[part] for part in slices(len(close), max(tuning.DENSE_TILE_NUMBERS // width, 1))]


def scratch_bytes(n_atoms: int, width: int) -> int:
    """The memory that encoding takes, whatever the number of rows."""
    return 8 * (6 * _tile_numbers(n_atoms, width) + 4 * n_atoms * (width + n_atoms))


def _tile_numbers(n_atoms: int, width: int) -> int:
    """Enough to dwarf the K × d sums that each tile adds to."""
    return max(tuning.TILE_NUMBERS, 2 * n_atoms * width)
