"""The leading eigenpairs of a scatter matrix, also where they lie many orders of size apart."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dpstrf

from dkcode import tuning
from dkcode.maths.graded import LARGE
from dkcode.maths.lanczos import by_lanczos
from dkcode.maths.tridiagonal import by_tridiagonal

# An eigenvalue under this share of the scatter of its own columns is rounding.
_EMPTY = 1e-15


class Eigenpairs(NamedTuple):
    values: np.ndarray  # largest first
    vectors: np.ndarray  # as columns
    #: The sum of all other eigenvalues.
    rest: float


def leading_eigenpairs(
    matrix: np.ndarray, most: int, count: Callable[[np.ndarray], int] = len
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` of the `most` leading ones, right to within the rounding of the largest."""
    found = by_lanczos(matrix, most) or by_tridiagonal(matrix, most, count)
    values, vectors = found or _by_lapack(matrix, most)
    n_wanted = count(values)
    return values[:n_wanted], vectors[:, :n_wanted]


def _by_lapack(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    size = len(matrix)
    are_few = count < tuning.EIGEN_SUBSET_SHARE * size
    if are_few:
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(size - count, size - 1))
    if not are_few or len(values) < count:  # LAPACK's subsets can miss tied eigenvalues
        values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count]


def graded_eigenpairs(
    factor: np.ndarray, scatter: np.ndarray, sizes: np.ndarray, count: int
) -> Eigenpairs:
    """Of factorᵀ·factor + scatter, where scatter[i, j] is rounded like sizes[i]·sizes[j].

    Each stage takes the pairs near the largest that is left, and removes them from a square root
    of the matrix. That is as exact as a Jacobi SVD, and many times faster.
    """
    root = np.vstack([factor, _square_root(scatter, sizes)])
    values, vectors = np.empty(0), np.empty((len(scatter), 0))
    while (wanted := min(count, len(root)) - len(values)) > 0:
        found, rough = leading_eigenpairs(root.T @ root, wanted)
        is_sound = (found * LARGE > found[0]) & ~are_empty(found, rough, sizes)
        if not is_sound.any():
            break
        # A step of the power method makes even the tiny entries of the vectors right.
        left = orthonormal(root @ rough[:, is_sound])
        right = orthonormal(without(root.T @ left, vectors))
        values, vectors = np.append(values, found[is_sound]), np.hstack([vectors, right])
        for _ in range(2):  # the second time removes the first's rounding
            root -= (root @ right) @ right.T
            root -= left @ (left.T @ root)
    rest = float(np.vdot(root, root)) if len(values) < len(root) else 0.0
    order, n_empty = np.argsort(-values, kind="stable"), min(count, len(scatter)) - len(values)
    vectors = np.hstack([vectors[:, order], other_directions(vectors, n_empty)])
    return Eigenpairs(np.append(values[order], np.zeros(n_empty)), vectors, rest)


def are_empty(values: np.ndarray, vectors: np.ndarray, column_sizes: np.ndarray) -> np.ndarray:
    """Say which eigenvalues are only the rounding of the matrix."""
    return values <= _EMPTY * np.square(column_sizes @ np.abs(vectors))


def other_directions(taken: np.ndarray, count: int) -> np.ndarray:
    """Return repeatable orthonormal columns at right angles to those that are taken."""
    if not count:
        return taken[:, :0]
    fixed = np.random.default_rng(0).standard_normal((len(taken), count))
    return without(np.linalg.qr(without(fixed, taken)).Q, taken)


def without(columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Remove what lies along orthonormal columns."""
    for _ in range(2):  # the second time removes the first's rounding
        columns = columns - basis @ (basis.T @ columns)
    return columns


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """For clearly independent columns. Unlike Householder's QR, it keeps tiny entries right."""
    for _ in range(2):
        lower = np.linalg.cholesky(columns.T @ columns)
        columns = scipy.linalg.solve_triangular(lower, columns.T, lower=True).T
    return columns


def _square_root(scatter: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Pivoted Cholesky, on columns of one size, so that only rounding is cut off."""
    units = np.where(sizes > 0, sizes, np.inf)
    upper, order, rank, _ = dpstrf(scatter / units / units[:, None], tol=_EMPTY * len(sizes))
    return np.triu(upper[:rank])[:, np.argsort(order)] * sizes
