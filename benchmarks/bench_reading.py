"""Reading zarr stores: beside the codec alone, and from an object store that is far away."""

import logging
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from statistics import median
from unittest import mock

import numcodecs
import numpy as np
import zarr
from dask.system import CPU_COUNT
from timing import print_table, race
from workloads import stored

_BLOCK_ROWS = 2**17  # 32 MB of patches
_PASSES = CPU_COUNT  # so that each thread reads as many blocks, on any machine
_DELAY_SECONDS = 0.05
SIZES = {2**25: "32 MB", 2**20: "1 MB", 2**18: "256 kB"}


def reading(n_rounds):
    rows = []
    for chunk_bytes in (2**25, 2**18):
        path = stored("patches", chunk_bytes)
        n_bytes = _PASSES * zarr.open_array(path, mode="r").nbytes
        timed = race({name: partial(_passes, own, path) for name, own in READERS.items()}, n_rounds)
        for name, runs in timed.items():
            rate, share = n_bytes / median(runs.seconds), timed["the codec alone"].ratios_to(runs)
            rows.append([SIZES[chunk_bytes], name, f"{rate / 1e9:.2f}", f"{median(share):.0%}"])
    header = ["chunks", "reader", f"GB/s on {CPU_COUNT} threads", "of the codec's rate"]
    print_table("Reading the patches, zstd", header, rows)


def _edges(path):
    n_rows = zarr.open_array(path, mode="r").shape[0]
    return [*range(0, n_rows, _BLOCK_ROWS), n_rows]


def _codec(path):
    """Each reader gives a call for each block. This one has its bytes, and reuses its output."""
    height, codec, own = zarr.open_array(path, mode="r").chunks[0], numcodecs.Zstd(), {}

    def decode(chunks):
        if (thread := threading.get_ident()) not in own:
            own[thread] = list(np.empty((_BLOCK_ROWS // height, height, 64), np.float32))
        for chunk, out in zip(chunks, own[thread], strict=False):
            codec.decode(chunk, out)

    return [
        partial(decode, [(path / f"c/{row // height}/0").read_bytes() for row in range(*b, height)])
        for b in pairwise(_edges(path))
    ]


def _dkcode(path):
    """What a task runs, with its checks."""
    import dkcode

    nodes, graph = dkcode.open_data(path).source.reads(_edges(path))
    return [partial(node, {key: own() for key, own in graph.items()}) for node in nodes]


def _zarr(path):
    array = zarr.open_array(path, mode="r")
    return [partial(array.__getitem__, slice(*block)) for block in pairwise(_edges(path))]


READERS = {"the codec alone": _codec, "dkcode": _dkcode, "zarr": _zarr}


def drop_rows(read):
    read()


def _passes(reader, path, seed, warm_up):
    reads = reader(path) * _PASSES

    def read_all():
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(drop_rows, reads))

    return read_all


def latency(n_rounds):
    """The server shares the cores. Each fit opens the store anew."""
    import s3fs

    rows = []
    with _object_store() as (near, far):
        system = s3fs.S3FileSystem(endpoint_url=near)
        system.mkdir("bucket")
        for chunk_bytes in (2**25, 2**20):
            url = f"s3://bucket/{chunk_bytes}.zarr"
            system.put(str(stored("patches", chunk_bytes)), url, recursive=True, batch_size=4)
            runs = race({server: partial(_fit, server, url) for server in (near, far)}, n_rounds)
            ratios = runs[far].ratios_to(runs[near])
            seconds = [f"{median(own.seconds):.2f}" for own in runs.values()]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append([SIZES[chunk_bytes], *seconds, f"{median(ratios):.2f}×", spread])
    delayed = f"with {1000 * _DELAY_SECONDS:.0f} ms a request"
    header = ["chunks", "seconds", delayed, "ratio", "by round"]
    print_table("PCA of the patches, from S3 on loopback", header, rows)


def _fit(server, url, seed, warm_up):
    import dkcode

    os.environ["AWS_ENDPOINT_URL"] = server
    return lambda: dkcode.PCA(8).fit(url).explained_variance_


@contextmanager
def _object_store():
    """Give two addresses of one store, of which the second is slow to answer."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    settings = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        # Or moto keeps large objects in files.
        "MOTO_S3_DEFAULT_KEY_BUFFER_SIZE": str(2**26),
    }
    with mock.patch.dict(os.environ, settings):
        server = spawn.Process(target=_serve, args=(theirs,), daemon=True)
        server.start()
        theirs.close()
        try:
            yield ours.recv()
        finally:
            server.terminate()
            server.join()


def _serve(pipe):
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = create_backend_app("s3")

    def delayed(*request):
        time.sleep(_DELAY_SECONDS)
        return store(*request)

    near, far = (make_server("127.0.0.1", 0, app, threaded=True) for app in (store, delayed))
    pipe.send([f"http://127.0.0.1:{server.server_port}" for server in (near, far)])
    threading.Thread(target=near.serve_forever, daemon=True).start()
    far.serve_forever()
