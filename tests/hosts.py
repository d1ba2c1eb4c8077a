"""Hosts in network namespaces, with links that can be delayed or cut, and a TLS cluster on them.

    with hosts.network(4) as machines, hosts.cluster(machines) as cluster:
        machines[3].link.delay = 0.01
        seconds = cluster.run(timed_fit, "data.zarr")  # in host 0, inside dkcode.connect
        print(seconds, machines[3].link.relayed)

A host's only way out is a TUN device, and one process passes packets between those. So no kernel
needs netem, and the machine's own network is never touched. The namespaces have no names: they
end with their processes, which end with the process that made them, even if that one is killed.
The hosts share the file system and the cores.
"""

import ctypes
import heapq
import importlib.util
import itertools
import mmap
import os
import pickle
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

SUBNET = "10.0.0."
MTU = 9000  # as in most clusters; and the relay's cost is by the packet
PATIENCE = 120  # seconds, after which a call or a wait counts as a hang
_TUN, _TUNSETIFF, _BARE_IP_PACKETS = "/dev/net/tun", 0x400454CA, 0x1001
_NEVER = 2**62


def why_not():
    """Why hosts cannot be made on this machine, or None if they can."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    if os.geteuid():
        return "network namespaces need root"
    for program, package in {"unshare": "util-linux", "ip": "iproute2"}.items():
        if not shutil.which(program):
            return f"needs {program}, from the package {package}"
    trial = ["unshare", "--net", "ip", "tuntap", "add", "mode", "tun"]
    if (done := subprocess.run(trial, capture_output=True, text=True)).returncode:
        return f"cannot make a network namespace with a TUN device: {done.stderr.strip()}"
    return None


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {PATIENCE} s for {what}.")
        time.sleep(0.05)


class Link(ctypes.Structure):
    """Joins a host to the others. It lies in shared memory, so it works as an argument of `run`.

    Set `delay`, in seconds each way. `sent`, `received` and `dropped` count bytes of IP packets.
    """

    _fields_ = (
        ("delay", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("sent", "received", "dropped", "_cut_at")),
        ("_is_in_race", ctypes.c_bool),
    )

    @classmethod
    def at(cls, path):
        with Path(path).open("r+b") as file:
            link = cls.from_buffer(mmap.mmap(file.fileno(), 0))
        link.path = path
        return link

    def __reduce__(self):
        return Link.at, (self.path,)

    @property
    def relayed(self):
        return self.sent + self.received

    @property
    def is_cut(self):
        return self.relayed >= self._cut_at

    def cut(self, after_bytes=0):
        """Drop all packets, without a word to either end, once that many more bytes have passed."""
        self._cut_at = self.relayed + after_bytes

    def heal(self):
        self._cut_at, self._is_in_race = _NEVER, False


def cut_first(links, after_bytes):
    """Cut only the first link to pass that many more bytes, as dask chooses who does the work."""
    for link in links:
        link._is_in_race = True
        link.cut(after_bytes)


class Host:
    """A process in a network namespace of its own, which runs what it is sent."""

    def __init__(self, number, folder, stack):
        self.number, self.ip, self.folder = number, f"{SUBNET}{number + 1}", folder
        self.log = folder / f"host-{number}.log"
        (path := folder / f"link-{number}").write_bytes(bytes(Link(_cut_at=_NEVER)))
        self.link = Link.at(path)
        self._socket, theirs = map(stack.enter_context, socket.socketpair())
        self._calls = stack.enter_context(Connection(os.dup(self._socket.fileno())))
        arguments = ["host", self.ip, theirs.fileno()]
        self._process = _spawn(["unshare", "--net"], arguments, [theirs.fileno()], self.log, stack)
        theirs.close()

    def run(self, function, *args, timeout=PATIENCE):
        """Call a function in this host, and return its result or raise its error."""
        self._calls.send_bytes(cloudpickle.dumps((partial(function, *args), timeout)))
        try:
            if not self._calls.poll(timeout + 15):  # its own alarm should have ended the call
                raise EOFError
            result, trace = pickle.loads(self._calls.recv_bytes())
        except BaseException as error:
            self._calls.close()  # or the next call would get this one's answer
            error.add_note(f"Host {self.number} did not answer:\n{self.log.read_text()}")
            raise
        if trace:
            result.add_note(f"In host {self.number}:\n{trace}")
            raise result
        return result

    def start(self, name, command, env):
        """Start a program in this host, in place of an earlier one of that name."""
        self.run(_start, name, command, env)

    def _device(self):
        if not (devices := socket.recv_fds(self._socket, 1, 1)[1]):
            raise OSError(f"Host {self.number} did not start:\n{self.log.read_text()}")
        return devices[0]


@contextmanager
def network(n_hosts=4):
    """Yield a list of hosts that reach each other, and nothing else."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dkcode-hosts-")))
        hosts = [Host(number, folder, stack) for number in range(n_hosts)]
        devices, arguments = [], ["relay"]
        for host in hosts:
            devices.append(host._device())
            stack.callback(os.close, devices[-1])
            arguments += [host.ip, devices[-1], host.link.path]
        _spawn([], arguments, devices, hosts[0].log, stack)
        yield hosts


class Cluster:
    """A scheduler in host 0, and a worker of one thread in each of the others."""

    def __init__(self, hosts, settings, nanny):
        from distributed import Security

        self.hosts, self._nanny, self._ports = hosts, nanny, itertools.count(9000)
        self.address, self.workers = f"tls://{hosts[0].ip}:8786", {}
        keys, folder = Security.temporary(), hosts[0].folder
        self.cert, self.key, self.file = folder / "cert.pem", folder / "key.pem", folder / "c.yaml"
        self.cert.write_text(keys.tls_worker_cert)
        self.key.write_text(keys.tls_worker_key)
        self.file.write_text(
            f"kind: existing\naddress: {self.address}\nwait: {PATIENCE}s\n"
            f"tls_ca_file: {self.cert}\ntls_cert: {self.cert}\ntls_key: {self.key}\n"
        )
        # The client gets none of these, so that it has only the file, as a user has.
        settings = {
            "temporary-directory": folder,
            "distributed.comm.require-encryption": True,
            "distributed.comm.tls.ca-file": self.cert,
            "distributed.comm.tls.scheduler.cert": self.cert,
            "distributed.comm.tls.scheduler.key": self.key,
            "distributed.comm.tls.worker.cert": self.cert,
            "distributed.comm.tls.worker.key": self.key,
        } | settings
        self._env = {
            "DASK_" + name.upper().replace(".", "__").replace("-", "_"): str(value)
            for name, value in settings.items()
        }
        self._start(hosts[0], "scheduler", "--port", "8786", "--no-jupyter")
        self._start_workers(hosts[1:])

    def run(self, function, *args, timeout=PATIENCE):
        """Call a function in host 0, inside `dkcode.connect`. `get_client()` gives the client."""
        return self.hosts[0].run(_connected, self.file, function, args, timeout=timeout)

    def mend(self):
        """Heal all links, and replace the workers that were given up, as a batch system would."""
        for host in self.hosts:
            host.link.heal()
        present = self.run(worker_addresses)
        self._start_workers([h for h in self.hosts[1:] if self.workers[h.number] not in present])

    def _start_workers(self, hosts):
        options = [self.address, "--nthreads", "1", "--memory-limit", "2GB"]
        options += ["--nanny" if self._nanny else "--no-nanny"]
        for host, port in zip(hosts, self._ports, strict=False):
            self.workers[host.number] = f"tls://{host.ip}:{port}"
            self._start(host, "worker", *options, "--worker-port", str(port))
        if hosts:
            self.run(_await_workers, set(self.workers.values()))

    def _start(self, host, role, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *options]
        command += ["--host", host.ip, "--protocol", "tls"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        host.start(role, command, self._env)


@contextmanager
def cluster(hosts, settings=None, nanny=False):
    """`settings` are dask's, for the scheduler and the workers. They end with their hosts."""
    try:
        yield Cluster(hosts, settings or {}, nanny)
    except Exception as error:
        error.add_note(logs(hosts))
        raise


def logs(hosts):
    return "".join(f"--- host {host.number}\n{host.log.read_text()}" for host in hosts)


def worker_addresses():
    """Those that the scheduler has now."""
    from distributed import get_client

    return set(get_client().nthreads())


def _await_workers(addresses):
    wait_until(lambda: addresses <= worker_addresses(), "the workers")


def _connected(file, function, args):
    import dkcode

    with dkcode.connect(file):
        return function(*args)


def _spawn(prefix, arguments, descriptors, log, stack):
    """Run this file, in a process group that ends with the stack."""
    # With the same paths, every host imports the same dkcode, and the caller's modules.
    package = Path(importlib.util.find_spec("dkcode").origin).parents[1]
    paths = dict.fromkeys(str(Path(path).absolute()) for path in [package, *sys.path])
    with log.open("a") as output:
        process = subprocess.Popen(
            [*prefix, sys.executable, "-c", "import hosts; hosts._main()", *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
        )
    stack.enter_context(process)
    stack.callback(os.killpg, process.pid, signal.SIGKILL)
    return process


# The rest runs in the processes that `_spawn` starts.


def _main():
    def end_with_parent():
        os.read(0, 1)  # nothing is ever written, so this returns when the parent has gone
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    role, *arguments = sys.argv[1:]
    try:
        {"host": _serve, "relay": _relay}[role](*arguments)
    except BaseException:
        traceback.print_exc()
    finally:  # a plain exit would leave this host's programs running
        os.killpg(0, signal.SIGKILL)


class Hang(BaseException):
    """Not a TimeoutError, which code that polls would swallow."""


def _serve(ip, descriptor):
    import fcntl

    def give_up(*_):
        raise Hang("The call ran out of time.")

    device = os.open(_TUN, os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"net0", _BARE_IP_PACKETS))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", f"{ip}/24", "dev", "net0"], check=True)
    subprocess.run(f"ip link set net0 mtu {MTU} txqueuelen 10000 up".split(), check=True)
    parent = socket.socket(fileno=int(descriptor))
    socket.send_fds(parent, [b"."], [device])
    calls = Connection(parent.detach())
    signal.signal(signal.SIGALRM, give_up)
    while True:
        message = calls.recv_bytes()
        try:
            call, timeout = pickle.loads(message)
            signal.setitimer(signal.ITIMER_REAL, timeout)
            answer = cloudpickle.dumps((call(), None))
        except BaseException as error:
            trace = traceback.format_exc()
            try:
                pickle.loads(answer := cloudpickle.dumps((error, trace)))
            except Exception:
                answer = pickle.dumps((RuntimeError(repr(error)), trace))
            if isinstance(error, Hang):  # as an ordinary error, it fails only one test
                answer = pickle.dumps((TimeoutError(*error.args), trace))
        signal.setitimer(signal.ITIMER_REAL, 0)
        calls.send_bytes(answer)


_programs = {}


def _start(name, command, env):
    if earlier := _programs.get(name):
        earlier.kill()
        earlier.wait()
    _programs[name] = subprocess.Popen(command, env=os.environ | env, stdin=subprocess.DEVNULL)


def _relay(*arguments):
    ips, devices, paths = (arguments[start::3] for start in range(3))
    devices = [int(device) for device in devices]
    links = dict(zip(devices, map(Link.at, paths), strict=True))
    routes = dict(zip(map(socket.inet_aton, ips), devices, strict=True))
    travelling, order = [], itertools.count()
    while True:
        pause = max(travelling[0][0] - time.monotonic(), 0) if travelling else None
        for source in select.select(devices, [], [], pause)[0]:
            with suppress(BlockingIOError):
                for _ in range(64):  # then the other hosts get their turn
                    packet = os.read(source, MTU)
                    if packet[0] >> 4 == 4 and (target := routes.get(packet[16:20])):  # IPv4
                        due = time.monotonic() + links[source].delay + links[target].delay
                        heapq.heappush(travelling, (due, next(order), source, target, packet))
        while travelling and travelling[0][0] <= time.monotonic():
            _, _, source, target, packet = heapq.heappop(travelling)
            if cut := [link for link in (links[source], links[target]) if link.is_cut]:
                cut[0].dropped += len(packet)
            else:
                links[source].sent += len(packet)
                links[target].received += len(packet)
                os.write(target, packet)
                _end_race([links[source], links[target]], links.values())


def _end_race(ends, links):
    for first in ends:
        if first._is_in_race and first.is_cut:
            first._is_in_race = False
            for link in links:
                if link._is_in_race:
                    link.heal()
