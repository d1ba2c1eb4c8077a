"""NetCDF files read as netCDF4 reads them, and xarray's objects as xarray gives them."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dkcode import PCA, open_data

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
CUBE = xr.DataArray(
    np.random.default_rng(0).random((6, 2, 3)) * 50,
    {"time": np.arange(6).astype("M8[D]").astype("M8[ns]"), "lat": [5.0, 6], "lon": [1.0, 2, 3]},
    name="v",
)


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(*arguments, **options):
    return open_data(*arguments, **options).compute()


def at_a_url(path):
    fsspec.filesystem("memory").pipe(f"/netcdf/{path}", Path(path).read_bytes())
    return f"memory://netcdf/{path}"


def write(path, stored, attributes, form="NETCDF4"):
    """Leave a last row unwritten, and return what netCDF4 reads."""
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("row", len(stored) + 1), file.createDimension("x", stored.shape[1])
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("v", stored.dtype, ("row", "x"), fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attributes)
        variable[:-1] = stored
    with netCDF4.Dataset(path) as file:
        return file["v"][:].astype(float).filled(np.nan)


@st.composite
def packings(draw):
    dtype = np.dtype(draw(st.sampled_from(["i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])))
    stored = np.array([[0, 1, 2], [50, 100, 120], [-1, -6, -100]]).astype(dtype)
    choices = {
        "scale_factor": st.sampled_from([0.1, -2.0, np.float32(0.3)]),
        "add_offset": st.just(7.0),
        "_FillValue": st.sampled_from([stored[0, 2], stored[2, 0]]),
        "missing_value": st.just(stored[1, 0]),
        "valid_range": st.just(np.array([1, 100], dtype)),
        "valid_min": st.just(stored[0, 2]),
    }
    attributes = draw(st.fixed_dictionaries({}, optional=choices))
    if dtype.str[1:] in ("i1", "i2") and "_FillValue" in attributes and draw(st.booleans()):
        attributes |= {"_Unsigned": "true", "valid_range": np.array([1, -6], dtype)}
    if dtype.itemsize == 1:  # versions of netCDF4 differ on a default for bytes
        attributes.setdefault("_FillValue", stored[0, 0])
    return stored, attributes


@pytest.mark.filterwarnings("ignore:variable 'v' has multiple fill values")
@settings(max_examples=12)
@given(packings(), st.sampled_from(["NETCDF4", "NETCDF3_64BIT_DATA"]))
def test_masks_and_scales_are_those_of_netcdf4(packing, form):
    expected = write("x.nc", *packing, form)
    assert_allclose(read("x.nc"), expected, rtol=1e-6)
    assert_array_equal(read(at_a_url("x.nc")), read("x.nc"))
    for is_decoded in (True, False):
        with xr.open_dataset("x.nc", mask_and_scale=is_decoded) as dataset:
            assert_allclose(read(dataset), expected, rtol=1e-6)
    stored, attributes = packing
    as_json = {name: np.asarray(value).tolist() for name, value in attributes.items()}
    as_json.setdefault("_FillValue", netCDF4.default_fillvals[stored.dtype.str[1:]])
    assert_allclose(read(zarr.array(stored, attributes=as_json)), expected[:-1], rtol=1e-6)
    assert list(Path().iterdir()) == [Path("x.nc")]


def test_a_scale_of_float32_is_applied_in_float64():
    """Checkpoints hold checksums of these values, so their last bits must never change."""
    stored, scale = np.arange(9, dtype="i2").reshape(3, 3), np.float32(0.01)
    write("x.nc", stored, {"scale_factor": scale, "add_offset": np.float32(273)})
    assert_array_equal(read("x.nc")[:-1], stored * float(scale) + 273)


def test_a_virtual_variable_needs_its_sources():
    with h5py.File("part.h5", "w") as part, h5py.File("x.nc", "w") as file:
        part["v"] = np.eye(3)
        layout = h5py.VirtualLayout((3, 3), float)
        layout[:] = h5py.VirtualSource(part["v"])
        file.create_virtual_dataset("v", layout)
    table = open_data("x.nc")
    assert_array_equal(table.compute(), np.eye(3))
    Path("part.h5").unlink()
    for action in (table.compute, lambda: read("x.nc")):
        with pytest.raises(ValueError, match=r"part\.h5, which is absent"):
            action()


def test_objects_of_netcdf4_are_read_with_their_masks():
    expected = write("x.nc", np.float32([[1, -999]]), {"_FillValue": -999})
    with netCDF4.Dataset("x.nc") as file:
        for data in (file, file["v"]):
            assert_array_equal(read(data), expected)
            assert open_data(data).source.files == [str(Path("x.nc").absolute())]


@pytest.mark.parametrize("form", CLASSIC)
@pytest.mark.parametrize("others", [[], ["i1", "f8"]])
def test_classic_records_by_url_and_cut_short(form, others):
    values = np.arange(45, dtype="i2").reshape(5, 3, 3)  # a record needs padding
    with netCDF4.Dataset("x.nc", "w", format=form) as file:
        file.title = "odd"
        file.createDimension("time", None), file.createDimension("x", 3)
        file.createVariable("x", "f4", "x")[:] = [4, 5, 6]
        file.createVariable("v", "i2", ("time", "x", "x"))[:] = values
        for dtype in others:
            file.createVariable(dtype, dtype, "time")[:] = np.arange(5)
    for place in ("x.nc", at_a_url("x.nc")):
        assert_array_equal(read(place), values.reshape(5, 9))
    opened = open_data("x.nc")
    for size in (Path("x.nc").stat().st_size - 4, 30):
        os.truncate("x.nc", size)
        for place in ("x.nc", at_a_url("x.nc")):
            with pytest.raises(ValueError, match="cut short"):
                open_data(place)
    with pytest.raises(EOFError, match="30 bytes"):
        opened.source.read(0, 5)


def test_a_cut_file_behind_xarray_is_refused():
    CUBE.to_netcdf("x.nc", format="NETCDF3_64BIT_DATA", engine="netcdf4")
    os.truncate("x.nc", Path("x.nc").stat().st_size - 8)
    for chunks in (None, {}):
        with (
            xr.open_dataset("x.nc", chunks=chunks) as dataset,
            pytest.raises(ValueError, match="cut short"),
        ):
            open_data(dataset)


@pytest.mark.parametrize("route", ["NETCDF4", "NETCDF3_CLASSIC", "url", "classic url", 2, 3])
def test_coordinates_are_those_of_xarray(route):
    cube = CUBE.assign_coords(area=CUBE[0].variable, name=("lon", ["a", "bc", "d"]), height=2.0)
    if route in (2, 3):
        cube = cube.drop_vars("name")
        cube.to_zarr(place := "x.zarr", zarr_format=route, consolidated=False)
    else:
        form = "NETCDF3_CLASSIC" if "classic" in route.lower() else "NETCDF4"
        cube.to_netcdf(place := "x.nc", format=form, engine="netcdf4")
    table = open_data(at_a_url(place) if "url" in str(route) else place, "v")
    maps, rows = table.label_atoms(table.compute()), table.label_codes(np.zeros(6))
    assert {*maps.coords, *rows.coords} == {*cube.coords}
    for name, coordinate in (dict(maps.coords) | dict(rows.coords)).items():
        assert_array_equal(coordinate, cube[name])


def test_groups_and_units_that_are_no_dates():
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("time", 2), file.createDimension("x", 3)
        time = file.createVariable("time", "f4", "time")
        time.units, time[:] = "months since 1960-01-01", [0.5, 1.5]
        file.createGroup("a/b").createVariable("v", "f4", ("time", "x"))[:] = CUBE.values[0]
    with xr.open_datatree("x.nc", decode_times=False) as tree:
        for data, key in (("x.nc", None), (at_a_url("x.nc"), "/a/b/v"), (tree, "a/b/v")):
            table = open_data(data, key)
            assert_allclose(table.compute(), CUBE.values[0], rtol=1e-6)
            assert_array_equal(table.label_codes(np.zeros(2)).time, [0.5, 1.5])


def test_threads_read_one_file_beside_xarray():
    CUBE.to_netcdf("x.nc", encoding={"v": {"zlib": True}})
    with xr.open_dataarray("x.nc", cache=False) as lazy, ThreadPoolExecutor(4) as threads:
        for rows in threads.map(read, ["x.nc", lazy] * 6):
            assert_array_equal(rows, CUBE.values.reshape(6, 6))


def in_place(array):
    array -= 200
    return array


@pytest.mark.parametrize("chunks", [None, {}])
def test_a_range_holds_for_stored_values_and_not_for_results(chunks):
    expected = write("x.nc", np.float32([[1, 5], [3, 500]]), {"valid_range": np.float32([0, 99])})
    changes = [lambda v: v - v.mean("row"), in_place, lambda v: v.copy(data=-v.data)]
    for change in changes:
        with xr.open_dataarray("x.nc", chunks=chunks) as array, xr.set_options(keep_attrs=True):
            result = change(array[:2])
            assert_array_equal(read(result), result.values)
    with xr.open_dataarray("x.nc", chunks=chunks) as array:
        assert open_data(array).source.files == [str(Path("x.nc").absolute())]
        assert_array_equal(read(array), expected)
        assert_array_equal(read(array.load()), expected)


def test_values_that_may_be_decoded_already_are_refused():
    write("x.nc", np.int16([[10, 20]]), {"scale_factor": 0.1})
    with xr.open_dataarray("x.nc", mask_and_scale=False) as raw, xr.set_options(keep_attrs=True):
        decoded, widened = raw[:1] * 0.1, raw[:1].astype("f4")
    with pytest.raises(ValueError, match=r"drop_attrs.*decode_cf"):
        open_data(decoded)
    assert_allclose(read(decoded.drop_attrs()), [[1, 2]])
    assert_allclose(read(xr.decode_cf(widened.to_dataset(name="v"))), [[1, 2]])


@pytest.mark.parametrize("route", ["xarray", "x.nc", "x.zarr"])
def test_a_cube_whose_time_is_not_first_needs_sample_dims(route):
    data = CUBE.transpose("lat", "lon", "time")
    if route != "xarray":
        data.to_netcdf(route) if route == "x.nc" else data.to_zarr(route, consolidated=False)
        data = route
    with pytest.raises(ValueError, match=r"time is not the first.*sample_dims='time'"):
        PCA(2).fit(data)
    assert_array_equal(read(data, sample_dims="time"), CUBE.values.reshape(6, 6))
    model = PCA(2).fit(CUBE)
    assert_allclose(model.transform(data), model.transform(CUBE))


def test_a_list_of_arrays_is_refused_with_advice_that_works():
    with pytest.raises(ValueError, match="list of DataArrays"):
        PCA(1).fit([CUBE, CUBE])
    with pytest.raises(ValueError, match="list of stored or lazy arrays"):
        PCA(1).fit((CUBE.values, CUBE.chunk().data))
    assert open_data(xr.concat([CUBE, CUBE], "time")).shape == (12, 6)
    assert open_data(xr.concat([CUBE, CUBE], "variable"), sample_dims="time").shape == (6, 12)
