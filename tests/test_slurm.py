"""The shipped files on a real SLURM. `.ci/with-slurm` provides one."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, assert_same_model, in_mid_fit, store

import dkcode

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("DKCODE_TEST_SLURM" not in os.environ, reason="needs .ci/with-slurm"),
]


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Copy a shipped file, and keep its cluster on this machine's loopback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    store("x.zarr", np.random.default_rng(0).random((40_000, 8)), chunks=(5000, 8))

    def copy(name, extra=""):
        text = (ROOT / "cluster_configs" / name).read_text()
        Path(name).write_text(f"{text}interface: lo\ndashboard_port: 0\n{extra}")
        return name

    return copy


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, [log.read_text() for log in Path().glob("*.out")]
        time.sleep(0.1)


def test_workers_as_jobs_with_one_cancelled(config, tmp_path):
    model = dkcode.KMeans(20, solver="full", max_iter=6, random_state=0, verbose=1)
    expected = dkcode.KMeans(**model.get_params()).fit("x.zarr")

    def cancel_a_job():
        slurm("scancel", slurm("squeue", "-h", "-o", "%i").split()[0])

    with dkcode.connect(config("slurm.yaml", f"shared_directory: {tmp_path}")) as client:
        client.wait_for_workers(2, timeout=120)
        assert all(address.startswith("tls://127.0.0.1:") for address in client.nthreads())
        for pid in (os.getpid(), *client.run(os.getpid).values()):
            open_ports = [c for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]
            assert {port.laddr.ip for port in open_ports} == {"127.0.0.1"}
        with in_mid_fit(cancel_a_job):
            assert_same_model(model.fit("x.zarr"), expected)
    wait_until(lambda: not slurm("squeue", "-h"))
    assert not list(tmp_path.glob(".dkcode-*"))


def test_workers_that_slurm_ends_are_replaced(config, tmp_path):
    model = dkcode.KMeans(20, solver="full", max_iter=30, tol=0, random_state=0, verbose=1)
    expected, ended = dkcode.KMeans(**model.get_params()).fit("x.zarr"), []

    def end_every_job():
        ended.extend(slurm("squeue", "-h", "-o", "%i").split())
        slurm("scancel", *ended)  # the signals of a job's time limit

    path = config("slurm.yaml", f"shared_directory: {tmp_path}\nwait: 3m")
    with dkcode.connect(path) as client:
        client.wait_for_workers(2, timeout=120)
        with in_mid_fit(end_every_job), pytest.warns(UserWarning, match="no workers"):
            assert_same_model(model.fit("x.zarr"), expected)
        client.wait_for_workers(2, timeout=120)
    assert len(ended) == 2
    wait_until(lambda: not slurm("squeue", "-h"))


def test_a_job_that_the_queue_refuses(config, tmp_path):
    path = config("slurm.yaml", f"shared_directory: {tmp_path}\nqueue: nowhere")
    with pytest.raises(OSError, match=r"(?s)did not take.*partition"), dkcode.connect(path):
        pass


def test_a_fit_in_one_allocation_requeues_itself(config):
    settings = {"solver": "full", "max_iter": 25, "tol": 0, "random_state": 0, "verbose": 1}
    expected = dkcode.KMeans(200, **settings).fit("x.zarr")
    line = "kmeans x.zarr -k 200 --solver full --max-iter 25 --tol 0 -v -o m.npz --cluster"
    script = shutil.copy(ROOT / "cluster_configs" / "fit.sbatch", ".")
    job = slurm("sbatch", "--parsable", script, *line.split(), config("allocation.yaml"))
    log = Path(f"slurm-{job}.out")
    wait_until(lambda: log.exists() and "iteration 2," in log.read_text())
    slurm("scancel", "--batch", "--signal=USR1", job)  # as SLURM does before the time limit
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
    assert Path("m.npz.checkpoint").exists()
    wait_until(lambda: not slurm("squeue", "-h"))
    assert_same_model(dkcode.load("m.npz"), expected)
    text = log.read_text()
    assert "stopped by SIGUSR1" in text
    assert text.count("iteration 1,") == 1
    assert "PRIVATE KEY" not in text
