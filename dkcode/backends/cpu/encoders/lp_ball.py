"""Codes in an ℓp ball, for 1 < p < ∞, by Douglas-Rachford splitting in one compiled loop."""

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.compiled import helper
from dkcode.backends.cpu.encoders.douglas_rachford import (
    Splitting,
    is_balanced,
    multiply_group,
    new_memory,
    new_scratch,
    step_group,
)
from dkcode.backends.cpu.encoders.lp_norm import length, new_work, project
from dkcode.backends.cpu.parts import in_parts
from dkcode.backends.cpu.simd import GROUP_ROWS, pack_panels

_ROUNDING = 1e-13  # of the residual, as a share of the code's ℓ1 length


def ball_codes(
    correlations: np.ndarray, gram: np.ndarray, splitting: Splitting, p: float, radius: float
) -> tuple[np.ndarray, bool]:
    """Return the codes, and whether all of them have settled."""
    n_rows, targets = len(correlations), splitting.separate(correlations)
    codes, is_settled = splitting.least_squares(targets[0]), np.empty(n_rows, bool)
    ball = float(p), float(radius), tuning.LP_LAST_STEP, tuning.LP_JOINT_SWEEPS
    counts = tuning.SPLITTING_STEPS_A_CHECK, tuning.SPLITTING_MOST_STEPS
    ending = tuning.SETTLED_IMBALANCE, tuning.SETTLED_DUALITY_GAP, *counts
    given = correlations, targets, pack_panels(gram), splitting.rule, ball, ending
    work = n_rows * tuning.LP_BALL_EFFORT * tuning.encoding_work(len(gram), 0)
    _solve(n_rows, work, (codes, is_settled), *given, tuning.ANDERSON_DEPTH)
    return codes, bool(is_settled.all())


@helper
def _closes_gap(
    target: np.ndarray,
    fitted: np.ndarray,
    code: np.ndarray,
    ball: tuple,
    tolerance: float,
    residual: np.ndarray,
    work: np.ndarray,
) -> bool:
    (p, radius), pull, gain, noise = ball[:2], 0.0, 0.0, 0.0
    for k in range(len(code)):
        residual[k] = target[k] - fitted[k]
        pull += residual[k] * code[k]
        gain += target[k] * code[k]
        noise += _ROUNDING * abs(code[k])
    return radius * (length(residual, p / (p - 1), work) - noise) - pull <= tolerance * gain


@in_parts(GROUP_ROWS)
def _solve(
    first: int,
    stop: int,
    out: tuple,
    correlations: np.ndarray,
    targets: tuple,
    gram: np.ndarray,
    rule: tuple,
    ball: tuple,
    ending: tuple,
    depth: int,
) -> None:
    """`out` holds the least-squares codes at first.

    A group of rows steps together, to share the products. At each check, new rows take the places
    of those that have settled, so every row is checked after the same numbers of steps.
    """
    (result, is_settled), (imbalance, gap, steps_a_check, most_steps) = out, ending
    n_atoms, (p, radius) = result.shape[1], ball[:2]
    points, codes = np.zeros((GROUP_ROWS, n_atoms)), np.zeros((GROUP_ROWS, n_atoms))
    memory, scratch = (
        new_memory(GROUP_ROWS, n_atoms, depth),
        new_scratch(n_atoms, len(rule[0]), depth),
    )
    counts, work, residual = memory[1], new_work(n_atoms), np.zeros(n_atoms)
    rows, slots = np.zeros(GROUP_ROWS, np.intp), np.arange(GROUP_ROWS)
    size, next_row = 0, max(first, 0)
    while size or next_row < stop:
        while size < GROUP_ROWS and next_row < stop:
            rows[size], counts[slots[size]] = next_row, 0
            for k in range(n_atoms):
                points[size, k] = codes[size, k] = 0.0
            size, next_row = size + 1, next_row + 1
        for _ in range(steps_a_check):
            step_group(points, codes, rows[:size], slots, targets, memory, rule, scratch)
            for i in range(size):
                if counts[slots[i]] == 1 and length(result[rows[i]], p, work) <= radius:
                    for k in range(n_atoms):
                        points[i, k] = result[rows[i], k]
                project(points[i], codes[i], ball, work)
        fitted = multiply_group(codes, gram, scratch)
        for i in range(size - 1, -1, -1):
            row, slot, code = rows[i], slots[i], codes[i]
            target = correlations[row]
            # Neither test trusts the projection, which may still be rough.
            is_flat = is_balanced(target, fitted[i], code, code, 0.0, imbalance)
            is_closed = _closes_gap(target, fitted[i], code, ball, gap, residual, work)
            is_settled[row] = is_flat or is_closed
            if is_settled[row] or counts[slot] >= most_steps:
                size -= 1
                rows[i], slots[i], slots[size] = rows[size], slots[size], slot
                for k in range(n_atoms):
                    result[row, k] = code[k]
                    points[i, k], code[k] = points[size, k], codes[size, k]
