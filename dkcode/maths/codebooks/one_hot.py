"""The codebook of k-means. `objectives.NearestAtom` is its fast path."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dkcode.backends.cpu import nearest
from dkcode.maths.codebooks.base import Codebook


@dataclass(frozen=True)
class OneHot(Codebook):
    """Each row is stood for by one atom."""

    mixes_atoms: ClassVar[bool] = False
    momentum: ClassVar[float] = 0.0

    def encode(self, correlations: np.ndarray, gram: np.ndarray) -> np.ndarray:
        labels = np.argmin(gram.diagonal() - 2 * correlations, axis=1)
        return (labels[:, None] == np.arange(len(gram))).astype(np.float64)

    def row_work(self, n_atoms: int, n_entries: int) -> int:
        return nearest.row_work(n_atoms, n_entries)

    def scratch_bytes(self, n_atoms: int, width: int) -> int:
        return 8 * (4 * n_atoms * (width + 8) + nearest.TILE_ROWS * (n_atoms + width))
