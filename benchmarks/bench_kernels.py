"""Kernel k-means, exact and by Nyström, and the tiles that both are made of."""

import os
import resource
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits
from timing import peak_memory, print_table, race, report
from workloads import CACHE, load

PENDIGITS = Path(__file__).parents[2] / "shared" / "data" / "real" / "pendigits.npz"
_K = 16
_TILE = 1024


def exact(n_rounds):
    systems = {name: partial(_fit_exactly, name) for name in ("dkcode", "tslearn")}
    objective = partial(_objective, _patches(10_000))
    report("Exact kernel k-means, 10,000 patches", race(systems, n_rounds), objective=objective)


def tiles(n_rounds):
    systems = {
        "dkcode": partial(_sweep, _own_tiler, True, 40_000),
        "NumPy, threaded BLAS": partial(_sweep, _numpy_tiler, False, 40_000),
        "NumPy, a tile a thread": partial(_sweep, _numpy_tiler, True, 40_000),
    }
    runs = race(systems, max(2 * n_rounds - 1, 1))
    report("RBF tiles, d = 64, 1.6e9 entries", runs, **{"mean entry": float})


def exact_on_workers(n_rounds):
    from distributed import Client

    import dkcode

    n_rows, loopback = 200_000 if n_rounds > 1 else 50_000, "127.0.0.1:0"
    _sweep(_own_tiler, True, n_rows, 0, True)()
    sweep = _timed(_sweep(_own_tiler, True, n_rows, 0, False))
    path = CACHE / "kernel-patches.zarr"
    places = {"dashboard_address": loopback, "worker_dashboard_address": loopback}
    rows = dkcode.write_zarr(_patches(n_rows), path, overwrite=True)
    with Client(n_workers=2, threads_per_worker=1, memory_limit="1GB", **places) as client:
        model = dkcode.KernelKMeans(_K, solver="exact", random_state=0)
        model.fit(rows[:5000])
        seconds = _timed(lambda: model.fit(path))
        peak = max(client.run(_own_peak).values())
    header = ["one sweep, s", "fit, s", "ratio", "iterations", "converged", "MB a worker"]
    facts = [f"{value:.2f}" for value in (sweep, seconds, seconds / sweep)]
    facts += [model.n_iter_, model.converged_, round(peak / 1e6)]
    print_table(f"Exact kernel k-means, {n_rows:,} patches, two workers", header, [facts])


def nystroem(n_rounds):
    n_rows = 2_000_000 if n_rounds > 1 else 200_000
    systems = {name: partial(_fit_nystroem, name, n_rows) for name in ("dkcode", "scikit-learn")}
    scorers = {"loss": partial(_loss, _patches(n_rows)), "MB beyond the data": lambda fit: fit[2]}
    report(f"Nyström, {n_rows:,} patches, 1,000 landmarks", race(systems, 1), **scorers)


def pendigits(n_rounds):
    from sklearn.metrics import normalized_mutual_info_score

    import dkcode

    path = Path(os.environ.get("PENDIGITS", PENDIGITS))
    if not path.exists():
        print(f"\nSkipped PenDigits: there is no {path}. Set PENDIGITS to the file.")
        return
    rows, digits = (np.load(path)[name][:7494] for name in "Xy")
    table = []
    for solver in ("exact", "nystroem"):
        settings = {"gamma": 0.25 / rows.var(axis=0).sum(), "n_landmarks": 90, "solver": solver}
        fits = [dkcode.KernelKMeans(10, random_state=s, **settings) for s in range(3 * n_rounds)]
        scores = [normalized_mutual_info_score(digits, fit.fit_predict(rows)) for fit in fits]
        table.append([solver, *(f"{value:.3f}" for value in np.quantile(scores, [0.5, 0, 1]))])
    print_table("PenDigits, K = 10: NMI", ["solver", "median", "lowest", "highest"], table)


def _patches(n_rows):
    return load("patches")[:n_rows].copy()


def _gamma(rows):
    """dkcode's default, given to every system."""
    return float(1 / rows[:10_000].var(axis=0, dtype=np.float64).sum())


def _timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _own_peak():
    """Of this process alone: on Linux, getrusage's figure starts at the parent's size."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _gram(left, right, gamma):
    tile = left @ (2 * gamma * right.T)
    tile -= gamma * np.einsum("ij,ij->i", left, left)[:, None]
    tile -= gamma * np.einsum("ij,ij->i", right, right)
    return np.exp(tile, out=tile)


def _numpy_tiler(points, gamma):
    return partial(_gram, right=points, gamma=gamma)


def _own_tiler(points, gamma):
    kind = import_module("dkcode.maths.kernels.functions").Gaussian
    return kind(gamma, np.zeros(1, np.float32)).against(points)


def _sweep(tiler_of, on_threads, n_rows, seed, warm_up):
    """Compute every tile of the Gram matrix, and do nothing with it but sample an entry."""
    rows = _patches(n_rows)
    rows, gamma = rows[: 4096 if warm_up else None], _gamma(rows)

    def column(first):
        tiler, size = tiler_of(rows[first : first + _TILE], gamma), _TILE // 2
        return np.mean([tiler(rows[row : row + size])[0, 0] for row in range(0, len(rows), size)])

    def call():
        n_threads = CPU_COUNT if on_threads else 1
        with ThreadPoolExecutor(n_threads) as pool, threadpool_limits(1 if on_threads else None):
            return np.mean(list(pool.map(column, range(0, len(rows), _TILE))))

    return call


def _fit_exactly(name, seed, warm_up):
    warnings.simplefilter("ignore")
    rows = _patches(10_000)
    rows, gamma = rows[: 2500 if warm_up else None], _gamma(rows)
    if name == "dkcode":
        model = import_module(name).KernelKMeans(_K, gamma=gamma, solver="exact")
    else:
        kind = import_module("tslearn.clustering").KernelKMeans
        model = kind(_K, kernel="rbf", kernel_params={"gamma": gamma})
    return lambda: model.set_params(random_state=seed).fit(rows).labels_


def _objective(rows, labels):
    groups = (rows[labels == label].astype(np.float64) for label in np.unique(labels))
    return 1 - sum(_gram(x, x, _gamma(rows)).sum() / len(x) for x in groups) / len(rows)


def _fit_nystroem(name, n_rows, seed, warm_up):
    """Give the landmarks, each centre as a sum of them, and the memory taken."""
    rows = _patches(20_000 if warm_up else n_rows)
    settings = {"gamma": _gamma(rows), "random_state": seed}

    def ours():
        kind = import_module("dkcode").KernelKMeans
        model = kind(_K, solver="nystroem", n_landmarks=1000, **settings).fit(rows)
        return model.landmarks_, model.components_

    def theirs():
        features = import_module("sklearn.kernel_approximation").Nystroem
        features = features(n_components=1000, **settings)
        # Without the copy, two 8 GB arrays fit in memory where three would not.
        model = import_module("sklearn.cluster").KMeans(_K, random_state=seed, copy_x=False)
        model.fit(features.fit_transform(rows))
        return features.components_, model.cluster_centers_.astype(float) @ features.normalization_

    def call():
        peak, fit = peak_memory(ours if name == "dkcode" else theirs)
        return *fit, round((peak - rows.nbytes) / 1e6)

    return call


def _loss(rows, fit):
    """The mean squared distance to the nearest centre, in the whole Hilbert space."""
    landmarks, centres, gamma = fit[0].astype(np.float64), fit[1], _gamma(rows)
    norms, total = np.diag(centres @ _gram(landmarks, landmarks, gamma) @ centres.T), 0.0
    for start in range(0, len(rows), 2048):
        tile = _gram(rows[start : start + 2048].astype(np.float64), landmarks, gamma)
        total += (norms - 2 * tile @ centres.T).min(axis=1).sum()
    return 1 + total / len(rows)
