"""Real signals, real kills, failing reads, and S3."""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import numpy as np
import pytest
import zarr
from helpers import CountingStore, assert_same_model, blobs, in_mid_fit, local_cluster, store
from loopback import s3_bucket
from numpy.testing import assert_array_equal

import dkcode
from dkcode.cli.main import main
from dkcode.datasets.fingerprint import fingerprint

ROWS = blobs(30_000, 8, dtype=np.float32)
FIT = "fit kmeans x.zarr -k 30 --solver full --tol 0 --max-iter 12 -o m.npz"
# The real command, with small blocks, slow tasks and frequent checkpoints.
SLOWED = """
import sys, time
from dask.callbacks import Callback
import dkcode.tuning
from dkcode.cli.main import main
dkcode.tuning.BLOCK_BYTES = 100_000
dkcode.tuning.PROGRESS_DELAY_SECONDS = 0
dkcode.tuning.CHECKPOINT_SECONDS = float(sys.argv[1])
dkcode.tuning.WORK_PER_CHECKPOINT = 2
Callback(pretask=lambda *_: time.sleep(0.015)).register()
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, tune):
    monkeypatch.chdir(tmp_path)
    tune(BLOCK_BYTES=100_000)
    store("x.zarr", ROWS, chunks=(3000, 8))


def start(line, pause=0):
    command = [sys.executable, "-c", SLOWED, str(pause), *line.split()]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def undisturbed():
    assert main(FIT.replace("m.npz", "expected.npz").split()) == 0
    return dkcode.load("expected.npz")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_the_same_command_resumes(number):
    expected = undisturbed()
    with start(FIT + " -v", pause=1000) as process:
        log = [next(process.stderr)]
        while "iteration 2" not in log[-1]:
            log.append(next(process.stderr))
        assert not Path("m.npz.checkpoint").exists()
        process.send_signal(number)
        assert "Run it again to go on" in process.stderr.read()
    assert process.returncode == 128 + number
    assert any(" KMeans: " in line and "\r" not in line for line in log)
    assert Path("m.npz.checkpoint").exists()
    assert main(FIT.split()) == 0
    assert_same_model(dkcode.load("m.npz"), expected)
    assert sorted(os.listdir()) == ["expected.npz", "m.npz", "x.zarr"]  # noqa: PTH208


@pytest.mark.slow
def test_a_driver_that_is_killed_at_random_moments():
    expected, rng, checkpoint = undisturbed(), random.Random(0), Path("m.npz.checkpoint")
    for _ in range(3):
        before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        with start(FIT) as process:
            wait_until(lambda t=before: checkpoint.exists() and checkpoint.stat().st_mtime_ns != t)
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert main(FIT.split()) == 0
    assert_same_model(dkcode.load("m.npz"), expected)


@pytest.mark.parametrize("replaces", [False, True])
def test_encode_resumes_without_redoing_blocks(replaces, monkeypatch, capsys):
    model, written, put_in_place = undisturbed(), [], Path.replace
    line = "encode expected.npz x.zarr -o codes.zarr" + " --overwrite" * replaces
    if replaces:
        dkcode.write_zarr(np.arange(3), "codes.zarr")

    def failing(draft, target):
        if Path(target).parent.name == "c":  # a chunk
            if len(written) == limit:
                raise OSError("No space left on device")
            written.append(target)
        return put_in_place(draft, target)

    monkeypatch.setattr(Path, "replace", failing)
    with dask.config.set(num_workers=1):
        limit = 2
        assert main(line.split()) == 1
        if replaces:
            assert zarr.open_array("codes.zarr").shape == (3,)
        else:  # the unfinished codes of one model are not finished by another
            dkcode.KMeans(2).fit(ROWS).save("other.npz")
            assert main(line.replace("expected", "other").split()) == 1
            assert "already exists" in capsys.readouterr().err
        limit = None
        assert main(line.split()) == 0
    codes = zarr.open_array("codes.zarr")
    assert len(written) == codes.nchunks > 2
    assert_array_equal(codes[:], model.predict(ROWS))
    assert not list(Path().glob("*.partial"))


def test_encode_finishes_a_store_that_the_first_release_began():
    model, facts = undisturbed(), fingerprint(dkcode.open_data("x.zarr").source)
    first_facts = json.dumps(dict(list(facts.items())[:5])).encode()
    job = hashlib.sha256(Path("expected.npz").read_bytes() + first_facts).hexdigest()
    labels, marks = model.predict(ROWS), {"dkcode_complete": False, "dkcode_job": job}
    layout = {"shape": labels.shape, "dtype": labels.dtype, "chunks": (10_000,)}
    zarr.create_array("codes", **layout, attributes=marks)[:10_000] = -5
    Path(f"codes/c/1.{'0' * 32}.partial").write_text("half a chunk")
    assert main(["encode", "expected.npz", "x.zarr", "-o", "codes"]) == 0
    assert_array_equal(zarr.open_array("codes")[:], np.r_[[-5] * 10_000, labels[10_000:]])
    assert not list(Path().rglob("*.partial"))


def test_a_passing_read_error_is_retried():
    class Flaky(CountingStore):
        async def get(self, key, *arguments, **named):
            value = await super().get(key, *arguments, **named)
            if key == "c/4/0" and self.reads[key] < 3:
                raise ConnectionResetError
            return value

    flaky = Flaky(Path("x.zarr").absolute())
    found = dkcode.PCA(2).fit(zarr.open_array(flaky, mode="r"))
    assert flaky.reads["c/4/0"] == 3
    assert_same_model(found, dkcode.PCA(2).fit("x.zarr"))


@pytest.mark.slow
def test_workers_that_die_leave_and_join_in_mid_pass(tmp_path):
    def deadly(chunk, block_id=None):
        marks = [tmp_path / f"read-{block_id}-{turn}" for turn in range(99)]
        turn = next(turn for turn, mark in enumerate(marks) if not mark.exists())
        marks[turn].touch()
        if (block_id[0], turn) in ((3, 0), (7, 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    data = dask.array.from_zarr(tmp_path / "x.zarr")
    model = dkcode.KMeans(8, solver="minibatch", max_iter=3, random_state=0)
    expected = dkcode.KMeans(**model.get_params()).fit(data)
    impatient = dask.config.set({"distributed.comm.timeouts.connect": "3s"})
    with impatient, local_cluster(2, is_default=True) as client:
        client.cluster.scale(3)
        assert_same_model(model.fit(data.map_blocks(deadly, meta=ROWS[:0])), expected)
    assert (tmp_path / "read-(7, 0)-1").exists()


def test_an_interrupted_fit_leaves_no_tasks(cluster):
    def interrupt():
        raise KeyboardInterrupt

    model = dkcode.KMeans(8, verbose=1)
    # A notebook keeps the traceback too.
    with in_mid_fit(interrupt), pytest.raises(KeyboardInterrupt) as kept:
        model.fit(Path("x.zarr"))
    wait_until(
        lambda: not cluster.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    )
    assert kept.traceback
    assert model.predict(ROWS[:5]).shape == (5,)


@pytest.fixture
def bucket():
    with s3_bucket() as system:
        yield system


def test_data_models_and_checkpoints_on_s3(bucket, capsys):
    expected = undisturbed()
    assert main(["convert", "x.zarr", "s3://bucket/x.zarr"]) == 0
    fit = FIT.replace("x.zarr", "s3://bucket/x.zarr").replace("m.npz", "s3://bucket/m.npz")
    capsys.readouterr()
    assert main([*fit.split(), "--json"]) == 0
    assert {"loss", "passes", "seconds", "rows_per_second", "peak_memory"} < {
        *json.loads(capsys.readouterr().out)
    }
    assert_same_model(dkcode.load("s3://bucket/m.npz"), expected)
    encode = "encode s3://bucket/m.npz s3://bucket/x.zarr -o s3://bucket/{} --overwrite"
    assert [main(encode.format(name).split()) for name in ("codes", "codes", "x.zarr")] == [0, 0, 1]
    assert_array_equal(zarr.open_array("s3://bucket/codes", mode="r")[:], expected.predict(ROWS))
    assert bucket.ls("bucket", refresh=True) == ["bucket/codes", "bucket/m.npz", "bucket/x.zarr"]

    array = zarr.open_array(
        "s3://bucket/x.zarr", mode="r", storage_options={"key": "testing", "secret": "very-secret"}
    )
    dkcode.PCA(2).fit(array, checkpoint="s3://bucket/c").save("s3://bucket/p.npz")
    assert not any(b"very-secret" in bucket.cat(f"bucket/{name}") for name in ("c", "p.npz"))
    with pytest.raises(ValueError, match="n_components is 2 there"):
        dkcode.PCA(3).fit(array, checkpoint="s3://bucket/c")
