"""k-means: Lloyd's algorithm from one start, whole default fits, and the published test sets."""

import os
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from timing import print_table, race, report
from workloads import as_dask, load, mean_loss, rows_for

SIPU = Path(os.environ.get("SIPU", Path(__file__).parents[2] / "shared" / "data" / "sipu"))
#: It has no wheels for this Python, so the extra `benchmark` leaves it out.
HAS_SUPERKMEANS = find_spec("superkmeans") is not None
_MODULES = {"dkcode": "dkcode", "scikit-learn": "sklearn.cluster", "dask-ml": "dask_ml.cluster"}


def lloyd(n_rounds):
    for data, k, n_iterations in (("images", 256, 10), ("patches", 256, 5), ("patches", 16, 10)):
        rows, work = load(data), (data, k, n_iterations)
        systems = {name: partial(_lloyd, name, *work) for name in _MODULES}
        systems["faiss"] = partial(lloyd_by_faiss, *work)
        if HAS_SUPERKMEANS:
            systems["SuperKMeans"] = partial(lloyd_by_superkmeans, *work)
        title = f"Lloyd, {data}, K = {k}, {n_iterations} iterations"
        products = rows.size * k * (n_iterations + 1)
        report(title, race(systems, n_rounds), products, loss=partial(mean_loss, rows))


def default(n_rounds):
    works = ("images", 256), ("patches", 256), ("embeddings", 256), ("patches", 4096)
    for data, k in works if n_rounds > 1 else works[:-1]:
        systems = {
            "dkcode": partial(_default, "dkcode", data, k),
            "e-means": partial(e_means, data, k, 5),
        }
        # The close races need more rounds to rise above the noise.
        runs = race(systems, n_rounds if data == "patches" else n_rounds**2)
        report(f"Default KMeans, {data}, K = {k}", runs, loss=partial(mean_loss, load(data)))


def default_beside_scikit_learn(n_rounds):
    for data in ("images", "patches"):
        systems = {name: partial(_default, name, data, 256) for name in ("dkcode", "scikit-learn")}
        title = f"Default KMeans, {data}, K = 256"
        report(title, race(systems, n_rounds), loss=partial(mean_loss, load(data)))


def sipu(n_rounds):
    if not SIPU.exists():
        print(f"\nSkipped the clustering sets: there is no {SIPU}. Set SIPU to their folder.")
        return
    sets = {path.stem: np.load(path) for path in sorted(SIPU.glob("*.npz"))}
    n_seeds, rows = 20 if n_rounds > 1 else 2, []
    for name in ("dkcode", "scikit-learn"):
        found = [
            sum(_finds_every_cluster(name, data["X"], data["centers"], s) for s in range(n_seeds))
            for data in sets.values()
        ]
        rows.append([name, *found, f"{sum(found)} of {n_seeds * len(sets)}"])
    print_table(f"Fits with centroid index 0, of {n_seeds} seeds", ["system", *sets, "all"], rows)


def _estimator(name, k, **settings):
    return import_module(_MODULES[name]).KMeans(k, **settings)


def _start(rows, k, seed):
    return rows[np.random.default_rng(seed).choice(len(rows), k, replace=False)]


def _lloyd(name, data, k, n_iterations, seed, warm_up):
    rows = rows_for(data, warm_up)
    solver = {"solver": "full"} if name == "dkcode" else {}
    model = _estimator(name, k, init=_start(rows, k, seed), max_iter=n_iterations, tol=0, **solver)
    given = as_dask(rows) if name == "dask-ml" else rows
    return lambda: model.fit(given).cluster_centers_


def lloyd_by_faiss(data, k, n_iterations, seed, warm_up):
    rows = rows_for(data, warm_up)
    every_row = {"min_points_per_centroid": 1, "max_points_per_centroid": len(rows)}
    model = import_module("faiss").Kmeans(rows.shape[1], k, niter=n_iterations, **every_row)
    start = _start(rows, k, seed)

    def fit():
        model.train(rows, init_centroids=start)
        return model.centroids

    return fit


def lloyd_by_superkmeans(data, k, n_iterations, seed, warm_up):
    """It takes no start, and draws rows of its own."""
    rows = rows_for(data, warm_up)
    plain = {"hierarchical": False, "early_termination": False, "iters": n_iterations}
    every_row = {"sampling_fraction": 1.0, "max_points_per_cluster": len(rows)}
    kind = import_module("superkmeans").SuperKMeans
    return partial(kind(k, rows.shape[1], seed=seed, **plain, **every_row).train, rows)


def _default(name, data, k, seed, warm_up):
    rows, model = rows_for(data, warm_up), _estimator(name, k, random_state=seed)
    return lambda: model.fit(rows).cluster_centers_


def e_means(data, k, n_epochs, seed, warm_up):
    rows, kind = rows_for(data, warm_up), import_module("faiss.contrib.e_means").NumpyEmeans
    model = kind(rows.shape[1], k, nepochs=n_epochs, seed=seed)

    def fit():
        centres, _ = model.train(rows)
        model.assign(rows)
        return centres

    return fit


def _finds_every_cluster(name, rows, truth, seed):
    found = _estimator(name, len(truth), random_state=seed).fit(rows).cluster_centers_
    distances = np.linalg.norm(found[:, None] - truth, axis=2)
    return all(len(set(distances.argmin(axis))) == len(truth) for axis in (0, 1))
