"""On a cluster the workers hold the sample and train on it, and a pass costs what they number."""

import asyncio
import os
import signal
import time
import warnings
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import (
    assert_same_model,
    gathered_sizes,
    in_mid_fit,
    local_cluster,
    mixtures,
    room_for_arrays,
    store,
)
from sklearn.base import clone
from zarr.storage import FsspecStore

from dkcode import PCA, CodingScheme, KernelKMeans, KMeans
from dkcode.codebooks import NonNegative
from dkcode.io.sources import ArraySource, shaped
from dkcode.runtime import Budget, Demand, make_plan

ROWS = mixtures(24_000, 16, dtype=np.float32)


@pytest.fixture
def path(tmp_path):
    return store(tmp_path / "x", ROWS, chunks=(3000, 16))


def n_tasks(client):
    return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)


def noting(log):
    """Its batches are worth two workers. It notes which process encodes each half of one."""

    class Noting(NonNegative):
        def encode(self, correlations, gram):
            if len(correlations) == 2000:
                with log.open("a") as file:
                    print(os.getpid(), file=file)
            return super().encode(correlations, gram)

    settings = {"solver": "minibatch", "batch_size": 4000, "tol": 1}
    return CodingScheme(32, codebook=Noting(), random_state=0, **settings)


def on_threads(model, data):
    with dask.config.set(scheduler="threads"):
        return clone(model).fit(data)


def test_no_row_reaches_the_client_and_no_step_is_a_task(cluster, path, monkeypatch):
    model, sizes = KMeans(20, random_state=0), gathered_sizes(cluster, monkeypatch)
    before = n_tasks(cluster)
    model.fit(path)
    assert n_tasks(cluster) - before < 40  # it takes hundreds of steps
    assert sum(sizes) < ROWS.nbytes / 5
    assert_same_model(model, on_threads(model, path))


def test_other_workers_help_with_the_steps(cluster, path, tmp_path):
    model = noting(log := tmp_path / "log").fit(path)
    assert set(map(int, log.read_text().split())) == set(cluster.run(os.getpid).values())
    assert_same_model(model, on_threads(model, path))


def test_a_warning_in_training_reaches_the_caller(cluster):
    class Doubtful(NonNegative):
        def encode(self, correlations, gram):
            if len(correlations) == 600:
                warnings.warn("not sure", RuntimeWarning, stacklevel=1)
            return super().encode(correlations, gram)

    model = CodingScheme(2, codebook=Doubtful(), solver="minibatch", batch_size=600, tol=1)
    for _ in range(3):  # one worker leads twice
        with pytest.warns(RuntimeWarning, match="not sure"):
            model.fit(ROWS[:2400])


def test_the_state_of_training_is_not_sent_back_to_its_worker(cluster, tune):
    tune(visit_seconds=lambda overhead: 0.02)
    rows = da.random.default_rng(0).random((300, 400), chunks=(100, 400))
    model = KMeans(20, solver="minibatch", n_init=2, random_state=0)
    # The atoms take 64 kB.
    limit = dask.config.set({"distributed.admin.large-graph-warning-threshold": "200kB"})
    with limit, warnings.catch_warnings(action="error", category=UserWarning):
        model.fit(rows)
    assert_same_model(model, on_threads(model, rows))


def test_a_fit_whose_time_is_up_before_any_result_does_not_crawl(cluster):
    model, before = KernelKMeans(10, solver="exact", max_time=1e-3), n_tasks(cluster)
    model.set_params(random_state=0).fit(ROWS[:2000])
    assert n_tasks(cluster) - before < 80  # its start takes hundreds of steps


def test_a_worker_must_have_room_to_train():
    rows = ArraySource(shaped((10**6, 64), "f4"))
    budget = Budget(10**11, ((10**9, 1),) * 2)
    assert make_plan(rows, None, Demand(1, training_bytes=4 * 10**8), budget).least_limit > 85e7
    with pytest.raises(MemoryError, match="for each worker"):
        make_plan(rows, None, Demand(1, training_bytes=6 * 10**8), budget)


def test_a_small_worker_can_spill_the_blocks_that_it_keeps():
    rows, budget = ArraySource(shaped((10**7, 64), "f4")), ((8 * 10**8, 1), (8 * 10**9, 1))
    plan = make_plan(rows, None, Demand(1, rereads=True), Budget(10**11, budget))
    assert plan.keep
    assert plan.blocks_kept_together * plan.edges[1] * 256 < 5 * 10**7


def test_the_samples_size_follows_the_workers_memory_alone():
    rows, demand = ArraySource(shaped((10**8, 64), "f4")), Demand(1, wanted_sample=10**7)

    def sample_rows(client, worker, count=2):
        return make_plan(rows, None, demand, Budget(client, ((worker, 1),) * count)).sample_rows

    assert sample_rows(5 * 10**8, 10**10) == sample_rows(10**11, 10**10, count=50) > 10**6
    assert sample_rows(10**11, 10**9) < 10**6


@pytest.mark.parametrize("kind", ["store", "dask", "kept"])
def test_tasks_and_sums_follow_the_workers_not_the_blocks(
    kind, cluster, tmp_path, tune, monkeypatch
):
    tune(BLOCK_BYTES=1)
    sizes, counts = gathered_sizes(cluster, monkeypatch), []
    model = KMeans(2, solver="full", init=ROWS[:2], max_iter=1) if kind == "kept" else PCA(2)
    for n_blocks in (128, 512):
        rows = ROWS[: 4 * n_blocks]
        if kind == "dask":
            data = da.random.default_rng(0).random(rows.shape, chunks=(4, 16))
        else:
            data = store(tmp_path / str(n_blocks), rows, chunks=(4, 16))
        before, sizes[:] = n_tasks(cluster), []
        model.fit(data)
        counts.append((n_tasks(cluster) - before, sum(sizes)))
    (few_tasks, few_bytes), (tasks, n_bytes) = counts
    assert tasks <= min(1.3 * few_tasks, 40)
    assert n_bytes <= 1.5 * few_bytes
    assert_same_model(model, on_threads(model, data))


def test_reads_from_a_server_overlap_as_far_as_memory_allows(path, tune):
    tune(BLOCK_BYTES=1)
    reads = Counter()

    class Far(FsspecStore):
        async def get(self, key, *arguments, **named):
            reads["now"] += key.startswith("c/")
            reads["most"] = max(reads["most"], reads["now"])
            await asyncio.sleep(0.02)
            reads["now"] -= key.startswith("c/")
            return await super().get(key, *arguments, **named)

    far = Far.from_url(f"memory://{path}")
    array = zarr.create_array(far, data=ROWS, chunks=(3000, 16), overwrite=True)
    expected, most = PCA(2).fit(path), []
    for room in ("1GB", "2MB"):
        reads.clear()
        with dask.config.set(num_workers=1), room_for_arrays(room):
            assert_same_model(PCA(2).fit(array), expected)
        most.append(reads["most"])
    assert most[0] >= 4
    assert most[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "mishap"), [("leader", "dies"), ("leader", "pauses"), ("helper", "dies")]
)
def test_training_outlives_a_worker(victim, mishap, path, tmp_path, tune):
    tune(visit_seconds=lambda overhead: 0.1, PROGRESS_DELAY_SECONDS=0, REDRAW_SECONDS=0)
    tune(STAGE_LINE_SECONDS=0, ROLL_CALL_SECONDS=0.3)
    expected = on_threads(model := noting(tmp_path / "log"), path)

    def pause(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9

    def strike():
        held = client.has_what()
        leads = {worker: any("shuffle" in key[0] for key in held[worker]) for worker in held}
        (worker,) = (worker for worker in held if leads[worker] == (victim == "leader"))
        if mishap == "dies":
            os.kill(client.run(os.getpid)[worker], signal.SIGKILL)
        else:
            client.run(pause, workers=[worker])
            time.sleep(0.5)

    with (
        local_cluster(2) as client,
        dask.config.set({"scheduler": client, "dkcode.progress": "log"}),
        in_mid_fit(strike, "train"),
    ):
        assert_same_model(model.fit(path), expected)


@pytest.mark.slow
def test_a_fit_that_fails_stops_its_long_tasks(cluster, tmp_path, tune):
    tune(BLOCK_BYTES=1)
    log = tmp_path / "log"

    def read(block_id):
        with log.open("a") as file:
            print(block_id[0], file=file)
        time.sleep(0.03)
        return ROWS[:4] * (np.nan if block_id[0] == 5 else 1)

    with pytest.raises(ValueError, match="NaN at row 20"):
        PCA(2).fit(da.map_blocks(read, chunks=((4,) * 4096, (16,)), meta=ROWS[:0]))
    cluster.gather([cluster.submit(int, pure=False, workers=[w]) for w in cluster.nthreads()])
    assert len(log.read_text().split()) < 512  # the other worker's task has 1,024
