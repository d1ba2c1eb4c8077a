"""Lengths in the ℓp norm and projection onto its ball, for 1 < p < ∞.

In the unit ball, each entry of size a shrinks to the u with u + μ·u^(p−1) = a, for the one μ that
makes ‖u‖ = 1. Newton's steps solve for all of them at once. They work on logarithms to base two,
which keeps p near 1 and very large p in range.
"""

from math import log

import numpy as np

from dkcode.backends.cpu.compiled import helper
from dkcode.backends.cpu.powers import exp2, largest_size, log2

_LN2 = log(2)
_ROUNDING = 1e-15
# An entry below the first is zero beside the others. One below the second may be left rough.
_LOG_NEGLIGIBLE, _LOG_SMALL = -60.0, -16.0
# Rows of `work`: a, log a and log u; the Newton step of log u, and how fast it falls with log μ.
_SIZE, _LOG_SIZE, _LOG, _STEP, _RATE = range(5)


@helper
def new_work(width: int) -> np.ndarray:
    return np.zeros((5, width))


@helper
def _log_length(sizes: np.ndarray, logs: np.ndarray, p: float) -> tuple[float, float]:
    """Given entries and their logarithms, return those of the length and of the largest entry."""
    top, total = log2(largest_size(sizes)), 0.0
    for k in range(len(logs)):
        # A vector's logarithm may round above `top`, which a huge p would make count.
        total += exp2(p * min(logs[k] - top, 0.0))
    return top + log2(max(total, 1.0)) / p, top


@helper
def length(vector: np.ndarray, p: float, work: np.ndarray) -> float:
    for k in range(len(vector)):
        work[_LOG, k] = log2(vector[k])
    return np.exp2(_log_length(vector, work[_LOG], p)[0])


@helper
def _sweep(
    work: np.ndarray, log_mu: float, change: float, p: float, last_step: float
) -> tuple[float, float, bool]:
    """Take the last steps, with those due to the `change` that led to `log_mu`, and find the next.

    Return log ‖u‖ after them, how fast it falls with log μ, and whether they are the last.
    """
    mu, root = np.exp2(log_mu), 1 / (p - 1)
    total = total_step = total_rate = n_rough = 0.0
    for k in range(work.shape[1]):
        size, log_size = work[_SIZE, k], work[_LOG_SIZE, k]
        # Neither term exceeds a, and one of them is at least half of it.
        log_ratio = root * (log_size - log_mu)
        ceiling, floor = min(log_size, log_ratio), min(log_size - 1, log_ratio - root)
        log_u = work[_LOG, k] - work[_STEP, k] - change * work[_RATE, k]
        log_u = min(max(log_u, floor), ceiling) if log_u > _LOG_NEGLIGIBLE else ceiling
        u, normal = exp2(log_u), exp2((p - 1) * log_u)
        both, slope = u + mu * normal, u + (p - 1) * mu * normal
        # The equation's logarithm is nearly straight, and 2(x − 1) / (x + 1) is nearly ln x.
        step = 2 / _LN2 * (both - size) / (both + size) * (both / slope)
        step, rate = max(step, log_u - ceiling), mu * normal / slope
        work[_LOG, k], work[_STEP, k], work[_RATE, k] = log_u, step, rate
        total += u * normal
        total_step += u * normal * step
        total_rate += u * normal * rate
        is_rough = (p * abs(step) > last_step) & (abs(both - size) > _ROUNDING * size)
        n_rough += 1.0 if is_rough & (ceiling > _LOG_SMALL) else 0.0
    return log2(total) / p - total_step / total, total_rate / total, n_rough == 0


@helper
def project(point: np.ndarray, code: np.ndarray, ball: tuple, work: np.ndarray) -> None:
    """Change `code` to the projection of `point`. The closer it was, the more exact it becomes."""
    width, (p, radius, last_step, n_joint_sweeps) = len(point), ball
    for k in range(width):
        work[_SIZE, k] = abs(point[k]) / radius
        work[_LOG_SIZE, k] = log2(work[_SIZE, k])
    log_length, top = _log_length(work[_SIZE], work[_LOG_SIZE], p)
    if not log_length > _ROUNDING:
        for k in range(width):
            code[k] = point[k]
        return
    mu = 0.0
    for k in range(width):
        u = abs(code[k]) / radius
        work[_LOG, k], work[_STEP, k], work[_RATE, k] = log2(u), 0.0, 0.0
        mu += u * (work[_SIZE, k] - u)
    # μ is the dual norm of what the projection takes away, which gives these bounds.
    log_share, log_width = log2(-np.expm1(-_LN2 * log_length)), log2(1.0 * width)
    low, high = log_length + log_share - log_width, top + (1 - 1 / p) * log_width
    log_mu, change = min(max(log2(mu), low), high) if mu > 0 else top + log_share, 0.0
    for count in range(1000):  # a guard: a few are enough
        excess, rate, is_solved = _sweep(work, log_mu, change, p, last_step)
        change = 0.0
        # If the joint steps have not ended, μ waits for the entries, so that it can be bisected.
        if is_solved or count < n_joint_sweeps:
            if is_solved:
                low, high = (log_mu, high) if excess > 0 else (low, log_mu)
            # The step is Newton's for μ itself, in which the length is convex.
            change = log2(max(1 + _LN2 * excess / rate, 0.125))
            if is_solved and max(abs(change), p * abs(change) * rate) < last_step:
                break
            if is_solved and (abs(excess) < _ROUNDING or high - low < _ROUNDING):
                change = 0.0
                break
            if not low < log_mu + change < high:
                change = ((high if change > 0 else low) - log_mu) / 2
            log_mu += change
    for k in range(width):
        # Near p = 1 a tiny entry has a huge rate, which holds only while it stays tiny.
        work[_LOG, k] -= work[_STEP, k] + max(change * work[_RATE, k], -1.0)
        work[_SIZE, k] = exp2(work[_LOG, k]) if work[_LOG, k] > _LOG_NEGLIGIBLE else 0.0
    scale = radius * exp2(-_log_length(work[_SIZE], work[_LOG], p)[0])
    for k in range(width):
        code[k] = np.copysign(scale * work[_SIZE, k], point[k])
