"""Sums of large matrices, in one pass over their entries."""

from typing import Any

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.parts import in_parts


def combination(first_factor: float, first: Any, factors: Any, second: Any) -> Any:
    """first_factor · first + factors · second. `factors` is one number, or one for each row."""
    if getattr(first, "ndim", 0) < 2 or first.size < tuning.LEAST_COMPILED_SUM:
        if isinstance(factors, np.ndarray):
            second = factors[:, None] * second
        elif factors != 1:
            second = factors * second
        return (first if first_factor == 1 else first_factor * first) + second
    first, second = np.ascontiguousarray(first), np.ascontiguousarray(second)
    terms = float(first_factor), first, np.full(len(first), factors, np.float64), second
    return _combine(len(first), tuning.ENTRY_WORK * first.size, np.empty(first.shape), *terms)


@in_parts()
def _combine(
    start: int,
    stop: int,
    total: np.ndarray,
    first_factor: float,
    first: np.ndarray,
    factors: np.ndarray,
    second: np.ndarray,
) -> None:
    for row in range(max(start, 0), stop):
        factor = factors[row]
        for column in range(total.shape[1]):
            total[row, column] = first_factor * first[row, column] + factor * second[row, column]
