"""How good a default fit is on small data, and how soon it is as good as scikit-learn's."""

import time
import warnings
from functools import partial
from importlib import import_module

import numpy as np
from bench_kmeans import SIPU
from bench_schemes import nmf_loss
from bench_sparse import sparse_loss
from sklearn import datasets
from timing import print_table, race, report
from workloads import documents, load, mean_loss

_KS = 2, 3, 5, 8, 10, 20
_PROVEN_ROWS = 20


def small_kmeans(n_rounds):
    kinds = (
        import_module("dkcode").KMeans,
        partial(import_module("sklearn.cluster").KMeans, n_init=10),
    )
    table, seeds = [], range(5 if n_rounds > 1 else 1)
    for name, rows in _public_sets().items():
        found = np.array([[_mean_fit(kind, k, rows, seeds) for kind in kinds] for k in _KS])
        gaps, seconds = found[:, 0, 0] / found[:, 1, 0] - 1, found[:, :, 1].mean(axis=0)
        table.append([name, *(f"{gap:+.3%}" for gap in gaps), *(f"{1e3 * s:.0f}" for s in seconds)])
    header = ["set", *(f"K = {k}" for k in _KS), "dkcode, ms", "scikit-learn, ms"]
    print_table("k-means' mean loss over that of scikit-learn's `n_init=10`", header, table)

    prove, gaps = import_module("faiss.contrib.optimal_kmeans").optimal_kmeans, []
    for rows in map(partial(np.unique, axis=0), _public_sets().values()):
        for seed in seeds:
            few = np.random.default_rng(seed).permutation(rows)[:_PROVEN_ROWS]
            few -= few.mean(axis=0)  # as the proof is in float32
            for k in (3, 5, 8):
                _, labels = prove(few.astype(np.float32), k, version="C,pruned")
                least = mean_loss(few, [few[labels == i].mean(axis=0) for i in range(k)])
                gaps.append([_mean_fit(kind, k, few, [seed])[0] / least - 1 for kind in kinds])
    names, gaps = ("dkcode", "scikit-learn"), np.transpose(gaps)
    table = [[n, f"{g.mean():.4%}", f"{g.max():.4%}"] for n, g in zip(names, gaps, strict=True)]
    title = f"Loss over the proven optimum, in {gaps.shape[1]} draws of {_PROVEN_ROWS} rows"
    print_table(title, ["system", "mean", "largest"], table)


def wide_kmeans(n_rounds):
    for name in ("blobs", "low rank", "noise"):
        make = partial(_wide_rows, name)
        runs = race(_systems("KMeans", "cluster", 10, make), 3 * n_rounds)
        report(f"k-means, 5,000 × 5,000, {name}, K = 10", runs, loss=partial(mean_loss, make()))


def nmf_shapes(n_rounds):
    runs = race(_systems("NMF", "decomposition", 100, _few_images), n_rounds)
    report("NMF, 3,000 images, K = 100", runs, loss=partial(nmf_loss, _few_images()))
    for sizes, k in (
        ((5000, 2000, 20, 10), 10),
        ((5000, 2000, 100, 50), 20),
        ((40_000, 5000, 100, 50), 20),
        ((200_000, 10_000, 50, 30), 16),
    ):
        runs = race(_systems("NMF", "decomposition", k, partial(documents, *sizes)), n_rounds)
        title = "NMF, {:,} × {:,} documents, {} entries a row, {} topics".format(*sizes)
        report(f"{title}, K = {k}", runs, loss=partial(sparse_loss, "NMF", documents(*sizes)))


def nmf_convergence(n_rounds):
    """scikit-learn's solver goes on from each fit too, as an independent check."""
    nmf, peer = import_module("dkcode").NMF, import_module("sklearn.decomposition").NMF
    rows, table = import_module("dkcode.cli.demo").photograph_patches(), []
    warnings.simplefilter("ignore")
    nmf(16).fit(rows)
    for seed in range(2 * n_rounds):
        start, model = time.perf_counter(), nmf(16, random_state=seed).fit(rows)
        seconds, atoms, codes = (
            time.perf_counter() - start,
            model.components_,
            model.transform(rows),
        )
        ours = nmf(init=atoms, solver="full", max_iter=500, tol=0).fit(rows).components_
        theirs = peer(16, init="custom", max_iter=300, tol=0).fit(rows, W=codes, H=atoms.copy())
        first, *later = (nmf_loss(rows, own) for own in (atoms, ours, theirs.components_))
        table.append([seed, f"{seconds:.2f}", f"{first:.6f}", f"{first / min(later) - 1:.3%}"])
    header = ["seed", "seconds", "loss", "above that after 500 more passes"]
    print_table("Default NMF of the demo's patches, K = 16", header, table)


def _public_sets():
    names = "iris", "wine", "breast_cancer", "diabetes", "digits"
    sets = {name: getattr(datasets, f"load_{name}")().data for name in names}
    sets |= {path.stem: np.load(path)["X"].astype(float) for path in sorted(SIPU.glob("[as]1.npz"))}
    return sets | {"3,000 images": _few_images().astype(float)}


def _few_images():
    return np.array(load("images", "r")[:3000])


def _wide_rows(name):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((5000, 5000), np.float32)
    if name == "blobs":
        rows += 0.3 * rng.standard_normal((10, 5000), np.float32)[rng.integers(10, size=5000)]
    elif name == "low rank":
        rows += rng.standard_normal((5000, 30), np.float32) @ rows[:30] / 3
    return rows


def _mean_fit(kind, k, rows, seeds):
    """Return the loss and the seconds."""
    kind(k).fit(rows)
    start = time.perf_counter()
    found = [kind(k, random_state=seed).fit(rows).cluster_centers_ for seed in seeds]
    seconds = (time.perf_counter() - start) / len(found)
    return np.mean([mean_loss(rows, centres) for centres in found]), seconds


def _systems(kind, home, k, make):
    modules = {"dkcode": "dkcode", "scikit-learn": f"sklearn.{home}"}
    return {name: partial(_fit, module, kind, k, make) for name, module in modules.items()}


def _fit(module, kind, k, make, seed, warm_up):
    warnings.simplefilter("ignore")
    rows = make()[:300] if warm_up and module != "dkcode" else make()
    model = getattr(import_module(module), kind)(k, random_state=seed)
    return lambda: getattr(model.fit(rows), "components_" if kind == "NMF" else "cluster_centers_")
