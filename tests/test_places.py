"""Folders and URLs, and messages that name the true cause."""

import gc
import json
import os
import pickle
import shutil
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path

import dask
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from dkcode import PCA, open_data
from dkcode.signals import Stopped

ROWS = np.random.default_rng(0).random((40, 6))
FRAME = pd.DataFrame(ROWS, columns=list("abcdef"))
ARRAY = xr.DataArray(ROWS, {"time": np.arange(40), "x": np.arange(6)}, name="v")


class Handler(SimpleHTTPRequestHandler):
    """It lists no folder. The query says what else it does."""

    def log_message(self, *_):
        pass

    def list_directory(self, path):
        self.send_error(404)

    def send_header(self, name, value):
        if name != "Content-Length" or "no-length" not in self.path:
            super().send_header(name, value)

    def send_head(self):
        if "status=" in self.path:
            return self.send_error(int(self.path[-3:]))
        return super().send_head()

    def do_GET(self):
        if "ranges" not in self.path or "Range" not in self.headers:
            return super().do_GET()
        self.server.before_range()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = Path(self.translate_path(self.path)).read_bytes()[first : last + 1]
        self.server.sent.append(len(body))
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.sent, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.before_range = lambda: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def write(name, array=ARRAY):
    if name.endswith(".npy"):
        np.save(name, array.values)
    elif name.endswith(".h5"):
        with h5py.File(name, "w") as file:
            file["v"] = array.values
    elif name.endswith(".zip"):
        zarr.create_array("x.zarr", data=array.values, chunks=(9, 6), overwrite=True)
        shutil.make_archive(name.removesuffix(".zip"), "zip", ".", "x.zarr")
    else:
        form = "NETCDF4" if name.endswith(".nc") else "NETCDF3_CLASSIC"
        array.to_netcdf(name, format=form, engine="netcdf4")


FILES = ["x.npy", "x.h5", "x.nc", "x.cdf", "x.zip"]


@pytest.mark.parametrize("query", ["?ranges", "", "?no-length"])
@pytest.mark.parametrize("name", FILES)
def test_a_url_gives_its_present_rows(name, query, web):
    url = f"{web.url}/{name}{query}"
    for array in (ARRAY, -ARRAY):
        write(name, array)
        source = open_data(url).source
        assert source.files == [url]
        assert_array_equal(pickle.loads(pickle.dumps(source)).read(3, 40), array[3:])


@pytest.mark.parametrize("name", ["x.h5", "x.nc"])
def test_h5py_objects_left_as_garbage_do_not_hang_a_read(name, web):
    rows = np.arange(3e5).reshape(-1, 6)  # for several requests
    write(name, xr.DataArray(rows, name="v"))
    unwanted, stalls = [h5py.h5s.create_simple((1,)) for _ in range(100)], []

    def litter():
        garbage = [unwanted.pop()]
        garbage.append(garbage)
        del garbage
        return [[] for _ in range(2 * gc.get_threshold()[0])]  # which starts a collection

    def litter_while_the_reader_waits():
        thread = threading.Thread(target=litter)
        thread.start()
        thread.join(5)
        stalls.append(thread.is_alive())

    web.before_range = litter_while_the_reader_waits
    assert_array_equal(open_data(f"{web.url}/{name}?ranges").source.read(0, len(rows)), rows)
    assert len(stalls) > 2
    assert not any(stalls)
    assert gc.isenabled()


@pytest.mark.parametrize("query", ["?ranges", "", "?no-length"])
def test_parquet_on_a_web_server(query, web):
    for frame in (FRAME, -FRAME):
        frame.to_parquet("x.parquet", row_group_size=9)
        source = open_data(f"{web.url}/x.parquet{query}").source
        assert_array_equal(pickle.loads(pickle.dumps(source)).read(3, 40), frame[3:])


@pytest.mark.slow
def test_workers_fetch_for_themselves(web, two_workers):
    for name, query in zip(FILES, cycle(["", "?ranges"])):
        write(name)
        with dask.config.set(scheduler=two_workers):
            found = PCA(2).fit(f"{web.url}/{name}{query}")
        assert_allclose(found.explained_variance_, np.linalg.eigvalsh(np.cov(ROWS.T))[:-3:-1])


@pytest.mark.parametrize("order", "CF")
def test_a_block_fetches_little_more_than_its_rows(order, web):
    rows = np.arange(1.2e6).reshape(-1, 3).copy(order)
    np.save("x.npy", rows)
    source = open_data(f"{web.url}/x.npy?ranges").source
    web.sent.clear()
    assert_array_equal(source.read(5000, 6000), rows[5000:6000])
    assert sum(web.sent) == rows[5000:6000].nbytes


def test_a_group_on_a_server_that_lists_nothing(web):
    ARRAY.to_zarr("listed.zarr", zarr_format=2, consolidated=True)
    ARRAY.to_zarr("bare.zarr", consolidated=False)
    with pytest.raises(ValueError, match=r"does not list the arrays.*--key"):
        open_data(f"{web.url}/bare.zarr")
    for table in (open_data(f"{web.url}/listed.zarr"), open_data(f"{web.url}/bare.zarr", "v")):
        assert_array_equal(table, ROWS)
        assert_array_equal(table.label_codes(ROWS[:, 0]).time, ARRAY.time)


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (403, PermissionError, "refuses access"),
        (404, FileNotFoundError, "does not exist"),
        (503, ConnectionError, "error 503"),
    ],
)
def test_a_server_that_refuses(status, kind, message, web):
    with pytest.raises(kind, match=message) as caught:
        open_data(f"{web.url}/x.nc?signature=secret&status={status}")
    assert "secret" not in str(caught.value)


def test_a_server_that_is_down():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="connection to the server failed"):
            open_data(f"http://127.0.0.1:{unused.getsockname()[1]}/x.zarr")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
@pytest.mark.parametrize("name", [*FILES, "parts/inner"])
def test_a_file_that_may_not_be_read(name):
    if "/" in name:
        Path(name).mkdir(parents=True)
        write("parts/a.npy"), write("parts/inner/b.npy")
    else:
        write(name)
    Path(name).chmod(0)
    with pytest.raises(PermissionError, match="permission is denied"):
        open_data(name.split("/")[0])
    Path(name).chmod(0o700)


def test_an_unknown_codec_is_not_called_damage():
    zarr.open_group("g.zarr").create_array("x", data=ROWS)
    metadata = json.loads((path := Path("g.zarr/x/zarr.json")).read_text())
    metadata["codecs"][-1] = {"name": "novel", "configuration": {}}
    path.write_text(json.dumps(metadata))
    for place, key in (("g.zarr/x", None), ("g.zarr", "x"), ("g.zarr", None)):
        with pytest.raises(ValueError, match=r"g\.zarr.*libraries lack.*novel"):
            open_data(place, key)


@pytest.mark.parametrize("signal", [Stopped(15), KeyboardInterrupt()])
def test_a_signal_that_a_library_has_caught_goes_on(signal, monkeypatch):
    def interrupted(*_):
        try:
            raise signal
        except BaseException:
            raise OSError("the read failed") from None

    write("x.h5")
    monkeypatch.setattr(h5py, "File", interrupted)
    with pytest.raises(type(signal)):
        open_data("x.h5")


def parquet_folder(*others):
    for name in ("t/data/year=1/0.parquet", *others):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        FRAME.to_parquet(name) if name.endswith(".parquet") else Path(name).touch()


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_a_table_with_a_log_is_not_its_files(log, message):
    parquet_folder(f"t/{log}")
    for place in (".", "t", "t/data", "t/data/year=1"):
        with pytest.raises(ValueError, match=message):
            open_data(place)


def test_hidden_and_unfinished_files():
    parquet_folder("t/_SUCCESS", "t/._0.parquet", "t/_old/0.parquet", "t/_year=2/0.parquet")
    assert len(open_data("t")) == 80
    parquet_folder("t/_temporary/0/1.parquet")
    with pytest.raises(ValueError, match=r"_temporary.*still running"):
        open_data("t")
    Path("n").mkdir()
    write("n/a.npy"), write("n/_b.npy")
    with pytest.raises(ValueError, match=r"left out: _b\.npy"):
        open_data("n")


@pytest.mark.slow
def test_an_object_store(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    forget_clients = fsspec.get_filesystem_class("s3").clear_instance_cache
    try:
        forget_clients()
        with pytest.raises(PermissionError, match="credentials are missing"):
            open_data("s3://files/x.nc")
        (
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "x"),
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x"),
        )
        forget_clients()
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="files")
        markers = dict.fromkeys(["t/", "t/y=1/", "t/y=2/", "t/y=1_$folder$"], b"")
        objects = markers | {"t/y=1/0.parquet": FRAME.to_parquet()}
        for name in FILES:
            write(name)
            objects[name] = Path(name).read_bytes()
        for key, body in objects.items():
            client.put_object(Bucket="files", Key=key, Body=body)
        for name in ("t", "t/y=1", *FILES):
            assert_array_equal(open_data(f"s3://files/{name}"), ROWS)
    finally:
        forget_clients()
        server.stop()


def test_a_memmap_knows_its_file(lazy_memmaps, tmp_path):
    np.save("x.npy", ROWS.reshape(40, 2, 3))
    for axis in (0, 1):
        table = open_data(np.load("x.npy", "r"), sample_dims=axis)
        assert table.source.files == [str(tmp_path / "x.npy")]
