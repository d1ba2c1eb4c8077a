import os
import signal
import sys
import time
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import blobs, in_mid_fit, local_cluster, store
from numpy.testing import assert_allclose, assert_array_equal

import dkcode
from dkcode import PCA, KMeans

ROWS = blobs(40_000, 8, dtype=np.float32)


@pytest.fixture(autouse=True)
def small_blocks(tune, lazy_memmaps):
    tune(BLOCK_BYTES=200_000)


def mapped(folder):
    np.save(folder / "x.npy", ROWS)
    return np.load(folder / "x.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: ROWS,
        lambda folder: store(folder / "x", ROWS, chunks=(3000, 8)),
        lambda folder: da.from_zarr(store(folder / "x", ROWS, chunks=(3000, 4))),
        lambda folder: da.from_array(ROWS, 3000).persist(),
        lambda folder: da.from_array(ROWS, 3000).persist() * 1,
        mapped,
    ],
)
@pytest.mark.parametrize("progress", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workers_give_what_threads_give(make, progress, cluster, tmp_path):
    weights = np.arange(len(ROWS)) % 3
    for model in (PCA(3), KMeans(5, solver="full", init=ROWS[:5], max_iter=3)):
        with dask.config.set(scheduler="threads"):
            expected = model.fit(ROWS, sample_weight=weights).transform(ROWS)
        (folder := tmp_path / type(model).__name__).mkdir()
        data = make(folder)
        with dask.config.set({"dkcode.progress": progress}):
            codes = model.fit(data, sample_weight=weights).transform(data)
            assert_allclose(dkcode.write_zarr(codes, folder / "codes")[:], expected, atol=1e-4)


def test_the_workers_read_and_nothing_stays_behind(cluster):
    def refuse_in(pid, chunk):
        assert os.getpid() != pid
        return chunk

    data = da.from_array(ROWS, 3000).map_blocks(partial(refuse_in, os.getpid()), meta=ROWS[:0])
    KMeans(5).fit(data)

    def fit_tasks(dask_scheduler):
        return [key for key in dask_scheduler.tasks if "read" in str(key) or "KMeans" in str(key)]

    deadline = time.monotonic() + 20
    while cluster.run_on_scheduler(fit_tasks):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_workers_in_another_folder(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("x", ROWS, chunks=(3000, 8))
    assert_allclose(PCA(2).fit("x").components_, PCA(2).fit(ROWS).components_, atol=1e-6)
    # Here the relative path is inside the user's graph, where a worker would read it as zeros.
    relative = da.from_zarr(zarr.open_array("x", mode="r"))
    assert_allclose(PCA(2).fit(relative).mean_, ROWS.mean(axis=0, dtype=float), atol=1e-6)
    assert_array_equal(dkcode.write_zarr(relative + 1, "copy")[:], ROWS + 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("model", [PCA(2), KMeans(2)])
def test_a_store_that_only_the_client_sees(model, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("x", ROWS)
    with pytest.raises(FileNotFoundError, match="A worker cannot see"):
        model.fit("/proc/self/cwd/x")  # an absolute path that differs between processes


@pytest.mark.parametrize("progress", [False, True])
def test_a_bad_value_is_reported_from_a_worker(progress, cluster):
    rows = ROWS.copy()
    rows[31_000, 2] = np.nan
    with (
        dask.config.set({"dkcode.progress": progress}),
        pytest.raises(ValueError, match="NaN at row 31000, column 2"),
    ):
        KMeans(3).fit(da.from_array(rows, 3000))


def test_the_budget_is_the_workers(cluster):
    with pytest.raises(MemoryError, match=r"each worker .* which has 2GB"):
        PCA(2).fit(da.ones((10**7, 50), chunks=-1))


@pytest.mark.slow
def test_kept_blocks_survive_their_worker(tmp_path):
    path = store(tmp_path / "x", ROWS, chunks=(3000, 8))
    model = KMeans(5, solver="full", init=ROWS[:5], max_iter=4, verbose=1)
    with local_cluster(2) as client, dask.config.set(scheduler=client):
        expected = model.fit(path).components_

        def restart_a_worker():
            holders = client.has_what()
            fullest = max(holders, key=lambda worker: len(holders[worker]))
            os.kill(client.run(os.getpid)[fullest], signal.SIGKILL)

        with in_mid_fit(restart_a_worker):
            assert_array_equal(model.fit(path).components_, expected)


@pytest.mark.slow
def test_workers_do_without_scikit_learn(tmp_path):
    """With pandas, it would take 100 MB of each."""
    path = store(tmp_path / "x", np.abs(ROWS[:6000]), chunks=(3000, 8))
    with local_cluster(1) as client, dask.config.set(scheduler=client):
        for model in (KMeans(3), PCA(3), dkcode.NMF(3), dkcode.KernelKMeans(3, solver="exact")):
            model.fit(path).transform(path).compute()
            assert not any(client.run(lambda: "sklearn" in sys.modules).values()), model
