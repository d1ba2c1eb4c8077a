"""Start a cluster, listening on loopback or with TLS, and always stop it."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Security

from dkcode import places, tuning
from dkcode.cluster.config import Config, plain_word, read_config
from dkcode.extras import require
from dkcode.runtime import machine_memory
from dkcode.runtime.tls import contain_errors
from dkcode.signals import stopping_on_signals

# dask's dashboards and workers' web servers have no login, and listen everywhere by default.
_LOOPBACK = "127.0.0.1"
_QUIET_WORKER = ["--dashboard-address", f"{_LOOPBACK}:0"]
_LOOPBACK_LINK = {"distributed.dashboard.link": f"http://{_LOOPBACK}:{{port}}/status"}
_FAILURES = "distributed.scheduler.allowed-failures"


@contextmanager
def connect(cluster: places.Place) -> Iterator[Client]:
    """Run the fits inside a `with` block on a cluster, and print its dashboard's link.

    `cluster` is a file like those in cluster_configs, a scheduler's address, or a scheduler file.
    A cluster that this starts is stopped on the way out; an existing one is left running.
    """
    config = read_config(cluster)
    contain_errors()  # before any fit does, as workers come and go while a cluster starts
    with stopping_on_signals(), ExitStack() as stack:
        if config.wait is not None:
            stack.enter_context(dask.config.set({"dkcode.worker-timeout": config.wait}))
        if config.kind == "existing":
            client = stack.enter_context(_join(config))
        else:
            failures = max(dask.config.get(_FAILURES), tuning.LEAST_ALLOWED_FAILURES)
            stack.enter_context(dask.config.set(_LOOPBACK_LINK | {_FAILURES: failures}))
            start = {"local": _local, "allocation": _allocation}.get(config.kind, _batch)
            client = stack.enter_context(Client(start(config, stack)))
        print(f"dkcode: dashboard at {places.shown(client.dashboard_link)}", file=sys.stderr)
        yield client


def batch_options(config: Config, shared_directory: str) -> dict[str, Any]:
    """dask-jobqueue's arguments for one job, which is one worker."""
    return {
        "cores": config.threads,
        "processes": 1,
        "memory": f"{config.memory}B",
        "queue": config.queue,
        "account": config.account,
        "walltime": config.walltime,
        "interface": config.interface,
        "job_name": "dkcode-worker",
        "job_extra_directives": list(config.directives),
        "log_directory": config.log_directory,
        "python": shlex.quote(sys.executable),
        "worker_extra_args": list(_QUIET_WORKER),
        "security": _keys_in(Path(plain_word(shared_directory))),
    }


def _join(config: Config) -> Client:
    seconds, security = tuning.JOIN_SECONDS if config.wait is None else config.wait, None
    if config.tls_key:
        files = {"tls_client_cert": config.tls_cert, "tls_client_key": config.tls_key}
        security = Security(tls_ca_file=config.tls_ca_file, require_encryption=True, **files)
    deadline, file = time.monotonic() + seconds, config.scheduler_file
    while file and not Path(file).exists():
        if time.monotonic() > deadline:  # dask would wait for ever
            raise TimeoutError(f"No scheduler wrote {file} in {seconds:g} s.")
        time.sleep(tuning.CLUSTER_POLL_SECONDS)
    return Client(config.address, scheduler_file=file, security=security, timeout=seconds)


def _local(config: Config, stack: ExitStack) -> Any:
    least, most = config.workers or (None, None)
    setting = {"distributed.deploy.lost-worker-timeout": tuning.LOST_WORKER_TIMEOUT}
    stack.enter_context(dask.config.set(setting))
    cluster = LocalCluster(
        n_workers=most,
        threads_per_worker=config.threads,
        memory_limit=config.memory or "auto",
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:{config.dashboard_port}",
        worker_dashboard_address=f"{_LOOPBACK}:0",
    )
    stack.enter_context(cluster)
    if least != most:
        cluster.adapt(minimum=least, maximum=most)
    return cluster


def _batch(config: Config, stack: ExitStack) -> Any:
    on_interrupt = signal.getsignal(signal.SIGINT)
    jobqueue = require("dask_jobqueue", "A SLURM or PBS cluster", "cluster")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, on_interrupt)  # its import makes Ctrl-C exit with status 0
    # The workers read their keys from this folder, which only its owner can open.
    home = config.shared_directory or Path.home()
    shared = tempfile.TemporaryDirectory(prefix=".dkcode-", dir=home)
    options = batch_options(config, stack.enter_context(shared))
    cluster = (jobqueue.SLURMCluster if config.kind == "slurm" else jobqueue.PBSCluster)(
        scheduler_options={"dashboard_address": f"{_LOOPBACK}:{config.dashboard_port}"}, **options
    )
    stack.enter_context(cluster)

    async def try_a_job() -> None:  # when scaling, dask only logs that the queue refused one
        job = cluster.job_cls(cluster.scheduler_address, name="trial", **options)
        await job.start()
        await job.close()

    try:
        cluster.sync(try_a_job)
    except (RuntimeError, OSError) as error:
        cause = str(error).rpartition("stderr:")[2].strip()
        raise OSError(f"The batch system did not take a worker's job: {cause}") from error
    least, most = config.workers or (1, 1)
    cluster.adapt(minimum=least, maximum=most)  # scale() would not replace a job that has ended
    return cluster


def _allocation(config: Config, stack: ExitStack) -> Any:
    """The scheduler runs here, and a worker in each of the job's tasks."""
    if "SLURM_JOB_ID" not in os.environ:
        raise ValueError("kind: allocation works only inside a SLURM job; see fit.sbatch.")
    keys, host = _new_keys(), None if config.interface else socket.gethostname()
    cluster = LocalCluster(
        n_workers=0,
        host=host,
        interface=config.interface,
        protocol="tls://",
        security=keys,
        dashboard_address=f"{_LOOPBACK}:{config.dashboard_port}",
    )
    cpus = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    command = ["srun", "--no-kill", "--kill-on-bad-exit=0", f"--cpus-per-task={cpus}"]
    command += [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    command += ["--nthreads", str(config.threads or cpus), *_QUIET_WORKER]
    command += ["--death-timeout", str(tuning.WORKER_JOIN_SECONDS)]
    command += ["--memory-limit", str(config.memory or _memory_of_a_task(cpus))]
    command += ["--interface", config.interface] if config.interface else []
    # Unlike a command line, an environment is hidden from other users.
    secrets = {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": keys.tls_ca_file,
        "DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT": keys.tls_worker_cert,
        "DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY": keys.tls_worker_key,
        "DASK_LOGGING__DISTRIBUTED": "warning",
    }
    stack.callback(cluster.close)
    step = stack.enter_context(subprocess.Popen(command, env=os.environ | secrets, stdout=2))
    stack.callback(_end_step, step, cluster)
    while not cluster.scheduler.workers:
        if step.poll() is not None:
            raise OSError(f"srun ended with status {step.returncode} before a worker arrived.")
        time.sleep(tuning.CLUSTER_POLL_SECONDS)
    return cluster


def _end_step(step: subprocess.Popen[bytes], cluster: Any) -> None:
    cluster.close()  # which tells the workers to leave
    try:
        step.wait(tuning.WORKER_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        step.terminate()


def _memory_of_a_task(cpus: int) -> int:
    if megabytes := os.environ.get("SLURM_MEM_PER_CPU"):
        return int(megabytes) * 2**20 * cpus
    node = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or machine_memory()
    # The client takes a share as large as one worker's.
    return node * cpus // (int(os.environ.get("SLURM_CPUS_ON_NODE", cpus)) + cpus)


def _keys_in(folder: Path) -> Security:
    keys, cert, key = _new_keys(), folder / "cert.pem", folder / "key.pem"
    cert.write_text(keys.tls_worker_cert)
    key.touch(0o600)
    key.write_text(keys.tls_worker_key)
    roles = "client", "scheduler", "worker"
    files = {f"tls_{role}_{path.stem}": str(path) for role in roles for path in (cert, key)}
    return Security(require_encryption=True, tls_ca_file=str(cert), **files)


def _new_keys() -> Security:
    require("cryptography", "TLS between hosts", "cluster")
    return Security.temporary()
