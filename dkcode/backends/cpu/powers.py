"""Powers and logarithms of two in float64. A loop over them vectorises, unlike one over libm's."""

from math import factorial, log
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from dkcode.backends.cpu.compiled import helper
from dkcode.backends.cpu.simd import routine

_FRACTION_BITS = 52
_ONE, _ROOT_HALF = np.array([1, 0.5**0.5]).view(np.int64).tolist()  # their bits
# Adding this to a whole number leaves it in the lowest bits.
_ROUNDER = 1.5 * 2.0**_FRACTION_BITS
# The series of 2 ** x, and that of log2((1 + x) / (1 − x)) / x in x².
_EXP_SERIES = tuple(log(2) ** order / factorial(order) for order in range(14))
_LOG_SERIES = tuple(2 / log(2) / order for order in range(1, 21, 2))
# Powers stop here, so that a product of two is not a slow subnormal number.
_LEAST_EXPONENT, _MOST_EXPONENT = -400.0, 1000.0


@routine(returns=types.int64)
def _bits(builder: Any, number: Any) -> Any:
    return builder.bitcast(number, ir.IntType(64))


@routine(returns=types.float64)
def _number(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.DoubleType())


@helper
def _polynomial(terms: tuple, x: float) -> float:
    """Even and odd terms are summed apart, which halves the wait for each result."""
    even, odd, square = terms[-2], terms[-1], x * x
    for order in range(len(terms) - 4, -1, -2):
        even, odd = even * square + terms[order], odd * square + terms[order + 1]
    return even + x * odd


@helper
def largest_size(numbers: np.ndarray) -> float:
    """Sizes are in the order of their bits, and a maximum of integers vectorises."""
    bits = 0
    for k in range(len(numbers)):
        bits = max(bits, _bits(abs(numbers[k])))
    return _number(bits)


@helper
def exp2(exponent: float) -> float:
    exponent = min(max(exponent, _LEAST_EXPONENT), _MOST_EXPONENT)
    whole = np.rint(exponent)
    power = _number((_bits(whole + _ROUNDER) << _FRACTION_BITS) + _ONE)
    return power * _polynomial(_EXP_SERIES, exponent - whole)


@helper
def log2(number: float) -> float:
    """Of the absolute value. Zero gives −1023."""
    bits = _bits(abs(number))
    whole = (bits - _ROOT_HALF) >> _FRACTION_BITS
    rest = _number(bits - (whole << _FRACTION_BITS))
    x = (rest - 1) / (rest + 1)
    return np.int32(whole) + x * _polynomial(_LOG_SERIES, x * x)
