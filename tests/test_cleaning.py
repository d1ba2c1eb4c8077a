"""Dropping missing values, scaling, and results with their coordinates."""

import numpy as np
import pytest
import xarray as xr
from helpers import mixtures
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, issparse
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler, normalize

import dkcode
from dkcode import NMF, PCA, KernelCoding, KernelKMeans, KMeans, open_data
from dkcode.matrices import dense

ROWS = mixtures(300, 6) * [1, 10, 100, 1, 1, 0] + [0, 0, 0, 50, 0, 7]
GAPS = (np.arange(300) % 7 == 0) | (np.arange(300) // 50 == 2)
HOLED = np.where(GAPS[:, None] & (np.arange(6) == 1), np.nan, ROWS)


@pytest.fixture(autouse=True)
def small_blocks(tune):
    tune(BLOCK_BYTES=2000)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize("scale", ["standard", "deviation", "unit"])
def test_scaling_is_scikit_learns_and_is_saved(scale, form, tmp_path):
    centres = scale == "standard" and form is np.asarray
    scaler = normalize if scale == "unit" else StandardScaler(with_mean=centres).fit(ROWS).transform
    table = open_data(form(ROWS), scale=scale)
    assert issparse(table.compute()) == (form is csr_array)
    assert_allclose(dense(table.compute()), scaler(ROWS), atol=1e-9)
    PCA(5).fit(table).save(tmp_path / "m")
    model, new = dkcode.load(tmp_path / "m"), ROWS[:20] * [2, 2, 2, 2, 2, 1]
    expected = PCA(5).fit(scaler(ROWS)).transform(scaler(new))
    # The model's scaling holds, whatever scaling the new rows were opened with.
    for data in (form(new), open_data(new, scale="standard")):
        assert_allclose(model.transform(data), expected, atol=1e-7)
    assert_allclose(model.transform(table[5:9]), model.transform(ROWS[5:9]), atol=1e-9)
    if scale != "unit":
        assert_allclose(model.inverse_transform(model.transform(new)), new, atol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        PCA(2),
        KMeans(3, solver="full", init=ROWS[1:4]),
        NMF(2, solver="full", init=ROWS[1:3], max_iter=3),
        KernelKMeans(3, solver="exact", init=ROWS[1:4], gamma=1e-4),
        KernelCoding(PCA(2), kernel="linear", random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_dropped_rows_stay_aligned(model):
    weights = 1 + np.arange(300) % 3
    expected = clone(model).fit(ROWS[~GAPS], sample_weight=weights[~GAPS])
    model.fit(open_data(HOLED, drop_missing="rows"), sample_weight=weights)
    assert model.loss_ == pytest.approx(expected.loss_)
    assert model.score(HOLED) == pytest.approx(expected.score(ROWS[~GAPS]))
    codes = model.transform(HOLED)
    assert_array_equal(np.isnan(codes).all(axis=1), GAPS)
    assert_allclose(np.abs(codes[~GAPS]), np.abs(expected.transform(ROWS[~GAPS])), atol=1e-5)
    if hasattr(model, "labels_"):
        codes = model.labels_
        assert_array_equal(codes[~GAPS], expected.labels_)
        assert set(codes[GAPS]) == {-1}
    if hasattr(model, "inverse_transform"):
        assert_array_equal(np.isnan(model.inverse_transform(codes)).all(axis=1), GAPS)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_scaling_ignores_what_is_dropped(form):
    for drop, left in (("rows", ROWS[~GAPS]), ("columns", np.delete(ROWS, 1, axis=1))):
        found = dense(open_data(form(HOLED), drop_missing=drop, scale="deviation").compute())
        expected = StandardScaler(with_mean=False).fit_transform(left)
        assert_allclose(found[~np.isnan(found).any(axis=1)], expected, atol=1e-9)


def test_certificates_count_only_complete_rows():
    table = open_data(HOLED, drop_missing="rows", scale="standard")
    result = dkcode.select_k(KMeans(random_state=0), table, [2, 3])
    model, (_, held) = result.models[3], dkcode.split(table)
    errors = np.asarray(model.reconstruction_error(held))
    assert result.table[1].held_out_loss == pytest.approx(np.nanmean(errors))
    assert dkcode.certify(model, held, held_out=True).n_rows == np.isfinite(errors).sum()
    with pytest.raises(ValueError, match="No theorem applies"):
        dkcode.certify(model, table)


def test_pca_of_a_cube_gives_maps(tmp_path):
    axes = {
        "time": np.arange(300).astype("M8[D]").astype("M8[ns]"),
        "lat": [10, 20],
        "lon": [1, 2, 3],
    }
    cube = xr.DataArray(HOLED.reshape(300, 2, 3), axes, name="t")
    cube.to_zarr(tmp_path / "x", consolidated=False)
    expected = PCA(2).fit(np.delete(ROWS, 1, axis=1))
    for source in (cube, tmp_path / "x", tmp_path / "x" / "t"):
        model = PCA(2).fit(table := open_data(source, drop_missing="columns"))
        maps, codes = (
            table.label_atoms(model.components_),
            table.label_codes(model.transform(source)),
        )
        assert maps.dims == ("atom", "lat", "lon")
        assert maps.sel(lat=10, lon=2).isnull().all()
        assert_allclose(maps.sel(lat=10, lon=3), expected.components_[:, 1], atol=1e-9)
        assert_array_equal(codes.time, cube.time)
    table = open_data(cube, sample_dims=["lat", "lon"], drop_missing="rows")
    labels = table.label_codes(KMeans(2).fit(table).labels_)
    assert (labels.dims, int(labels.sel(lat=10, lon=2))) == (("lat", "lon"), -1)


def test_nothing_left():
    for drop, other in (("rows", "columns"), ("columns", "rows")):
        with pytest.raises(ValueError, match=f'Try drop_missing="{other}"'):
            PCA(1).fit(open_data(np.where(np.eye(4), np.nan, 1), drop_missing=drop))
