import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import blobs, room_for_arrays, store
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dkcode import PCA, write_zarr

ROWS = blobs(90, 4)


def failing():
    def fail_late(chunk, block_id):
        if block_id[0] == 2:
            raise RuntimeError("stopped")
        return chunk

    return da.from_array(ROWS, 30).map_blocks(fail_late, meta=ROWS[:0])


@given(
    st.lists(st.integers(0, 90), max_size=6),
    st.none() | st.tuples(st.integers(4, 100), st.integers(2, 5)),
    st.booleans(),
)
def test_no_row_is_lost_to_misaligned_chunks(cuts, chunks, sharded):
    array = da.from_array(ROWS, (tuple(np.diff([0, *sorted(cuts), 90])), 3))
    shards = (3 * chunks[0], chunks[1]) if chunks and sharded else None
    with tempfile.TemporaryDirectory() as folder:
        written = write_zarr(array, Path(folder) / "x", chunks=chunks, shards=shards)
        assert_array_equal(written[:], ROWS)
        assert (written.chunks, written.shards) == (chunks or written.chunks, shards)


@pytest.mark.parametrize(
    "array",
    [
        ROWS,
        ROWS[:0],
        np.arange(7),
        ROWS.reshape(10, 9, 4),
        zarr.array(ROWS),
        da.from_array(ROWS, 9)[da.from_array(ROWS[:, 0], 9) > 0],
    ],
)
def test_kinds_of_array(array, tmp_path):
    assert_array_equal(write_zarr(array, tmp_path / "new" / "x")[:], np.asarray(array), strict=True)


def test_a_memmap_is_not_loaded(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2_000_000, 50))
    with room_for_arrays("150MB"):
        tracemalloc.start()
        write_zarr(rows, tmp_path / "x")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 150e6


@pytest.mark.parametrize("output", ["g/x", "g", "g/x/c/inside", "link", "g/../g/x"])
@pytest.mark.parametrize(
    "derive",
    [
        lambda path: PCA(2).fit(ROWS).transform(path),
        lambda path: PCA(2).fit(ROWS).transform(da.from_zarr(path) + 1)[:, :1],
        lambda path: da.from_zarr(path) * 2,
        lambda path: zarr.open_array(path),
    ],
)
def test_the_input_is_never_overwritten(output, derive, tmp_path):
    path = store(tmp_path / "g" / "x", ROWS, chunks=(30, 4))
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(ValueError, match="would overwrite the input"):
        write_zarr(derive(path), tmp_path / output, overwrite=True)
    assert_array_equal(zarr.open_array(path)[:], ROWS)


def test_only_a_zarr_array_is_replaced_and_only_on_request(tmp_path):
    path = store(tmp_path / "x", ROWS)
    with pytest.raises(FileExistsError, match="already exists"):
        write_zarr(ROWS[:5], path)
    assert_array_equal(write_zarr(ROWS[:5], path, overwrite=True)[:], ROWS[:5])
    assert list(tmp_path.iterdir()) == [path]
    (tmp_path / "notes.txt").write_text("precious")
    for other in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="never replaced"):
            write_zarr(ROWS, other, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "precious"


def test_a_failed_replacement_keeps_the_old_array(tmp_path):
    path = store(tmp_path / "x", ROWS + 1)
    with pytest.raises(RuntimeError, match="stopped"):
        write_zarr(failing(), path, overwrite=True)
    assert_array_equal(zarr.open_array(path)[:], ROWS + 1)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_the_output_of_a_killed_process_is_refused_until_it_is_rewritten(tmp_path):
    script = (
        "import os, dask.array as da, dkcode\n"
        "def die(chunk, block_id): return os._exit(9) if block_id[0] == 2 else chunk\n"
        "dkcode.write_zarr(da.ones((90, 4), chunks=30).map_blocks(die, dtype=float), 'x')"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    path = tmp_path / "x"
    for data in (path, zarr.open_array(path), da.from_zarr(path) + 1):
        with pytest.raises(ValueError, match="incomplete"):
            PCA(2).fit(data)
    write_zarr(ROWS, path, overwrite=True)
    assert_allclose(PCA(2).fit(path).mean_, ROWS.mean(axis=0))


def test_a_flipped_bit_is_noticed(tmp_path):
    write_zarr(ROWS, tmp_path / "x")
    chunk = tmp_path / "x" / "c" / "0" / "0"
    damaged = bytearray(chunk.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    chunk.write_bytes(damaged)
    with pytest.raises(OSError, match="damaged"):
        PCA(2).fit(tmp_path / "x")
