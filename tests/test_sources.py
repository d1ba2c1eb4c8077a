import os
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import blobs, counted, store
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from dkcode import PCA, KMeans
from dkcode.estimators.inputs import open_array
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.plan import Plan
from dkcode.runtime.run import Run

ROWS = blobs(60, 7, dtype=np.float32)
pytestmark = pytest.mark.usefixtures("lazy_memmaps")


def read_back(data, weights, edges, keep):
    plan = Plan(edges, 0, keep, max_tasks=2)
    with Run("test") as run:
        blocks = Blocks.cut(open_array(data), open_array(weights), plan, run.executor).opened(run)
        read = blocks.reduce(lambda block: (block,), run)
    assert [block.start for block in read] == edges[:-1]
    return np.vstack([block.rows for block in read]), np.hstack([block.weights for block in read])


@given(
    st.sampled_from(["dask", "zarr2", "zarr3", "sharded", "from_zarr"]),
    st.tuples(st.integers(3, 70), st.integers(2, 8)),
    st.integers(5, 70),
    st.sets(st.integers(1, 59), max_size=6),
    st.booleans(),
)
def test_blocks_hold_each_row_once_for_any_chunks_and_edges(kind, chunks, weight_chunk, cuts, keep):
    def lay_out(values, chunks):
        if kind == "dask":
            return da.from_array(values, chunks)
        shards = tuple(2 * size for size in chunks) if kind == "sharded" else None
        version = 2 if kind == "zarr2" else 3
        array = zarr.create_array(
            {}, data=values, chunks=chunks, shards=shards, zarr_format=version
        )
        return da.from_zarr(array) * 1 if kind == "from_zarr" else array

    weights = np.arange(60.0)
    data = lay_out(ROWS, chunks), lay_out(weights, (weight_chunk,))
    rows_read, weights_read = read_back(*data, [0, *sorted(cuts), 60], keep)
    assert_array_equal(rows_read, ROWS)
    assert_array_equal(weights_read, weights)


def zipped(folder):
    with zarr.storage.ZipStore(folder / "x.zip", mode="w") as archive:
        zarr.create_array(archive, data=ROWS)
    return zarr.open_array(zarr.storage.ZipStore(folder / "x.zip", mode="r"), mode="r")


def in_group(folder):
    zarr.open_group(folder / "g", mode="w").create_array("x", data=ROWS)
    return zarr.open_group(folder / "g")["x"]


def mapped(folder):
    np.save(folder / "x.npy", np.asfortranarray(np.vstack([ROWS, ROWS])))
    return np.load(folder / "x.npy", mmap_mode="r")[60:]


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: str(store(folder / "x", ROWS, chunks=(9, 3), zarr_format=2, order="F")),
        lambda folder: store(folder / "x", ROWS, chunks=(5, 7), shards=(20, 7)),
        lambda folder: store(folder / "x", ROWS).as_uri(),
        lambda folder: zarr.open_array(store(folder / "x", ROWS), mode="r+"),
        lambda folder: store(folder / "x", ROWS.astype(">f4"), zarr_format=2),
        lambda folder: da.from_zarr(store(folder / "x", ROWS, chunks=(9, 3))),
        lambda folder: np.asfortranarray(ROWS),
        lambda folder: np.repeat(ROWS, 2, axis=0)[::2],
        lambda folder: np.ma.masked_invalid(ROWS),
        zipped,
        in_group,
        mapped,
    ],
)
def test_every_kind_of_source_gives_the_same_fit(make, tmp_path):
    data = make(tmp_path)
    for model in (PCA(3), KMeans(3, random_state=0)):
        expected = model.fit(ROWS).transform(ROWS)
        codes = model.fit(data).transform(data)
        assert isinstance(codes, np.ndarray) == (type(data) in (np.ndarray, np.ma.MaskedArray))
        assert codes.dtype == np.float32
        assert_allclose(codes, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f4", "f8", "g"])
def test_any_real_type_is_taken(dtype):
    rows = np.abs(ROWS * 3).round().astype(dtype)
    for model in (PCA(2), KMeans(2, init=np.eye(2, 7) * [[1], [7]], solver="full")):
        assert model.fit(rows).components_.dtype == ("f4" if dtype in ("f2", "f4") else "f8")
        assert model.loss_ == pytest.approx(model.fit(rows.astype(float)).loss_, rel=1e-5)


def test_float32_sums_are_kept_in_float64():
    rows = np.full((3_000_000, 1), 0.1, np.float32)
    rows[::2] = 0.3
    exact = np.float32(rows.mean(dtype=float))
    assert KMeans(1, solver="full", init=[[9]]).fit(rows).cluster_centers_[0, 0] == exact
    assert PCA(1).fit(rows).mean_[0] == exact


def test_weights_may_be_lazy(tmp_path):
    weights = np.arange(60.0)
    expected = PCA(2).fit(ROWS, sample_weight=weights).components_
    for lazy in (da.from_array(weights, 7), store(tmp_path / "w", weights, chunks=(11,))):
        assert_allclose(PCA(2).fit(ROWS, sample_weight=lazy).components_, expected)


def test_a_memmap_is_sent_by_name(tmp_path):
    (node,) = open_array(mapped(tmp_path)).reads([0, 60]).nodes
    sent = pickle.dumps(node)
    assert len(sent) < ROWS.nbytes / 2
    assert_array_equal(pickle.loads(sent)(), ROWS)


def test_encoding_reads_nothing_until_it_is_computed(tmp_path):
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(10, 7)))
    codes = PCA(2).fit(ROWS).transform(array)
    assert not reads
    codes.compute()
    assert list(reads.values()) == [1] * 6


@pytest.mark.parametrize("wrap", [lambda array: array, da.from_zarr])
def test_one_task_reads_and_summarises_each_block(wrap, tmp_path, tune):
    tune(BLOCK_BYTES=1)
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(4, 7)))
    results = []
    with dask.callbacks.Callback(posttask=lambda key, result, *_: results.append(result)):
        PCA(2).fit(wrap(array))
    assert list(reads.values()) == [1] * 15
    assert len(results) <= 15 + 4 + 1 + 1  # blocks, two levels of the tree, opening the store
    assert not any(isinstance(result, np.ndarray) for result in results)


def test_a_rewritten_store_gives_new_results(tmp_path, cluster):
    path, model = store(tmp_path / "x", ROWS), PCA(2).fit(ROWS)
    held = model.transform(path).persist()
    held.compute()
    store(path, 2 * ROWS, overwrite=True)
    assert_allclose(model.transform(path).compute(), model.transform(2 * ROWS), atol=1e-5)


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = PCA(2).fit(store("x", ROWS))
    lazy = [model.transform(data) for data in ("x", zarr.open_array("x"))]
    os.chdir("..")
    for codes in lazy:
        assert_allclose(codes.compute(), model.transform(ROWS))


def test_a_fit_leaves_its_input_and_the_blas_threads_alone():
    rows = blobs(200_000)
    PCA(2).fit(rows[:9])
    copy, before = rows.copy(), threadpool_info()
    KMeans(100, spherical=True, max_iter=1).fit(rows)
    assert threadpool_info() == before
    assert_array_equal(rows, copy)
