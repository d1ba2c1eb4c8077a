"""Calls on few rows: `partial_fit`, `predict` and `transform`."""

import timeit
import warnings
from functools import partial
from importlib import import_module
from statistics import median

import numpy as np
from bench_schemes import nmf_loss
from timing import print_table, race, report
from workloads import load, mean_loss

_HELD_OUT = 20_000
# K, then scikit-learn's module, and its estimator for batches.
_PEERS = {
    "KMeans": (64, "sklearn.cluster", "MiniBatchKMeans"),
    "PCA": (16, "sklearn.decomposition", None),
    "NMF": (16, "sklearn.decomposition", "MiniBatchNMF"),
}


def batches(n_rounds):
    others = np.array(load("patches", "r")[-_HELD_OUT:])
    for kind, loss in (("KMeans", mean_loss), ("NMF", nmf_loss)):
        k, module, peer = _PEERS[kind]
        for sizes in ((200, 1000), (99, 20_000), (10, 20_000)):
            systems = {
                "dkcode": partial(_stream, "dkcode", kind, k, *sizes),
                "scikit-learn": partial(_stream, module, peer, k, *sizes),
            }
            title = f"`partial_fit` of {kind}, K = {k}: {sizes[0]} batches of {sizes[1]:,} patches"
            report(title, race(systems, 2 * n_rounds - 1), loss=partial(loss, others))


def calls(n_rounds):
    table = []
    for data in ("patches", "images"):
        for dtype in ("float32", "float64"):
            homes = {"dkcode": True, "scikit-learn": False}
            systems = {name: partial(_calls, own, data, dtype) for name, own in homes.items()}
            ours, theirs = (runs.results for runs in race(systems, 3 * n_rounds).values())
            for case in ours[0]:
                ratio = median(b[case] / a[case] for a, b in zip(ours, theirs, strict=True))
                seconds = median(own[case] for own in ours)
                table.append([data, dtype, *case, f"{1e6 * seconds:.0f}", f"{ratio:.2f}×"])
    header = ["data", "type", "estimator", "method", "rows", "dkcode, µs", "scikit-learn"]
    print_table("Calls on a fitted model", header, table)


def _stream(module, kind, k, n_batches, size, seed, warm_up):
    rows, model = load("patches"), getattr(import_module(module), kind)(k, random_state=seed)

    def learn():
        for start in range(0, n_batches * size, size):
            model.partial_fit(rows[start : start + size])
        return model.cluster_centers_ if kind.endswith("KMeans") else model.components_

    return learn


def _calls(is_ours, data, dtype, seed, warm_up):
    warnings.simplefilter("ignore")
    rows, cases = np.array(load(data, "r")[:1000], dtype), {}
    for kind, (k, module, _) in _PEERS.items():
        model = getattr(import_module("dkcode" if is_ours else module), kind)(k, random_state=0)
        model.fit(rows[:300])
        for method in ("predict", "transform")[kind != "KMeans" :]:
            for n_rows in (1, 1000):
                cases[kind, method, n_rows] = partial(getattr(model, method), rows[:n_rows])
    return lambda: {case: _least_seconds(call) for case, call in cases.items()}


def _least_seconds(call):
    call()
    number = max(int(0.01 / timeit.timeit(call, number=1)), 1)
    return min(timeit.repeat(call, number=number, repeat=5)) / number
