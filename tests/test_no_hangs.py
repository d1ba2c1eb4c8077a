"""Whatever becomes of the workers, a fit ends: with its result, or with an error."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Status
from helpers import assert_same_model, blobs, in_mid_fit, local_cluster, store
from numpy.testing import assert_allclose

import dkcode

ROWS = blobs(40_000, 16, 20, dtype=np.float32)


@pytest.fixture(autouse=True)
def small_blocks(tune):
    tune(BLOCK_BYTES=200_000)


def ended(work):
    """A hang fails the test, and closing the cluster then frees the thread."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result(timeout=180)
    finally:
        pool.shutdown(wait=False)


def set_status(name, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = False  # or it would be woken at once
    dask_worker.status = Status[name]


@pytest.fixture
def pause(cluster):
    yield lambda addresses: cluster.run(set_status, "paused", workers=addresses)
    cluster.run(set_status, "running")


def minibatch():
    return dkcode.KMeans(20, solver="minibatch", max_iter=3, tol=0, random_state=0, verbose=1)


def rechunked(rows):
    return da.from_array(rows, (-1, 4)).rechunk((100, -1), method="p2p")


def sorted_frame(rows):
    frame = dd.from_pandas(pd.DataFrame(rows).add_prefix("c"), 8)
    return frame.sort_values("c0", shuffle_method="p2p")


@pytest.mark.parametrize(
    "make",
    [
        rechunked,
        pytest.param(lambda rows: 2 * rechunked(rows / 2), marks=pytest.mark.slow),
        pytest.param(sorted_frame, marks=pytest.mark.slow),
        pytest.param(
            lambda rows: da.from_array(rows.reshape(-1, 2, 8), (500, 2, 1)), marks=pytest.mark.slow
        ),
    ],
)
def test_an_input_that_ends_in_a_shuffle(make, cluster, tmp_path):
    rows = ROWS[:4000]
    rows = rows[rows[:, 0].argsort()]
    expected = np.linalg.eigvalsh(np.cov(rows.T))[:-3:-1]
    with dask.config.set({"array.rechunk.method": "p2p"}):
        model = ended(lambda: dkcode.PCA(2).fit(make(rows)))
        codes = ended(lambda: dkcode.write_zarr(model.transform(make(rows)), tmp_path / "codes"))
    assert_allclose(model.explained_variance_, expected, rtol=1e-5)
    assert_allclose(codes[:], (rows - model.mean_) @ model.components_.T, atol=1e-4)


@pytest.mark.slow
def test_a_shuffle_is_done_once_for_all_steps(cluster, tmp_path, tune):
    def noting(chunk):
        with (tmp_path / "reads").open("a") as file:
            file.write(".")
        return chunk

    tune(KEPT_SHARE=0)  # so that the plan has no room to keep the blocks
    columns = da.from_array(ROWS, (-1, 4)).map_blocks(noting, meta=ROWS[:0])
    ended(lambda: minibatch().fit(columns.rechunk((1000, -1), method="p2p")))
    assert (tmp_path / "reads").read_text() == "." * 4


@pytest.mark.slow
def test_all_workers_restart(tmp_path):
    path = store(tmp_path / "x", ROWS, chunks=(3000, 16))
    patient = {"distributed.deploy.lost-worker-timeout": "5m"}
    with dask.config.set(patient), local_cluster(2, is_default=True) as client:
        expected, pids = minibatch().fit(path), client.run(os.getpid).values()
        with in_mid_fit(lambda: [os.kill(pid, signal.SIGKILL) for pid in pids]):
            assert_same_model(ended(lambda: minibatch().fit(path)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 1])
def test_one_worker_pauses(which, cluster, pause, tmp_path):
    path, address = (
        store(tmp_path / "x", ROWS, chunks=(3000, 16)),
        sorted(cluster.nthreads())[which],
    )
    expected = minibatch().fit(path)
    with in_mid_fit(lambda: pause([address])):
        assert_same_model(ended(lambda: minibatch().fit(path)), expected)


@pytest.mark.slow
def test_a_task_leaves_the_worker_that_paused_before_it_began(cluster, pause):
    """dask itself moves tasks only from a worker that has more of them than threads."""
    address = min(cluster.nthreads())

    def pause_at_the_next_task(dask_worker):
        def compute(**message):
            dask_worker.stream_handlers["compute-task"] = usual
            set_status("paused", dask_worker)
            usual(**message)

        usual = dask_worker.stream_handlers["compute-task"]
        dask_worker.stream_handlers["compute-task"] = compute

    data = da.from_array(ROWS[:500], -1).persist(workers=[address])
    expected = dkcode.PCA(2).fit(data)
    cluster.run(pause_at_the_next_task, workers=[address])
    assert_same_model(ended(lambda: dkcode.PCA(2).fit(data)), expected)
    assert cluster.run(lambda dask_worker: dask_worker.status.name)[address] == "paused"


@pytest.mark.slow
def test_every_worker_stays_paused(cluster, pause):
    pause(list(cluster.nthreads()))
    impatient = dask.config.set({"dkcode.worker-timeout": "1s"})
    with impatient, pytest.raises(MemoryError, match="stays paused"):
        ended(lambda: dkcode.PCA(2).fit(ROWS))


@pytest.mark.slow
def test_a_task_that_keeps_killing_its_worker(tmp_path):
    def deadly(chunk, block_id=None):
        if block_id[0] == 3:
            (tmp_path / f"death-{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    (config := tmp_path / "c.yaml").write_text("kind: local\nworkers: 2\ndashboard_port: 0")
    data = da.from_array(ROWS, 3000).map_blocks(deadly, meta=ROWS[:0])
    with dkcode.connect(config), pytest.raises(MemoryError, match="Workers keep dying"):
        ended(lambda: dkcode.KMeans(3).fit(data))
    assert len(list(tmp_path.glob("death-*"))) <= 8


@pytest.mark.slow
def test_more_deaths_can_be_allowed_as_the_error_advises(tmp_path):
    (config := tmp_path / "c.yaml").write_text("kind: local\nworkers: 1\ndashboard_port: 0")
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 20}),
        dkcode.connect(config) as client,
    ):
        assert client.cluster.scheduler.allowed_failures == 20
