"""A resumed fit is the undisturbed one, to the bit."""

import io
import json
import os
import stat
from contextlib import suppress
from dataclasses import fields, is_dataclass, make_dataclass
from datetime import UTC, datetime
from functools import reduce
from operator import add
from unittest import mock

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from fsspec.implementations.local import LocalFileSystem
from helpers import ROOT, assert_same_model, counted, memory_limit, mixtures, store
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.base import clone

import dkcode
from dkcode import NMF, PCA, DictionaryLearning, KernelCoding, KernelKMeans, KMeans, SparseCoding
from dkcode.runtime import tree
from dkcode.storage import schema

ROWS = mixtures(2400, 12, 5, noise=0.3)
# Whole numbers, so that their checksum is the same on every machine.
FEW = np.round(ROWS[:200, :4] * 100)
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
def many_small_steps(tune):
    tune(BLOCK_BYTES=20_000, BLOCKS_A_THREAD=2, FREE_WORK=2**24, MINIBATCH_STEPS=24)


class Stop(BaseException):
    """Unwinds a fit, as a signal does."""


@pytest.fixture
def fit_for(tune):
    """Fit, and stop after so many steps. Return the steps that were taken."""

    def fit(n_steps, model, data, checkpoint, stop=Stop):
        taken = []

        class Pause(float):
            """After each step, a fit asks whether the pause between writes is still going on."""

            def __gt__(self, waited):
                taken.append(1)
                if len(taken) == n_steps:
                    raise stop
                return True

        # Sums on the workers are fetched at every step, but the file is written only at the end.
        tune(CHECKPOINT_SECONDS=Pause(), WORK_PER_CHECKPOINT=1e-9)
        with suppress(Stop):
            model.fit(data, checkpoint=checkpoint)
        tune(CHECKPOINT_SECONDS=1.0)
        return len(taken)

    return fit


def stored(name):
    return (ROOT / "tests" / "models" / f"checkpoint-{name}.npz").read_bytes()


def header_of(file):
    return json.loads(np.load(io.BytesIO(file))["header"].item())


def entries_of(header):
    return header["state"]["dict"]["entries"]["dict"]


def write_with_header(path, file, header):
    with path.open("wb") as new:
        np.savez(new, **{**np.load(io.BytesIO(file)), "header": json.dumps(header).encode()})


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
def test_from_a_cluster_to_threads_and_back(
    model, n_steps, fit_for, two_workers, tune, tune_workers, tmp_path
):
    tune_workers()
    tune(visit_seconds=lambda overhead: 0)
    model = clone(model).set_params(random_state=0, max_iter=3)
    path = store(tmp_path / "x", ROWS, chunks=(200, 12))
    expected = clone(model).fit(path)
    for first, second in ((two_workers, "threads"), ("threads", two_workers)):
        with dask.config.set(scheduler=first):
            fit_for(n_steps, clone(model), path, checkpoint := tmp_path / str(first is two_workers))
        with dask.config.set(scheduler=second):
            assert_same_model(clone(model).fit(path, checkpoint=checkpoint), expected)


@pytest.fixture
def every_stage_on_the_sample(tune):
    """A few minibatches with late moves, then a short search, and then full rounds."""
    tune(FREE_WORK=2**26, FREE_ROUNDS_OF_SMALL_SAMPLE=np.inf)
    tune(MINIBATCH_STEPS=12, KMEANS_MINIBATCH_STEPS=12, OUTSTANDING_SPLIT=0)
    tune(PROBE_SLACK=0, PROBE_ROUNDS=4, RELOCATION_ROWS=0, FEW_BATCHES=0)
    tune(ROUNDS_TO_SEARCH=0, KMEANS_ROUNDS_TO_SEARCH=0, SEARCH_FAILURES=1, TRIAL_ROUNDS=4)


def newest_entry(path):
    """The name of its stage, and the fields that are set in its state, if that is a step's."""
    key, entry = entries_of(header_of(path.read_bytes())).popitem()
    match entry["record"][1]["state"]:
        case [{"record": ["State", values]}]:
            return key.split("/")[-1], {name for name, value in values.items() if value}
    return key.split("/")[-1], set()


@pytest.mark.usefixtures("every_stage_on_the_sample")
@pytest.mark.parametrize(
    ("model", "stops"),
    [
        (KMeans(5), {"minibatches": "next_escape", "trial": "memory", "settle": "memory"}),
        (NMF(4), {"probe": "before_leap", "minibatches": "updated_atoms", "settle": "before_leap"}),
        (
            DictionaryLearning(4, alpha=0.1, tol=1e-6),
            {"minibatches": "updated_atoms", "trial": "before_leap", "settle": "before_leap"},
        ),
    ],
    ids=["k-means", "NMF", "dictionary"],
)
def test_training_on_the_sample_is_not_done_again(model, stops, fit_for, tmp_path):
    """It must be stopped in each of these stages, at a step whose state has the given field."""
    batch_size = 200 if isinstance(model, KMeans) else 160
    rows, model = ROWS[:800], clone(model).set_params(batch_size=batch_size, random_state=0)
    n_steps = fit_for(-1, expected := clone(model), rows, tmp_path / "whole")
    n_taken, seen = 0, set()
    while not hasattr(model, "loss_"):
        n_taken += fit_for(3, model, rows, tmp_path / "c")
        assert n_taken <= n_steps
        stage, names = newest_entry(tmp_path / "c")
        seen |= {(stage, name) for name in names}
    assert seen >= stops.items()
    assert_same_model(model, expected)


@pytest.mark.slow
def test_minibatches_on_a_cluster_are_not_done_again(fit_for, cluster, tune, tmp_path):
    tune(visit_seconds=lambda overhead: 0)
    model = KMeans(5, solver="minibatch", max_iter=2, batch_size=400, random_state=0)
    path = store(tmp_path / "x", ROWS, chunks=(600, 12))
    n_steps = fit_for(-1, expected := clone(model), path, tmp_path / "whole")
    fit_for(7, model, path, tmp_path / "c")
    assert newest_entry(tmp_path / "c")[0] == "minibatches"
    assert fit_for(-1, model, path, tmp_path / "c") == n_steps - 7
    assert_same_model(model, expected)


def test_the_file_is_written_while_the_fit_goes_on(tmp_path, tune, monkeypatch):
    """A kill gives no chance to write it on the way out."""
    tune(CHECKPOINT_SECONDS=0, WORK_PER_CHECKPOINT=-1)
    files = []

    def keep_the_last(_):
        files.extend(path.read_bytes() for path in tmp_path.glob("c"))

    monkeypatch.setattr(os, "fsync", keep_the_last)
    model = KMeans(3, solver="full", max_iter=2, random_state=0).fit(FEW, checkpoint=tmp_path / "c")
    assert len(files) > 2
    (tmp_path / "c").write_bytes(files[len(files) // 2])
    assert_same_model(clone(model).fit(FEW, checkpoint=tmp_path / "c"), model)


def test_an_entry_more_or_a_pass_less_does_no_harm(fit_for, tmp_path):
    """So a later release may add a stage, or stop keeping one."""
    model = SparseCoding(3, solver="full", max_iter=2, random_state=0)
    fit_for(fit_for(-1, model, ROWS, tmp_path / "whole") - 1, clone(model), ROWS, tmp_path / "c")
    file = (tmp_path / "c").read_bytes()
    more, less = header_of(file), header_of(file)
    entries_of(more)["start 0/polish"] = entries_of(more)["starts"]
    del entries_of(less)["measure radius/pass"]
    for header in more, less:
        write_with_header(tmp_path / "c", file, header)
        assert_same_model(clone(model).fit(ROWS, checkpoint=tmp_path / "c"), model)


def test_a_stage_that_is_new_outdates_the_later_ones(fit_for, tmp_path):
    """As when a later release adds one: what was saved after it began from another state."""
    model = KMeans(5, solver="full", max_iter=3, tol=0, random_state=0)
    n_steps = fit_for(-1, model, ROWS, tmp_path / "c")
    header = header_of(file := (tmp_path / "c").read_bytes())
    del entries_of(header)["starts"]
    write_with_header(tmp_path / "c", file, header)
    again = clone(model)
    assert fit_for(-1, again, ROWS, tmp_path / "c") == n_steps - 1  # the plan stays
    assert_same_model(again, model)


def test_finished_blocks_are_not_read_again(fit_for, tmp_path, tune):
    tune(HASHED_WHOLE_BYTES=0, HASHED_STRETCH_ROWS=4, BLOCK_BYTES=1)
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


def test_a_large_store_that_changed_in_the_middle_is_refused(tmp_path, tune):
    tune(HASHED_WHOLE_BYTES=0)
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
def all_data_is_large(tune):
    tune(HASHED_WHOLE_BYTES=0, HASHED_STRETCH_ROWS=1, BLOCK_BYTES=100_000)


@pytest.mark.usefixtures("all_data_is_large", "lazy_memmaps")
@pytest.mark.parametrize("make", LARGE.values(), ids=list(LARGE))
def test_any_change_of_large_data_is_refused(make, tmp_path, tune):
    PCA(2).fit(make(ROWS, tmp_path), checkpoint=tmp_path / "c")
    tune(BLOCK_BYTES=70_000)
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


def test_a_fit_with_a_kernel_function_resumes_under_another_python(tmp_path):
    def model(kernel):
        return KernelKMeans(2, kernel=kernel, random_state=np.random.default_rng())

    with mock.patch("sysconfig.get_python_version", return_value="3.11"):
        first = model(lambda a, b: a @ b.T).fit(ROWS[:100], checkpoint=tmp_path / "c")
    compiled_otherwise = model(lambda a, b: np.matmul(a, b.T))
    assert_same_model(compiled_otherwise.fit(ROWS[:100], checkpoint=tmp_path / "c"), first)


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
    (tmp_path / "c").write_bytes(stored(f"1-{index}"))
    n_steps_left = fit_for(-1, resumed := clone(model), rows, tmp_path / "c")
    assert 0 < n_steps_left < fit_for(-1, model, rows, tmp_path / "new") - 1
    assert resumed.loss_ == pytest.approx(model.loss_, rel=0.05)


#: By the format, and the stage at which the fit was stopped.
STORED = {
    "1-sample": KMeans(3, solver="full", max_iter=2),
    "1-second-start": KMeans(3, solver="full", n_init=2, max_iter=2),
    "1-moments": PCA(2),
    "1-sweep": KernelKMeans(3, solver="exact", init=FEW[:3], max_iter=2),
    "1-inner": KernelCoding(SparseCoding(2, solver="full", max_iter=2), n_landmarks=6),
    "2-search": KMeans(3, max_iter=1),
    "2-extrapolation": NMF(2, max_iter=1, tol=1e-5),
    "2-score": KMeans(3, solver="full", n_init=2, max_iter=2),
    "2-moments": PCA(2),
    "2-partition": KernelKMeans(3, solver="exact", init=FEW[:3], max_iter=2),
    "2-inner-krylov": KernelCoding(PCA(1, solver="krylov"), n_landmarks=16),
}


@pytest.mark.usefixtures("every_stage_on_the_sample")
@pytest.mark.parametrize("name", STORED)
def test_a_stored_checkpoint_saves_work_up_to_its_last_entry(name, fit_for, tmp_path, tune):
    # As when they were written, so that a sweep has steps and no new stage comes first.
    tune(n_bands=lambda n_rows: 6, RELOCATION_ROWS=0, FEW_BATCHES=0, PROBE_ROUNDS=0)
    model, header = clone(STORED[name]).set_params(random_state=0), header_of(file := stored(name))
    (tmp_path / "c").write_bytes(file)
    if header["format_version"] == 1:
        header["state"]["dict"]["entries"].pop()
    else:
        entries_of(header).popitem()
    write_with_header(tmp_path / "earlier", file, header)
    with dask.config.set(num_workers=2):
        n_steps_left = fit_for(-1, model, FEW, tmp_path / "c")
        assert 0 < n_steps_left < fit_for(-1, clone(model), FEW, tmp_path / "earlier")
    expected = clone(model).fit(FEW)
    assert model.loss_ == pytest.approx(expected.loss_, rel=0.05)
    assert model.n_passes_ == expected.n_passes_


def test_a_solver_that_did_not_fit_in_memory_stays_refused_in_format_1(tmp_path):
    model = KernelKMeans(3, n_landmarks=6, max_iter=2, random_state=0)
    (tmp_path / "c").write_bytes(stored("1-refusal"))
    assert model.fit(FEW, checkpoint=tmp_path / "c").solver_ == "nystroem"
    assert model.fit(FEW).solver_ == "exact"


#: Files hold these names. A record may gain a field with a default; all else needs a migration.
RECORDS = {
    "Anchor": "atoms code_gram loss weight penalty",
    "Cleaning": "kept skips_rows centre spread has_unit_rows",
    "Coordinate": "dims values",
    "GradedMoments": "n_rows weight mean probed_mean scatter trace "
    "factor mean_remainder small room probe",
    "Grid": "dims shape coordinates",
    "Moments": "n_rows weight mean probed_mean scatter trace",
    "Points": "points weights loss penalty",
    "Reading": "key columns sample_dims header decimal feature_dims n_axes",
    "Recipe": "reading cleaning feature_shape is_south_first last_row grid last_rows",
    "SpanPoints": "mixes landmarks masses gamma origin",
    "Statistics": "code_gram residuals loss weight worst penalty",
    "Stream": "reservoir is_whole seed weight loss reviewed memory anchor n_batches reviewed_usage",
    "Weighted": "rows weights",
    "WorstRows": "rows weights errors limit numbers",
    "Choice": "solver place edges sample_rows",
    "ColumnSums": "sums squares",
    "Iterations": "lanczos losses products",
    "Krylov": "basis images probe spectrum",
    "Lanczos": "basis projected residuals",
    "PartialSum": "n_blocks levels",
    "Score": "loss penalty weight usage labels totals residuals",
    "Search": "best n_failures n_rounds",
    "Several": "summaries",
    "Spectrum": "moments values vectors losses converged is_graded",
    "StageEntry": "state rows_read generator",
    "Start": "state spent",
    "State": "atoms earlier_atoms memory updated_atoms n_steps losses best_atoms converged "
    "next_escape before_leap reach",
}


def test_records_keep_their_tags_and_fields():
    found = {
        tag: {field.name for field in fields(kind)} if is_dataclass(kind) else set(kind._fields)
        for tag, kind in schema.RECORDS.items()
    }
    assert found == {tag: set(names.split()) for tag, names in RECORDS.items()}


def test_tags_do_not_follow_the_names_of_classes():
    entry = schema.RECORDS["StageEntry"](state=1, rows_read=2, generator=3)
    node, arrays = schema.flatten(entry, "state")
    assert node["record"][0] == "StageEntry" != type(entry).__name__
    assert type(schema.rebuild(node, arrays)) is type(entry)
    with pytest.raises(TypeError, match="cannot be stored"):
        schema.flatten(make_dataclass("State", ["atoms"])(1), "state")


class Shape(str):
    def __add__(self, other):
        return Shape(f"({self} {other})")


@given(st.integers(1, 300), st.randoms(use_true_random=True))
def test_the_tree_is_the_same_however_its_blocks_are_shared_out(n_blocks, random):
    def whole(level):
        while len(level) > 1:
            level = [reduce(add, level[i : i + 4]) for i in range(0, len(level), 4)]
        return level[0]

    leaves = [Shape(i) for i in range(n_blocks)]
    parts = [tree.PartialSum.of(place, leaf) for place, leaf in enumerate(leaves)]
    while len(parts) > 1:
        place = random.randrange(len(parts) - 1)
        parts[place : place + 2] = [tree.joined(*parts[place : place + 2])]
    assert parts[0].total() == whole(leaves)


def test_a_bad_parameter_is_named_before_the_checkpoint_is_made(tmp_path):
    with pytest.raises(ValueError, match="init must be"):
        dkcode.KMeans(2, init=len).fit(np.eye(3), checkpoint=tmp_path / "c")
    assert not list(tmp_path.iterdir())
