"""Worker processes, checkpoints, kills, and the cost of many blocks."""

import multiprocessing
import random
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from timing import peak_memory, print_table, seconds_of
from workloads import load, patch_store


@contextmanager
def workers(count, threads=1, memory="4GB"):
    import dkcode

    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(f"kind: local\nworkers: {count}\nthreads: {threads}\nmemory: {memory}", file=file)
        file.flush()
        with dkcode.connect(file.name) as client:
            yield client


def checkpoints(n_rounds):
    """Runs differ by more than the cost, so the time inside the checkpoint's code is added up."""
    import dask

    import dkcode
    from dkcode.estimators import trainable
    from dkcode.storage.checkpoint import _Checkpoint

    spent, depth, table = [], [], []

    def timed(function):
        def call(*arguments):
            depth.append(time.perf_counter())
            result = function(*arguments)
            seconds = time.perf_counter() - depth.pop()
            spent.append(0 if depth else seconds)
            return result

        return call

    trainable.fingerprint = timed(trainable.fingerprint)
    for name in ("__init__", "write", "_consider"):
        setattr(_Checkpoint, name, timed(getattr(_Checkpoint, name)))
    for model, gigabytes in ((dkcode.KMeans(256), 1), (dkcode.PCA(16), 10 if n_rounds > 1 else 1)):
        path = patch_store(gigabytes)
        with (
            tempfile.TemporaryDirectory() as folder,
            dask.config.set({"dkcode.memory-limit": "1GB"}),
        ):
            model.fit(load("patches")[:20_000])
            spent.clear()
            seconds = seconds_of(partial(model.fit, path, checkpoint=f"{folder}/c"))
        table.append([model, f"{gigabytes} GB", f"{seconds:.1f}", f"{sum(spent) / seconds:.2%}"])
    print_table(
        "The cost of checkpoints", ["model", "data", "seconds", "of which checkpoint"], table
    )


def kills(n_rounds):
    import dkcode

    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(["dkcode.estimators.loading", "bench_cluster"])
    models = [
        dkcode.KMeans(32, solver="full", max_iter=8),
        dkcode.KMeans(32, solver="minibatch", max_iter=16),
        dkcode.PCA(8, solver="krylov"),
        dkcode.NMF(8, solver="full", max_iter=6),
        dkcode.SparseCoding(8, solver="minibatch", max_iter=12, batch_size=2000),
        dkcode.DictionaryLearning(16, n_nonzero_coefs=3, solver="full", max_iter=6),
        dkcode.KernelKMeans(8, solver="exact", max_iter=8),
        dkcode.KernelKMeans(8, solver="full", n_landmarks=64, max_iter=6),
    ]
    rng, rows, n_kills, n_resumed, results = random.Random(0), load("patches")[:20_000], 0, 0, []
    with tempfile.TemporaryDirectory() as folder:
        np.save(data := f"{folder}/x.npy", rows)

        def run(model, name, seconds=None):
            process = forking.Process(target=_fit_slowly, args=(model, data, f"{folder}/{name}"))
            process.start()
            process.join(seconds)
            process.kill()
            process.join()
            return not Path(f"{folder}/{name}.npz").exists()

        for index, model in enumerate(models):
            model.set_params(random_state=0).fit(rows[:3000])  # compiles
            whole = seconds_of(partial(run, model, f"whole{index}"))
            for _ in range(8 if n_rounds > 1 else 1):
                if run(model, index, rng.uniform(0.1, 0.6) * whole):
                    n_kills += 1
                    n_resumed += Path(f"{folder}/{index}").exists()
                else:  # it finished first, so compare it and start again
                    results.append(_same(f"{folder}/{index}.npz", f"{folder}/whole{index}.npz"))
                    for done in (f"{folder}/{index}.npz", f"{folder}/{index}"):
                        Path(done).unlink()
            run(model, index)
            results.append(_same(f"{folder}/{index}.npz", f"{folder}/whole{index}.npz"))
    header = ["kills", "that left a checkpoint", "finished fits", "differing models"]
    print_table(
        "SIGKILL at random moments",
        header,
        [[n_kills, n_resumed, len(results), results.count(False)]],
    )


def many_blocks(n_rounds):
    import zarr

    import dkcode
    from dkcode import tuning

    tuning.BLOCK_BYTES, table = 1, []  # so that each small chunk is a block
    with tempfile.TemporaryDirectory() as folder, workers(2) as client:
        most = partial(_most_tasks, client.cluster.scheduler)
        for n_blocks in (1000, 1000, 10_000):
            shape, path = (16 * n_blocks, 64), f"{folder}/{n_blocks}"
            rows = zarr.create_array(path, shape=shape, chunks=(16, 64), dtype="f4", overwrite=True)
            rows[0] = 1  # a store with no chunk at all is refused
            start = time.perf_counter()
            peak, n_tasks = peak_memory(partial(most, partial(dkcode.PCA(2).fit, path)))
            each = 1000 * (time.perf_counter() - start) / n_blocks
            table.append([f"{n_blocks:,}", round(peak / 1e6), n_tasks, f"{each:.1f}"])
    header = ["blocks", "client and scheduler, MB", "most tasks held", "ms a block"]
    print_table("A pass over tiny blocks, on two workers", header, table[1:])


def _most_tasks(scheduler, work):
    from concurrent.futures import ThreadPoolExecutor, wait

    with ThreadPoolExecutor(1) as pool:
        future, most = pool.submit(work), 0
        while not wait([future], 0.02).done:
            most = max(most, len(scheduler.tasks))
        future.result()
    return most


def _fit_slowly(model, data, checkpoint):
    """Small blocks, and a write after nearly every step, so that kills also fall within writes."""
    from dkcode import tuning

    tuning.BLOCK_BYTES, tuning.BLOCKS_A_THREAD = 2**18, 2
    tuning.CHECKPOINT_SECONDS, tuning.WORK_PER_CHECKPOINT = 0, 1
    model.fit(data, checkpoint=checkpoint).save(f"{checkpoint}.npz")


def _same(first, second):
    ours, theirs = np.load(first), np.load(second)
    names = [name for name in theirs if "attributes/" in name]
    return all(np.array_equal(ours[name], theirs[name]) for name in names)
