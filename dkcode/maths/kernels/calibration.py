"""Fit a kernel's width and precision to a sample, and see whether it is of any use there."""

from dataclasses import replace

import numpy as np

from dkcode import caller, tuning
from dkcode.backends.cpu.kernel_loops import squared_gaps
from dkcode.maths.kernels.functions import Decaying, Gaussian, Kernel, Linear, Precomputed
from dkcode.maths.resolution import UNRESOLVED, drowned_columns
from dkcode.matrices import squared_lengths

#: A fault under this share of the kernel's values may be rounding.
SLACK = 1e-3


def calibrated(
    kernel: Kernel, rows: np.ndarray, weights: np.ndarray, gamma: float | None, may_shift: bool
) -> Kernel:
    """`may_shift` says that only distances in the Hilbert space matter."""
    if isinstance(kernel, Precomputed):
        kernel = replace(kernel, origin=np.zeros(1, rows.dtype))
    if not isinstance(kernel, Linear | Decaying):
        return _examined(kernel, rows)
    rows = np.ascontiguousarray(rows)
    middle = np.median(rows[: tuning.KERNEL_SAMPLE_ROWS], axis=0).astype(np.float64)
    gaps = squared_gaps(rows, middle)
    quantile, shares = tuning.KERNEL_BULK_SHARE, weights / weights.max()
    bulk = np.quantile(gaps, quantile, weights=shares, method="inverted_cdf")
    usual = gaps <= (tuning.KERNEL_FAR_ROW * bulk or np.inf)
    near = rows if usual.all() else rows.compress(usual, axis=0)
    spread = kernel.spread(near, weights[usual] / weights[usual].sum())
    if kernel.has_width:
        kernel = replace(kernel, gamma=float(gamma or 1 / (spread or 1)))
    if isinstance(kernel, Gaussian) or (may_shift and type(kernel) is Linear):
        kernel = replace(kernel, origin=middle)
    if isinstance(kernel, Linear):
        some = np.flatnonzero(usual)[: tuning.KERNEL_SAMPLE_ROWS]
        _warn_of_lost_columns(rows[some] - kernel.origin)
    if isinstance(kernel, Decaying) and gamma and spread:
        advice = f"gamma={gamma:.3g} is too {{}}. The default for this data is {1 / spread:.3g}."
        _warn_if_degenerate(kernel, rows, advice)
    least, most = tuning.FLOAT32_EXPONENTS
    is_moderate = kernel.gamma * bulk < most and kernel.gamma * np.median(gaps) > least
    if isinstance(kernel, Gaussian) and is_moderate:  # tiles may have the rows' own precision
        kernel = replace(kernel, origin=middle.astype(rows.dtype))
    return kernel


def in_float64(kernel: Kernel) -> Kernel:
    return replace(kernel, origin=kernel.origin.astype(np.float64))


def not_a_kernel(evidence: str) -> ValueError:
    return ValueError(
        f"The kernel is not positive semi-definite: {evidence}. "
        "It must be an inner product in some space, which a distance or a sigmoid is not."
    )


def _examined(kernel: Kernel, rows: np.ndarray) -> Kernel:
    """Check a user's function or matrix, and measure its rounding."""
    few = rows[: tuning.KERNEL_EXAMINED_ROWS]
    gram = kernel.against(kernel.points(few))(few).astype(np.float64)
    scale = np.abs(gram).max() or 1
    if np.abs(gram - gram.T).max() > 2 * SLACK * scale:
        raise not_a_kernel("k(x, y) differs from k(y, x)")
    if (lowest := np.linalg.eigvalsh(gram)[0]) < -SLACK * np.sqrt(len(few)) * scale:
        raise not_a_kernel(f"the Gram matrix of {len(few)} rows has the eigenvalue {lowest:.3g}")
    _warn_if_degenerate(kernel, rows, "If it has a gamma, that is too {}.")
    return replace(kernel, noise=max(-lowest, 0) / scale)


def _warn_of_lost_columns(rows: np.ndarray) -> None:
    squares = squared_lengths(rows.T)
    is_lost = squares[squares > 0] < UNRESOLVED * squares.max()
    if 2 * is_lost.sum() >= len(is_lost) > 0:  # a few may hold nothing but rounding
        effect = "the kernel's values lose those"
        caller.warn(drowned_columns(int(squares.argmax()), is_lost.sum(), effect))


def _warn_if_degenerate(kernel: Kernel, rows: np.ndarray, advice: str) -> None:
    few, others = (rows[:count] for count in tuning.DEGENERACY_ROWS)
    gram, own = kernel.against(kernel.points(few))(others), kernel.diagonal(few, 0)
    differs = np.array([(others != row).any(axis=1) for row in few]).T
    if not differs.any():
        return
    is_isolated = np.abs(gram * differs).max(axis=0) < tuning.DEGENERATE_OVERLAP * own
    if np.ptp(gram) < tuning.DEGENERATE_RANGE * np.abs(own).max():
        fault, size = "the same for all pairs of rows", "small"
    elif len(rows) > len(few) and is_isolated.mean() > 0.5:
        fault, size = "0 between different rows", "large"
    else:
        return
    caller.warn(f"The kernel is nearly {fault}, so the fit is degenerate. {advice.format(size)}")
