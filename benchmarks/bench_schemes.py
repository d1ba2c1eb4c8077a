"""NMF, sparse encoding and dictionary learning."""

import warnings
from functools import partial
from importlib import import_module

import numpy as np
from dask.system import CPU_COUNT
from scipy.optimize import nnls
from timing import race, report
from workloads import load, rows_for

_ALPHA = 0.15
# For each encoder: dkcode's estimator and settings, then SPAMS's function and settings.
# SPAMS's omp can return no codes at all unless its two other limits are given.
_ENCODERS = {
    "lasso": ("DictionaryLearning", {"alpha": _ALPHA}, "lasso", {"lambda1": _ALPHA, "mode": 2}),
    "l1 ball": ("SparseCoding", {"radius": 1}, "lasso", {"lambda1": 1, "mode": 0}),
    "OMP": (
        "DictionaryLearning",
        {"n_nonzero_coefs": 10},
        "omp",
        {"L": 10, "eps": 0, "lambda1": 0},
    ),
}


def nmf(n_rounds):
    modules = {"dkcode": "dkcode", "scikit-learn": "sklearn.decomposition"}
    systems = {name: partial(_nmf, module) for name, module in modules.items()}
    loss = partial(nmf_loss, load("images"))
    report("Default NMF, images, K = 32", race(systems, n_rounds), loss=loss)


def encode(n_rounds):
    atoms, rows = _learn_with_spams(0, True)(), load("unit_patches")
    for name in _ENCODERS:
        systems = {
            "dkcode": partial(_encode_with_dkcode, name, atoms),
            "SPAMS": partial(_encode_with_spams, name, atoms),
        }
        objective = partial(_objective, _ALPHA * (name == "lasso"), rows, atoms)
        title = f"Encoding unit patches, K = 256: {name}"
        report(title, race(systems, max(2 * n_rounds - 1, 1)), objective=objective)


def dictionary(n_rounds):
    def objective(atoms):
        codes = _encode_with_spams("lasso", atoms, 0, False)()
        return _objective(_ALPHA, load("unit_patches"), atoms, codes)

    runs = race({"dkcode": _learn_with_dkcode, "SPAMS": _learn_with_spams}, n_rounds)
    report("Learning a dictionary of unit patches, K = 256", runs, objective=objective)


def _nmf(module, seed, warm_up):
    warnings.simplefilter("ignore")
    rows, model = rows_for("images", warm_up), import_module(module).NMF(32, random_state=seed)
    return lambda: model.fit(rows).components_


def nmf_loss(rows, atoms):
    """The mean error of each row's best code, by SciPy's solver in the atoms' span."""
    frame, triangle = np.linalg.qr(atoms.T.astype(np.float64))
    inside = rows @ frame
    outside = np.square(rows, dtype=np.float64).sum() - np.square(inside).sum()
    return (outside + sum(nnls(triangle, row)[1] ** 2 for row in inside)) / len(rows)


def _objective(alpha, rows, atoms, codes):
    codes = codes.astype(np.float64)
    squares = np.square(rows - codes @ atoms.astype(np.float64)).sum()
    return (squares / 2 + alpha * np.abs(codes.data).sum()) / len(rows)


def _encode_with_dkcode(name, atoms, seed, warm_up):
    rows, (kind, settings, _, _) = rows_for("unit_patches", warm_up), _ENCODERS[name]
    estimator = getattr(import_module("dkcode"), kind)
    model = estimator(init=atoms, max_iter=0, sparse_output=True, **settings)
    return lambda: model.fit(rows[:1]).transform(rows)


def _encode_with_spams(name, atoms, seed, warm_up):
    rows, (_, _, kind, settings) = rows_for("unit_patches", warm_up), _ENCODERS[name]
    solve, columns = getattr(import_module("spams"), kind), np.asfortranarray(atoms.T)
    return lambda: solve(rows.T, D=columns, numThreads=CPU_COUNT, **settings).T


def _learn_with_dkcode(seed, warm_up):
    rows = rows_for("unit_patches", warm_up)
    model = import_module("dkcode").DictionaryLearning(256, alpha=_ALPHA, random_state=seed)
    return lambda: model.fit(rows).components_


def _learn_with_spams(seed, warm_up):
    rows, train = rows_for("unit_patches", warm_up), import_module("spams").trainDL
    settings = {"K": 256, "lambda1": _ALPHA, "batchsize": 512, "iter": 200 if warm_up else 2000}
    return lambda: train(rows.T, numThreads=CPU_COUNT, verbose=False, **settings).T
