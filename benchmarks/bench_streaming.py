"""Minibatch fits, partial_fit and iterators."""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from importlib import import_module

import numpy as np
from bench_kmeans import SIPU
from bench_schemes import nmf_loss
from timing import print_table, race, report
from workloads import cut_patches, load, mean_loss, rows_for, stored

_STREAM = """
import resource, sys, time
import dkcode, numpy as np
rows = np.load(sys.argv[1])
def stream(n_rows):
    starts = np.random.default_rng(0).integers(len(rows) - 1000, size=n_rows // 1000)
    return (rows[start : start + 1000] for start in starts)
dkcode.KMeans(256).fit(stream(5000))
start = time.perf_counter()
dkcode.KMeans(256, random_state=0).fit(stream(int(sys.argv[2])))
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def minibatch(n_rounds):
    systems = {
        "dkcode, one epoch, from zarr": partial(_epochs, "KMeans", 256, "patches", 1),
        "scikit-learn `MiniBatchKMeans`, in memory": _their_minibatch,
    }
    loss = partial(mean_loss, load("patches"))
    report("Minibatch k-means, patches, K = 256", race(systems, n_rounds), loss=loss)
    systems = {"dkcode, two epochs, from zarr": partial(_epochs, "NMF", 32, "images", 2)}
    report("Minibatch NMF, images, K = 32", race(systems, n_rounds), loss=nmf_loss)


def order(n_rounds):
    """The same patches, shuffled and sorted by cluster, under a tenth of their size in memory."""
    import dask
    import zarr

    import dkcode

    rows = cut_patches(load("images"), 3_000_000, 0)
    labels = dkcode.KMeans(16, random_state=0).fit_predict(rows)
    settings = {"solver": "minibatch", "random_state": 0, "tol": 1e-3}
    models = {
        "k-means, K = 64": dkcode.KMeans(64, **settings),
        "PCA, K = 16": dkcode.PCA(16, solver="minibatch"),
        "NMF, K = 8": dkcode.NMF(8, **settings),
        "ℓ1 coding, K = 8": dkcode.SparseCoding(8, **settings),
        "lasso dictionary, K = 8": dkcode.DictionaryLearning(8, alpha=0.15, **settings),
        "kernel k-means, K = 16": dkcode.KernelKMeans(16, n_landmarks=64, **settings),
    }
    table = [[name] for name in models]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name, version in (("shuffled", rows), ("sorted", rows[np.argsort(labels)])):
            store = zarr.create_array(f"{folder}/{name}", data=version, chunks=(4096, 64))
            for line, model in zip(table, models.values(), strict=True):
                # A task's scratch for a kernel alone is larger than a tenth of these rows.
                limit = rows.nbytes // (4 if hasattr(model, "kernel") else 10)
                with dask.config.set({"dkcode.memory-limit": limit}):
                    line.append(getattr(model.fit(store), "objective_", model.loss_))
    table = [[name, f"{a:.6g}", f"{b:.6g}", f"{b / a - 1:+.2%}"] for name, a, b in table]
    print_table("A store ten times the limit", ["scheme", "shuffled", "sorted", "change"], table)


def partial_fit(n_rounds):
    sets = {path.stem: np.load(path) for path in sorted(SIPU.glob("*.npz"))}
    table = [["dkcode"], ["scikit-learn"]]
    kinds = import_module("dkcode").KMeans, import_module("sklearn.cluster").MiniBatchKMeans
    for data in sets.values():
        rows, k = (
            data["X"][np.argsort(data["y"], kind="stable")].astype(float),
            len(data["centers"]),
        )
        best = kinds[0](k, random_state=0).fit(rows).loss_
        for line, kind in zip(table, kinds, strict=True):
            model = kind(k, random_state=0)
            for start in range(0, len(rows), 250):
                model.partial_fit(rows[start : start + 250])
            line.append(f"{mean_loss(rows, model.cluster_centers_) / best:.3f}")
    title = "`partial_fit` on sorted rows, 250 at a time: loss over a whole fit's"
    print_table(title, ["system", *sets], table)


def long_stream(n_rounds):
    table = []
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, load("patches")[:200_000])
        for n_rows in (2_000_000, 20_000_000):
            command = [sys.executable, "-c", _STREAM, file.name, str(n_rows)]
            seconds, kilobytes = map(float, subprocess.check_output(command).split())
            table.append([f"{n_rows:,}", f"{seconds:.2f}", round(kilobytes * 1024 / 1e6)])
    print_table("k-means on an iterator of patches, K = 256", ["rows", "seconds", "MB"], table)


def _epochs(kind, k, data, n_epochs, seed, warm_up):
    source = rows_for(data, True) if warm_up else stored(data)
    estimator = getattr(import_module("dkcode"), kind)
    model = estimator(k, solver="minibatch", max_iter=n_epochs, random_state=seed)
    return lambda: model.fit(source).components_


def _their_minibatch(seed, warm_up):
    rows = rows_for("patches", warm_up)
    model = import_module("sklearn.cluster").MiniBatchKMeans(256, random_state=seed)
    return lambda: model.fit(rows).cluster_centers_
