"""Projection onto the unit ℓp ball, for 1 < p < ∞.

Each entry of size a shrinks to the u with u + μ·u^(p−1) = a, for the one μ that makes ‖u‖ = 1.
Both equations are solved in logarithms, which keeps p near 1 and very large p in range.
"""

import numpy as np

from dkcode.backends.cpu.compiled import compiled, helper


@helper
def _shrink(log_size: float, log_mu: float, p: float, guess: float) -> tuple[float, float]:
    """Return log u, and how fast it falls as log μ rises."""
    # The equation is convex in log u, so Newton's steps fall to the root from this ceiling.
    ceiling = min(log_size, (log_size - log_mu) / (p - 1))
    log_u = min(guess, ceiling)
    for _ in range(100):
        kept, taken = np.exp(log_u - log_size), np.exp(log_mu + (p - 1) * log_u - log_size)
        slope = kept + (p - 1) * taken + 1e-300
        step = (kept + taken - 1) / slope
        log_u = min(log_u - step, ceiling)
        if abs(step) * p < 1e-7 or abs(kept + taken - 1) < 1e-15:
            break
    return log_u, taken / slope


@compiled
def project_on_unit_ball(points: np.ndarray, p: float) -> np.ndarray:
    n_rows, width = points.shape
    result = points.copy()
    log_sizes, logs, rates = np.empty(width), np.empty(width), np.empty(width)
    places = np.empty(width, np.intp)
    for row in range(n_rows):
        count, top = 0, -np.inf
        for k in range(width):
            if points[row, k] != 0:
                places[count], log_sizes[count] = k, np.log(abs(points[row, k]))
                top = max(top, log_sizes[count])
                count += 1
        total = 0.0
        for i in range(count):
            logs[i], rates[i] = log_sizes[i], 0.0
            total += np.exp(p * (log_sizes[i] - top))
        log_norm = top + np.log(total) / p
        if not (count and log_norm > 1e-15):
            continue
        # μ is the dual norm of what the projection takes away, which gives these bounds.
        low = log_norm + np.log(-np.expm1(-log_norm)) - np.log(count)
        high = top + np.log(count)
        log_mu, change = top + np.log(-np.expm1(-log_norm)), 0.0
        for _ in range(200):
            top = -np.inf
            for i in range(count):
                logs[i], rates[i] = _shrink(log_sizes[i], log_mu, p, logs[i] - change * rates[i])
                top = max(top, logs[i])
            total = rate = 0.0
            for i in range(count):
                power = np.exp(p * (logs[i] - top))
                total += power
                rate += power * rates[i]
            log_norm = top + np.log(total) / p
            low, high = (log_mu, high) if log_norm > 0 else (low, log_mu)
            change = log_norm * total / rate
            if abs(log_norm) < 1e-13 or high - low < 1e-15:
                break
            if not low < log_mu + change < high:
                change = (low + high) / 2 - log_mu
            log_mu += change
        for i in range(count):
            result[row, places[i]] = np.copysign(np.exp(logs[i] - log_norm), points[row, places[i]])
    return result
