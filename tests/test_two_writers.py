"""One writer is held up at each of its steps in turn, while another runs or dies."""

import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from distributed import Event
from loopback import s3_bucket
from numpy.testing import assert_array_equal

from dkcode import write_zarr
from dkcode.datasets.writing import write_store

OLD, FIRST, SECOND = (np.full((4, 2), value) for value in (1.0, 2.0, 3.0))


class Killed(BaseException):
    pass


class Interruption:
    """Calls `action` just before the nth change that a writer makes to any file."""

    def __init__(self, patch, place, nth, action):
        self.left, self.action, self.has_come = nth, action, False
        system = fsspec.url_to_fs(place)[0]  # fsspec gives the writer the same object
        for name in ("pipe_file", "cp_file", "rm_file"):
            patch.setattr(system, name, self.before(getattr(system, name)))
        for name in ("rename", "replace"):
            patch.setattr(Path, name, self.before(getattr(Path, name)))

    def before(self, change):
        def changed(*arguments, **named):
            self.left -= 1
            if self.left == -1:
                self.has_come = True
                self.action(self)
            return change(*arguments, **named)

        return changed


@pytest.fixture(autouse=True)
def one_thread(tune):
    tune(REQUESTS_AT_ONCE=1)
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket("writers"):
        yield "s3://writers"


def write(rows, place, overwrite, job=None):
    """Whether it succeeded. Any error must be a clear one."""
    try:
        write_store(rows, place, overwrite, (2, 2), job=[job * 8] if job else [])
    except OSError as error:
        assert any(words in str(error) for words in ("Another writer", "already exists")), error
        return False
    return True


def race(folder, has_old, overwrites, jobs, stride=1):
    for step in count(0, stride):
        place, wins = f"{folder}/{step}.zarr", {}
        second = FIRST if jobs[0] and jobs[0] == jobs[1] else SECOND
        if has_old:
            write(OLD[:, :1], place, False)

        def other(_, place=place, wins=wins, second=second):
            wins[second[0, 0]] = write(second, place, overwrites[1], jobs[1])

        with pytest.MonkeyPatch.context() as patch:
            interruption = Interruption(patch, place, step, other)
            is_first_done = write(FIRST, place, overwrites[0], jobs[0])
        if not interruption.has_come:
            assert step > 6  # or the writer's changes went unseen
            return
        winners = [value for value, won in [*wins.items(), (2.0, is_first_done)] if won]
        found = zarr.open_array(place, mode="r")
        assert found.attrs["dkcode_complete"] is True
        assert found.shape == (4, 2)
        assert np.unique(found[:]).tolist() in [[value] for value in winners], step
        assert any(overwrites) or jobs[0] or len(winners) == 1


RACES = [
    (False, (False, False), (None, None)),
    (False, (False, True), (None, None)),
    (False, (False, False), "aa"),
    (True, (True, True), "ab"),
    (True, (True, True), "aa"),
]


@pytest.mark.parametrize("setting", RACES)
def test_one_writer_wins_whole(setting, tmp_path):
    race(tmp_path, *setting)


@pytest.mark.slow
def test_one_writer_wins_whole_on_s3(bucket):
    race(f"{bucket}/race", *RACES[1], stride=3)


def die(interruption):
    interruption.left = 0  # so that it cannot tidy up either
    raise Killed


def die_and_resume(folder, stride):
    for step in count(0, stride):
        place = f"{folder}/{step}.zarr"
        write(OLD, place, False)
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            interruption = Interruption(patch, place, step, die)
            write(FIRST, place, True, "a")
        if not interruption.has_come:
            assert step > 6  # or the writer's changes went unseen
            return
        with suppress(FileNotFoundError):
            left = zarr.open_array(place, mode="r")
            assert not left.attrs["dkcode_complete"] or len(np.unique(left[:])) == 1
        assert write(FIRST, place, True, "a")
        assert_array_equal(zarr.open_array(place, mode="r")[:], FIRST)


def test_a_replacement_that_dies_at_any_step_is_finished(tmp_path):
    die_and_resume(tmp_path, 1)


@pytest.mark.slow
def test_a_replacement_that_dies_on_s3_is_finished(bucket):
    die_and_resume(f"{bucket}/deaths", 7)


@pytest.mark.slow
def test_a_worker_that_is_held_up_cannot_write_into_the_next_array(cluster, tmp_path):
    began, may_go = Event(client=cluster), Event(client=cluster)

    def held_up(chunk):
        began.set()
        may_go.wait(60)
        return chunk

    def first():
        with pytest.raises(OSError, match="Another writer took over"):
            write_zarr(da.from_array(FIRST, 2).map_blocks(held_up, meta=FIRST[:0]), tmp_path / "x")
        outcomes.append("refused")

    outcomes, thread = [], threading.Thread(target=first)
    thread.start()
    began.wait(60)
    with dask.config.set(scheduler="synchronous"):
        write_zarr(SECOND, tmp_path / "x", overwrite=True)
    may_go.set()
    thread.join()
    assert outcomes == ["refused"]
    assert_array_equal(zarr.open_array(tmp_path / "x")[:], SECOND)
