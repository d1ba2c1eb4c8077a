"""The model of any scheme whose codes are K numbers a row, chosen by a codebook."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, issparse

from dkcode.backends.binding import Routine
from dkcode.backends.cpu.products import compress
from dkcode.io.sources import Source
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.tiles import Tile, Tiler, scratch_bytes
from dkcode.matrices import Block, Rows, stack
from dkcode.models.base import Model
from dkcode.runtime import Demand


@dataclass(frozen=True)
class Dictionary(Model):
    codebook: Codebook
    has_sparse_codes: bool = False

    def encode(self, block: Block) -> Rows:
        if self.has_sparse_codes:
            parts = [compress(tile.codes) for tile in self._tiles(block.rows)]
            return stack(parts).astype(block.rows.dtype, copy=False)
        codes = np.empty((len(block.weights), self.n_atoms), block.rows.dtype)
        for tile in self._tiles(block.rows):
            codes[tile.part] = tile.codes
        return codes

    def errors(self, block: Block) -> np.ndarray:
        errors = [tile.errors(tile.compact_codes()) for tile in self._tiles(block.rows)]
        return np.concatenate(errors, dtype=block.rows.dtype)

    def decode(self, codes: Block) -> np.ndarray:
        return codes.rows @ self.atoms.astype(codes.rows.dtype, copy=False)

    def no_codes(self, dtype: np.dtype) -> Rows:
        codes = super().no_codes(dtype)
        return csr_array(codes) if self.has_sparse_codes else codes

    def demand(self, rows: Source, row_bytes: int) -> Demand:
        row_work = self.codebook.row_work(self.n_atoms, rows.row_entries)
        return Demand(row_work, row_bytes, task_bytes=scratch_bytes(*self.atoms.shape))

    @cached_property
    def _tilers(self) -> dict[bool, Routine]:
        """For dense rows, and for sparse ones."""
        return {kind: Routine(Tiler, self.codebook, self.atoms, kind) for kind in (False, True)}

    def _tiles(self, rows: Rows) -> Iterator[Tile]:
        return self._tilers[issparse(rows)].bound(rows)
