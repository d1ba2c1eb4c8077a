"""dkcode decodes the usual zarr layouts itself, and must give just what zarr gives."""

import shutil
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from helpers import counted, store
from hypothesis import given
from hypothesis import strategies as st
from loopback import s3_bucket, web_server
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec
from zarr.storage import LocalStore, WrapperStore

import dkcode

ROWS = np.random.default_rng(0).normal(size=(40, 6))
V2_CODECS = [None, numcodecs.Zstd(), numcodecs.Blosc(), numcodecs.GZip(), numcodecs.LZ4()]
V3_CODECS = [None, ZstdCodec(checksum=True), BloscCodec(), GzipCodec()]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(data, start=0, stop=None):
    """Read one block as a task does."""
    source = data.source if hasattr(data, "source") else dkcode.open_data(data).source
    (node,), graph = source.reads([start, stop or source.shape[0]])
    return node({key: own() for key, own in graph.items()})


@st.composite
def layouts(draw):
    shape = (draw(st.integers(1, 14)), *draw(st.lists(st.integers(1, 5), min_size=1, max_size=2)))
    chunks = tuple(draw(st.just(size) | st.integers(1, size + 1)) for size in shape)
    dtype = np.dtype(draw(st.sampled_from(["<f4", ">f4", "<f8", ">i2", "u1"])))
    layout = {"shape": shape, "chunks": chunks, "dtype": dtype}
    is_filtered = draw(st.integers(0, 5)) == 5
    if (kind := draw(st.sampled_from(["plain", "sharded", "format 2"]))) == "format 2":
        return layout | {
            "zarr_format": 2,
            "fill_value": draw(st.sampled_from([0, None])),
            "order": draw(st.sampled_from("CF")),
            "compressors": draw(st.sampled_from(V2_CODECS)),
            "filters": [numcodecs.Shuffle(dtype.itemsize)] if is_filtered else None,
        }
    codecs = [TransposeCodec(order=range(len(shape))[::-1])] if is_filtered else []
    serializer = BytesCodec(endian=draw(st.sampled_from(["little", "big"])))
    compressors = [*filter(None, [draw(st.sampled_from(V3_CODECS))])]
    compressors += [Crc32cCodec()] * (draw(st.integers(0, 5)) == 5)
    layout |= {"fill_value": draw(st.sampled_from([0, 7])), "serializer": serializer}
    layout |= {"filters": codecs, "compressors": compressors}
    if kind == "sharded":
        outer = tuple(size * draw(st.integers(1, 3)) for size in chunks)
        layout["shards"] = {
            "shape": outer,
            "index_location": draw(st.sampled_from(["start", "end"])),
        }
    return layout


@given(layouts(), st.data())
def test_any_rows_of_any_layout_are_those_that_zarr_reads(layout, data):
    n_rows = layout["shape"][0]
    start, written = (data.draw(st.integers(0, n_rows - 1)) for _ in range(2))
    stop = data.draw(st.integers(start + 1, n_rows))
    with tempfile.TemporaryDirectory() as path:
        array = zarr.create_array(path, **layout)
        # The later chunks are absent.
        values = np.random.default_rng(0).integers(1, 100, layout["shape"])
        array[: n_rows - written] = values[: n_rows - written].astype(layout["dtype"])
        expected = zarr.open_array(path, mode="r")[start:stop].reshape(stop - start, -1)
        wrapped = zarr.open_array(WrapperStore(LocalStore(path, read_only=True)), mode="r")
        for opened in (path, wrapped):
            np.testing.assert_array_equal(rows_of(opened, start, stop), expected)


def test_a_dask_array_may_take_any_part_of_a_store():
    array = da.from_zarr(store("x.zarr", ROWS, chunks=(7, 4)))
    for index in (np.s_[3:30, 1:5], np.s_[::3, ::-1], np.s_[[1, 8, 9]]):
        np.testing.assert_array_equal(dkcode.open_data(array[index]).compute(), ROWS[index])


@pytest.mark.parametrize("codec", V2_CODECS[:4], ids=str)
def test_a_chunk_of_another_size_is_refused(codec):
    store("x.zarr", ROWS, chunks=(10, 6), zarr_format=2, compressors=codec)
    encode = codec.encode if codec else np.ndarray.tobytes
    for content in (encode(ROWS[:9]), encode(ROWS[:11]), encode(ROWS[:10])[:-8], b""):
        Path("x.zarr/1.0").write_bytes(content)
        with pytest.raises(OSError, match=r"Cannot read rows .* damaged"):
            rows_of("x.zarr")


@pytest.mark.parametrize("codec", [numcodecs.Zstd(), numcodecs.GZip()], ids=str)
def test_a_chunk_may_be_compressed_in_two_pieces(codec):
    store("x.zarr", ROWS, chunks=(10, 6), zarr_format=2, compressors=codec)
    Path("x.zarr/0.0").write_bytes(codec.encode(ROWS[:5]) + codec.encode(ROWS[5:10]))
    try:
        expected = zarr.open_array("x.zarr", mode="r")[...]
    except RuntimeError:
        pytest.skip("this numcodecs reads only one frame")
    np.testing.assert_array_equal(rows_of("x.zarr"), expected)


@pytest.mark.parametrize(
    "layout",
    [
        {"compressors": ZstdCodec(checksum=True)},
        {"compressors": GzipCodec()},
        {"compressors": Crc32cCodec()},
        {"shards": (20, 6)},
    ],
    ids=["zstd", "gzip", "crc32c", "the index of a shard"],
)
def test_checksums_are_checked(layout):
    chunk = Path(store("x.zarr", ROWS, chunks=(10, 6), **layout), "c/1/0")
    content = bytearray(chunk.read_bytes())
    content[-20] ^= 1
    chunk.write_bytes(content)
    with pytest.raises(OSError, match="the chunk c/1/0 may be damaged"):
        rows_of("x.zarr")


def test_a_gzip_chunk_with_another_before_it_is_refused():
    chunk = Path(store("x.zarr", ROWS, chunks=(10, 6), compressors=GzipCodec()), "c/1/0")
    chunk.write_bytes(Path("x.zarr/c/0/0").read_bytes() + chunk.read_bytes())
    with pytest.raises(OSError, match="the chunk c/1/0 may be damaged"):
        rows_of("x.zarr")


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_shards_are_read_from_a_web_server_that_ignores_ranges(tmp_path, index_location):
    shards = {"shape": (20, 6), "index_location": index_location}
    store("x.zarr", ROWS, chunks=(5, 6), shards=shards, compressors=None)
    with web_server(tmp_path) as url:
        np.testing.assert_array_equal(rows_of(f"{url}/x.zarr", 7, 33), ROWS[7:33])


def test_shards_are_read_from_a_store_that_ignores_ranges():
    class Whole(zarr.storage.LocalStore):
        async def get(self, key, prototype=None, byte_range=None):
            return await super().get(key, prototype)

    path = store("x.zarr", ROWS, chunks=(5, 6), shards=(20, 6), compressors=None)
    array = zarr.open_array(Whole(Path(path).absolute(), read_only=True), mode="r")
    np.testing.assert_array_equal(rows_of(array, 7, 33), ROWS[7:33])


def test_a_subclass_of_a_store_sees_every_read():
    array, reads = counted(Path(store("x.zarr", ROWS, chunks=(10, 3))).absolute())
    table = dkcode.open_data(array)
    reads.clear()
    rows_of(table, 10, 30)
    assert reads == Counter(["c/1/0", "c/1/1", "c/2/0", "c/2/1"])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_each_read_looks_at_the_store_anew(zarr_format):
    table = dkcode.open_data(store("x.zarr", ROWS, chunks=(10, 6), zarr_format=zarr_format))
    rows_of(table)
    array = zarr.open_array("x.zarr", mode="r+")
    array.resize((30, 6))
    with pytest.raises(OSError, match=r"with shape \(30, 6\)"):
        rows_of(table)
    array.attrs["dkcode_complete"] = False
    with pytest.raises(OSError, match="is incomplete"):
        rows_of(table)
    shutil.rmtree("x.zarr")
    with pytest.raises(FileNotFoundError, match="A worker cannot see"):
        rows_of(table)


@pytest.mark.parametrize("chunks", [(4096, 64), (4096, 16), (512, 64)], ids=str)
@pytest.mark.parametrize("codec", V3_CODECS[1::2], ids=["zstd", "gzip"])
def test_a_read_stays_within_its_memory(chunks, codec):
    rows = np.random.default_rng(0).integers(256, size=(8192, 64), dtype=np.uint8)
    path = Path(store("x.zarr", rows, chunks=chunks, compressors=codec)).absolute()

    def peak(table):
        tracemalloc.start()
        rows_of(table, 100, 4196)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    for table in map(dkcode.open_data, (path, counted(path)[0])):
        least = min(peak(table) for _ in range(4))  # other threads are traced too
        assert least < table.source.read_bytes(4096) + 2**17  # and the codec's own small buffers


def test_a_large_block_is_like_any_other():
    rows = np.broadcast_to(np.arange(2**15, dtype="f8")[:, None], (2**15, 80))
    found = rows_of(store("x.zarr", rows, chunks=(2**13, 80), compressors=None))
    assert found.flags.writeable
    assert np.array_equal(found, rows)


@pytest.fixture(scope="module")
def s3():
    with s3_bucket("reading") as system:
        yield system


@pytest.fixture
def requests(s3, monkeypatch):
    """Each request's method and file, and how many others had been answered when it was made."""
    made, answered, call = [], [], type(s3)._call_s3

    async def noted(self, method, *arguments, **named):
        made.append((method, named.get("Key", "").partition("/")[2], len(answered)))
        try:
            return await call(self, method, *arguments, **named)
        finally:
            answered.append(method)

    monkeypatch.setattr(type(s3), "_call_s3", noted)
    return made


def uploaded(s3, name, **layout):
    s3.put(store(name, ROWS, **layout), f"reading/{name}", recursive=True)
    return f"s3://reading/{name}"


def round_trips(requests):
    return len({answered for _, _, answered in requests})


def test_a_block_of_many_chunks_takes_one_round_trip(s3, requests):
    url = uploaded(s3, "many.zarr", chunks=(2, 6))
    for data in (url, zarr.open_array(url, mode="r")):
        table = dkcode.open_data(data)
        requests.clear()
        np.testing.assert_array_equal(rows_of(table), ROWS)
        assert [key for _, key, _ in requests] == [*(f"c/{i}/0" for i in range(20)), "zarr.json"]
        assert round_trips(requests) == 1


def test_the_chunks_of_a_shard_come_in_one_request_after_its_index(s3, requests):
    table = dkcode.open_data(uploaded(s3, "shards.zarr", chunks=(2, 6), shards=(20, 6)))
    requests.clear()
    np.testing.assert_array_equal(rows_of(table, 10, 30), ROWS[10:30])
    assert [key for _, key, _ in requests] == ["c/0/0", "c/1/0"] * 2 + ["zarr.json"]
    assert round_trips(requests) == 2


def test_opening_takes_three_round_trips(s3, requests):
    url = uploaded(s3, "opened.zarr", chunks=(20, 6))
    requests.clear()
    dkcode.open_data(url)
    assert round_trips(requests) <= 3  # the metadata, a first chunk and the listing


def test_a_remote_store_is_confirmed_after_an_absent_chunk(s3, requests):
    table = dkcode.open_data(uploaded(s3, "gone.zarr", chunks=(20, 6)))
    s3.rm("reading/gone.zarr/c/1/0")
    requests.clear()
    assert not rows_of(table)[20:].any()
    assert (requests[-1][1], round_trips(requests)) == ("zarr.json", 2)
    s3.rm("reading/gone.zarr/zarr.json")
    with pytest.raises(FileNotFoundError, match="A worker cannot see"):
        rows_of(table, 0, 20)


def test_sources_know_whether_they_are_remote(s3):
    url = uploaded(s3, "remote.zarr", chunks=(20, 6))
    np.save("x.npy", ROWS)
    s3.put("x.npy", "reading/folder/x.npy")
    lazy = dkcode.open_data("s3://reading/folder/x.npy").to_dask()
    for data in (url, da.from_zarr(url) + 1, "s3://reading/folder", lazy):
        assert dkcode.open_data(data, scale="unit").source.is_remote
    for data in ("remote.zarr", da.from_zarr("remote.zarr"), "x.npy", ROWS):
        assert not dkcode.open_data(data).source.is_remote
