"""k-means: Lloyd's algorithm from one start, whole default fits, and the published test sets."""

import os
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from timing import print_table, race, report
from workloads import as_dask, load, mean_loss, rows_for

SIPU = Path(os.environ.get("SIPU", Path(__file__).parents[2] / "shared" / "data" / "sipu"))
_MODULES = {"dkcode": "dkcode", "scikit-learn": "sklearn.cluster", "dask-ml": "dask_ml.cluster"}


def lloyd(n_rounds):
    for data, k, n_iterations in (("images", 256, 10), ("patches", 256, 5), ("patches", 16, 10)):
        systems = {name: partial(_lloyd, name, data, k, n_iterations) for name in _MODULES}
        title = f"Lloyd, {data}, K = {k}, {n_iterations} iterations"
        report(title, race(systems, n_rounds), loss=partial(mean_loss, load(data)))


def default(n_rounds):
    for data in ("images", "patches"):
        systems = {name: partial(_default, name, data) for name in ("dkcode", "scikit-learn")}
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


def _lloyd(name, data, k, n_iterations, seed, warm_up):
    rows = rows_for(data, warm_up)
    start = rows[np.random.default_rng(seed).choice(len(rows), k, replace=False)]
    solver = {"solver": "full"} if name == "dkcode" else {}
    model = _estimator(name, k, init=start, max_iter=n_iterations, tol=0, **solver)
    given = as_dask(rows) if name == "dask-ml" else rows
    return lambda: model.fit(given).cluster_centers_


def _default(name, data, seed, warm_up):
    rows, model = rows_for(data, warm_up), _estimator(name, 256, random_state=seed)
    return lambda: model.fit(rows).cluster_centers_


def _finds_every_cluster(name, rows, truth, seed):
    found = _estimator(name, len(truth), random_state=seed).fit(rows).cluster_centers_
    distances = np.linalg.norm(found[:, None] - truth, axis=2)
    return all(len(set(distances.argmin(axis))) == len(truth) for axis in (0, 1))
