"""Multiply a few vectors by the scatter or the Gram matrix of rows that are all in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import iadd
from typing import Self

import numpy as np
from scipy.sparse import issparse

from dkcode import threads, tuning
from dkcode.backends.cpu import thin_products
from dkcode.backends.cpu.centring import subtract_origin
from dkcode.backends.cpu.products import csr_parts
from dkcode.backends.cpu.sparse_scatter import LINE, sparse_scatter_times
from dkcode.maths.components import as_amounts, centre_gram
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
    #: Zero for sparse rows. Its type is that of the products.
    origin: np.ndarray
    #: From the origin to the mean, or zero without `center`.
    shift: np.ndarray

    @property
    def is_wide(self) -> bool:
        return is_wide(self.rows.shape, issparse(self.rows))

    def in_float32(self) -> Self:
        """For dense float32 rows, which have an origin that float32 can hold."""
        return replace(self, origin=self.origin.astype(np.float32))

    def gram_in_float32(self) -> np.ndarray:
        """Of dense rows. Only the products are in float32."""
        (n_rows, width), size = self.rows.shape, tuning.GRAM_STRIP_COLUMNS

        def of_strip(part: slice, left: int) -> np.ndarray:
            strip = np.empty((n_rows, min(size, part.stop - left)), np.float32)
            subtract_origin(n_rows, 0, strip, self.rows, self.origin, left)
            return strip @ strip.T

        def share(part: slice) -> np.ndarray:
            return reduce(iadd, map(partial(of_strip, part), range(part.start, part.stop, size)))

        first, *others = threads.each(share, panels(width, n_rows**2, most=tuning.GRAM_PARTS))
        return centre_gram(reduce(iadd, others, first.astype(float)), self.weights, self.center)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """By the Gram matrix if the rows are wide, and else by the scatter matrix."""
        return self._times_gram(vectors) if self.is_wide else self._times_scatter(vectors)

    def _times_scatter(self, vectors: np.ndarray) -> np.ndarray:
        rows, weights, origin = self.rows, self.weights, self.origin
        given = np.ascontiguousarray(vectors.T if issparse(rows) else vectors, origin.dtype)

        def share(part: slice) -> np.ndarray:
            if not issparse(rows):
                return thin_products.scatter_times(rows[part], origin, weights[part], given)
            values, columns, starts = csr_parts(rows)
            own = values, columns, starts[part.start : part.stop + 1]
            return sparse_scatter_times(own, weights[part], given).T

        images = np.ascontiguousarray(self._sum_of_parts(share, axis=0))
        return add_outer(images, -weights.sum() * (vectors @ self.shift), self.shift)

    def _times_gram(self, vectors: np.ndarray) -> np.ndarray:
        weights, origin = self.weights, self.origin
        amounts = np.ascontiguousarray(as_amounts(vectors, weights, self.center).T, origin.dtype)

        def share(part: slice) -> np.ndarray:
            return thin_products.gram_times(self.rows, origin, amounts, part.start, part.stop)

        images = self._sum_of_parts(share, axis=1)
        if self.center:
            images -= weights @ images / weights.sum()
        return np.sqrt(weights) * images.T

    def _sum_of_parts(self, share: Callable[[slice], np.ndarray], axis: int) -> np.ndarray:
        """Each part gives images of its own, which its entries must dwarf."""
        length, n_entries = self.rows.shape[axis], self.rows.size
        most = n_entries // (tuning.ENTRIES_TO_IMAGES * N_VECTORS * self.rows.shape[1 - axis])
        parts = panels(length, 2 * N_VECTORS * -(-n_entries // length), most=max(most, 2))
        first, *others = threads.each(share, parts)
        return reduce(iadd, others, first.astype(np.float64, copy=False))


def is_wide(shape: Sequence[int], is_sparse: bool) -> bool:
    """Whether vectors have an entry for each row. Sparse rows cannot be cut into columns."""
    return shape[0] < shape[1] and not is_sparse
