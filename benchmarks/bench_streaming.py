"""Minibatch fits, partial_fit and iterators."""

import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module

import numpy as np
from bench_kmeans import SIPU
from bench_schemes import nmf_loss
from timing import print_table, race, report
from workloads import cut_patches, load, mean_loss, rows_for, stored

_ORDER_SETTINGS = {"solver": "minibatch", "random_state": 0, "tol": 1e-3}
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
    loss = partial(nmf_loss, load("images"))
    report("Minibatch NMF, images, K = 32", race(systems, n_rounds), loss=loss)


def order(n_rounds):
    """The same patches, shuffled and sorted by cluster, under a tenth of their size in memory."""
    import dkcode

    models = {
        "k-means, K = 64": dkcode.KMeans(64, **_ORDER_SETTINGS),
        "PCA, K = 16": dkcode.PCA(16, solver="minibatch"),
        "NMF, K = 8": dkcode.NMF(8, **_ORDER_SETTINGS),
        "ℓ1 coding, K = 8": dkcode.SparseCoding(8, **_ORDER_SETTINGS),
        "lasso dictionary, K = 8": dkcode.DictionaryLearning(8, alpha=0.15, **_ORDER_SETTINGS),
    }
    _compare_orders(models, 3_000_000)
    kernel_order(n_rounds)


def kernel_order(n_rounds):
    """A kernel needs a higher limit. Its width is given, so that both losses are in one space."""
    gamma = 1 / float(load("patches")[:100_000].var(axis=0).sum()) / 2
    model = import_module("dkcode").KernelKMeans(16, gamma=gamma, **_ORDER_SETTINGS)
    _compare_orders({"kernel k-means, K = 16": model}, 8_000_000)


def _compare_orders(models, n_rows):
    import dask
    import zarr

    from dkcode.runtime.budget import limit_for

    rows, table = cut_patches(load("images"), n_rows, 0), [[name] for name in models]
    labels = import_module("dkcode").KMeans(16, random_state=0).fit_predict(rows)
    limit = dask.config.set({"dkcode.memory-limit": limit_for(rows.nbytes // 20)})
    with limit, tempfile.TemporaryDirectory() as folder:
        for name, version in (("shuffled", rows), ("sorted", rows[np.argsort(labels)])):
            store = zarr.create_array(f"{folder}/{name}", data=version, chunks=(4096, 64))
            for line, model in zip(table, models.values(), strict=True):
                line.append(getattr(model.fit(store), "objective_", model.loss_))
    table = [[name, f"{a:.6g}", f"{b:.6g}", f"{b / a - 1:+.2%}"] for name, a, b in table]
    print_table(
        "A store twenty times the room for arrays",
        ["scheme", "shuffled", "sorted", "change"],
        table,
    )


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
