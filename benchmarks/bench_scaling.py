"""More threads and more workers."""

import time
from functools import partial
from itertools import pairwise
from statistics import median
from unittest import mock

import dask
import numpy as np
import psutil
from bench_cluster import workers
from dask.system import CPU_COUNT
from timing import print_table, seconds_of
from workloads import CACHE, documents, load, patch_store, stored


def threads(n_rounds):
    counts, table = sorted({1, 2, CPU_COUNT}), []
    for name, model, rows in default_fits():
        fit = partial(model.fit, rows())
        fit()
        times = _in_turns(fit, [{"num_workers": count} for count in counts], 2 * n_rounds + 1)
        gains = (f"{_ratio(*pair):.2f}×" for pair in pairwise(times))
        table.append([name, *(f"{median(own):.3f}" for own in times), *gains])
    gains = (f"{more} over {fewer}" for fewer, more in pairwise(counts))
    print_table("Seconds, by the number of threads", ["fit", *counts, *gains], table)


def on_workers(n_rounds):
    path, table = patch_store(4 if n_rounds > 1 else 1), []
    with workers(CPU_COUNT, memory=psutil.virtual_memory().total * 4 // 5 // CPU_COUNT) as client:
        for name, model, data in solvers(path):
            model.fit(data)  # compiles
            found = set()

            def fit(model=model, data=data, found=found):
                found.add(model.fit(data).loss_)

            times = _in_turns(fit, [{"scheduler": client}, {"scheduler": "threads"}], n_rounds)
            seconds = (f"{median(own):.2f}" for own in times)
            table.append([name, *seconds, f"{_ratio(*times):.2f}", len(found) == 1])
    header = ["fit", "workers, s", "threads, s", "ratio", "same loss to the bit"]
    print_table(f"{CPU_COUNT} workers of one thread, on {path.name}", header, table)


def busy(n_rounds):
    import dask.array as da
    import zarr

    import dkcode
    from dkcode import tuning
    from dkcode.estimators.inputs import open_array
    from dkcode.runtime import Blocks, Demand, Run

    n_blocks, nap, table = 30_000, 0.12, []
    rows = np.random.default_rng(0).random((16, 64), np.float32)
    data = da.map_blocks(partial(_slowly, nap, rows), chunks=((16,) * n_blocks, (64,)), meta=rows)

    tiny = zarr.create_array(
        CACHE / "tiny.zarr", shape=(n_blocks, 1), chunks=(1, 1), dtype="f4", overwrite=True
    )
    tiny[0] = 1  # a store with no chunk at all is refused

    def one_pass():
        with Run("sleep") as run:
            blocks = Blocks.planned(open_array(tiny), None, Demand(1), run)
            assert blocks.reduce(partial(_slowly, nap, 1), run) == n_blocks

    works = {
        "A pass over a store": one_pass,
        "PCA.fit of a dask array": partial(dkcode.PCA(2).fit, data),
    }
    # Each small chunk is a block. Reading ahead would let a thread sleep twice at once.
    plain = mock.patch.multiple(tuning, BLOCK_BYTES=1, BLOCKS_TO_READ_AHEAD=n_blocks)
    with plain, workers(4, threads=64) as client:
        dkcode.PCA(2).fit(data[: 16 * 512])
        for name, work in works.items():
            scheduler = client.cluster.scheduler
            n_tasks, cpu = scheduler.n_tasks, time.process_time()
            seconds = median(seconds_of(work) for _ in range(n_rounds))
            cpu, n_tasks = time.process_time() - cpu, scheduler.n_tasks - n_tasks
            costs = n_tasks // n_rounds, f"{cpu / n_rounds:.1f}"
            table.append([name, f"{seconds:.1f}", f"{n_blocks * nap / 256 / seconds:.0%}", *costs])
    header = ["work", "seconds", "busy", "tasks", "CPU seconds of client and scheduler"]
    print_table(f"256 worker threads on {n_blocks:,} blocks that sleep {nap} s", header, table)


def _slowly(seconds, result, *_):
    time.sleep(seconds)
    return result


def _in_turns(work, settings, n_rounds):
    times = [[] for _ in settings]
    for _ in range(n_rounds):
        for own, setting in zip(times, settings, strict=True):
            with dask.config.set(setting):
                own.append(seconds_of(work))
    return times


def _ratio(times, others):
    return median(np.divide(times, others))


def default_fits():
    """The first does little but products, and so shows what the cores can give."""
    import dkcode

    def wide(n_rows, width):
        rng = np.random.default_rng(0)
        parts = rng.random((n_rows, 40), np.float32) ** 8 @ rng.random((40, width), np.float32)
        return parts + rng.random((n_rows, width), np.float32)

    images, patches, seeded = partial(load, "images"), partial(load, "patches"), {"random_state": 0}
    lloyd = dkcode.KMeans(1024, solver="full", init=patches()[:1024], max_iter=1)
    yield "Control: Lloyd, patches, K = 1,024", lloyd, patches
    for data in ("patches", "images", "embeddings"):
        yield f"k-means, {data}", dkcode.KMeans(256, **seeded), partial(load, data)
    yield "PCA, images", dkcode.PCA(50), images
    yield "NMF, images", dkcode.NMF(32, **seeded), images
    dictionary = dkcode.DictionaryLearning(256, alpha=0.15, **seeded)
    yield "Dictionary, unit patches", dictionary, partial(load, "unit_patches")
    exact = dkcode.KernelKMeans(16, solver="exact", **seeded)
    yield "Exact kernel k-means, 40,000 patches", exact, lambda: patches()[:40_000].copy()
    nystroem = dkcode.KernelKMeans(16, **seeded)
    yield "Nyström, 200,000 patches", nystroem, lambda: patches()[:200_000].copy()
    rows = partial(wide, 20_000, 4000)
    yield "k-means, 20,000 × 4,000, K = 100", dkcode.KMeans(100, **seeded), rows
    yield "PCA, the same, K = 50", dkcode.PCA(50, **seeded), rows
    yield "NMF, the same, K = 32", dkcode.NMF(32, **seeded), rows
    rows = partial(documents, 100_000)
    yield "k-means, 100,000 documents, K = 32", dkcode.KMeans(32, **seeded), rows
    yield "NMF, the same", dkcode.NMF(32, **seeded), rows


def solvers(path):
    import dkcode

    seeded, first = {"random_state": 0}, load("patches", "r")[:256].copy()
    yield "Lloyd, 5 iterations", dkcode.KMeans(256, solver="full", init=first, max_iter=5), path
    yield "Default k-means", dkcode.KMeans(256, **seeded), path
    minibatch = {"solver": "minibatch", "max_iter": 2, **seeded}
    yield "Minibatch k-means, two passes", dkcode.KMeans(256, **minibatch), path
    yield "PCA", dkcode.PCA(16), path
    path, many = stored("patches"), load("patches", "r")[:4096].copy()
    yield "One pass at K = 4,096, 0.5 GB", dkcode.KMeans(4096, init=many, max_iter=0), path
    yield "PCA by Krylov, 0.5 GB", dkcode.PCA(4, solver="krylov", **seeded), path
    yield "Default k-means, 0.5 GB", dkcode.KMeans(256, **seeded), path
    yield "Default NMF, 0.5 GB", dkcode.NMF(16, **seeded), path
    dictionary = dkcode.DictionaryLearning(128, alpha=0.15, **minibatch | {"max_iter": 0.25})
    yield "Minibatch dictionary, a quarter of 0.5 GB", dictionary, path
    path = stored("unit_patches", 2**22)
    yield "Default dictionary, 50 MB", dkcode.DictionaryLearning(256, alpha=0.15, **seeded), path
    yield "Nyström, 50 MB", dkcode.KernelKMeans(16, **seeded), path
    with dask.config.set(scheduler="threads"):
        rows = dkcode.write_zarr(load("patches")[:40_000], CACHE / "exact.zarr", overwrite=True)
    yield "Exact kernel k-means, 10 MB", dkcode.KernelKMeans(16, solver="exact", **seeded), rows
