"""The costs of workers, scheduler and network, each measured apart, and their sum for 1 TB."""

import asyncio
import logging
import multiprocessing
from contextlib import contextmanager
from functools import partial
from statistics import median
from unittest import mock

import numpy as np
import zarr
from timing import print_table, seconds_of
from workloads import CACHE, load, patch_store

_WORKERS, _BLOCKS, _BLOCK_BYTES = 100, 31_250, 32e6


def terabyte(n_rounds):
    """Default k-means. The sum lets no cost hide behind another."""
    from stages import costs_of

    import dkcode
    from dkcode import tuning

    model, gigabytes = dkcode.KMeans(256, random_state=0, max_iter=1), 4 if n_rounds > 1 else 1
    fit = partial(model.fit, patch_store(gigabytes))
    with mock.patch.object(tuning, "KEPT_SHARE", 0):  # as 1 TB would be, rows are read each time
        with quiet_cluster(2) as client:
            fit()
            on_real, rate = costs_of(fit, client), _bytes_a_second(client)
        # As many blocks, tasks and sums as for 1 TB, but next to no rows.
        rows = load("patches")[: 20 * _BLOCKS]
        tiny = zarr.create_array(CACHE / "tiny.zarr", data=rows, chunks=(20, 64), overwrite=True)
        a_task = int(tuning.TASK_BYTES / _BLOCK_BYTES) * rows[:20].nbytes
        small = mock.patch.multiple(tuning, BLOCK_BYTES=1, TASK_BYTES=a_task)
        with small, quiet_cluster(_WORKERS) as client:
            on_tiny = costs_of(partial(model.fit, tiny), client)

    table, scale = [], _BLOCKS * _BLOCK_BYTES / (gigabytes * 1e9) / _WORKERS
    for stage, real in on_real.items():
        many = on_tiny[stage]
        if stage == "train":  # its sample does not grow, and one worker leads it
            table.append([stage, *["-"] * 6, f"{real.seconds:.0f}"])
            continue
        a_block = real.workers / (gigabytes * 1e9 / _BLOCK_BYTES)
        parts = real.workers * scale, many.client, many.scheduler, many.loopback_bytes / rate
        counts = f"{many.tasks:,.0f}", f"{many.loopback_bytes / 1e6:,.0f}"
        seconds = (f"{own:.1f}" for own in parts[1:3])
        table.append([stage, f"{a_block:.3f}", f"{parts[0]:.0f}", *seconds, *counts])
        table[-1].append(f"{sum(parts):.0f}")
    header = ["stage", "a block, s", "a worker, s", "client, s", "scheduler, s", "tasks", "MB sent"]
    title = f"1 TB on {_WORKERS} workers, with all bytes on one TLS link of {rate / 1e6:.0f} MB/s"
    print_table(title, [*header, "in all, s"], table)


def _bytes_a_second(client):
    first, second = client.nthreads()

    def once():
        held = client.submit(np.ones, 2**24, workers=[first], pure=False)
        client.submit(len, held, workers=[first]).result()
        return seconds_of(client.submit(type, held, workers=[second]).result)

    return 2**27 / median(once() for _ in range(3))


@contextmanager
def quiet_cluster(n_workers):
    """With TLS, on loopback. The scheduler has a process of its own, and the workers share two."""
    from distributed import Client, Security

    spawn, security = multiprocessing.get_context("spawn"), Security.temporary()
    ours, theirs = spawn.Pipe()
    processes = [spawn.Process(target=_serve, args=(security, theirs))]
    try:
        processes[0].start()
        address = ours.recv()
        for _ in range(2):
            arguments = security, theirs, address, n_workers // 2
            processes.append(spawn.Process(target=_serve, args=arguments))
            processes[-1].start()
        with Client(address, security=security) as client:
            client.wait_for_workers(n_workers)
            yield client
    finally:
        for process in processes:
            process.kill()
            process.join()


def _serve(security, pipe, address=None, n_workers=0):
    import dask
    from distributed import Scheduler, Worker

    async def serve():
        place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        place |= {"protocol": "tls", "security": security}
        if not address:
            pipe.send((await Scheduler(**place)).address)
        for _ in range(n_workers):
            await Worker(address, nthreads=1, memory_limit="8GB", **place)
        await asyncio.Event().wait()

    logging.disable(logging.WARNING)
    # Fifty workers that each watch their process would leave it no time to work.
    watches = "admin.system-monitor.interval", "admin.tick.limit", "worker.memory.monitor-interval"
    seldom = {f"distributed.{name}": "1h" for name in watches}
    with dask.config.set(seldom | {"distributed.worker.profile.enabled": False}):
        asyncio.run(serve())
