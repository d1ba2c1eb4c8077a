"""A store that has lost a chunk is an error, and one that only leaves out zeros is not."""

import shutil

import anndata
import dask.array as da
import numpy as np
import pytest
import xarray
import zarr
from helpers import blobs, counted
from loopback import s3_bucket, web_server
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from dkcode import PCA, open_data, write_zarr
from dkcode.io import stores

ROWS = blobs(40, 3)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.create_group("g")


def cut(path, size):
    with path.open("r+b") as file:
        file.truncate(size)


def zipped(path):
    return shutil.make_archive(path, "zip", path)


HARMS = {
    "deleted": lambda chunk: chunk.unlink(),
    "empty": lambda chunk: cut(chunk, 0),
    "cut": lambda chunk: cut(chunk, chunk.stat().st_size - 9),
}
ROUTES = {
    "path": lambda path: PCA(2).fit(path),
    "array": lambda path: PCA(2).fit(zarr.open_array(path)),
    "group": lambda path: PCA(2).fit("g"),
    "zip": lambda path: PCA(2).fit(zipped(path)),
    "dask": lambda path: PCA(2).fit(da.from_zarr(path) + 1),
    "xarray": lambda path: PCA(2).fit(xarray.DataArray(da.from_zarr(path), dims=("row", "x"))),
    "copy": lambda path: write_zarr(zarr.open_array(path), "copy", overwrite=True),
    "dask copy": lambda path: write_zarr(da.from_zarr(path) + 1, "copy"),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("harm", "shards"), [("deleted", None), ("empty", (10, 3)), ("cut", None), ("cut", (10, 3))]
)
def test_a_harmed_chunk_is_an_error_that_names_the_store(harm, shards, route, tmp_path):
    write_zarr(ROWS, "g/ours", chunks=(5, 3) if shards else (10, 3), shards=shards)
    HARMS[harm](tmp_path / "g/ours/c/3/0")
    with pytest.raises(OSError, match="ours" if harm == "cut" else "ours.*c/3/0"):
        ROUTES[route]("g/ours")


def test_weights_that_have_lost_a_chunk(tmp_path):
    write_zarr(np.ones(40), "weights", chunks=(10,))
    (tmp_path / "weights/c/1").unlink()
    with pytest.raises(OSError, match="weights has lost its chunk c/1"):
        PCA(2).fit(ROWS, sample_weight="weights")


def test_a_chunk_that_is_lost_after_opening(tmp_path):
    codes = PCA(2).fit(ROWS).transform(write_zarr(ROWS, "x", chunks=(10, 3)))
    (tmp_path / "x/c/1/0").unlink()
    with pytest.raises((OSError, ValueError), match=str(tmp_path / "x")):
        codes.compute()


def test_a_store_that_does_not_record_its_shape(tmp_path):
    write_zarr(ROWS, "x", chunks=(10, 3))
    del zarr.open_array("x").attrs["dkcode_shape"]
    (tmp_path / "x/c/3/0").unlink()
    with pytest.raises(OSError, match="delete the array's attribute dkcode_complete"):
        PCA(2).fit("x")
    del zarr.open_array("x").attrs["dkcode_complete"]
    assert not open_data("x").compute()[30:].any()


@pytest.mark.slow
def test_remote_stores(tmp_path):
    write_zarr(ROWS, "x", chunks=(10, 3))
    zarr.create_array("unfilled", shape=(40, 3), chunks=(10, 3), dtype="f4")
    with web_server(tmp_path) as web, s3_bucket("lost") as s3:
        for name in ("x", "unfilled"):
            s3.put(name, f"lost/{name}", recursive=True)
        for url in (f"{web}/x", "s3://lost/x"):
            assert_array_equal(open_data(da.from_zarr(url)).compute(), ROWS)
            assert stores.files_of([zarr.open_array(url, mode="r")]) == [url]
        private = zarr.open_array(url, mode="r", storage_options={"key": "a", "secret": "b"})
        assert stores.files_of([private]) == []
        (tmp_path / "x/c/2/0").unlink()
        s3.rm_file("lost/x/c/2/0")
        for top in (web, "s3://lost"):
            for name, words in (("x", "lost its chunk c/2/0"), ("unfilled", "no chunk at all")):
                with pytest.raises(OSError, match=words):
                    PCA(2).fit(f"{top}/{name}")
                with pytest.raises(OSError, match=words):
                    PCA(2).fit(da.from_zarr(f"{top}/{name}", inline_array=True))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("route", ["path", "group", "zip", "dask", "copy"])
def test_a_store_of_any_origin_with_no_chunk(route, zarr_format):
    group = zarr.create_group("g", zarr_format=zarr_format, overwrite=True)
    group.create_array("theirs", shape=(40, 3), chunks=(10, 2), dtype="f4")
    with pytest.raises(OSError, match=r"theirs.* has no chunk at all"):
        ROUTES[route]("g/theirs")
    group["theirs"][39, 2] = 1
    ROUTES[route]("g/theirs")


def test_an_empty_shard_of_any_origin(tmp_path):
    zarr.create_array("x", data=ROWS, chunks=(5, 3), shards=(10, 3))
    cut(tmp_path / "x/c/1/0", 0)
    for route in ("path", "dask"):
        with pytest.raises(OSError, match="c/1/0 is empty"):
            ROUTES[route]("x")


@pytest.mark.parametrize("shards", [None, (10, 3)])
def test_appended_zeros_are_not_taken_for_a_loss(shards, tmp_path):
    first, more = np.vstack([ROWS, np.zeros((5, 3))]), np.vstack([np.zeros((25, 3)), ROWS[:3]])
    write_zarr(first, "x", chunks=(5, 3) if shards else (10, 3), shards=shards)
    zarr.open_array("x").append(more)
    assert not (tmp_path / "x/c/5/0").exists()
    for data in ("x", da.from_zarr("x")):
        assert_array_equal(open_data(data).compute(), np.vstack([first, more]))
    (tmp_path / "x/c/3/0").unlink()
    with pytest.raises(OSError, match="lost its chunk c/3/0"):
        PCA(2).fit("x")


def test_our_attributes_on_another_programs_array():
    rows = np.vstack([np.zeros((10, 3)), ROWS])
    attributes = dict(write_zarr(rows, "x").attrs)
    zarr.create_array("y", data=rows, chunks=(10, 3), attributes=attributes)
    assert_array_equal(open_data("y").compute(), rows)


@pytest.mark.parametrize("first_column", [0, 1])
def test_parts_of_a_sparse_matrix_that_are_all_zeros(first_column):
    rows = np.zeros((6, 3))
    rows[:, 0] = first_column
    anndata.io.write_elem(zarr.open_group("g"), "X", csr_array(rows))
    assert_array_equal(open_data("g").compute().toarray(), rows)


def test_the_check_reads_no_chunk_twice(tmp_path):
    write_zarr(ROWS, "x", chunks=(10, 3))
    array, reads = counted(tmp_path / "x")
    assert_allclose(open_data(array).compute(), ROWS)
    assert list(reads.values()) == [1] * 4
