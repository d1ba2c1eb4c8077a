"""New data is read as the fit's was, and is checked against it."""

import json
import shlex
from zlib import crc32

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import mixtures
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition

import dkcode
from dkcode import PCA, KMeans, open_data
from dkcode.cli.main import main

ROWS = np.round(mixtures(120, 6), 3)
NAMES = list("abcdef")
FRAME = pd.DataFrame(ROWS, columns=NAMES)
CUBE = xr.DataArray(ROWS.reshape(120, 2, 3), dims=("time", "lat", "lon"), name="t")
FIELD = CUBE.assign_coords(lat=[-10.1, 10.1], lon=[0.1, 120.1, 240.1], time=np.arange(120))
MOVED = FIELD.roll(lon=1, roll_coords=True)[:, ::-1]
ORACLE = decomposition.PCA(2).fit(ROWS)
ERRORS = ((ROWS - ORACLE.inverse_transform(ORACLE.transform(ROWS))) ** 2).sum(axis=1)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tune, tmp_path):
    tune(BLOCK_BYTES=3000)
    monkeypatch.chdir(tmp_path)


def test_a_model_remembers_how_to_read():
    FRAME.assign(name="n").to_csv("x.csv", index=False)
    PCA(2).fit(open_data("x.csv", columns=["c", "a"])).save("m.npz")
    expected = PCA(2).fit_transform(ROWS[:, [2, 0]])
    assert_allclose(dkcode.load("m.npz").transform("x.csv"), expected, atol=1e-9)
    FRAME[NAMES[::-1]].to_parquet("x.parquet")
    with pytest.raises(ValueError, match="not those of the fit, in its order: f for a"):
        PCA(2).fit(FRAME).transform("x.parquet")
    model = PCA(2).fit(open_data(CUBE.values, sample_dims=[0, 1]))
    assert_allclose(model.transform(ROWS.reshape(-1, 3)), model.transform(CUBE.values))
    model = PCA(2).fit(CUBE.assign_coords(lat=[1, 2]))
    with pytest.raises(ValueError, match="has shape"):
        model.transform(ROWS.reshape(-1, 3, 2))
    assert_allclose(model.transform(CUBE.transpose("lon", "time", "lat")), model.transform(CUBE))


@pytest.fixture
def run(capsys):
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


LABELS = {
    "numbers": np.arange(6) * 0.1 + 400,
    "seconds": np.arange(6) + 1.7e9,
    "text": NAMES,
    "dates": np.arange(6).astype("M8[D]").astype("M8[ns]"),
    "calendar": xr.date_range("2000", periods=6, calendar="360_day", use_cftime=True),
    "a gap": [0.5, 1, 2, np.nan, 3, 4],
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=list(LABELS))
def test_columns_are_matched_by_any_kind_of_coordinate(labels):
    data = xr.DataArray(ROWS, {"band": labels}, dims=("time", "band"))
    PCA(2).fit(data).save("m.npz")
    model = dkcode.load("m.npz")
    assert_allclose(model.reconstruction_error(data[:, [3, 0, 5, 1, 2, 4]]), ERRORS, atol=1e-9)
    for other in (data[:, [0, 0, 2, 3, 4, 5]], data[:, 1:], data.assign_coords(band=range(6))):
        with pytest.raises(ValueError, match="band"):
            model.transform(other)


@settings(max_examples=15)
@given(st.permutations(range(2)), st.permutations(range(3)), st.permutations(CUBE.dims), st.data())
def test_any_order_of_a_grid_gives_the_same_errors(lats, lons, dims, data):
    curved = CUBE.assign_coords(
        north=(("lat", "lon"), np.arange(6).reshape(2, 3) / 7), east=FIELD.lon.variable
    )
    field = data.draw(st.sampled_from([FIELD, curved]))
    other = field[:, lats, lons].transpose(*dims)
    if data.draw(st.booleans()):
        other = other.assign_coords({n: c.astype("f4") for n, c in other.coords.items()})
    if data.draw(st.booleans()):
        other = open_data(other, sample_dims="time")
    assert_allclose(PCA(2).fit(field).reconstruction_error(other), ERRORS, atol=1e-9)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (FIELD.assign_coords(lon=FIELD.lon + 0.01), "of lon are not those of the fit: 0.11 is new"),
        (FIELD.assign_coords(lon=[0.1, 120.1, -119.9]), "of lon are not"),
        (FIELD.assign_coords(lat=["a", "b"]), "of lat are not"),
        (FIELD.assign_coords(lat=[0, 1]).rename(lat="y"), "of lat are not"),
        (FIELD.drop_vars("lon").assign_coords(x=("lon", [1, 2, 3])), "lon had the coordinates"),
        (FIELD[:, :1], "the dimension lat has 1 entries"),
    ],
)
def test_another_grid_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        PCA(2).fit(FIELD).transform(other)


def test_grids_that_differ_in_small_ways():
    data = xr.DataArray(ROWS, {"band": LABELS["seconds"]}, dims=("time", "band"))
    with pytest.raises(ValueError, match="band"):
        PCA(2).fit(data).transform(data.assign_coords(band=data.band + 1))
    twice = data.assign_coords(band=[0, 0, 1, 2, 3, 4])
    assert_allclose(PCA(2).fit(twice).reconstruction_error(twice), ERRORS, atol=1e-9)
    with pytest.raises(ValueError, match="repeated"):
        PCA(2).fit(twice).transform(twice[:, ::-1])
    curved = FIELD.assign_coords(depth=(("lat", "lon"), np.arange(6).reshape(2, 3)))
    with pytest.raises(ValueError, match="along lat, lon"):
        PCA(2).fit(curved).transform(curved.assign_coords(depth=5 - curved.depth))


def test_every_route_matches_the_columns():
    model = PCA(2).fit(FIELD)
    MOVED.to_zarr("moved.zarr", consolidated=False)
    stacked, table = MOVED.stack(cell=("lon", "lat")), open_data(MOVED)
    for other in ("moved.zarr", MOVED.chunk(), MOVED.rename(lon="x"), stacked, table[:]):
        assert_allclose(model.reconstruction_error(other), ERRORS, atol=1e-9)
    assert model.score(MOVED) == pytest.approx(ORACLE.score(ROWS))
    assert dkcode.certify(model, MOVED).upper == pytest.approx(dkcode.certify(model, ROWS).upper)
    assert model.score(dkcode.split(MOVED)[1]) == pytest.approx(model.score(dkcode.split(ROWS)[1]))
    chosen = dkcode.select_k(PCA(), FIELD, [2]).models[2]
    assert_allclose(chosen.transform(MOVED), chosen.transform(ROWS))
    for parts in (PCA(2).fit(FIELD[:50]).partial_fit(MOVED[50:]), PCA(2).fit(iter([FIELD, MOVED]))):
        assert_allclose(parts.reconstruction_error(ROWS), ERRORS, atol=1e-9)


def test_tables_and_labelled_arrays_are_matched_with_each_other():
    labelled = xr.DataArray(ROWS, {"variable": NAMES}, dims=("time", "variable"))
    with pytest.warns(UserWarning, match="feature names"):
        assert PCA(2).fit(labelled).score(FRAME[NAMES[::-1]]) == pytest.approx(ORACLE.score(ROWS))
    with pytest.warns(UserWarning, match="feature names"):
        assert PCA(2).fit(FRAME).score(labelled[:, ::-1]) == pytest.approx(ORACLE.score(ROWS))
    spectra = pd.DataFrame(ROWS, columns=LABELS["numbers"])
    assert PCA(2).fit(spectra).score(spectra.iloc[:, ::-1]) == pytest.approx(ORACLE.score(ROWS))
    assert_array_equal(open_data(spectra).label_atoms(ROWS[:1]).column, spectra.columns)


def test_scaling_and_dropping_follow_the_columns():
    holed = FIELD.where((FIELD.lat > 0) | (FIELD.lon > 1))
    model = PCA(2).fit(table := open_data(holed, drop_missing="columns", scale="standard"))
    moved = holed[:, ::-1, ::-1]
    for other in (moved, open_data(moved, drop_missing="columns", scale="unit")):
        assert_allclose(model.transform(other), model.transform(table))
    data = xr.DataArray(ROWS, {"band": range(6)}, dims=("time", "band"))
    with pytest.raises(ValueError, match="5 is new"):
        PCA(2).fit(data[:, :5]).score(open_data(data.where(data.band != 1), drop_missing="columns"))


def test_rows_are_never_scaled_twice_or_unasked():
    table = open_data(ROWS, scale="standard")
    with pytest.raises(ValueError, match="opened with scale='standard'"):
        PCA(2).fit(ROWS).transform(table[:5])
    with pytest.raises(ValueError, match="scaled already"):
        PCA(2).fit(table).transform(table.to_dask())
    by_hand = PCA(2).fit(table.compute())
    assert_allclose(by_hand.transform(table.to_dask()), PCA(2).fit_transform(table), atol=1e-9)


def test_labelled_atoms_and_weights_must_be_in_the_order_of_the_data():
    labelled = xr.DataArray(ROWS, {"time": range(120), "band": range(6)})
    for data, same, other in (
        (FRAME, FRAME[:2], FRAME[NAMES[::-1]][:2]),
        (labelled, labelled[:2], labelled[:2, ::-1]),
    ):
        assert_array_equal(KMeans(2, init=same, max_iter=0).fit(data).components_, ROWS[:2])
        with pytest.raises(ValueError, match="init does not have the columns"):
            KMeans(2, init=other).fit(data)
    PCA(2).fit(labelled, sample_weight=labelled.time)
    with pytest.raises(ValueError, match="coordinates along time"):
        PCA(2).fit(labelled, sample_weight=labelled.time[::-1])


def test_a_model_holds_no_coordinates_of_rows():
    PCA(2).fit(FIELD.assign_coords(age=FIELD.time * FIELD.lat)).save("m.npz")
    assert not any(120 in array.shape for array in np.load("m.npz").values())


def as_format_1(model, **fields):
    model._recipe = model._recipe._replace(grid=None, last_rows=None, **fields)
    return model


def test_a_model_of_format_1_keeps_its_checks(run):
    with pytest.raises(ValueError, match="latitudes"):
        as_format_1(PCA(2).fit(FIELD)).transform(FIELD[:, ::-1])
    np.save("x.npy", ROWS)
    for row, status in ((99, 0), (98, 1)):
        as_format_1(PCA(2).fit(ROWS[:100]), last_row=crc32(ROWS[row].tobytes())).save("m.npz")
        assert run(f"update m.npz x.npy -o {row}.npz")[0] == status


def test_init_takes_the_options_and_checks_of_its_model(run):
    (FRAME * 1000).assign(id="n").to_parquet("x.parquet")
    start = "fit kmeans x.parquet --max-iter 0 --overwrite -o b.npz --init a.npz"
    first = KMeans(2, init=np.eye(2, 3), max_iter=0)
    first.fit(open_data("x.parquet", columns=["c", "a", "b"], scale="standard")).save("a.npz")
    for options in ("", "--scale standard --drop-missing columns"):
        assert run(f"{start} {options}")[0] == 0
        assert dkcode.load("b.npz").loss_ == pytest.approx(first.loss_)
    assert "fitted with --scale standard" in run(f"{start} --scale unit")[2]
    assert "a for c" in run(f"{start} --columns a,b,c")[2]
    assert json.loads(run(f"{start} --dry-run --json")[1])["columns"] == ["c", "a", "b"]
    KMeans(2, init=ROWS[:2], max_iter=0).fit(FIELD).save("a.npz")
    MOVED.to_zarr("x.zarr", consolidated=False)
    assert run(start := start.replace("x.parquet", "x.zarr"))[0] == 0
    assert_array_equal(dkcode.load("b.npz").predict(FIELD[:2]), [0, 1])
    assert "without scaling" in run(f"{start} --scale standard")[2]


def test_init_from_a_file_is_read_as_the_data_is(run):
    FRAME.to_parquet("x.parquet")
    FRAME[NAMES[::-1]][:2].to_parquet("atoms.parquet")
    FRAME[NAMES[1:]][:2].to_parquet("few.parquet")
    FIELD.to_zarr("x.zarr", consolidated=False)
    MOVED[:2].to_zarr("atoms.zarr", consolidated=False)
    start = "fit kmeans -k 2 --max-iter 0 --scale standard --overwrite -o m.npz"
    for kind in ("parquet", "zarr"):
        assert run(f"{start} x.{kind} --init atoms.{kind}")[0] == 0
        assert_allclose(dkcode.load("m.npz").inverse_transform(np.arange(2)), ROWS[:2])
    assert "lacks the data's columns a" in run(f"{start} x.parquet --init few.parquet")[2]


def test_update_skips_only_rows_that_the_model_saw(run):
    np.save("all.npy", ROWS)
    np.save("new.npy", ROWS[40:])
    PCA(2).fit(ROWS[:40].astype("f4")).save("m.npz")
    assert json.loads(run("update m.npz all.npy -o a.npz --json --keep-rows")[1])["new_rows"] == 80
    assert "--from-row 0" in run("update m.npz new.npy -o b.npz")[2]
    assert run("update m.npz new.npy -o b.npz --from-row 40")[0] == 0

    PCA(2).fit(ROWS[:20]).partial_fit(ROWS[20:40]).save("m.npz")
    assert "add --from-row 40" in run("update m.npz all.npy -o c.npz")[2]
    assert run("update m.npz all.npy -o c.npz --from-row 40")[0] == 0
    assert_allclose(dkcode.load("c.npz").reconstruction_error(ROWS), ERRORS, atol=1e-9)


def test_padding_does_not_show_that_the_rows_are_the_same(run):
    padding = np.zeros((300, 6))
    np.save("old.npy", np.vstack([ROWS[:50], padding]))
    np.save("new.npy", np.vstack([ROWS[50:100], padding, ROWS[100:]]))
    assert run("fit pca old.npy -k 2 -o m.npz")[0] == 0
    assert "no telling" in run("update m.npz new.npy -o n.npz")[2]


def test_partial_fit_checks_the_rows_that_it_skips():
    model = PCA(2).fit(ROWS[:40])
    with pytest.raises(ValueError, match="not those that the model saw"):
        model.partial_fit(ROWS[::-1], start=40)
    model.partial_fit(ROWS[:80], start=40).partial_fit(ROWS, start=80)
    assert_allclose(model.reconstruction_error(ROWS), ERRORS, atol=1e-9)
