"""Bound the time that a fit would take on more cores than there are.

The fit is cut up as for that many threads, but one thread does each piece in turn and times it.
The bound is then the longest chain: all that runs outside the pieces; the busiest thread's share of
each set of pieces; all the time that pieces hold the GIL; and the cost of waking each thread. It
knows nothing of shared caches and memory, so a real machine can only be slower.
"""

import ctypes
import heapq
import signal
import time
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import dask
import numba
import numpy as np

from dkcode import threads
from dkcode.backends.cpu import parts

_SAMPLES_A_SECOND = 2000
#: To wake one Python thread, as measured on 16 cores; and to post a compiled loop, as on two.
_WAKING_SECONDS, _LOOP_SECONDS = 30e-6, 15e-6


class Chain(NamedTuple):
    """All in seconds."""

    work: float
    serial: float
    pieces: float
    gil: float
    waking: float

    @property
    def length(self):
        return self.serial + self.pieces + self.gil + self.waking


def chain_of(work, n_threads):
    """The work must read its rows from memory, as zarr's own threads are not followed."""
    totals, saved, each = Counter(), [0.0], threads.each

    def loop_in_turn(loop, cuts, arguments):
        n_parts, length, grain = cuts
        shares, before = threads.even_slices(-(-length // grain), n_parts), looks[1]
        ranges = [(part.start * grain, min(part.stop * grain, length)) for part in shares]
        in_turn(lambda ends: loop(*ends, *arguments), ranges, is_compiled=True)
        looks[1] = before  # the real loop calls its parts without the GIL

    def in_turn(function, items, most=None, is_compiled=False):
        count = min(threads.available(), len(items), most or len(items))
        if count < 2:
            return each(function, items)
        results, ends, start, looks_before = [], [0.0] * count, time.perf_counter(), looks.copy()
        with threads.using(threads.available() // count):
            for item in items:
                saved.append(0.0)  # by the threads of this piece's own pieces
                begun = time.perf_counter()
                results.append(function(item))
                heapq.heapreplace(ends, ends[0] + time.perf_counter() - begun - saved.pop())
        seconds = time.perf_counter() - start
        saved[-1] += seconds - max(ends)
        totals["waking"] += _LOOP_SECONDS if is_compiled else _WAKING_SECONDS * (count - 1)
        if len(saved) == 1:
            totals["within"] += seconds
            totals["pieces"] += max(ends)
            totals["gil"] += 0 if is_compiled else (looks - looks_before)[1] / _SAMPLES_A_SECOND
        return results

    with (
        _looking_at_the_gil() as looks,
        mock.patch.object(threads, "each", in_turn),
        mock.patch.object(parts, "share", loop_in_turn),
        dask.config.set(num_workers=n_threads),
    ):
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    pieces = totals["pieces"] * (1 - totals["gil"] / (totals["within"] or 1))
    return Chain(seconds, seconds - totals["within"], pieces, totals["gil"], totals["waking"])


@contextmanager
def _looking_at_the_gil():
    """Count how often the main thread is without the GIL, and how often with it."""
    looks, libc = np.zeros(2, np.int64), ctypes.CDLL(None)
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    # It returns its argument, and so turns a number into a pointer.
    pointer_to = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_size_t)(("labs", libc))
    place = looks.ctypes.data

    @numba.cfunc("void(int32)")
    def look(_):  # a handler in Python would itself wait for the GIL
        pointer_to(place)[holds_gil()] += 1

    libc.signal(signal.SIGALRM, ctypes.c_void_p(look.address))
    signal.setitimer(signal.ITIMER_REAL, 1 / _SAMPLES_A_SECOND, 1 / _SAMPLES_A_SECOND)
    try:
        yield looks
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
