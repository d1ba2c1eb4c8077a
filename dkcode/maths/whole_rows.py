"""Multiply a few vectors by the scatter or the Gram matrix of rows that are all in memory."""

from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np
from scipy.sparse import issparse

from dkcode import threads, tuning
from dkcode.backends.cpu import thin_products
from dkcode.backends.cpu.products import csr_parts
from dkcode.backends.cpu.sparse_scatter import LINE, sparse_scatter_times
from dkcode.maths.components import as_amounts
from dkcode.maths.moments import add_outer
from dkcode.maths.panels import panels
from dkcode.matrices import Rows

#: The vectors of a product. With fewer, reading the rows takes the time; more gain less each.
N_VECTORS = LINE


@dataclass(frozen=True)
class WholeRows:
    """Vectors are rows. Parts follow the shapes and never the threads, and are added in order."""

    rows: Rows
    weights: np.ndarray
    center: bool
    origin: np.ndarray  # zero for sparse rows
    shift: np.ndarray  # from the origin to the mean, or zero without `center`

    def times_scatter(self, vectors: np.ndarray) -> np.ndarray:
        rows, weights = self.rows, self.weights
        if issparse(rows):
            (values, columns, starts), given = csr_parts(rows), np.ascontiguousarray(vectors.T)

        def share(part: slice) -> np.ndarray:
            if issparse(rows):
                own = values, columns, starts[part.start : part.stop + 1]
                return sparse_scatter_times(own, weights[part], given).T
            return thin_products.scatter_times(rows[part], self.origin, weights[part], vectors)

        images = np.ascontiguousarray(reduce(iadd, threads.each(share, self._parts(0))))
        return add_outer(images, -weights.sum() * (vectors @ self.shift), self.shift)

    def times_gram(self, vectors: np.ndarray) -> np.ndarray:
        """For dense rows."""
        weights = self.weights
        amounts = np.ascontiguousarray(as_amounts(vectors, weights, self.center).T)

        def share(part: slice) -> np.ndarray:
            return thin_products.gram_times(self.rows, self.origin, amounts, part.start, part.stop)

        images = reduce(iadd, threads.each(share, self._parts(1)))
        if self.center:
            images -= weights @ images / weights.sum()
        return np.sqrt(weights) * images.T

    def _parts(self, axis: int) -> list[slice]:
        """Each gives images of its own, which its entries must dwarf."""
        length, n_entries = self.rows.shape[axis], self.rows.size
        most = n_entries // (tuning.ENTRIES_TO_IMAGES * N_VECTORS * self.rows.shape[1 - axis])
        return panels(length, 2 * N_VECTORS * -(-n_entries // length), most=max(most, 2))
