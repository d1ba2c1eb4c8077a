import shutil

import dask.array as da
import numpy as np
import pytest
import zarr
from helpers import blobs, counted, room_for_arrays, store
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError

from dkcode import PCA, KMeans

ROWS = blobs(1000, 4, dtype=np.float32)


@pytest.fixture(params=["pca", "kmeans", "lloyd"])
def model(request):
    if request.param == "lloyd":
        return KMeans(3, solver="full", init=ROWS[:3])
    return PCA(3) if request.param == "pca" else KMeans(3)


@pytest.mark.parametrize(
    ("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e20, r"1e\+20")]
)
def test_a_bad_value_is_placed_during_the_first_pass(model, value, name, tmp_path):
    rows = np.tile(ROWS, (50, 1))
    rows[41_234, 2] = value
    array, reads = counted(store(tmp_path / "x", rows, chunks=(1000, 4)))
    message = f"{name} at row 41234, column 2"
    for data in (rows, array, da.from_array(rows, 700)):
        with room_for_arrays("500kB"), pytest.raises(ValueError, match=message):
            model.fit(data)
    assert max(reads.values()) == 1
    with pytest.raises(ValueError, match=message):
        model.fit(ROWS).transform(array).compute()


def test_masked_values_are_not_fitted(model):
    rows = np.ma.array(ROWS.astype(int))
    rows[5, 1] = np.ma.masked
    for data in (rows, da.from_array(rows, 100, asarray=False)):
        with pytest.raises(ValueError, match="row 5, column 1"):
            model.fit(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ROWS[:0], "no rows"),
        (da.from_array(ROWS)[da.zeros(1000, dtype=bool)], "no rows"),
        (ROWS[:, :0], "no columns"),
        (ROWS[:2], r"=3 is more than the number of rows \(n_samples=2\)"),
        (ROWS[:, 0], r"2D array.*\(1000,\)"),
        (da.ones((9, 4), dtype=complex), "real numbers.*complex"),
        (np.full((9, 4), "text"), "string"),
        (da.ones((9, 4)).map_blocks(lambda chunk: chunk[:5]), "declares a chunk"),
    ],
)
def test_unusable_data(model, data, message):
    with pytest.raises(ValueError, match=message):
        model.fit(data)


def test_other_containers_are_refused_and_not_loaded(model):
    class Lazy:
        chunks = (1, 1)

        def __array__(self, *args, **kwargs):
            raise AssertionError("loaded")

    with pytest.raises(TypeError, match="could load it whole"):
        model.fit(Lazy())


def test_a_wrong_width_is_refused_at_once(model):
    model.fit(ROWS)
    for method in (model.transform, model.reconstruction_error, model.score):
        with pytest.raises(ValueError, match=r"has 5 features, but .* expecting 4"):
            method(da.ones((9, 5)))
    with pytest.raises(ValueError, match="5 columns, but the model has K=3"):
        model.inverse_transform(da.ones((9, 5)))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.r_[np.ones(999), -2], "-2 at row 999.*not negative"),
        (da.from_array(np.r_[np.ones(999), np.nan], 100), "nan at row 999"),
        (np.zeros(1000), "Every sample_weight is zero"),
        (np.ones(999), r"one weight a row.*\(999,\)"),
    ],
)
def test_bad_weights(model, weights, message):
    with pytest.raises(ValueError, match=message):
        model.fit(ROWS, sample_weight=weights)


def test_a_missing_path_is_not_created(model, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"typo\.zarr.*does not exist"):
        model.fit(tmp_path / "typo.zarr")
    with pytest.raises(ValueError, match="not a zarr store"):
        model.fit(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_group_lists_its_arrays(model, tmp_path):
    zarr.open_group(tmp_path, mode="w").create_array("counts", data=ROWS)
    zarr.open_group(tmp_path).create_array("more", data=ROWS)
    with pytest.raises(ValueError, match=r"several arrays.*counts, more"):
        model.fit(tmp_path)


def test_a_deleted_store_does_not_read_as_zeros(model, tmp_path):
    codes = model.fit(ROWS).transform(store(tmp_path / "x", ROWS))
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(FileNotFoundError, match="cannot see"):
        codes.compute()
    assert not (tmp_path / "x").exists()


def test_a_truncated_chunk(model, tmp_path):
    chunk = store(tmp_path / "x", ROWS, chunks=(100, 4)) / "c" / "3" / "0"
    chunk.write_bytes(chunk.read_bytes()[:50])
    with pytest.raises(OSError, match="the chunk c/3/0 may be damaged"):
        model.fit(tmp_path / "x")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"attributes": {"missing_value": -999}}, "missing value or NaN at row 7, column 1"),
        ({"attributes": {"_FillValue": "AAAAAAA4j8A="}}, "missing value or NaN at row 7, column 1"),
        (
            {"attributes": {"_ARRAY_DIMENSIONS": ["a", "b"]}, "fill_value": -999, "zarr_format": 2},
            "missing value or NaN at row 7, column 1",
        ),
    ],
)
def test_numbers_that_stand_for_something_else(model, layout, message, tmp_path):
    rows = ROWS.copy()
    rows[7, 1] = -999
    with pytest.raises(ValueError, match=message):
        model.fit(store(tmp_path / "x", rows, **layout))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KMeans(0), "n_clusters must be"),
        (KMeans(2.5), "n_clusters must be"),
        (KMeans(solver="elkan"), "solver must be one of"),
        (KMeans(init="best"), "init must be one of"),
        (KMeans(2, init=np.ones((2, 3))), r"init has shape \(2, 3\)"),
        (KMeans(1, init=[[np.nan] * 4]), "init contains NaN"),
        (KMeans(n_init=0), "n_init must be"),
        (KMeans(max_iter=-1), "max_iter must be"),
        (KMeans(tol=np.nan), "tol must be"),
        (KMeans(batch_size=0), "batch_size must be"),
        (KMeans(spherical="no"), "spherical must be"),
        (KMeans(random_state=-1), "random_state must be"),
        (PCA(5), r"more than the number of columns"),
        (PCA(1.0), "n_components must be"),
        (PCA("mle"), "n_components must be"),
        (PCA(solver="arpack"), "solver must be one of"),
    ],
)
def test_bad_parameters(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(ROWS)


@pytest.mark.parametrize("init", ["random", np.eye(2)])
def test_spherical_needs_a_row_with_a_direction(init):
    with pytest.raises(ValueError, match="all zero"):
        KMeans(2, spherical=True, solver="full", init=init).fit(np.zeros((9, 2)))


@pytest.mark.parametrize("label", [-1, 3, 0.5])
def test_unknown_labels(label):
    with pytest.raises(ValueError, match="Row 1 has the label"):
        KMeans(3).fit(ROWS).inverse_transform([0, label])


def test_a_failed_fit_leaves_the_estimator_as_it_was(model):
    bad = np.full((9, 7), np.nan)
    with pytest.raises(ValueError):
        model.fit(bad)
    with pytest.raises(NotFittedError):
        model.transform(ROWS)
    codes = model.fit(ROWS).transform(ROWS)
    with pytest.raises(ValueError):
        model.fit(bad)
    assert_array_equal(model.transform(ROWS), codes)
