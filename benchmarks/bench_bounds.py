"""Bounds for 16 cores, from the clocks of a machine that has fewer."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import dask
import numpy as np
from bench_costs import quiet_cluster
from bench_reading import READERS, SIZES, drop_rows
from bench_scaling import default_fits, solvers
from timing import print_table, race, seconds_of
from workloads import patch_store, stored
from zarr.core.sync import sync

_MANY = 16


def many_threads(n_rounds):
    from chain import chain_of

    table = []
    for name, model, rows in list(default_fits())[:8]:
        fit = partial(model.fit, rows())
        with dask.config.set(num_workers=2):
            fit()
            two = median(seconds_of(fit) for _ in range(n_rounds))
        chain = min((chain_of(fit, _MANY) for _ in range(n_rounds)), key=lambda own: own.length)
        parts = " + ".join(f"{1000 * seconds:.0f}" for seconds in chain[1:])
        table.append(
            [name, f"{two:.2f}", f"{chain.length:.3f}", f"{two / chain.length:.1f}×", parts]
        )
    header = ["fit", "2 threads, s", "chain, s", "ratio", "serial + pieces + GIL + waking, ms"]
    print_table(f"Bounds for {_MANY} threads", header, table)


def many_workers(n_rounds):
    """Run them on the cores that there are, and take the longest chain from their CPU clocks."""
    from chain import chain_of
    from stages import costs_of

    path, table = patch_store(4 if n_rounds > 1 else 1), []
    fits = list(solvers(path))[:4]
    on_threads = [chain_of(partial(model.fit, data), _MANY).length for _, model, data in fits]
    # Shared cores stretch the seconds, for each of which a usual cluster's monitors cost CPU.
    with quiet_cluster(_MANY) as client:
        for _, model, _ in fits:
            model.fit(stored("patches"))  # loads the compiled code
        for (name, model, data), bound in zip(fits, on_threads, strict=True):
            costs = costs_of(partial(model.fit, data), client)
            training = costs.pop("train").seconds if "train" in costs else 0
            central = sum(own.client + own.scheduler for own in costs.values())
            parts = central, sum(own.workers for own in costs.values()) / _MANY
            ratios = ((training + join(parts)) / bound for join in (max, sum))
            table.append([name, *(f"{own:.2f}" for own in (training, *parts, bound, *ratios))])
    header = ["fit", "training", "client and scheduler", "a worker", "on threads"]
    title = f"Bounds for {_MANY} workers and threads on {path.name}, in seconds"
    print_table(title, [*header, "ratio if they overlap", "if not"], table)


def many_readers(n_rounds):
    """The time on many threads is taken as the serial work, and an even share of the rest."""
    table = []
    for chunk_bytes in (2**25, 2**18):
        path = stored("patches", chunk_bytes)
        systems = {name: partial(_on_one_thread, own, path) for name, own in READERS.items()}
        clocks = {n: np.median(runs.results, axis=0) for n, runs in race(systems, n_rounds).items()}
        bounds = {n: own + (work - own) / _MANY for n, (work, own) in clocks.items()}
        for name, own in clocks.items():
            share = f"{bounds['the codec alone'] / bounds[name]:.0%}"
            table.append([SIZES[chunk_bytes], name, *(f"{1000 * s:.1f}" for s in own), share])
    header = ["chunks", "reader", "work, ms", "serial, ms", "of the codec's rate"]
    print_table(f"Bounds for reading on {_MANY} threads", header, table)


def _on_one_thread(reader, path, seed, warm_up):
    return partial(_work_and_serial, reader(path) * (1 if warm_up else 3), 3)


def _work_and_serial(reads, n_passes):
    """The CPU seconds of a pass, and those that hold the GIL or, if more, run on zarr's thread."""

    async def clock_of_loop():
        return time.thread_time()

    def clocks():
        return np.array([time.process_time(), sync(clock_of_loop()), time.perf_counter()])

    before = clocks()
    list(map(drop_rows, reads))
    work, on_loop, _ = clocks() - before
    # Apart, as looking costs work too.
    with ThreadPoolExecutor(1) as pool:
        before = clocks()
        share = _share_with_gil(pool.submit(list, map(drop_rows, reads)).done)
        with_gil = share * (clocks() - before)[2]
    return work / n_passes, max(with_gil, on_loop) / n_passes


def _share_with_gil(is_done):
    """A thread that wakes while another holds the GIL must sleep again, which Linux counts."""

    def n_sleeps():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    waited = elapsed = 0
    for pause in np.random.default_rng(0).uniform(1e-4, 3e-4, 10**6):
        if is_done():
            break
        before, start = n_sleeps(), time.perf_counter()
        time.sleep(pause)
        # A long wait stands for all the looks that it kept from being taken.
        seconds = time.perf_counter() - start
        waited += seconds * (n_sleeps() - before > 1)
        elapsed += seconds
    return waited / elapsed
