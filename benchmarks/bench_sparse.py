"""Time and memory on a CSR matrix of 1,000,000 × 30,000 with 100 entries a row."""

import warnings
from functools import partial
from importlib import import_module

import numpy as np
from timing import peak_memory, race, report
from workloads import documents

_K = 32
_HOMES = {"KMeans": "cluster", "NMF": "decomposition"}


def sparse(n_rounds):
    n_rows = 1_000_000 if n_rounds > 1 else 100_000
    rows = documents(n_rows)
    for kind, home in _HOMES.items():
        modules = {"dkcode": "dkcode", "scikit-learn": f"sklearn.{home}"}
        systems = {name: partial(_fit, module, kind, n_rows) for name, module in modules.items()}
        scorers = {"loss": lambda fit: sparse_loss(kind, rows, fit[0])}  # noqa: B023
        scorers["MB beyond the data"] = lambda fit: fit[1]
        report(f"Default {kind}, {n_rows:,} sparse rows, K = {_K}", race(systems, 1), **scorers)


def _fit(module, kind, n_rows, seed, warm_up):
    warnings.simplefilter("ignore")
    rows = documents(n_rows)[:2000] if warm_up else documents(n_rows)
    model = getattr(import_module(module), kind)(_K, random_state=seed)
    data_bytes = rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes

    def call():
        peak, _ = peak_memory(lambda: model.fit(rows))
        atoms = model.cluster_centers_ if kind == "KMeans" else model.components_
        return atoms, round((peak - data_bytes) / 1e6)

    return call


def sparse_loss(kind, rows, atoms):
    """The mean error of each row's best code, in float64."""
    atoms = atoms.astype(np.float64)
    products, gram = rows @ atoms.T, atoms @ atoms.T
    energy = np.square(rows.data, dtype=np.float64).sum() / rows.shape[0]
    if kind == "KMeans":
        return energy + (gram.diagonal() - 2 * products).min(axis=1).mean()
    codes = np.zeros((len(atoms), rows.shape[0]))
    for k in list(range(len(atoms))) * 30:
        codes[k] = np.maximum(codes[k] + (products[:, k] - gram[k] @ codes) / gram[k, k], 0)
    return energy + np.sum(codes * (gram @ codes - 2 * products.T)) / rows.shape[0]
