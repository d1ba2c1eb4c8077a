"""Each format within a memory limit, and the price of small chunks."""

import shutil
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import zarr
from bench_memory import run_command
from timing import print_table, race, report
from workloads import CACHE, load, stored

_LIMIT_MB = 550


def formats(n_rounds, names=None):
    """The rows repeat, which changes nothing in reading them."""
    piece = load("patches")[:100_000]
    table = []
    for name in names or _WRITERS:
        write, limit = _WRITERS[name], _LIMIT_MB
        n_pieces = -(-limit * 10**6 // piece.nbytes) if n_rounds > 1 else 2
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            path = write(Path(folder), piece, n_pieces)
            run = partial(run_command, limit=f"{limit}MB")
            copied, copy_peak = run("convert", path, f"{folder}/copy.zarr")
            fitted, fit_peak = run("fit", "pca", path, "-k", 8, "-o", f"{folder}/m.npz")
        table.append(
            [
                name,
                limit,
                f"{copied['data'][0]:,}",
                copied["seconds"],
                copy_peak,
                fitted["seconds"],
                fit_peak,
            ]
        )
    header = ["format", "limit, MB", "rows", "convert, s", "convert, MB", "PCA, s", "PCA, MB"]
    print_table("Data as large as the limit", header, table)


def small_chunks(n_rounds):
    for kind, k in (("KMeans", 256), ("PCA", 16)):
        sizes = {"32 MB chunks": 2**25, "256 kB chunks": 2**18}
        systems = {name: partial(_fit, kind, k, size) for name, size in sizes.items()}
        report(f"Default {kind}, patches in zarr", race(systems, n_rounds))


def _fit(kind, k, chunk_bytes, seed, warm_up):
    path, model = stored("patches", chunk_bytes), getattr(import_module("dkcode"), kind)(k)
    source = zarr.open_array(path)[:50_000] if warm_up else path
    return lambda: model.set_params(random_state=seed).fit(source).loss_


def _fill(array, piece, n_pieces):
    for index in range(n_pieces):
        array[index * len(piece) : (index + 1) * len(piece)] = piece.reshape(-1, *array.shape[1:])


def _zipped(folder, piece, n_pieces):
    shape = (n_pieces * len(piece), 64)
    group = zarr.open_group(folder / "group")
    array = group.create_array("x", shape=shape, chunks=(20_000, 64), dtype="f4", compressors=None)
    _fill(array, piece, n_pieces)
    with import_module("zipfile").ZipFile(folder / "x.zip", "w") as archive:
        for file in (folder / "group").rglob("*"):
            archive.write(file, file.relative_to(folder / "group"))
    shutil.rmtree(folder / "group")
    return folder / "x.zip"


def _npy(folder, piece, n_pieces):
    shape = (n_pieces * len(piece), 64)
    _fill(np.lib.format.open_memmap(folder / "x.npy", "w+", "f4", shape), piece, n_pieces)
    return folder / "x.npy"


def _hdf5(folder, piece, n_pieces):
    with import_module("h5py").File(folder / "x.h5", "w") as file:
        shape = (n_pieces * len(piece), 8, 8)
        _fill(file.create_dataset("x", shape, "f4", chunks=(4000, 8, 8)), piece, n_pieces)
    return folder / "x.h5"


def _netcdf(folder, piece, n_pieces):
    with import_module("netCDF4").Dataset(folder / "x.nc", "w") as file:
        for name, size in {"time": n_pieces * len(piece), "y": 8, "x": 8}.items():
            file.createDimension(name, size)
        _fill(file.createVariable("v", "f4", ("time", "y", "x")), piece, n_pieces)
    return folder / "x.nc"


def _anndata(folder, piece, n_pieces):
    """Written as AnnData lays it out. Each entry takes twice the bytes of a dense one."""
    part = import_module("scipy.sparse").csr_array(piece)
    n_pieces = -(-n_pieces * piece.nbytes // (8 * part.nnz))
    with import_module("h5py").File(folder / "x.h5ad", "w") as file:
        matrix, genes = file.create_group("X"), file.create_group("var")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": (n_pieces * len(piece), 64)})
        genes.attrs["_index"], genes["_index"] = "_index", [f"g{j}" for j in range(64)]
        for name, values in (("data", part.data), ("indices", part.indices)):
            _fill(matrix.create_dataset(name, n_pieces * part.nnz, values.dtype), values, n_pieces)
        matrix["indptr"] = np.append(0, np.tile(np.diff(part.indptr), n_pieces).cumsum())
    return folder / "x.h5ad"


def _parquet(folder, piece, n_pieces):
    table = import_module("pyarrow").table({f"c{j}": piece[:, j] for j in range(64)})
    with import_module("pyarrow.parquet").ParquetWriter(folder / "x.parquet", table.schema) as file:
        for _ in range(n_pieces):
            file.write_table(table)
    return folder / "x.parquet"


def _csv(folder, piece, n_pieces):
    np.savetxt(folder / "piece", piece, "%.6f", ",")
    text = (folder / "piece").read_bytes()
    with (folder / "x.csv").open("wb") as file:
        file.writelines([text] * -(-n_pieces * piece.nbytes // len(text)))
    return folder / "x.csv"


_WRITERS = {
    "zipped zarr": _zipped,
    ".npy": _npy,
    "HDF5": _hdf5,
    "NetCDF": _netcdf,
    "AnnData, CSR": _anndata,
    "Parquet": _parquet,
    "CSV": _csv,
}
