"""A resumed fit is the undisturbed one, to the bit."""

import os
import stat
from contextlib import suppress
from datetime import UTC, datetime
from functools import reduce
from operator import add

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from dkcode.runtime.journal import KeptJournal
from fsspec.implementations.local import LocalFileSystem
from helpers import ROOT, assert_same_model, counted, memory_limit, mixtures, store
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.base import clone

import dkcode
from dkcode import NMF, PCA, DictionaryLearning, KernelCoding, KernelKMeans, KMeans, SparseCoding
from dkcode.runtime import tree
from dkcode.signals import Stopped

ROWS = mixtures(2400, 12, 5, noise=0.3)
MODELS = [
    KMeans(5),
    KMeans(5, solver="minibatch", max_iter=40, batch_size=100, spherical=True),
    KMeans(5, solver="full", n_init=2, max_iter=4),
    PCA(3),
    PCA(1, solver="krylov"),
    NMF(3, max_iter=2, batch_size=100),
    NMF(3, solver="full", max_iter=3, half_life=1000),
    SparseCoding(4, solver="minibatch", max_iter=1.5),
    DictionaryLearning(4, n_nonzero_coefs=2, solver="full", max_iter=4),
    KernelKMeans(4, solver="exact", init="random", n_landmarks=4, max_iter=4),
    KernelKMeans(4, solver="full", n_landmarks=20, max_iter=3),
    KernelCoding(NMF(3, atoms="acute", solver="full", max_iter=2), n_landmarks=12),
]


@pytest.fixture(autouse=True)
def many_small_steps(monkeypatch):
    monkeypatch.setattr("dkcode.runtime.plan.BLOCK_BYTES", 20_000)
    monkeypatch.setattr("dkcode.runtime.tree.BLOCKS_A_THREAD", 2)
    monkeypatch.setattr("dkcode.runtime.journal.THRIFT", 0)
    monkeypatch.setattr("dkcode.fitting.training.FREE_WORK", 2**24)


@pytest.fixture
def fit_for(monkeypatch):
    """Fit, and stop as at a signal after so many steps. Return the steps that were taken."""

    def fit(n_steps, model, data, checkpoint, stop=None):
        taken, original = [], KeptJournal.__init__

        def start(self, entries, changed):
            def count():
                changed()
                taken.append(1)
                if len(taken) == n_steps:
                    raise stop or Stopped(15)

            original(self, entries, count)

        with monkeypatch.context() as patch, suppress(Stopped):
            patch.setattr(KeptJournal, "__init__", start)
            model.fit(data, checkpoint=checkpoint)
        return len(taken)

    return fit


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_fit_that_is_stopped_again_and_again(model, fit_for, tmp_path):
    model = clone(model).set_params(random_state=0)
    expected = clone(model).fit(ROWS)
    n_steps = fit_for(-1, clone(model), ROWS, tmp_path / "whole")
    pace, n_runs, n_taken = max(n_steps // 7, 3) | 1, 0, 0
    while not hasattr(resumed := model, "loss_"):
        with dask.config.set(num_workers=1 + n_runs % 3):
            n_taken += fit_for(pace + 1, resumed, ROWS, tmp_path / "c")
        n_runs += 1
        assert n_runs < 100
    assert n_runs >= 2
    assert n_taken <= 3 * n_steps
    assert_same_model(resumed, expected)


@pytest.mark.parametrize("model", [MODELS[1], MODELS[9]], ids=repr)
@pytest.mark.parametrize("n_steps", [3, 9])
@pytest.mark.slow
def test_from_a_cluster_to_threads_and_back(model, n_steps, fit_for, two_workers, tmp_path):
    model = clone(model).set_params(random_state=0, max_iter=3)
    path = store(tmp_path / "x", ROWS, chunks=(200, 12))
    expected = clone(model).fit(path)
    for first, second in ((two_workers, "threads"), ("threads", two_workers)):
        with dask.config.set(scheduler=first):
            fit_for(n_steps, clone(model), path, checkpoint := tmp_path / str(first is two_workers))
        with dask.config.set(scheduler=second):
            assert_same_model(clone(model).fit(path, checkpoint=checkpoint), expected)


def test_finished_blocks_are_not_read_again(fit_for, tmp_path, monkeypatch):
    monkeypatch.setattr("dkcode.datasets.fingerprint._WHOLE_BYTES", 0)
    monkeypatch.setattr("dkcode.datasets.fingerprint._STRETCH_ROWS", 4)
    monkeypatch.setattr("dkcode.runtime.plan.BLOCK_BYTES", 1)
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(60, 12)))
    with dask.config.set(num_workers=2):
        fit_for(2 + 7, PCA(2), array, tmp_path / "c")
        reads.clear()
        assert PCA(2).fit(array, checkpoint=tmp_path / "c").n_passes_ == 1
    assert len(reads) == 40 - 7 * 4 + 3  # and three that show that the data is the same


def test_the_seed_and_the_plan_are_kept(fit_for, tmp_path):
    rows, model = csr_array(ROWS), KMeans(5, solver="full", max_iter=3)
    fit_for(6, clone(model), rows, tmp_path / "a")
    (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes())
    first = clone(model).fit(rows, checkpoint=tmp_path / "a")
    with memory_limit("900MB"):
        assert_same_model(clone(model).fit(rows, checkpoint=tmp_path / "b"), first)


def changed(rows):
    rows = rows.copy()
    rows[1234, 5] += 1e-9
    return rows


@pytest.mark.parametrize(
    ("model", "data", "weights", "difference"),
    [
        (KMeans(6), ROWS, None, "n_clusters is 5 there, and 6 here"),
        (KMeans(5, random_state=1), ROWS, None, "random_state is None there, and 1 here"),
        (KMeans(5, init=ROWS[:5]), ROWS, None, "init differs"),
        (NMF(5), ROWS, None, "the estimator is KMeans there, and NMF here"),
        (KMeans(5), ROWS[1:], None, r"shape is \[2400, 12\] there"),
        (KMeans(5), ROWS.astype("f4"), None, "type is float64 there"),
        (KMeans(5), changed(ROWS), None, "checksum of the data"),
        (KMeans(5), ROWS[::-1], None, "checksum of the data"),
        (KMeans(5), ROWS, np.arange(2400), "sample_weight"),
    ],
)
def test_another_fit_is_refused(model, data, weights, difference, tmp_path):
    KMeans(5).fit(ROWS, checkpoint=tmp_path / "c")
    before = (tmp_path / "c").read_bytes()
    with pytest.raises(ValueError, match=difference):
        model.fit(data, sample_weight=weights, checkpoint=tmp_path / "c")
    assert (tmp_path / "c").read_bytes() == before


def test_a_large_store_that_changed_in_the_middle_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dkcode.datasets.fingerprint._WHOLE_BYTES", 0)
    PCA(2).fit(path := store(tmp_path / "x", ROWS, chunks=(100, 12)), checkpoint=tmp_path / "c")
    zarr.open_array(path, mode="r+")[600:650] = 1
    with pytest.raises(ValueError, match="sizes and dates"):
        PCA(2).fit(path, checkpoint=tmp_path / "c")


def edited(rows):
    """Two signs in one row change, away from the stretches that a large array is known by."""
    rows = rows.copy()
    rows[605, :2] *= -1
    return rows


def memmap(rows, folder):
    np.save(folder / "x.npy", rows)
    os.utime(folder / "x.npy", (0, 0))
    return np.load(folder / "x.npy", mmap_mode="r")


def expression(rows, folder):
    if not (folder / "x").exists():
        store(folder / "x", ROWS, chunks=(600, 12))
    return da.from_zarr(folder / "x") * da.from_array(rows / ROWS, 600, name="the same")


LARGE = {
    "array": lambda rows, _: rows,
    "float32": lambda rows, _: rows.astype("f4"),
    "sparse": lambda rows, _: csr_array(rows),
    "memmap": memmap,
    "expression": expression,
    "store in memory": lambda rows, _: zarr.create_array({}, data=rows, chunks=(600, 12)),
}


@pytest.fixture
def all_data_is_large(monkeypatch):
    monkeypatch.setattr("dkcode.datasets.fingerprint._WHOLE_BYTES", 0)
    monkeypatch.setattr("dkcode.datasets.fingerprint._STRETCH_ROWS", 1)
    monkeypatch.setattr("dkcode.runtime.plan.BLOCK_BYTES", 100_000)


@pytest.mark.usefixtures("all_data_is_large", "lazy_memmaps")
@pytest.mark.parametrize("make", LARGE.values(), ids=list(LARGE))
def test_any_change_of_large_data_is_refused(make, tmp_path, monkeypatch):
    PCA(2).fit(make(ROWS, tmp_path), checkpoint=tmp_path / "c")
    monkeypatch.setattr("dkcode.runtime.plan.BLOCK_BYTES", 70_000)
    PCA(2).fit(make(ROWS, tmp_path), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="the data's version"):
        PCA(2).fit(make(edited(ROWS), tmp_path), checkpoint=tmp_path / "c")


@pytest.mark.usefixtures("all_data_is_large")
def test_other_weights_or_options_for_a_large_store_are_refused(tmp_path):
    path, weights = store(tmp_path / "x", ROWS, chunks=(600, 12)), np.arange(2400.0)
    PCA(2).fit(path, sample_weight=weights, checkpoint=tmp_path / "c")
    swapped = weights.copy()
    swapped[[5, 6]] = 6, 5
    for data, own, difference in (
        (path, swapped, "all of sample_weight"),
        (da.from_zarr(path) + (ROWS - edited(ROWS)), weights, "the data's version"),
        (dkcode.open_data(path, scale="unit"), weights, "the scaling is None there"),
        (dkcode.open_data(path, drop_missing="rows"), weights, "missing values"),
    ):
        with pytest.raises(ValueError, match=difference):
            PCA(2).fit(data, sample_weight=own, checkpoint=tmp_path / "c")


@pytest.mark.usefixtures("all_data_is_large")
@pytest.mark.parametrize("protocol", ["dated", "undated"])
def test_a_store_by_url_with_or_without_dates(protocol, tmp_path):
    class System(LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix(f"{protocol}://")

        def info(self, path, **options):
            facts = super().info(path, **options)
            date = datetime.fromtimestamp(facts.pop("mtime"), UTC)
            return facts | ({"mtime": date} if protocol == "dated" else {})

    System.protocol = protocol
    fsspec.register_implementation(protocol, System, clobber=True)
    path = store(tmp_path / "x", ROWS, chunks=(300, 12), compressors=None)
    for _ in range(2):
        PCA(2).fit(f"{protocol}://{path}", checkpoint=tmp_path / "c")
    zarr.open_array(path, mode="r+")[605] = 1
    with pytest.raises(ValueError, match="dates" if protocol == "dated" else "by its values"):
        PCA(2).fit(f"{protocol}://{path}", checkpoint=tmp_path / "c")


def test_another_kernel_function_is_refused(tmp_path):
    def model(power):
        return KernelKMeans(2, kernel=lambda a, b: (a @ b.T) ** power)

    model(1).fit(ROWS[:100], checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="kernel's code"):
        model(2).fit(ROWS[:100], checkpoint=tmp_path / "c")


def test_a_hurried_sample_does_not_serve_a_patient_fit(tmp_path):
    path = store(tmp_path / "x", ROWS, chunks=(40, 12))
    assert PCA(2, max_time=1e-9).fit(path, checkpoint=tmp_path / "c").loss_is_estimate_
    with pytest.raises(ValueError, match="under max_time"):
        PCA(2).fit(path, checkpoint=tmp_path / "c")


def test_other_files_are_not_taken_for_checkpoints(tmp_path):
    PCA(2).fit(ROWS, checkpoint=tmp_path / "c").save(tmp_path / "m")
    with pytest.raises(ValueError, match="not a dkcode checkpoint"):
        PCA(2).fit(ROWS, checkpoint=tmp_path / "m")
    with pytest.raises(ValueError, match="not a dkcode model"):
        dkcode.load(tmp_path / "c")
    assert dkcode.load(tmp_path / "m").n_components_ == 2
    assert stat.S_IMODE((tmp_path / "c").stat().st_mode) == 0o600


def test_a_full_disk_leaves_the_earlier_checkpoint(fit_for, tmp_path, monkeypatch):
    model = KMeans(5, solver="full", max_iter=3, random_state=0)
    fit_for(8, clone(model), ROWS, tmp_path / "c")
    before = (tmp_path / "c").read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "fsync", full)
        assert_same_model(clone(model).fit(ROWS, checkpoint=tmp_path / "c"), clone(model).fit(ROWS))
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("c", before)]


def test_ctrl_c_keeps_both_a_model_and_the_checkpoint(fit_for, tmp_path):
    model = KMeans(5, solver="full", max_iter=8, tol=0, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        fit_for(30, model, ROWS, tmp_path / "c", KeyboardInterrupt())
    assert model.loss_is_estimate_
    assert -model.score(ROWS) <= model.inertia_ * (1 + 1e-9)
    assert_same_model(model.fit(ROWS, checkpoint=tmp_path / "c"), clone(model).fit(ROWS))


def test_bad_input_leaves_no_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="Negative"):
        NMF(2).fit(np.vstack([ROWS, -ROWS[:1]]), checkpoint=tmp_path / "c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index", [2, 4, 5, 9])
def test_checkpoints_of_format_1_resume(index, fit_for, tmp_path):
    """The data is whole numbers, so that its checksum is the same on every machine."""
    rows = np.round(ROWS[: 600 if index == 9 else None] * 100)
    model = clone(MODELS[index]).set_params(random_state=0)
    stored = ROOT / "tests" / "models" / f"checkpoint-1-{index}.npz"
    (tmp_path / "c").write_bytes(stored.read_bytes())
    n_steps_left = fit_for(-1, resumed := clone(model), rows, tmp_path / "c")
    assert 0 < n_steps_left < fit_for(-1, model, rows, tmp_path / "new") - 1
    assert resumed.loss_ == pytest.approx(model.loss_, rel=0.05)


class Shape(str):
    def __add__(self, other):
        return Shape(f"({self} {other})")


@given(st.integers(1, 300), st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_the_tree_is_the_same_for_any_threads(n_blocks, threads):
    def whole(level):
        while len(level) > 1:
            level = [reduce(add, level[i : i + 4]) for i in range(0, len(level), 4)]
        return level[0]

    leaves, done, turn = [Shape(i) for i in range(n_blocks)], tree.PartialSum(), 0
    while part := next(tree.subtrees(leaves, done.n_blocks, threads[turn % len(threads)]), None):
        done, turn = done.plus(part[0], whole(part[1])), turn + 1
    assert done.total() == whole(leaves)


def test_a_bad_parameter_is_named_before_the_checkpoint_is_made(tmp_path):
    with pytest.raises(ValueError, match="init must be"):
        dkcode.KMeans(2, init=len).fit(np.eye(3), checkpoint=tmp_path / "c")
    assert not list(tmp_path.iterdir())
