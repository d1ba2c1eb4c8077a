"""Every stage uses the threads that it is given, and the bits do not depend on how many."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from helpers import assert_same_model, blobs, mixtures, true_loss
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.cluster import kmeans_plusplus

from dkcode import NMF, CodingScheme, DictionaryLearning, KMeans, SparseCoding, threads
from dkcode.backends.cpu import sums
from dkcode.codebooks import NonNegative
from dkcode.operators import BoundedAtoms, OperatorClass

ROWS = mixtures(1500, 37, 9, noise=0.3, dtype=np.float32)
SPARSE = csr_array(ROWS * (ROWS > 0.6))
WIDE = mixtures(1200, 400, 12, dtype=np.float32)  # few directions matter, so bounds prune atoms


@pytest.fixture
def tiny_parts(tune):
    """Even a small fit is then cut up as a large one is."""
    tune(PART_WORK=2**8, LEAST_COMPILED_SUM=1, LEAST_COMPILED_PRODUCT=1, TASK_WORK=2**22)
    tune(WORK_BEFORE_SHARING=0, FREE_WORK=2**20, MINIBATCH_STEPS=12, MERGED_SAMPLE_BYTES=0)


def on_threads(count, model, rows, **arguments):
    with dask.config.set(num_workers=count):
        return clone(model).set_params(random_state=0).fit(rows, **arguments)


@pytest.mark.usefixtures("tiny_parts")
@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (KMeans(11), ROWS),
        (KMeans(11), SPARSE),
        (KMeans(300, max_iter=1), WIDE),
        (NMF(5), ROWS),
        (NMF(5), SPARSE),
        (DictionaryLearning(70, alpha=0.3), ROWS),
        (DictionaryLearning(13, n_nonzero_coefs=2), ROWS),
        (SparseCoding(7, radius=3), ROWS),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_any_number_of_threads_gives_the_same_bits(model, rows):
    weights = 1 + np.arange(rows.shape[0]) % 3
    expected = on_threads(1, model, rows, sample_weight=weights)
    for count in (2, 7):
        assert_same_model(on_threads(count, model, rows, sample_weight=weights), expected)


def test_the_blocks_of_a_minibatch_run_at_once(tune):
    tune(MINIBATCH_STEPS=1)
    meeting, callers = threading.Barrier(2, timeout=60), set()

    class Waiting(NonNegative):
        def encode(self, correlations, gram):
            if len(callers) < 2:
                callers.add(threading.get_ident())
                meeting.wait()
            return super().encode(correlations, gram)

    rows = mixtures(9000, 8)
    model = CodingScheme(32, codebook=Waiting(), solver="minibatch", batch_size=3000, tol=1)
    on_threads(2, model, rows)
    assert len(callers) == 2


def test_a_synchronous_scheduler_keeps_to_one_thread(tiny_parts):
    callers = set()

    class Noting(NonNegative):
        def encode(self, correlations, gram):
            callers.add((threading.get_ident(), threads.available()))
            return super().encode(correlations, gram)

    with dask.config.set(scheduler="synchronous"):
        CodingScheme(5, codebook=Noting(), max_iter=1).fit(ROWS)
    assert callers == {(threading.get_ident(), 1)}


@pytest.mark.usefixtures("tiny_parts")
def test_fits_in_several_threads_share_the_pool():
    models = [KMeans(count, random_state=0) for count in (5, 9, 12, 17)]
    with dask.config.set(num_workers=5), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda model: clone(model).fit(ROWS), models))
    for model, own in zip(models, found, strict=True):
        assert_same_model(own, on_threads(1, model, ROWS))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("tiny_parts")
def test_a_forked_child_has_threads_of_its_own():
    expected, fork = on_threads(4, KMeans(9), ROWS).loss_, multiprocessing.get_context("fork")
    results = fork.Queue()

    def fit():
        loss = on_threads(4, KMeans(9), ROWS).loss_
        results.put((loss, sum(thread.name == "dkcode" for thread in threading.enumerate())))

    (child := fork.Process(target=fit, daemon=True)).start()
    assert results.get(timeout=60) == (expected, 3)
    child.join()


def test_the_first_bad_value_is_named_on_any_number_of_threads(tune):
    tune(BLOCK_BYTES=5000)
    rows = ROWS.copy()
    rows[400::50, 3] = np.nan
    with pytest.raises(ValueError, match="NaN at row 400,"):
        on_threads(8, KMeans(3), rows)


@settings(max_examples=25)
@given(st.tuples(*[st.integers(1, 70)] * 3), st.sampled_from(["f4", "f8"]), st.integers(1, 5))
def test_products_in_parts_equal_numpys(tiny_parts, shape, dtype, n_threads):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=shape[:2]), rng.normal(size=shape[1:]).astype(dtype)
    with threads.using(n_threads):
        assert_allclose(sums.times(left, right), left @ right, atol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("n_stretches", [1, 3])
def test_the_update_is_coordinate_descent(n_stretches, tune):
    class Plain(BoundedAtoms):
        """Moves one atom at a time, in NumPy."""

        update = OperatorClass.update

    tune(atom_stretches=lambda *shape: n_stretches, atom_sweeps=lambda *sizes: 2)
    rows, shared = ROWS.astype(float), {"codebook": NonNegative(), "solver": "full", "max_iter": 2}
    ours, plain = (
        CodingScheme(20, operators=kind(), init=rows[:20], **shared).fit(rows).components_
        for kind in (BoundedAtoms, Plain)
    )
    assert_allclose(ours, plain, atol=1e-9)


def test_seeds_that_are_drawn_ahead_are_as_good_as_scikit_learns(tune):
    """So many are drawn ahead here that the outdated ones must be passed over."""
    tune(SEEDING_GROWTH=1, seeding_candidates=lambda n_atoms, work: 2)
    rows = blobs(600, 2, 60, spread=300)
    ours, theirs = [], []
    for seed in range(30):
        ours.append(KMeans(50, max_iter=0, random_state=seed).fit(rows).loss_)
        theirs.append(
            true_loss(rows, kmeans_plusplus(rows, 50, random_state=seed, n_local_trials=2)[0])
        )
    assert np.mean(ours) == pytest.approx(np.mean(theirs), rel=0.12)
