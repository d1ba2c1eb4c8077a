"""Bounds on the gap between the expected error and the mean error of a sample.

Each holds with probability 1 − delta, on one side, for m independent rows in the unit ball and all
atoms of a class that was fixed beforehand. The error lies in [0, b], and tau ≥ 1 bounds the length
of any reconstruction. For rows of length up to R, multiply by R². `dkcode.certify` does all this.

The numbered results are from Maurer and Pontil, "K-dimensional coding schemes in Hilbert spaces".
"""

from bisect import bisect_left
from collections.abc import Callable
from math import log, pi, sqrt
from typing import Any, NamedTuple

from dkcode import parameters

__all__ = [
    "Constants",
    "centred_pca",
    "compact_codebook",
    "constants",
    "empirical_bernstein",
    "finite_dimensional",
    "general",
    "general_refined",
    "kmeans",
    "pca",
    "rows_needed",
]

_MOST_ROWS = 2**62


class Constants(NamedTuple):
    tau: float
    b: float


def constants(scheme: str, k: int, p: float = 1, code_radius: float = 1) -> Constants:
    """Return tau and b for "pca", "kmeans", "nmf" or "sparse" (codes with ‖y‖ₚ ≤ code_radius)."""
    parameters.integer("k", k, 1)
    _at_least_one("p", p)
    reach = parameters.non_negative("code_radius", code_radius) * k ** (1 - 1 / p)
    table = {"pca": (1, 1), "kmeans": (1, 4), "nmf": (sqrt(k), 1), "sparse": (max(reach, 1), 1)}
    return Constants(*map(float, table[parameters.choice("scheme", scheme, table)]))


def compact_codebook(m: int, k: int, delta: float, c: float = 1) -> float:
    """Theorem 1.1: codes in the unit ball, and atoms no longer than c."""
    deviation = _deviation(m, k, delta, b=4)
    return _at_least_one("c", c) ** 2 * (6 * k**2 * sqrt(pi / m) + deviation)


def general(m: int, k: int, delta: float, tau: float, b: float) -> float:
    """Theorem 1.2: any codebook."""
    deviation = _deviation(m, k, delta, b)
    return (14 * k * tau + k * _covering(m, tau, b)) / sqrt(m) + deviation


def general_refined(m: int, k: int, delta: float, tau: float, b: float) -> float:
    """Lemmas 4 and 5: Theorem 1.2 before its constant is rounded up, so always less."""
    deviation = _deviation(m, k, delta, b)
    return ((2 * sqrt(2 * pi) * k + 8) * tau + k * _covering(m, tau, b)) / sqrt(m) + deviation


def finite_dimensional(m: int, k: int, d: int, delta: float, tau: float, b: float) -> float:
    """Remark 1: rows of d columns."""
    deviation, size = _deviation(m, k, delta, b), parameters.integer("d", d, 1) * k
    return (sqrt(size) * _covering(m, tau, b) + 8 * tau) / sqrt(m) + deviation


def kmeans(m: int, k: int, delta: float) -> float:
    """Theorem 3.4: centres in the unit ball."""
    return _deviation(m, k, delta, b=4) + k * sqrt(18 * pi / m)


def pca(m: int, k: int, delta: float) -> float:
    """Lemma 6 with Theorem 3.3: subspaces through the origin."""
    return _deviation(m, k, delta, b=1) + 2 * sqrt(k / m)


def centred_pca(m: int, k: int, delta: float) -> float:
    """Subspaces through any point of the unit ball. This is not in the paper.

    The error is linear in xxᵀ and in x, with coefficients of length √K and 2, and each of their
    sample means is on average within 1 / √m of its expectation. McDiarmid's inequality does the
    rest.
    """
    return _deviation(m, k, delta, b=4) + (sqrt(k) + 2) / sqrt(m)


def empirical_bernstein(n: int, variance: float, delta: float, b: float) -> float:
    """Maurer and Pontil (2009): one model, on n held-out rows with this unbiased variance."""
    parameters.integer("n", n, 2)
    surprise = log(2 / parameters.fraction("delta", delta))
    spread = sqrt(2 * parameters.non_negative("variance", variance) * surprise / n)
    return spread + 7 * parameters.non_negative("b", b) * surprise / (3 * (n - 1))


def rows_needed(bound: Callable[..., float], epsilon: float, **arguments: Any) -> int:
    """Return the fewest rows, from 2 up, at which `bound(rows, **arguments)` is under epsilon."""
    counts = range(2, _MOST_ROWS)
    place = bisect_left(counts, True, key=lambda m: bound(m, **arguments) < epsilon)
    if place == len(counts):
        raise ValueError(f"No number of rows up to {_MOST_ROWS:.0e} gives a gap under {epsilon}.")
    return counts[place]


def _deviation(m: int, k: int, delta: float, b: float) -> float:
    """McDiarmid's term, which also checks the arguments that all bounds share."""
    parameters.integer("m", m, 1)
    parameters.integer("k", k, 1)
    surprise = -log(parameters.fraction("delta", delta))
    return parameters.non_negative("b", b) * sqrt(surprise / (2 * m))


def _covering(m: int, tau: float, b: float) -> float:
    return b / 2 * sqrt(log(16 * m * _at_least_one("tau", tau) ** 2))


def _at_least_one(name: str, value: float) -> float:
    if not value >= 1:
        raise ValueError(f"{name} must be at least 1, not {value!r}.")
    return value
