"""Small pieces that compiled loops share."""

import numpy as np

from dkcode.backends.cpu.compiled import helper


@helper
def subtract_rows(
    target: np.ndarray, matrix: np.ndarray, which: np.ndarray, amounts: np.ndarray, count: int
) -> None:
    """target −= Σ amounts[i]·matrix[which[i]], four rows at a time to save loads and stores."""
    width, whole = matrix.shape[1], count - count % 4
    for i in range(0, whole, 4):
        a, b, c, d = which[i], which[i + 1], which[i + 2], which[i + 3]
        p, q, r, s = amounts[i], amounts[i + 1], amounts[i + 2], amounts[i + 3]
        for k in range(width):
            target[k] -= p * matrix[a, k] + q * matrix[b, k] + r * matrix[c, k] + s * matrix[d, k]
    for i in range(whole, count):
        a, p = which[i], amounts[i]
        for k in range(width):
            target[k] -= p * matrix[a, k]
