"""Time systems in turns, each warm and in its own process."""

import multiprocessing
import threading
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

import fair_blas
import numpy as np
import psutil

#: A system that takes longer than this is timed once.
_SLOW_SECONDS = 120


class Runs(NamedTuple):
    seconds: list
    results: list
    #: How far the process grew during each call.
    megabytes: list
    #: The BLAS routines that the process used.
    blas: str

    def ratios_to(self, other):
        """This system's time divided by the other's, in each round."""
        mine = self.seconds * len(other.seconds) if len(self.seconds) == 1 else self.seconds
        return [a / b for a, b in zip(mine, other.seconds, strict=True)]

    def times_slower_than(self, other):
        return median(self.ratios_to(other))


def race(systems, n_rounds):
    """Return `Runs` by name.

    A system is a function of (seed, warm_up) that prepares its input, untimed, and returns the
    call to time. With `warm_up` it may use a part of the data.
    """
    runs = {}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        homes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in systems}
        for name, system in systems.items():
            homes[name].submit(_time, system, 0, True).result()
            runs[name] = Runs([], [], [], homes[name].submit(fair_blas.loaded).result())
        for seed in range(n_rounds):
            for name, system in systems.items():
                if sum(runs[name].seconds[:1]) < _SLOW_SECONDS:
                    measures = homes[name].submit(_time, system, seed, False).result()
                    for series, measure in zip(runs[name][:3], measures, strict=True):
                        series.append(measure)
    return runs


def report(title, runs, multiply_adds=None, **scorers):
    """Print a table. The first system is dkcode; each scorer maps a result to a number.

    `multiply_adds` is what the plain algorithm's products take.
    """
    ours = next(iter(runs.values()))
    rows = [
        [
            name,
            f"{median(own.seconds):.3g}",
            f"{own.times_slower_than(ours):.2f}×",
            f"{min(own.ratios_to(ours)):.2f} to {max(own.ratios_to(ours)):.2f}",
            f"{max(own.megabytes):.0f}",
            *(f"{median(map(score, own.results)):.6g}" for score in scorers.values()),
            own.blas,
        ]
        for name, own in runs.items()
    ]
    header = ["system", "seconds", "of dkcode's time", "by round", "MB", *scorers, "BLAS"]
    print_table(title, header, rows)
    if multiply_adds:
        rate = product_rate()
        share = multiply_adds / median(ours.seconds) / rate
        print(f"\ndkcode runs at {share:.0%} of BLAS's {2 * rate / 1e9:.0f} GFLOP/s in float32.")


def product_rate():
    """The float32 multiply-adds a second of a large matrix product, on all cores, at its best."""
    matrix = np.ones((2048, 2048), np.float32)
    return 2048**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def seconds_of(work):
    return timeit.timeit(work, "gc.enable()", number=1)


def peak_memory(work):
    """Return the whole process's largest size, looked at every 20 ms, and the result."""
    process, done, sizes = psutil.Process(), threading.Event(), []

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    result = work()
    done.set()
    return max(sizes, default=0), result


def _time(system, seed, warm_up):
    call = system(seed, warm_up)

    def timed():
        start = time.perf_counter()
        result = call()
        return time.perf_counter() - start, result

    before = psutil.Process().memory_info().rss
    peak, measures = peak_memory(timed)
    return *measures, max(peak - before, 0) / 1e6
