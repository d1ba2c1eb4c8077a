import re
import tracemalloc
from itertools import pairwise

import dask
import dask.array as da
import numpy as np
import pytest
from helpers import SOLVERS, blobs, counted, memory_limit, no_free_memory, room_for_arrays, store
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dkcode
from dkcode import PCA, KMeans
from dkcode.estimators.access import spec_of
from dkcode.estimators.inputs import open_array
from dkcode.fitting import fits
from dkcode.runtime.budget import Budget
from dkcode.runtime.plan import Demand, make_plan
from dkcode.runtime.run import Run

ROWS = blobs(200_000, 32, dtype=np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("budget") / "x", ROWS, chunks=(4000, 32), compressors=None)


@pytest.mark.parametrize("solver", SOLVERS)
def test_data_that_fits_is_read_once_and_other_data_once_a_pass(solver, path):
    model = KMeans(5, solver=solver, max_iter=3, random_state=0)
    array, reads = counted(path)
    model.fit(array)
    assert set(reads.values()) == {1}
    reads.clear()
    with room_for_arrays("10MB"):
        model.fit(array)
    assert set(reads.values()) == {model.n_passes_}


def test_keeping_blocks_does_not_change_the_result(path, monkeypatch):
    kept = KMeans(5, random_state=0).fit(path).components_
    array, reads = counted(path)
    no_free_memory(monkeypatch)
    assert_array_equal(KMeans(5, random_state=0).fit(array).components_, kept)
    assert min(reads.values()) > 1


@pytest.mark.parametrize(
    "model",
    [KMeans(20, random_state=0), KMeans(20, spherical=True), PCA(4), PCA(4, solver="krylov")],
)
def test_arrays_stay_within_the_budget_on_many_threads(model, path, tmp_path):
    model.fit(ROWS[:5000])  # compiling is not part of the measure
    with room_for_arrays("10MB"), dask.config.set(num_workers=32):
        tracemalloc.start()
        dkcode.write_zarr(model.fit(path).transform(path), tmp_path / "codes")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 10e6 < ROWS.nbytes / 2


def test_chunks_as_tall_as_the_array_are_read_in_parts(tmp_path):
    path = store(tmp_path / "x", ROWS, chunks=(len(ROWS), 1), compressors=None)
    with room_for_arrays("20MB"), pytest.warns(UserWarning, match="decoded .* times"):
        model = PCA(3).fit(path)
    assert_allclose(model.components_, PCA(3).fit(ROWS).components_, atol=1e-6)


@pytest.mark.parametrize("model", [KMeans(300, max_iter=1), PCA(3)])
def test_a_refusal_comes_first_and_names_a_limit_that_works(model, path):
    array, reads = counted(path)
    with memory_limit("1MB"), pytest.raises(MemoryError, match="which has 1MB") as refusal:
        model.fit(array)
    assert not reads
    needed = re.search(r"memory limit of (\S+)", str(refusal.value))[1]
    with memory_limit(needed):
        assert model.fit(array).loss_ < ROWS.var(axis=0).sum()
    assert max(reads.values()) == model.n_passes_  # and it does not make reads wasteful


@given(
    st.integers(1, 10**7),
    st.integers(1, 3000),
    st.integers(10**4, 10**5),
    st.sampled_from([4 * 10**9, 10**11]),
    st.integers(2, 500),
)
def test_a_plan_covers_the_rows_whatever_the_number_of_workers(n_rows, width, chunk, limit, count):
    source = open_array(da.empty((n_rows, width), chunks=(chunk, -1), dtype="f2"))
    demand = Demand(row_work=width * 50, wanted_sample=10**6, rereads=True)
    one, many = (
        make_plan(source, None, demand, Budget(limit, ((limit, 1),) * n)) for n in (1, count)
    )
    assert (one.edges, one.sample_rows) == (many.edges, many.sample_rows)
    assert (one.edges[0], one.edges[-1]) == (0, n_rows)
    assert all(start < stop for start, stop in pairwise(one.edges))


@pytest.mark.parametrize(("room", "keeps"), [("35MB", False), ("200MB", True)])
def test_a_plan_reads_nothing_and_the_fit_follows_it(room, keeps, path):
    sizes = []

    class Noting(dkcode.codebooks.Linear):
        def summarise(self, rows, *others, **named):
            sizes.append(len(rows))
            return super().summarise(rows, *others, **named)

    model = dkcode.CodingScheme(2, codebook=Noting(), solver="full", init=ROWS[:2], max_iter=1)
    array, reads = counted(path)
    table = dkcode.open_data(array)
    with room_for_arrays(room):
        budget = Run("test").executor.budget()
        _, plan, _ = fits.plan([spec_of(model, table)], table.source, None, budget)
        assert not reads
        model.fit(table)
    assert sorted(sizes) == sorted(np.diff(plan.edges))
    assert plan.keep == keeps
    assert set(reads.values()) == {1 if keeps else model.n_passes_}


@pytest.mark.parametrize("limit", ["lots", "-1GB", 0])
def test_a_limit_must_be_a_size(limit):
    with memory_limit(limit), pytest.raises(ValueError, match="must be a size"):
        PCA(1).fit(ROWS)
