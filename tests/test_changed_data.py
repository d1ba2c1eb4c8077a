"""No result outlives a change of the files that it is read from."""

import os
import shutil
from pathlib import Path

import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import blobs, no_free_memory, store
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn import decomposition
from zarr.storage import LocalStore

import dkcode
from dkcode import PCA, KMeans, open_data

ROWS = blobs(100, 4)
CHANGED = "has changed since it was opened"


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model():
    return PCA(2).fit(ROWS)


def to_zarr(name, rows, **layout):
    return store(name, rows, overwrite=True, **{"chunks": (40, 4)} | layout)


def to_hdf5(name, rows):
    with h5py.File(name, "w") as file:
        file["x"] = rows


def to_folder(name, rows):
    Path(name).mkdir(exist_ok=True)
    np.save(f"{name}/2.npy", rows[50:])
    if not Path(name, "1.npy").exists():
        np.save(f"{name}/1.npy", rows[:50])


def to_zip(name, rows):
    with zarr.storage.ZipStore(name, mode="w") as archive:
        zarr.create_array(archive, data=rows)


def to_netcdf(name, rows):
    xr.DataArray(rows, name="x").to_netcdf("new.nc")  # the library cannot write to an open file
    Path("new.nc").replace(name)


WRITERS = {
    "x.zarr": to_zarr,
    "x.zip": to_zip,
    "x.npy": np.save,
    "folder": to_folder,
    "x.h5": to_hdf5,
    "x.nc": to_netcdf,
    "x.parquet": lambda name, rows: pd.DataFrame(rows, columns=[*"abcd"]).to_parquet(name),
    "x.csv": lambda name, rows: pd.DataFrame(rows, columns=[*"abcd"]).to_csv(name, index=False),
    "x.h5ad": lambda name, rows: anndata.AnnData(csr_array(rows)).write_h5ad(name),
    "memory://changed/x.zarr": to_zarr,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_lazy_result_of_a_rewritten_file_is_refused(name):
    WRITERS[name](name, ROWS)
    codes = PCA(2).fit_transform(name)
    assert_allclose(abs(codes), abs(decomposition.PCA(2).fit_transform(ROWS)), atol=1e-8)
    WRITERS[name](name, ROWS[::-1])
    with pytest.raises(ValueError, match=f"{Path(name).name}.* {CHANGED}"):
        codes.compute()


def test_every_kind_of_lazy_result(model):
    table = open_data(to_zarr("x", ROWS), scale="standard")
    codes = model.transform("x")
    results = [
        KMeans(2, init=ROWS[:2], max_iter=0).fit("x").labels_,
        codes[:3],
        model.inverse_transform(codes),
        model.transform(da.from_zarr("x") + 1),
        model.transform(zarr.open_array("x")),
        model.transform(xr.DataArray(da.from_zarr("x"))),
        table,
        table[10:20],
        *dkcode.split(table),
        dkcode.split("x")[0],
    ]
    zarr.open_array("x", mode="r+")[1] = 7
    for result in results:
        with pytest.raises(ValueError, match=CHANGED):
            result.compute()
    for data in (table, table[10:20], codes):
        with pytest.raises(ValueError, match=CHANGED):
            PCA(1).fit(data)


@pytest.mark.parametrize("chunks", [None, {}])
def test_a_file_behind_xarray(chunks, model):
    to_netcdf("x.nc", ROWS)
    with xr.open_dataarray("x.nc", chunks=chunks) as data:
        codes = model.transform(data)
        to_netcdf("x.nc", ROWS[::-1])
        with pytest.raises(ValueError, match=CHANGED):
            codes.compute()


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_file_behind_a_dask_frame(kind):
    def write(rows):
        getattr(pd.DataFrame(rows).add_prefix("c"), f"to_{kind}")(f"x.{kind}", index=False)

    write(ROWS)
    frame = getattr(dd, f"read_{kind}")(f"x.{kind}")[["c0", "c1"]]
    results = [PCA(1).fit_transform(data) for data in (frame, frame.to_dask_array())]
    dask.compute(results)
    write(ROWS[::-1])
    for codes in results:
        with pytest.raises(ValueError, match=CHANGED):
            codes.compute()


@pytest.mark.usefixtures("lazy_memmaps")
def test_a_memmap_whose_file_is_written(model):
    np.save("x.npy", ROWS)
    codes = model.transform(np.load("x.npy", mmap_mode="r"))
    np.load("x.npy", mmap_mode="r+")[3] = 0
    with pytest.raises(ValueError, match=CHANGED):
        codes.compute()


LAYOUTS = [{}, {"zarr_format": 2}, {"chunks": (10, 2), "shards": (40, 4)}, {"chunks": (50, 4)}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_append_is_told_from_a_change(layout, model):
    def results():
        return model.transform(to_zarr("x", ROWS, **layout)), zarr.open_array("x", mode="r+")

    codes, array = results()
    array.append(ROWS)
    array.attrs["note"] = "grown"
    assert_allclose(codes, model.transform(ROWS))
    array[99] = 5
    with pytest.raises(ValueError, match=CHANGED):
        codes.compute()
    codes, array = results()
    array[:50] = 0  # zarr deletes such chunks
    with pytest.raises(ValueError, match=CHANGED):
        codes.compute()


def test_an_append_to_a_store_by_url(model):
    codes = model.transform(url := to_zarr("memory://grown/x", ROWS))
    zarr.open_array(url, mode="r+").append(ROWS)
    assert_allclose(codes, model.transform(ROWS))


def test_a_longer_store_in_its_place_is_no_append(model):
    codes = model.transform(to_zarr("x", ROWS[:30]))
    shutil.rmtree("x")
    Path(to_zarr("y", ROWS[::-1])).rename("x")
    with pytest.raises(ValueError, match=CHANGED):
        codes.compute()


def test_a_group_may_gain_arrays(model):
    group = zarr.open_group("g", mode="w")
    group.create_array("x", data=ROWS)
    codes = model.transform("g")
    group.create_array("y", data=ROWS)
    assert_allclose(codes, model.transform(ROWS))


def test_an_hdf5_file_may_gain_arrays(model):
    to_hdf5("x.h5", ROWS)
    codes = model.transform("x.h5")
    with h5py.File("x.h5", "a") as file:
        (rows,) = file.values()
        file["note"] = np.arange(5000)
        file.flush()
        da.store(codes, file.create_dataset("codes", codes.shape, codes.dtype))
        assert_allclose(file["codes"], model.transform(ROWS))
        rows[7, 1] += 1
    with pytest.raises(ValueError, match=CHANGED):
        codes.compute()


class Disturbed(LocalStore):
    """Another writer acts as soon as the first chunk has been read."""

    async def get(self, key, *arguments, **options):
        found = await super().get(key, *arguments, **options)
        if key == "c/0/0":
            shutil.copytree("later", self.root, dirs_exist_ok=True)
        return found


@pytest.mark.parametrize("is_append", [True, False])
def test_a_store_that_changes_during_a_fit(is_append, model):
    shutil.copytree(to_zarr("x", ROWS), "later")
    later = zarr.open_array("later", mode="r+")
    if is_append:
        later.append(ROWS)
    else:
        later[0] = 9
    array = zarr.open_array(Disturbed(Path("x").absolute(), read_only=True), mode="r")
    with dask.config.set(num_workers=1), zarr.config.set({"async.concurrency": 1}):
        if is_append:
            assert PCA(2).fit(array).loss_ == pytest.approx(model.loss_)
        else:
            with pytest.raises(ValueError, match=CHANGED):
                PCA(2).fit(array)


def test_passes_do_not_list_the_store(monkeypatch, tune):
    tune(CHANGE_CHECK_SHARE=0, BLOCK_BYTES=1)
    no_free_memory(monkeypatch)
    to_zarr("x", ROWS)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    fitted = KMeans(3, init=ROWS[:3], solver="full", max_iter=5, tol=0).fit(open_data("x")[5:])
    assert fitted.n_passes_ > 4
    assert listed.count(str(Path("x").absolute())) == 3  # to open it, and before and after the fit


def test_workers_notice_a_change(cluster, model):
    codes = model.transform(to_zarr("x", ROWS))
    zarr.open_array("x", mode="r+").append(ROWS)
    assert_allclose(codes[:50].compute(), model.transform(ROWS[:50]))
    later = model.transform("x")
    zarr.open_array("x", mode="r+")[0] = 1
    with pytest.raises(ValueError, match=CHANGED):
        later.compute()
