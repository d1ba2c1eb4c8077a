"""HDF5, zarr and AnnData give what their libraries give, or an error; never zeros."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import anndata
import dask.array as da
import dask.dataframe as dd
import fsspec
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix, issparse

from dkcode import PCA, open_data
from dkcode.cli.main import main

ROWS = np.arange(1.0, 25).reshape(8, 3) ** 2


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(*arguments, **options):
    return np.asarray(open_data(*arguments, **options))


def hdf5(path, **members):
    with h5py.File(path, "w") as file:
        file.update(members)
    return path


def at_a_url(path):
    fsspec.filesystem("memory").pipe(f"/hdf5/{path}", Path(path).read_bytes())
    return f"memory://hdf5/{path}"


def names_of_files(table):
    return sorted(Path(path).name for path in table.source.files)


def test_links_lead_where_h5py_follows_them():
    hdf5("far.h5", **{"g/data": ROWS, "data": 2 * ROWS})
    links = {
        "array": h5py.ExternalLink("far.h5", "/g/data"),
        "group": h5py.ExternalLink("far.h5", "/g"),
        "data": h5py.SoftLink("/group/data"),
        "g/near": h5py.SoftLink("data"),
        "g/circle": h5py.SoftLink("/"),
    }
    hdf5("main.h5", **{"g/data": -ROWS}, **links)
    for key in ("array", "group/data", "data"):
        assert_array_equal(read("main.h5", key), ROWS)
        assert names_of_files(open_data("main.h5", key)) == ["far.h5", "main.h5"]
        with h5py.File("main.h5") as file:
            assert_array_equal(read(file[key]), ROWS)
        with pytest.raises(ValueError, match=r"Read that file: memory://hdf5/far.h5, with the key"):
            open_data(at_a_url("main.h5"), key)
    assert_array_equal(read(at_a_url("main.h5"), "g/near"), -ROWS)
    with pytest.raises(ValueError, match=r"several.*: array, data, g/data, g/near, group/data\."):
        open_data("main.h5")


def test_a_broken_link_is_named_and_not_passed_over():
    hdf5("main.h5", dark=ROWS, run=h5py.ExternalLink("gone.h5", "/data"))
    with pytest.raises(ValueError, match="several arrays"):
        open_data("main.h5")
    with pytest.raises(ValueError, match=r"a link to /data in gone\.h5, which cannot be opened"):
        open_data("main.h5", "run")


def virtual(path, *sources):
    layout = h5py.VirtualLayout((8 * len(sources), 3), "f8")
    for index, source in enumerate(sources):
        layout[8 * index : 8 * index + 8] = h5py.VirtualSource(source, "data", (9, 3))[:8]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)


@pytest.mark.parametrize("fault", ["file", "array", "damage", "rows"])
def test_a_virtual_array_needs_all_its_sources(fault):
    Path("in").mkdir()
    hdf5("in/a.h5", data=ROWS), hdf5("in/b.h5", data=-ROWS)
    virtual("in/inner.h5", "b.h5"), virtual("in/v.h5", "/moved/a.h5", "inner.h5")
    table = open_data("in/v.h5")
    assert_array_equal(table.compute(), np.r_[ROWS, -ROWS])
    assert names_of_files(table) == ["a.h5", "b.h5", "inner.h5", "v.h5"]
    with pytest.raises(ValueError, match="cannot reach from a URL"):
        open_data(at_a_url("in/v.h5"))
    Path("in/b.h5").unlink()
    if fault == "array":
        hdf5("in/b.h5", other=ROWS)
    elif fault == "rows":
        hdf5("in/b.h5", data=ROWS[:5])
    elif fault == "damage":
        Path("in/b.h5").write_bytes(b"x" * 99)
    with h5py.File("in/v.h5") as file:
        for late in (
            lambda: table.source.read(8, 16),
            lambda: open_data(da.from_array(file["data"]) + 1),
        ):
            with pytest.raises(ValueError, match=r"b\.h5"):
                late()


def test_values_in_a_raw_file_beside_it():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=ROWS, external=[("x.raw", 0, h5py.h5f.UNLIMITED)])
    assert_array_equal(read("x.h5"), ROWS)
    Path("x.raw").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"x\.raw.*cut short"):
        open_data("x.h5")


def test_an_open_file_is_not_taken_for_another_of_its_name():
    hdf5("x.h5", x=ROWS)
    with h5py.File("x.h5", "w", driver="core", backing_store=False) as file:
        file["x"] = -ROWS
        with pytest.raises(ValueError, match="not on the disk under that name"):
            open_data(file["x"])


def filtered(**options):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=np.tile(ROWS, (99, 1)), **options)
    return "x.h5"


def test_an_unknown_filter_is_named(monkeypatch):
    filtered(compression=499, allow_unknown_filter=True)
    with pytest.raises(ValueError, match=r"filter 499.*HDF5_PLUGIN_PATH"):
        open_data("x.h5")
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(ImportError, match=r"filter 499.*pip install hdf5plugin"):
        open_data("x.h5")


def rectilinear():
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array("r.zarr", shape=(8, 3), dtype="f8", chunks=[[1, 4, 3], [2, 1]])[:] = ROWS
    return "r.zarr"


def test_rectilinear_chunks(capsys):
    with zarr.config.set({"array.rectilinear_chunks": False}):
        assert_array_equal(read(rectilinear()), ROWS)
        assert main(["info", "r.zarr", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["largest_chunk"] == [4, 2]
        Path("r.zarr/c/1/1").write_bytes(b"short")
        with pytest.raises(OSError, match="chunk c/1/1"):
            read("r.zarr")


@pytest.mark.slow
def test_a_new_process_finds_filters_and_chunk_grids():
    hdf5plugin.register(force=True)  # netCDF4's Blosc cannot write here, if that was imported first
    with zarr.config.set({"array.rectilinear_chunks": False}):
        places = [filtered(**hdf5plugin.Blosc()), rectilinear()]
        sources = pickle.dumps([open_data(place).source for place in places])
    script = (
        "import netCDF4, pickle, sys\n"  # it brings filters for its own copy of HDF5
        "for source in pickle.load(sys.stdin.buffer):\n"
        f"    assert source.read(0, 8).tolist() == {ROWS.tolist()}"
    )
    subprocess.run([sys.executable, "-c", script], input=sources, check=True)


def test_the_levels_of_an_image_pyramid_are_labelled():
    group = zarr.open_group("image.ome.zarr")
    for level, size in enumerate((4, 2)):
        values = np.ones((3, size, size))
        group.create_array(str(level), data=values, dimension_names=("c", "y", "x"))
    table = open_data("image.ome.zarr", "0", sample_dims=["y", "x"])
    assert table.label_codes(np.arange(16)).sizes == {"y": 4, "x": 4}


@pytest.mark.parametrize("library", ["zarr", "h5py"])
def test_packed_values_behind_dask_are_decoded_or_refused(library):
    stored, attributes = np.int16([[10, -9], [20, 30]]), {"scale_factor": 0.1, "missing_value": -9}
    if library == "zarr":
        array = zarr.create_array("x.zarr", data=stored, attributes=attributes)
    else:
        array = h5py.File(hdf5("x.h5", x=stored), "r+")["x"]
        array.attrs.update(attributes)
    lazy, expected = da.from_array(array, name="own"), np.array([[1, np.nan], [2, 3]])
    for whole in (lazy, da.from_array(array, 1, inline_array=True), open_data(array).to_dask() + 0):
        assert_allclose(read(whole), expected)
    closure = da.map_blocks(lambda: array[:], chunks=lazy.chunks, dtype="i2")
    frames = [dd.from_dask_array(lazy)] if library == "zarr" else []  # dask cannot hash the other
    for computed in (lazy + 0, lazy.T, closure, xr.DataArray(lazy), *frames):
        with pytest.raises(ValueError, match="does not decode"):
            open_data(computed)


def test_what_xarray_has_decoded_is_not_refused():
    encoding = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    xr.DataArray(ROWS, name="v").to_dataset().to_zarr(
        "x.zarr", encoding=encoding, consolidated=False
    )
    decoded = xr.open_zarr("x.zarr", consolidated=False).v
    raw = xr.open_zarr("x.zarr", consolidated=False, mask_and_scale=False).v
    for data in (decoded.data, open_data(decoded).to_dask(), open_data(raw).to_dask()):
        assert_array_equal(read(data), ROWS)
    model = PCA(3).fit(decoded)
    assert_allclose(model.inverse_transform(model.transform(decoded)), ROWS)
    with pytest.raises(ValueError, match="does not decode"):
        open_data(raw.data)
    unloaded = xr.open_zarr("x.zarr", consolidated=False, chunks=None)
    assert names_of_files(open_data(unloaded)) == ["v"]


def annotated(form):
    def labels(names):
        return pd.DataFrame(index=pd.Index(list(names), dtype=object))

    data = anndata.AnnData(form(ROWS), labels("stuvwxyz"), labels("abc"))
    data.raw, data.obsm["p"], data.layers["half"] = data.copy(), ROWS[:, :2], form(ROWS / 2)
    return data[:, :2].copy()


@pytest.mark.parametrize("form", [np.asarray, csr_matrix])
def test_anndata_is_read_as_it_is_in_memory(form):
    def assert_gives(data, key, values, names):
        table = open_data(data, key)
        assert_array_equal(table, values.toarray() if issparse(values) else values)
        assert table.feature_names == (names and list(names))

    whole = annotated(form)
    whole.write_h5ad("x.h5ad")
    assert_gives("x.h5ad", "raw/X", ROWS, "abc")
    backed = anndata.read_h5ad("x.h5ad", backed="r")
    backed.obsm["p"], backed.layers["new"] = -ROWS, ROWS[:, 1:]
    backed.var_names = ["A", "B"]
    assert_gives(backed, "obsm/p", -ROWS, None)
    assert_gives(backed, "layers/new", ROWS[:, 1:], "AB")
    assert open_data(backed).source.lazy
    for data, names in ((whole, "ab"), (backed, "AB")):
        assert_gives(data, None, ROWS[:, :2], names)
        assert_gives(data.X, None, ROWS[:, :2], None)
        assert_gives(data[[1, 5]], None, ROWS[[1, 5], :2], names)
        assert_gives(data[2:, 1:], "layers/half", ROWS[2:, 1:2] / 2, names[1:])
        assert_gives(data, "raw/X", ROWS, "abc")
        assert_gives(data.raw, None, ROWS, "abc")
        assert_gives(data[3:], "raw/X", ROWS[3:], "abc")
    with pytest.raises(ValueError, match=r"no array 'X'.*obsm/p"):
        open_data(anndata.AnnData(obs=whole.obs, obsm={"p": ROWS}))


def test_masked_integers_in_a_dask_array_are_missing():
    masked = da.from_array(np.ma.masked_equal([[1, 2]], 2), asarray=False)
    assert_array_equal(read(masked), [[1, np.nan]])
