"""Fit a kernel's width and precision to a sample, and see whether it is of any use there."""

import warnings
from dataclasses import replace

import numpy as np

from dkcode.core.kernels.functions import Decaying, Gaussian, Kernel, Linear, Precomputed
from dkcode.matrices import squared_lengths

_EXAMINED_ROWS = 384
#: A fault under this share of the kernel's values may be rounding.
SLACK = 1e-3


def calibrated(
    kernel: Kernel, rows: np.ndarray, weights: np.ndarray, gamma: float | None, may_shift: bool
) -> Kernel:
    """`may_shift` says that only distances in the Hilbert space matter."""
    spread = kernel.spread(rows, weights / weights.sum())
    if kernel.has_width:
        kernel = replace(kernel, gamma=float(gamma or 1 / (spread or 1)))
    if isinstance(kernel, Gaussian) or (may_shift and type(kernel) is Linear):
        kernel = replace(kernel, origin=np.median(rows[:1024], axis=0).astype(np.float64))
    if isinstance(kernel, Gaussian) and rows.dtype == np.float32:
        exponents = kernel.gamma * squared_lengths(rows[:4096] - kernel.origin)
        # Rounding grows with the exponents, and swamps a kernel that barely varies.
        if exponents.max() < 100 and np.median(exponents) > 0.02:
            kernel = replace(kernel, origin=kernel.origin.astype(np.float32))
    if isinstance(kernel, Precomputed):
        kernel = replace(kernel, origin=np.zeros(1, rows.dtype))
    _examine(kernel, rows, spread)
    return kernel


def in_float64(kernel: Kernel) -> Kernel:
    return replace(kernel, origin=kernel.origin.astype(np.float64))


def not_a_kernel(evidence: str) -> ValueError:
    return ValueError(
        f"The kernel is not positive semi-definite: {evidence}. "
        "It must be an inner product in some space, which a distance or a sigmoid is not."
    )


def _examine(kernel: Kernel, rows: np.ndarray, spread: float) -> None:
    few = rows[:_EXAMINED_ROWS]
    if isinstance(kernel, Decaying):
        if spread:
            _warn_of_degenerate_width(kernel, few, spread)
    elif not isinstance(kernel, Linear):
        gram = kernel.against(kernel.points(few))(few).astype(np.float64)
        if np.abs(gram - gram.T).max() > SLACK * np.abs(gram).max():
            raise not_a_kernel("k(x, y) differs from k(y, x)")
        if (lowest := np.linalg.eigvalsh(gram)[0]) < -SLACK * np.abs(gram).max():
            raise not_a_kernel(
                f"the Gram matrix of {len(few)} rows has the eigenvalue {lowest:.3g}"
            )


def _warn_of_degenerate_width(kernel: Kernel, rows: np.ndarray, spread: float) -> None:
    relative = kernel.gamma * spread
    if relative < 1e-8:
        fault = "too small: the kernel is nearly 1 for all pairs of rows"
    elif relative > 2 and np.median(_closest(kernel, np.unique(rows, axis=0))) < 1e-4:
        fault = "too large: the kernel is nearly 0 for all pairs of different rows"
    else:
        return
    warnings.warn(
        f"gamma={kernel.gamma:.3g} is {fault}, so the fit is degenerate. "
        f"The default for this data is {1 / spread:.3g}.",
        stacklevel=1,
    )


def _closest(kernel: Kernel, rows: np.ndarray) -> np.ndarray:
    gram = kernel.against(rows)(rows)
    np.fill_diagonal(gram, 0)
    return gram.max(axis=1)
