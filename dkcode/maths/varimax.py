"""First atoms for NMF: the rows' leading subspace, turned so that each atom has few columns.

Alternation from single rows often spends an atom on a light topic and misses a heavy one. The
subspace has the heavy ones, and Kaiser's varimax rotation (1958) takes them apart.
"""

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.products import product, transposed_product
from dkcode.maths.panels import inner, times
from dkcode.matrices import Rows, squared_lengths

# A direction with less than this share of the largest square is lost in its rounding.
_SPANNED = 1e-13


def varimax_atoms(rows: Rows, weights: np.ndarray, guesses: np.ndarray, count: int) -> np.ndarray:
    """Return `count` orthonormal atoms, mostly positive, or fewer if the rows span no more."""
    basis = _leading_subspace(rows, weights / weights.sum(), guesses, count)
    n_columns = tuning.VARIMAX_COLUMNS_AN_ATOM * count
    telling = basis[np.argsort(-squared_lengths(basis), kind="stable")[:n_columns]]
    rotation = np.eye(basis.shape[1])
    for _ in range(tuning.VARIMAX_ROUNDS if basis.size else 0):
        turned = telling @ rotation
        pull = turned * (turned * turned - 1 / len(basis))
        left, _, right = np.linalg.svd(telling.T @ pull)
        rotation, before = left @ right, rotation
        if np.abs(rotation - before).max() < tuning.VARIMAX_TOL:
            break
    turned = telling @ rotation
    return (basis @ (rotation * np.copysign(1, (turned * turned * turned).sum(axis=0)))).T


def _leading_subspace(
    rows: Rows, weights: np.ndarray, guesses: np.ndarray, count: int
) -> np.ndarray:
    """Return at most `count` orthonormal columns, by the power method."""
    basis, shift, held = _spanning(guesses.T.astype(np.float64))[0], 0.0, 0.0
    for _ in range(tuning.SUBSPACE_ROUNDS if basis.size else 0):
        codes = product(rows, basis.astype(rows.dtype, copy=False))
        images = transposed_product(weights[:, None] * codes, rows).T
        basis, sizes = _spanning(images - shift * basis)
        if not basis.size:
            break
        values, before = sizes[:count] + shift, held
        # Halfway to the least eigenvalue, a shift makes the unwanted ones fade twice as fast.
        held, shift = values.sum(), (sizes[-1] + shift) / 2 if len(sizes) > count else 0.0
        if abs(held - before) <= tuning.SUBSPACE_TOL * values[-1]:
            break
    return basis[:, :count]


def _spanning(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the left singular vectors and their values, largest first."""
    columns = columns / (unit := np.abs(columns).max() or 1)
    squares, turn = np.linalg.eigh(inner([columns], [columns]))
    kept = np.flatnonzero(squares > _SPANNED * squares[-1])[::-1]
    sizes = np.sqrt(squares[kept])
    return times([columns], turn[:, kept] / sizes), unit * sizes
