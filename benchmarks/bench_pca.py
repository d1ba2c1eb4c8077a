"""PCA of the images."""

from functools import partial
from importlib import import_module

import numpy as np
from timing import race, report
from workloads import as_dask, load, rows_for

_K = 50


def pca(n_rounds):
    exact = np.linalg.eigvalsh(np.cov(load("images"), rowvar=False))[: -_K - 1 : -1]
    systems = {
        "dkcode": partial(_fit, "dkcode", {}),
        "dask-ml, `full`": partial(_fit, "dask_ml.decomposition", {"svd_solver": "full"}),
        "scikit-learn": partial(_fit, "sklearn.decomposition", {}),
    }
    scorers = {"worst eigenvalue error": lambda values: np.abs(values / exact - 1).max()}
    report(f"PCA, images, K = {_K}", race(systems, n_rounds), **scorers)


def _fit(module, settings, seed, warm_up):
    rows = rows_for("images", warm_up)
    model = import_module(module).PCA(_K, random_state=seed, **settings)
    given = as_dask(rows) if module.startswith("dask") else rows
    return lambda: model.fit(given).explained_variance_
