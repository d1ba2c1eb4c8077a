"""Many eigenpairs of a large matrix, in LAPACK's three stages, so that threads share the last."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import eigh_tridiagonal
from scipy.linalg.lapack import dsytrd, dsytrd_lwork

from dkcode import threads, tuning
from dkcode.maths.panels import panels


def by_tridiagonal(
    matrix: np.ndarray, most: int, count: Callable[[np.ndarray], int]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return `most` values and `count` vectors, or None where one call of LAPACK must do it."""
    if (size := len(matrix)) < tuning.TRIDIAGONAL_SIZE or most < tuning.TRIDIAGONAL_SHARE * size:
        return None
    room = int(dsytrd_lwork(size, lower=True)[0])
    packed, diagonal, beside, scales, _ = dsytrd(matrix.T, lower=True, lwork=room)
    values, vectors = eigh_tridiagonal(diagonal, beside, lapack_driver="stevd")
    values = np.maximum(values[::-1][:most], 0)
    rows = vectors.T[::-1][: min(count(values), most)].copy()
    del vectors
    firsts = range(0, size - 1, tuning.REFLECTIONS)[::-1]
    groups = threads.each(partial(_reflections, packed.T, scales), firsts)

    def turn_back(panel: slice) -> None:
        for first, (normals, mixing) in zip(firsts, groups, strict=True):
            own = rows[panel, first + 1 :]
            own -= own @ normals.T @ mixing @ normals

    threads.each(
        turn_back, panels(len(rows), size**2, most=max(len(rows) // tuning.REFLECTED_VECTORS, 2))
    )
    return values, rows.T


def _reflections(
    packed: np.ndarray, scales: np.ndarray, first: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return N and M, where I − NᵀMN applies a group of them to rows, the last one first."""
    scales = scales[first : first + tuning.REFLECTIONS]
    normals = np.triu(packed[first : first + len(scales), first + 1 :], 1)
    np.fill_diagonal(normals, 1)
    overlaps = np.tril(normals @ normals.T, -1)
    return normals, np.linalg.solve(
        np.eye(len(scales)) + scales[:, None] * overlaps, np.diag(scales)
    )
