"""Every estimator and method on five shapes, in two types and three ways, beside scikit-learn.

The variable SWEEP may list some of the estimators, with commas between them.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bench_schemes import nmf_loss
from bench_sparse import sparse_loss
from scipy.sparse import issparse
from timing import print_table
from workloads import cut_patches, documents, load, mean_loss

_SHAPES = ("tall", "wide", "square", "small", "sparse")
#: A row counts if dkcode takes longer than this.
_LEAST_SECONDS = 0.05
_IMPORTS = """
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.decomposition import *
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline
"""
# One pass of its thousand, which would take minutes.
_DICTIONARY = "MiniBatchDictionaryLearning(16, fit_algorithm='cd', max_iter=1, {})"
_LASSO = _DICTIONARY.format("transform_algorithm='lasso_cd'")
_OMP = _DICTIONARY.format("transform_n_nonzero_coefs=4")
_FEATURES = "make_pipeline(Nystroem(n_components=256, gamma=gamma), {})"
_LANDMARKS = "gamma=gamma, n_landmarks=256"
# dkcode's estimator; scikit-learn's for `fit` and for `partial_fit`; and the command's arguments.
_ESTIMATORS = {
    "k-means": ("KMeans(16)", "KMeans(16)", "MiniBatchKMeans(16)", "kmeans"),
    "PCA": ("PCA(16)", "PCA(16)", "IncrementalPCA(16)", "pca"),
    "NMF": ("NMF(16)", "NMF(16)", "MiniBatchNMF(16)", "nmf"),
    "lasso": ("DictionaryLearning(16)", _LASSO, _LASSO, "dictionary"),
    "OMP": ("DictionaryLearning(16, n_nonzero_coefs=4)", _OMP, None, None),
    "ℓ1 ball": ("SparseCoding(16)", _LASSO, None, None),
    "kernel k-means": (
        f"KernelKMeans(16, solver='nystroem', {_LANDMARKS})",
        _FEATURES.format("KMeans(16)"),
        None,
        None,
    ),
    "kernel PCA": (
        f"KernelCoding(dkcode.PCA(16), {_LANDMARKS})",
        _FEATURES.format("PCA(16)"),
        None,
        None,
    ),
}
_PEER_COMMAND = "import pickle, zarr\n{}\npickle.dump({}.fit(zarr.open({!r})[:]), open({!r}, 'wb'))"


class _Row(NamedTuple):
    case: tuple
    seconds: float
    #: The peer's time over dkcode's, and dkcode's loss over the peer's.
    ratio: float
    loss: float

    def cells(self):
        loss = "" if np.isnan(self.loss) else f"{self.loss - 1:+.2%}"
        return [*self.case, f"{self.seconds:.3g}", f"{self.ratio:.2f}×", loss]


def sweep(n_rounds):
    table, spawn = [], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as ours,
        ProcessPoolExecutor(1, spawn) as theirs,
    ):
        for case in _cases():
            calls = ((ours, True), (theirs, False))
            found = [
                home.submit(_seconds, folder, own, *case, n_rounds).result() for home, own in calls
            ]
            for method in (method for method in found[0] if method in found[1]):
                (seconds, loss), (peers_seconds, peers_loss) = found[0][method], found[1][method]
                table.append(
                    _Row((*case, method), seconds, peers_seconds / seconds, loss / peers_loss)
                )
                print(*table[-1].cells(), sep=" | ", file=sys.stderr, flush=True)
    counted = sorted(
        (row for row in table if row.seconds > _LEAST_SECONDS), key=attrgetter("ratio")
    )
    title = f"Of {len(table)} rows, {len(counted)} take over 50 ms. These are behind"
    header = ["estimator", "shape", "type", "from", "method", "seconds", "ratio", "loss"]
    print_table(title, header, [row.cells() for row in counted if row.ratio < 1])
    print(f"\nThe median ratio of the {len(counted)} is {counted[len(counted) // 2].ratio:.2f}×.")


def _cases():
    for name, shape in product(os.environ.get("SWEEP", ",".join(_ESTIMATORS)).split(","), _SHAPES):
        if shape == "sparse" and name not in ("k-means", "PCA", "NMF"):
            continue  # kernels, and scikit-learn's dictionaries, take no sparse rows
        yield from ((name, shape, dtype, "memory") for dtype in ("float32", "float64"))
        if shape in ("tall", "wide") and _ESTIMATORS[name][3]:
            yield from ((name, shape, "float32", way) for way in ("store", "command"))


@cache
def _rows(shape, dtype):
    """Tall is 100,000 × 64, wide 500 × 9,408, square 2,000 × 784, and small 1,000 × 64."""
    if shape == "sparse":
        return documents(20_000, 4000, 50, 30).astype(dtype)
    images = np.array(load("images", "r")[-6000:])
    if shape in ("wide", "square"):
        return (images.reshape(500, -1) if shape == "wide" else images[:2000]).astype(dtype)
    return cut_patches(images, 100_000 if shape == "tall" else 1000, 1).astype(dtype)


def _seconds(folder, is_ours, name, shape, dtype, way, n_rounds):
    """And the loss, of each method that this system has. scikit-learn must first load a store."""
    import zarr

    import dkcode

    warnings.simplefilter("ignore")
    ours, peer, streaming_peer, scheme = _ESTIMATORS[name]
    rows, names = _rows(shape, dtype), {"dkcode": dkcode}
    rows = rows[:10_000] if "Dictionary" in peer else rows  # or scikit-learn takes minutes
    store = Path(folder) / f"{shape}-{rows.shape[0]}.zarr"
    if way != "memory" and not store.exists():
        dkcode.write_zarr(rows, store)
    if way == "command":
        output = str(Path(folder) / "model.npz")
        command = ["-m", "dkcode", "fit", scheme, store, "-k", "16", "-o", output, "--overwrite"]
        script = _PEER_COMMAND.format(_IMPORTS, peer, str(store), output)
        arguments = [sys.executable, *(command if is_ours else ["-c", script])]
        run = partial(subprocess.run, arguments, check=True, capture_output=True)
        return {"fit": (_best(run, 2), np.nan)}

    def given():
        return rows if way == "memory" else store if is_ours else zarr.open(store)[:]

    def computed(method):
        result = getattr(model, method)(codes if method == "inverse_transform" else given())
        return result.compute() if hasattr(result, "compute") else result

    def stream():
        learner, size = (
            eval(f"dkcode.{ours}" if is_ours else streaming_peer, names),
            rows.shape[0] // 10,
        )
        for start in range(0, rows.shape[0], size):
            learner.partial_fit(rows[start : start + size])
        learners.append(learner)

    exec(_IMPORTS, names)
    names["gamma"] = None if shape == "sparse" else float(0.5 / rows.var(axis=0).sum())
    model = eval(f"dkcode.{ours}" if is_ours else peer, names)
    found = {
        "fit": (_best(lambda: model.fit(given()), n_rounds, is_ours), _loss(name, rows, model))
    }
    for method in ("transform", "predict", "score", "inverse_transform"):
        is_refused = (name, shape, method) == ("PCA", "sparse", "score")  # by scikit-learn
        is_repeat = method == "inverse_transform" and way == "store"
        if hasattr(model, method) and not (is_refused or is_repeat):
            codes = model.transform(rows[:20_000]) if method == "inverse_transform" else None
            found[method] = _best(partial(computed, method), n_rounds, is_ours), np.nan
    # PCA's stream holds a d × d matrix, and scikit-learn's takes no sparse rows.
    if streaming_peer and way == "memory" and not (name == "PCA" and shape in ("wide", "sparse")):
        learners = []
        found["partial_fit"] = _best(stream, n_rounds, is_ours), _loss(name, rows, learners[-1])
    return found


def _loss(name, rows, model):
    if name not in ("k-means", "NMF"):
        return np.nan
    atoms = model.components_ if name == "NMF" else model.cluster_centers_
    if issparse(rows):
        return sparse_loss("NMF" if name == "NMF" else "KMeans", rows, atoms)
    return (nmf_loss if name == "NMF" else mean_loss)(rows[:20_000], atoms)


def _best(call, n_rounds, may_compile=True):
    """A call that takes seconds is timed once, unless compiling may have taken them."""
    first = timeit.timeit(call, number=1)
    if first > 1 and not may_compile:
        return first
    return min(first, *timeit.repeat(call, number=1, repeat=n_rounds if first < 1 else 1))
