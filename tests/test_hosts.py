"""Fits on four hosts with TLS, over a link that is delayed, cut and healed."""

import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import dask
import hosts
import numpy as np
import psutil
import pytest
from conftest import tuned
from distributed import get_client
from helpers import assert_same_model, in_mid_fit, mixtures, store

import dkcode

pytestmark = pytest.mark.slow

FAR, DELAY = 3, 0.01  # the host whose link is delayed, and by how many seconds each way
WORKERS = (1, 2, 3)
SETTINGS = {
    "distributed.scheduler.worker-ttl": "3s",  # how often dask looks; it waits 5 s at least
    "distributed.comm.timeouts.connect": "5s",
    "distributed.comm.timeouts.tcp": "11s",  # the least that dask takes
}
MODELS = {
    "kmeans": lambda: dkcode.KMeans(20, random_state=0, verbose=1),
    # Its batches are worth two workers, which then call each other directly.
    "nmf": lambda: dkcode.NMF(
        32, solver="minibatch", batch_size=6000, tol=1, random_state=0, verbose=1
    ),
    "minibatch": lambda: dkcode.KMeans(
        20, solver="minibatch", max_iter=3, tol=0, random_state=0, verbose=1
    ),
    "pca": lambda: dkcode.PCA(3),
}


class Cut(NamedTuple):
    """Once a fit has logged the words, cut off the first of these hosts to pass that many bytes."""

    model: str
    among: tuple
    words: str
    after_bytes: int = 0


BETWEEN_PASSES = Cut("kmeans", (FAR,), "iteration")
IN_TRAINING = Cut("nmf", WORKERS, "train", after_bytes=100_000)


@pytest.fixture(scope="module")
def four_hosts():
    if reason := hosts.why_not():
        pytest.skip(reason)
    with hosts.network(4) as machines, hosts.cluster(machines, SETTINGS) as cluster:
        machines[FAR].link.delay = DELAY
        yield cluster


@pytest.fixture
def cluster(four_hosts):
    four_hosts.mend()
    for host in four_hosts.hosts:
        host.log.write_text("")
    yield four_hosts
    print(hosts.logs(four_hosts.hosts))  # shown if the test has failed


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rows = mixtures(120_000, 16, dtype=np.float32)  # more than a sample, so that passes follow
    return store(tmp_path_factory.mktemp("hosts") / "x.zarr", rows, chunks=(10_000, 16))


def fit(name, path):
    """With small blocks, and a line in the log as soon as a stage begins."""
    pauses = {"PROGRESS_DELAY_SECONDS": 0, "REDRAW_SECONDS": 0, "STAGE_LINE_SECONDS": 0}
    numbers = {"BLOCK_BYTES": 700_000, "visit_seconds": lambda overhead: 0.2, **pauses}
    with tuned(**numbers), dask.config.set({"dkcode.progress": "log"}):
        return MODELS[name]().fit(path)


on_threads = cache(fit)


@contextmanager
def partition(cut, links, until):
    """Cut a link during the fit in this block. Heal it when `until(number)`, or at the end.

    Yields a dict, which gets the number of the host that was cut off, and the log up to then.
    """
    lost, ended = {}, threading.Event()

    def heal_in_time(log):
        while not lost and not ended.wait(0.005):
            lost.update({number: log.getvalue() for number in cut.among if links[number].is_cut})
        while not ended.wait(0.05):
            if until(*lost):
                return links[min(lost)].heal()

    def begin():
        hosts.cut_first([links[number] for number in cut.among], cut.after_bytes)

    with ThreadPoolExecutor(1) as pool, in_mid_fit(begin, cut.words):
        healing = pool.submit(heal_in_time, sys.stderr)
        try:
            yield lost
        finally:
            ended.set()
            for link in links:
                link.heal()
        healing.result()


def fit_with_partition(cluster, cut, path, until):
    """Check the model, and return the address of the worker that was cut off."""
    links = [host.link for host in cluster.hosts]

    def disturbed():
        with partition(cut, links, until) as lost:
            return fit(cut.model, path), lost

    expected, dropped = on_threads(cut.model, path), [link.dropped for link in links]
    model, lost = cluster.run(disturbed)
    assert lost, "the fit ended before any link had passed that many bytes"
    ((number, log),) = lost.items()
    if cut.after_bytes:
        assert cut.words in log.splitlines()[-1], "the bytes ran out in a later stage"
    assert links[number].dropped > dropped[number]
    assert_same_model(model, expected)
    return cluster.workers[number]


def endpoint(address):
    ip, port = address.removeprefix("tls://").split(":")
    return ip, int(port)


def test_each_host_has_its_own_network_and_the_same_dkcode(cluster):
    def facts():
        ips = {a.address for all_ in psutil.net_if_addrs().values() for a in all_}
        return {ip for ip in ips if "." in ip}, dkcode.__file__

    found = {cluster.address: cluster.run(facts)} | cluster.run(lambda: get_client().run(facts))
    assert len(found) == 4
    for address, (ips, file) in found.items():
        assert ips == {"127.0.0.1", endpoint(address)[0]}
        assert file == dkcode.__file__


def test_every_server_requires_tls(cluster):
    servers, cert, key = [cluster.address, *cluster.workers.values()], cluster.cert, cluster.key

    def greeting(address, tls, with_key):
        """dask's servers speak first, to those whom they accept."""
        line = socket.create_connection(endpoint(address), timeout=30)
        try:
            if tls:
                context = ssl.create_default_context(cafile=cert)
                context.check_hostname = False
                if with_key:
                    context.load_cert_chain(cert, key)
                line = context.wrap_socket(line)
            else:
                line.sendall(b"plain words")
            return line.recv(1000)
        except ssl.SSLError, ConnectionError:
            return b""
        finally:
            line.close()

    def open_ports():
        listening = [c.laddr for c in psutil.net_connections("tcp") if c.status == "LISTEN"]
        return {tuple(port) for port in listening if port.ip != "127.0.0.1"}

    for host, address in zip(cluster.hosts, servers, strict=True):
        assert host.run(open_ports) == {endpoint(address)}
        assert b"pickle-protocol" in cluster.hosts[0].run(greeting, address, True, True)
        assert b"pickle-protocol" not in cluster.hosts[0].run(greeting, address, True, False)
        assert b"pickle-protocol" not in cluster.hosts[0].run(greeting, address, False, False)
    version = cluster.run(lambda: get_client().scheduler_comm.comm.extra_info["cipher"][1])
    assert version in ("TLSv1.2", "TLSv1.3")


def test_the_delay_is_real(cluster):
    def round_trip(address):
        start = time.monotonic()
        with socket.create_connection(endpoint(address), timeout=30):
            return time.monotonic() - start

    trips = [cluster.hosts[0].run(round_trip, cluster.workers[FAR]) for _ in range(5)]
    assert min(trips) >= 2 * DELAY


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_over_the_delayed_link(name, cluster, path):
    def n_tasks_run():
        return get_client().run(lambda dask_worker: dask_worker.state.executed_count)

    expected, before, far = on_threads(name, path), cluster.run(n_tasks_run), cluster.workers[FAR]
    assert_same_model(cluster.run(fit, name, path), expected)
    assert cluster.run(n_tasks_run)[far] > before[far]


@pytest.mark.parametrize("cut", [BETWEEN_PASSES, IN_TRAINING], ids=lambda cut: cut.words)
def test_a_partition_that_heals_in_time(cut, cluster, path):
    fit_with_partition(cluster, cut, path, until=lambda _: time.sleep(1) or True)
    assert cluster.run(hosts.worker_addresses) == set(cluster.workers.values())


@pytest.mark.parametrize(
    ("cut", "heals_in_the_fit"),
    [(BETWEEN_PASSES, True), (IN_TRAINING, False)],
    ids=["iteration", "train"],
)
def test_a_partition_that_outlasts_the_schedulers_patience(cut, heals_in_the_fit, cluster, path):
    workers = cluster.workers

    def is_over(number):
        return heals_in_the_fit and workers[number] not in hosts.worker_addresses()

    lost = fit_with_partition(cluster, cut, path, until=is_over)
    events = cluster.run(lambda: get_client().get_events("scheduler"))
    assert any(e["action"] == "worker-ttl-timed-out" and lost in e["workers"] for _, e in events)
    assert_same_model(cluster.run(fit, "pca", path), on_threads("pca", path))
    cluster.mend()  # dask takes no worker back, so its host starts another
    assert cluster.run(hosts.worker_addresses) == set(cluster.workers.values())
    assert_same_model(cluster.run(fit, "pca", path), on_threads("pca", path))
