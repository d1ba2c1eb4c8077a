"""A back end supplies routines on blocks. They are bound in the process that runs the task."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dkcode.backends.cpu.nearest import Assignment, Matcher
from dkcode.backends.cpu.products import Correlator
from dkcode.matrices import Rows


class Backend(NamedTuple):
    """Each routine lays out the atoms T for its hardware, and gives a function of rows X."""

    #: For rows of the atoms' own type, and their weights: each row's nearest atom, and the sums.
    matcher: Callable[[np.ndarray], Callable[[Rows, np.ndarray], Assignment]]
    #: For dense rows, or for sparse ones if told so: XTᵀ and the rows' squared lengths.
    correlator: Callable[[np.ndarray, bool], Callable[[Rows], tuple[np.ndarray, np.ndarray]]]


CPU = Backend(Matcher, Correlator)


class Routine:
    """`bound` is the function that `bind(backend, *arguments)` returns.

    Only `bind` and its plain arguments travel. Each process binds them once, at their first use, so
    nothing that is laid out for one processor ever reaches another.
    """

    def __init__(self, bind: Callable[..., Callable[..., Any]], *arguments: Any) -> None:
        self._bind, self._arguments, self._lock = bind, arguments, threading.Lock()
        self._bound: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Routine, (self._bind, *self._arguments)

    @property
    def bound(self) -> Callable[..., Any]:
        with self._lock:
            self._bound = self._bound or self._bind(CPU, *self._arguments)
            return self._bound
