"""A block's rows as √weight · (row − mean): stored if dense, and only implied if sparse."""

import numpy as np
from scipy.linalg.blas import dger
from scipy.sparse import csr_array, issparse

from dkcode.backends.cpu.centring import centre, column_sums
from dkcode.backends.cpu.products import csr_parts, product, transposed_product
from dkcode.matrices import Rows, dense, recentred, scaled


class DenseCentred:
    def __init__(self, rows: np.ndarray, weights: np.ndarray) -> None:
        self.weights = weights
        self.mean, self._values, self.squares = centre(rows, weights, np.empty(0))

    def refine(self) -> np.ndarray:
        """Centre on the true mean, and return what rounding took from `mean`."""
        roots = np.sqrt(self.weights)
        rest = roots @ self._values / self.weights.sum()
        self._values = add_outer(self._values, roots, -rest)
        self.squares = np.einsum("ij,ij->j", self._values, self._values)
        return rest

    def scatter(self, probe: np.ndarray | None) -> np.ndarray:
        # Without a probe both factors are one array, and NumPy computes half the product.
        return self._values.T @ (self._values if probe is None else self._values @ probe)

    def columns(self, which: np.ndarray) -> np.ndarray:
        return self._values[:, which]

    def combined(self, amounts: np.ndarray) -> np.ndarray:
        """Return amountsᵀ @ the centred rows."""
        return amounts.T @ self._values


class SparseCentred:
    """Centres after each product: subtracting the mean from the rows would fill them."""

    def __init__(self, rows: csr_array, weights: np.ndarray) -> None:
        self.weights, self._total = weights, weights.sum()
        self._rows, self._pivot = recentred(rows, dense(rows[[np.argmax(weights)]])[0])
        sums, squares = column_sums(csr_parts(self._rows), weights, rows.shape[1])
        self._shift = sums / (self._total or 1)
        self.mean = self._pivot + self._shift
        self.squares = np.maximum(squares - sums * self._shift, 0)

    def refine(self) -> np.ndarray:
        return (self._pivot - self.mean) + self._shift

    def scatter(self, probe: np.ndarray | None) -> np.ndarray:
        rows, weights, shift = self._rows, self.weights, self._shift
        if probe is None:
            raw, probed_shift = transposed_product(scaled(rows, weights), rows), shift
        else:
            raw = transposed_product(rows, weights[:, None] * product(rows, probe))
            probed_shift = shift @ probe
        return add_outer(np.ascontiguousarray(raw), -self._total * shift, probed_shift)

    def columns(self, which: np.ndarray) -> np.ndarray:
        return scaled(dense(self._rows[:, which]) - self._shift[which], np.sqrt(self.weights))

    def combined(self, amounts: np.ndarray) -> np.ndarray:
        amounts = scaled(amounts, np.sqrt(self.weights))
        raw = transposed_product(self._rows, amounts).T
        return raw - np.outer(amounts.sum(axis=0), self._shift)


#: Each has `weights`, `mean`, and `squares`: the diagonal of the scatter matrix.
Centred = DenseCentred | SparseCentred


def centred(rows: Rows, weights: np.ndarray) -> Centred:
    return SparseCentred(rows, weights) if issparse(rows) else DenseCentred(rows, weights)


def add_outer(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return matrix + left·rightᵀ, in the place of `matrix`."""
    return dger(1.0, right, left, a=matrix.T, overwrite_a=True).T
