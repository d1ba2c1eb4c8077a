"""Checks of parameters. Each returns the value as a plain Python one."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def optional_integer(name: str, value: Any, least: int) -> int | None:
    return None if value is None else integer(name, value, least)


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def optional_positive(name: str, value: Any) -> float | None:
    if value is not None and not non_negative(name, value):
        raise ValueError(f"{name} must be above 0.")
    return value and float(value)


def passes(value: Any, may_be_fraction: bool, least: int) -> float:
    """Check `max_iter`."""
    if not may_be_fraction:
        if isinstance(value, float) and value % 1:
            raise ValueError(f'max_iter={value} is not a whole number; use solver="minibatch".')
        return integer("max_iter", value, least)
    return (optional_positive if least else non_negative)("max_iter", value) or 0


def fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number above 0 and below 1, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.Generator):
        return random_state
    if random_state is None or isinstance(random_state, np.random.RandomState):
        random_state = (random_state or np.random).randint(2**31)
    return np.random.default_rng(integer("random_state", random_state, 0))
