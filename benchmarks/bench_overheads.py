"""What dkcode costs beside its arithmetic: starting, small fits, streaming and size."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from statistics import median

import numpy as np
from dask.system import CPU_COUNT
from timing import print_table, race
from workloads import load, stored

_LASSO = "MiniBatchDictionaryLearning(8, alpha=0.15)"
# Each scheme, and the nearest that scikit-learn has.
_SCHEMES = {
    "k-means": ("KMeans(8)", "KMeans(8)"),
    "PCA": ("PCA(8)", "PCA(8)"),
    "NMF": ("NMF(8)", "NMF(8)"),
    "ℓ1 ball": ("SparseCoding(8)", _LASSO),
    "lasso": ("DictionaryLearning(8, alpha=0.15)", _LASSO),
    "OMP": ("DictionaryLearning(8, n_nonzero_coefs=3)", _LASSO),
    "kernel k-means": ("KernelKMeans(8)", "make_pipeline(Nystroem(n_components=512), KMeans(8))"),
    "kernel PCA": ("KernelCoding(PCA(8))", "KernelPCA(8, kernel='rbf')"),
}
_THEIR_MODULES = ("cluster", "decomposition", "kernel_approximation", "pipeline")
_FIRST_FIT = """
import dkcode, numpy as np
rows = np.random.default_rng(0).random((1000, 20), np.float32)
print(dkcode.{}.fit(rows).transform(rows)[0], flush=True)
"""


def startup(n_rounds):
    """As after pip's install, Python's own bytecode is there, and numba's cache is empty."""
    table = []
    with tempfile.TemporaryDirectory() as folder:

        def run(cache, *arguments):
            places = {"NUMBA_CACHE_DIR": f"{folder}/{cache}", "PYTHONPYCACHEPREFIX": folder}
            settings = os.environ | places | {"PYTHONDONTWRITEBYTECODE": ""}
            command, start = [sys.executable, *arguments], time.perf_counter()
            with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE) as process:
                process.stdout.readline()
                seconds = time.perf_counter() - start
                process.stdout.read()
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            return seconds

        def later(cache, *arguments):
            return f"{median(run(cache, *arguments) for _ in range(n_rounds)):.2f}"

        run("bytecode", "-c", _FIRST_FIT.format("KernelCoding(dkcode.PCA(2))"))
        for index, (name, (model, _)) in enumerate(_SCHEMES.items()):
            script = _FIRST_FIT.format(model.replace("(PCA", "(dkcode.PCA"))
            table.append([name, f"{run(index, '-c', script):.1f}", later(index, "-c", script)])
        for name, arguments in (
            ("`dkcode --help`", ("-m", "dkcode", "--help")),
            ("importing `sklearn.cluster`", ("-c", "import sklearn.cluster; print(flush=True)")),
        ):
            table.append([name, f"{run(name, *arguments):.2f}", later(name, *arguments)])
    print_table("A process's seconds to a small result", ["work", "first", "later"], table)


def small(n_rounds):
    table, losses = [], {}
    for name, models in _SCHEMES.items():
        table.append([name])
        for data in ("patches", "blobs"):
            systems = {who: partial(_small_fit, who, m, data) for who, m in enumerate(models)}
            ours, theirs = race(systems, 1 if models[1] == _LASSO else 5 * n_rounds).values()
            table[-1] += [f"{1000 * median(runs.seconds):.1f}" for runs in (ours, theirs)]
            if name in ("k-means", "NMF"):
                losses[f"{name}, {data}"] = np.mean(np.divide(ours.results, theirs.results))
    header = ["scheme", "patches: dkcode", "scikit-learn", "blobs: dkcode", "scikit-learn"]
    print_table("Milliseconds to fit 1,000 × 20 rows, K = 8", header, table)
    print_table("Their loss over scikit-learn's", losses, [[f"{r:.3f}" for r in losses.values()]])


def streamed(n_rounds):
    systems = {name: partial(_part_of_pass, name) for name in ("streamed", "reading", "computing")}
    runs = race(systems, n_rounds**2)
    rounds = list(zip(*(own.seconds for own in runs.values()), strict=True))
    ratios = [whole / (reading + computing) for whole, reading, computing in rounds]
    row = [*(f"{median(own.seconds):.2f}" for own in runs.values()), _with_range(ratios)]
    print_table("A pass over patches in zstd, K = 256", [*systems, "of their sum"], [row])


def growth(n_rounds):
    table = []
    for model in (
        "KMeans(256, solver='full', init='random', max_iter=5, tol=0)",
        "KMeans(256)",
        "PCA(16)",
        "NMF(16)",
    ):
        systems = {n_rows: partial(_sized_fit, model, n_rows) for n_rows in (200_000, 2_000_000)}
        few, many = race(systems, n_rounds).values()
        seconds = (f"{median(runs.seconds):.2f}" for runs in (few, many))
        megabytes = (f"{max(runs.megabytes):.0f}" for runs in (few, many))
        table.append([f"`{model}`", *seconds, f"{many.times_slower_than(few):.1f}×", *megabytes])
    header = ["model", "200,000 rows, s", "2,000,000 rows, s", "growth", "MB", "MB"]
    print_table("Ten times the patches", header, table)


def _with_range(ratios):
    return f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def _built(model, is_theirs=False):
    names = {}
    for module in [f"sklearn.{name}" for name in _THEIR_MODULES] if is_theirs else ["dkcode"]:
        exec(f"from {module} import *", names)
    return eval(model, names)


def _small_fit(is_theirs, model, data, seed, warm_up):
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    if data == "patches":
        rows = load("patches", mmap_mode="r")[1000 * seed :][:1000, :20].astype(float)
    else:
        rows = 1.5 * rng.normal(size=(8, 20))[rng.integers(8, size=1000)]
        rows += rng.normal(size=rows.shape)
        rows -= rows.min()
    return partial(_fit, _built(model, is_theirs), rows)


def _sized_fit(model, n_rows, seed, warm_up):
    rows = load("patches")[: 100_000 if warm_up else n_rows]
    return partial(_fit, _built(model).set_params(random_state=seed), rows)


def _fit(model, rows):
    """Return the summed loss of k-means or NMF."""
    fitted = vars(model.fit(rows))
    return fitted.get("inertia_", fitted.get("reconstruction_err_", 0) ** 2)


def _part_of_pass(part, seed, warm_up):
    rows, array = load("patches"), import_module("zarr").open_array(stored("patches"))
    if part == "reading":

        def read():
            with ThreadPoolExecutor(CPU_COUNT) as pool:
                return sum(pool.map(lambda i: len(array.blocks[i]), range(array.nchunks)))

        return read
    model = import_module("dkcode").KMeans(256, init=rows[:256], max_iter=0).fit(rows[:1])
    return partial(model.score, array if part == "streamed" else rows)
