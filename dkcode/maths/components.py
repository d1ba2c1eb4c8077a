"""Principal components of weighted, centred rows A, where there is no scatter matrix.

An eigenvector u of the rows' Gram matrix AAᵀ, with the eigenvalue λ, gives the component uᵀA / √λ.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from dkcode import threads
from dkcode.maths.graded import DWARFED, has_large_columns
from dkcode.maths.moments import Moments, add_outer
from dkcode.maths.panels import inner
from dkcode.maths.shifted import ColumnSums, strips
from dkcode.maths.spectrum import NOISE, Spectrum, mean_loss

# Up to this ratio of eigenvalues, such components are orthonormal to twelve digits.
_GENTLE = 1e3


def centre_gram(gram: np.ndarray, weights: np.ndarray, center: bool) -> np.ndarray:
    """Turn the products of rows about any origin into AAᵀ, in their place."""
    if center:
        shares = weights / weights.sum()
        means = gram @ shares
        means -= shares @ means / 2
        ones = np.ones(len(gram))
        gram = add_outer(add_outer(gram, -means, ones), ones, -means)
    gram *= np.sqrt(weights)
    gram *= np.sqrt(weights)[:, None]
    return gram


def as_amounts(vectors: np.ndarray, weights: np.ndarray, center: bool) -> np.ndarray:
    """Return amounts of the rows, about any origin, whose sums are vectors·A."""
    amounts = vectors * np.sqrt(weights)
    if center:
        amounts -= np.outer(amounts.sum(axis=1), weights / weights.sum())
    return np.ascontiguousarray(amounts)


def for_components(values: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues, with zero for mere rounding, and the rows u / √λ."""
    values = np.where(values > NOISE * values[0], values, 0)
    return values, vectors / np.sqrt(np.where(values > 0, values, np.inf))[:, None]


def make_orthonormal(values: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Mend the rows uᵀA / √λ in their place, and return the eigenvalues that go with them."""
    n_real, values = np.count_nonzero(values), values.copy()
    if n_real and values[0] > _GENTLE * values[n_real - 1]:
        # The SVD of the rows uᵀA wins back the digits that squaring lost.
        real = components[:n_real]
        lower = np.linalg.cholesky(inner([real.T], [real.T]))
        _, lengths, turn = np.linalg.svd(np.sqrt(values[:n_real, None]) * lower)
        _set_to_product(real, solve_triangular(lower.T, turn.T).T, real)
        values[:n_real] = np.square(lengths)
    if n_real < len(values):  # where the rows do not vary, pick repeatable directions
        empty = np.random.default_rng(0).standard_normal(out=components[n_real:])
        for _ in range(2):  # the second time removes the first's rounding
            along, own = np.hsplit(inner([empty.T], [components.T]), [n_real])
            lower = np.linalg.cholesky(own - along @ along.T)
            mixing = solve_triangular(lower, np.hstack([-along, np.eye(len(own))]), lower=True)
            _set_to_product(empty, mixing, components)
    return values


def sound_spectrum(
    moments: Moments,
    values: np.ndarray,
    components: np.ndarray,
    sums: ColumnSums,
    most_large: int | None,
) -> Spectrum | None:
    """Return None if large columns have rounded the least variance away.

    `sums` are about the origin of the products.
    """
    spectrum = Spectrum(moments, values, components.T, (mean_loss(moments, values),), True)
    spread, rank = sums.centred_squares(moments.weight), moments.n_rows - 1
    least = values[: max(rank, 1)][-1]  # any later one is zero, whatever the rows
    if len(values) < rank:
        least = min(least, moments.total - values.sum())
    largest = values[0] + max(sums.squares.sum() - moments.total, 0)
    has_one_direction = rank > 1 and moments.total - values[0] < DWARFED * largest
    are_large = has_large_columns(sums.squares, spread, most_large)
    if least < DWARFED * largest and (are_large or has_one_direction):
        return None
    sizes = spread + moments.weight * np.square(moments.mean)
    is_graded = spectrum.is_steep and (are_large or has_large_columns(sizes, spread, most_large))
    return replace(spectrum, is_graded=is_graded)


def _set_to_product(target: np.ndarray, mixing: np.ndarray, rows: np.ndarray) -> None:
    """The target may be among the rows."""

    def fill(columns: slice) -> None:
        target[:, columns] = mixing @ rows[:, columns]

    threads.each(fill, strips(slice(0, rows.shape[1]), len(rows)))
