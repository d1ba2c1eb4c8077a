"""PCA of the images, of few rows with many columns, and of sparse rows."""

import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import scipy.fft
import scipy.sparse
from bench_memory import run_command
from timing import print_table, race, report
from workloads import CACHE, as_dask, documents, load, rows_for

_K = 50
_SPECTRA = ("climate", "low rank", "noise")
_DENSE_SOLVERS = ("randomized", "arpack")
_GRID = 721, 1440  # the globe, in quarters of a degree


def pca(n_rounds):
    exact = np.linalg.eigvalsh(np.cov(load("images"), rowvar=False))[: -_K - 1 : -1]
    systems = {
        "dkcode": partial(_fit, "dkcode", {}),
        "dask-ml, `full`": partial(_fit, "dask_ml.decomposition", {"svd_solver": "full"}),
        "scikit-learn": partial(_fit, "sklearn.decomposition", {}),
    }
    report(f"PCA, images, K = {_K}", race(systems, n_rounds), **_scorers(exact))


def wide(n_rounds):
    """`randomized` has no test of its result, so `arpack` is the peer of equal accuracy."""
    for shape, k, rounds in (((500, 20_000), 10, n_rounds), ((2000, 100_000), 20, 1)):
        for spectrum in _SPECTRA:
            exact = _variances(field(shape, spectrum, "float32"))[:k]
            for dtype in ("float32", "float64"):
                make = partial(field, shape, spectrum, dtype)
                is_slow = shape[0] > 500 and dtype == "float64"  # `arpack` takes up to a minute
                runs = race(_systems(make, k, *_DENSE_SOLVERS[: 1 if is_slow else 2]), rounds)
                title = f"PCA, {shape[0]:,} × {shape[1]:,}, {spectrum}, {dtype}, K = {k}"
                report(title, runs, **_scorers(exact))


def wide_store(n_rounds):
    """Forty years of monthly fields, or four for a quick run."""
    n_rows, rows = 480 if n_rounds > 1 else 48, []
    for limit in ("1GB", "16GB"):
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            command = "fit", "pca", field_store(n_rows), "-k", 20, "-o", Path(folder) / "model.npz"
            fit, peak = run_command(*command, limit=limit)
        rows.append([limit, fit["passes"], fit["seconds"], peak])
    title = f"PCA, {n_rows} × {np.prod(_GRID):,} in zarr, K = 20"
    print_table(title, ["memory limit", "passes", "seconds", "peak MB"], rows)


def sparse(n_rounds):
    """`covariance_eigh` is slower than `arpack` on these. Errors are from dkcode's values."""
    scale = 1 if n_rounds > 1 else 10
    for name, make, k in (
        ("uniform", partial(counts, 200_000 // scale, 2000, 210, 1), 50),
        ("skewed", partial(counts, 200_000 // scale, 2000, 230, 2), 50),
        ("skewed", partial(counts, 100_000 // scale, 20_000, 1000, 2), 20),
        ("documents", partial(documents, 1_000_000 // scale), 32),
    ):
        (n_rows, width), n_entries = (rows := make()).shape, rows.nnz
        del rows
        runs = race(_systems(make, k, "arpack"), 1)
        title = f"PCA, {n_rows:,} × {width:,}, {name}, {n_entries // n_rows} entries a row, K = {k}"
        report(title, runs, **_scorers(runs["dkcode"].results[0]))


def field(shape, spectrum, dtype):
    """Temperatures in kelvin, with a row for each time.

    In "climate", variances fall as 1 / rank. "low rank" has 40 modes, of 2 to 20 times the
    deviation of the noise's largest one.
    """
    path = CACHE / f"field-{shape[0]}-{shape[1]}-{spectrum.replace(' ', '-')}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, _anomalies(shape, spectrum, 0) + np.float32(280))
    return np.load(path).astype(dtype, copy=False)


def field_store(n_rows):
    """Return the path of a zstd zarr store with one chunk for each time."""
    import zarr

    path, (height, length) = CACHE / f"field-{n_rows}.zarr", _GRID
    if not path.exists():
        rows = np.empty((n_rows, height, length), np.float32)
        for latitude in range(height):
            rows[:, latitude] = _anomalies((n_rows, length), "climate", latitude) + 280
        unfinished, rows = path.with_suffix(".partial"), rows.reshape(n_rows, -1)
        zarr.create_array(unfinished, data=rows, chunks=(1, height * length), overwrite=True)
        unfinished.rename(path)
    return path


def counts(n_rows, width, n_draws, skew):
    """Each row draws its columns at random; the first ones more often, if `skew` is above 1."""
    path = CACHE / f"counts-{n_rows}-{width}-{n_draws}-{skew}.npz"
    if not path.exists():
        places = np.random.default_rng(0).random((n_rows, n_draws), np.float32) ** skew
        columns = np.sort(np.minimum((width * places).astype(np.int32), width - 1)).ravel()
        starts = np.arange(n_rows + 1, dtype=np.int32) * n_draws
        entries = np.ones(len(columns), np.float32), columns, starts
        rows = scipy.sparse.csr_array(entries, shape=(n_rows, width))
        rows.sum_duplicates()
        CACHE.mkdir(parents=True, exist_ok=True)
        scipy.sparse.save_npz(path, rows, compressed=False)
    return scipy.sparse.load_npz(path)


def _anomalies(shape, spectrum, seed):
    sizes = np.ones(shape[0], np.float32)
    if spectrum == "climate":
        sizes = 20 / np.sqrt(np.arange(1, shape[0] + 1, dtype=np.float32))
    elif spectrum == "low rank":
        sizes[1:41] = np.linspace(20, 2, 40) * (1 + np.sqrt(min(shape) / max(shape)))
    modes = np.random.default_rng(seed).standard_normal(shape, np.float32)
    modes *= sizes[:, None]
    return scipy.fft.idct(modes, axis=0, norm="ortho", overwrite_x=True, workers=-1)


def _variances(rows):
    """In float64, with none of dkcode's code."""
    centred = rows - rows.mean(axis=0, dtype=float)
    return np.linalg.eigvalsh(centred @ centred.T)[::-1] / (len(rows) - 1)


def _scorers(exact):
    return {"worst eigenvalue error": lambda values: np.abs(values / exact - 1).max()}


def _systems(make, k, *solvers):
    peer = partial(_fit_made, make, k, "sklearn.decomposition")
    peers = {f"scikit-learn, `{name}`": partial(peer, {"svd_solver": name}) for name in solvers}
    return {"dkcode": partial(_fit_made, make, k, "dkcode", {})} | peers


def _fit_made(make, k, module, settings, seed, warm_up):
    rows = make()
    if warm_up and module != "dkcode":  # which needs the whole shape, to compile the same loops
        rows = rows[:200, :1000]
    model = import_module(module).PCA(k, random_state=seed, **settings)
    return lambda: model.fit(rows).explained_variance_


def _fit(module, settings, seed, warm_up):
    rows = rows_for("images", warm_up)
    model = import_module(module).PCA(_K, random_state=seed, **settings)
    given = as_dask(rows) if module.startswith("dask") else rows
    return lambda: model.fit(given).explained_variance_
