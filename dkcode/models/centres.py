"""The model of k-means."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import issparse

from dkcode.backends.binding import Routine
from dkcode.backends.cpu.nearest import Assignment
from dkcode.backends.cpu.products import product
from dkcode.io.sources import Source
from dkcode.maths.objectives import matching
from dkcode.maths.tiles import by_tiles
from dkcode.matrices import Block, Rows, dense, recentred, squared_lengths, unit_rows
from dkcode.models.base import Model
from dkcode.models.prepared import prepared
from dkcode.runtime import Prepare

#: −2 × the centres, as columns, and their squared lengths.
_Centres = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ClusterCentres(Model):
    is_clustering = True
    is_spherical: bool = False

    @property
    def prepare(self) -> Prepare:
        return on_sphere if self.is_spherical else self.check

    def labels(self, block: Block) -> np.ndarray:
        return self._match(self._as_compared(block)).labels

    def errors(self, block: Block) -> np.ndarray:
        return self._match(self._as_compared(block)).errors

    def labels_and_errors(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        return self._match(self._as_compared(block))[:2]

    def total_score(self, block: Block) -> float:
        block = self._as_compared(block)
        return -(block.weights @ self._match(block).errors)

    def encode(self, block: Block) -> np.ndarray:
        rows = self._as_compared(block).rows
        origin, centres = prepared(_about_median, self.atoms)
        if issparse(rows):
            rows, taken = recentred(rows, origin)
            centres = _about(taken, self.atoms) if (taken != origin).any() else centres
            return _distances(centres, rows).astype(block.rows.dtype, copy=False)
        out = np.empty((len(rows), self.n_atoms), block.rows.dtype)
        return by_tiles(lambda tile: _distances(centres, tile - origin), rows, out)

    def decode(self, codes: Block) -> np.ndarray:
        return self.atoms[dense(codes.rows).argmin(axis=1)]

    def decode_labels(self, column: Block) -> np.ndarray:
        labels = column.rows[:, 0]
        unknown = (labels < 0) | (labels >= self.n_atoms) | (labels % 1 != 0)
        if unknown.any():
            row = unknown.argmax()
            raise ValueError(
                f"Row {column.start + row} has the label {labels[row]:g}, "
                f"but labels are whole numbers from 0 to {self.n_atoms - 1}."
            )
        return self.atoms[labels.astype(np.intp)]

    def precise(self) -> Self:
        return replace(self, atoms=self.atoms.astype(np.float64))

    def error_scratch(self, rows: Source) -> int:
        n_copies = self.is_spherical + (rows.dtype.itemsize < self.atoms.itemsize)
        return n_copies * rows.row_entries

    def encoding_scratch(self, rows: Source) -> int:
        return self.n_atoms + 2 * rows.row_entries

    def _match(self, block: Block) -> Assignment:
        return prepared(_matching, self.atoms, block.rows.dtype).bound(block.rows, block.weights)

    def _as_compared(self, block: Block) -> Block:
        dtype = np.result_type(self.atoms, block.rows.dtype)
        block = block._replace(rows=block.rows.astype(dtype, copy=False))
        return on_sphere(block) if self.is_spherical else block


def on_sphere(block: Block) -> Block:
    """Scale rows to length one. A zero row has no direction, so it loses its weight."""
    rows, has_direction = unit_rows(block.rows)
    return Block(rows, block.weights * has_direction, block.start)


def _matching(atoms: np.ndarray, dtype: np.dtype) -> Routine:
    return matching(atoms.astype(dtype, copy=False))


def _about(origin: np.ndarray, atoms: np.ndarray) -> _Centres:
    centres = atoms - origin
    return np.ascontiguousarray(-2 * centres.T), squared_lengths(centres)


def _about_median(atoms: np.ndarray) -> tuple[np.ndarray, _Centres]:
    origin = np.median(atoms, axis=0).astype(np.float64)
    return origin, _about(origin, atoms)


def _distances(centres: _Centres, rows: Rows) -> np.ndarray:
    """The rows have the same origin as the centres."""
    squares, lengths = product(rows, centres[0]), squared_lengths(rows)[:, None]
    squares += centres[1]
    squares += lengths
    if squares.min() < 1e-14 * lengths.max():
        squares[squares < 1e-14 * lengths] = 0  # the root would magnify this rounding
    return np.sqrt(squares, out=squares)
