"""Each format opens to the values that its own library wrote."""

import shutil
import sys

import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import counted, mixtures, store
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import lists, written
from scipy.sparse import csr_array

import dkcode
from dkcode import PCA, open_data

ROWS = np.round(mixtures(120, 6), 3)
NAMES = list("abcdef")
FRAME = pd.DataFrame(ROWS, columns=NAMES)
CUBE = xr.DataArray(ROWS.reshape(120, 2, 3), dims=("time", "lat", "lon"), name="t")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tune, tmp_path):
    tune(BLOCK_BYTES=1500)
    monkeypatch.chdir(tmp_path)


def group(name="g.zarr"):
    zarr.open_group(name).create_array("inner/x", data=ROWS, chunks=(17, 4))
    return name


def hdf5():
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("inner/x", data=CUBE.values, chunks=(17, 1, 3), compression="gzip")
        file["labels"] = np.arange(120)
    return "x.h5"


def folder(write, suffix, tmp="parts"):
    shutil.os.mkdir(tmp)
    for index, start in enumerate(range(0, 120, 10)):
        write(f"{tmp}/part{index}{suffix}", slice(start, start + 10))
    open(f"{tmp}/_SUCCESS", "w").close()  # noqa: PTH123
    return tmp


def cells(name, form):
    data = anndata.AnnData(form(ROWS), var=pd.DataFrame(index=pd.Index(NAMES, dtype=object)))
    data.obs.index = data.obs.index.astype(object)
    data.obsm["pca"] = ROWS[:, :2]
    if name:
        (data.write_zarr if name.endswith("zarr") else data.write_h5ad)(name)
    return name or data


SOURCES = {
    "group": group,
    "group object": lambda: zarr.open_group(group(), mode="r"),
    "zip": lambda: shutil.make_archive("z", "zip", group()),
    "zipped folder": lambda: shutil.make_archive("z", "zip", ".", group()),
    "url": lambda: f"file://{shutil.os.getcwd()}/{group()}",
    "npy": lambda: written("x.npy", lambda name: np.save(name, CUBE.values)),
    "fortran npy": lambda: written("x.npy", lambda name: np.save(name, np.asfortranarray(ROWS))),
    "npy folder": lambda: folder(lambda name, part: np.save(name, ROWS[part]), ".npy"),
    "hdf5": hdf5,
    "hdf5 object": lambda: h5py.File(hdf5())["inner/x"],
    "netcdf4": lambda: written("x.nc", CUBE.to_netcdf),
    "netcdf3": lambda: written("x.nc", lambda name: CUBE.to_netcdf(name, format="NETCDF3_CLASSIC")),
    "xarray": lambda: CUBE,
    "xarray on dask": lambda: CUBE.chunk(time=17, lon=2).to_dataset(),
    "xarray on disk": lambda: xr.open_dataset(written("x.nc", CUBE.to_netcdf)),
    "numpy cube": lambda: CUBE.values,
    "dask cube": lambda: da.from_array(CUBE.values, (17, 1, 2)),
    "frame of arrays": lambda: pd.DataFrame({"v": list(ROWS)}),
    "lists": lambda: lists("x.parquet", ROWS.tolist(), row_group_size=50),
}
NAMED = {
    "h5ad": lambda: cells("x.h5ad", np.asarray),
    "sparse h5ad": lambda: cells("x.h5ad", csr_array),
    "sparse anndata zarr": lambda: cells("x.zarr", csr_array),
    "anndata object": lambda: cells(None, csr_array),
    "parquet": lambda: written("x.parquet", FRAME.set_axis(np.arange(120) ** 2).to_parquet),
    "parquet folder": lambda: folder(lambda name, part: FRAME[part].to_parquet(name), ".parquet"),
    "csv": lambda: written("x[1].csv", FRAME.to_csv),
    "tsv": lambda: written("x.tsv.gz", lambda name: FRAME.to_csv(name, sep="\t", index=False)),
    "pandas": lambda: FRAME,
    "dask frame": lambda: dd.from_pandas(FRAME, 5),
}


@pytest.mark.parametrize("kind", SOURCES | NAMED)
def test_values_names_and_fits(kind):
    source = (SOURCES | NAMED)[kind]()
    table = open_data(source)
    assert_array_equal(np.asarray(table), ROWS)
    assert table.feature_names == (NAMES if kind in NAMED else None)
    assert table.source.is_sparse == ("sparse" in kind or kind == "anndata object")
    model, expected = PCA(2).fit(source), PCA(2).fit(ROWS)
    assert_allclose(model.transform(source), expected.transform(ROWS), atol=1e-9)
    assert list(getattr(model, "feature_names_in_", ())) == (table.feature_names or [])
    dkcode.write_zarr(table, "copy.zarr")
    assert_array_equal(zarr.open_array("copy.zarr")[...], ROWS)
    assert open_data("copy.zarr").feature_names == table.feature_names


@pytest.mark.parametrize(
    "kind", ["zip", "npy folder", "hdf5", "netcdf4", "sparse h5ad", "parquet folder", "csv"]
)
@pytest.mark.slow
def test_workers_read_for_themselves(kind, two_workers):
    source = (SOURCES | NAMED)[kind]()
    with dask.config.set(scheduler=two_workers):
        found = PCA(2).fit(source)
    assert_allclose(found.explained_variance_, np.linalg.eigvalsh(np.cov(ROWS.T))[:-3:-1])


@settings(max_examples=25)
@given(st.permutations(range(3)), st.integers(1, 2), st.tuples(*[st.integers(1, 9)] * 3))
def test_any_sample_dims_and_chunks(order, n_leading, chunks):
    cube, leading = np.arange(9.0 * 8 * 7).reshape(9, 8, 7), order[:n_leading]
    expected = cube.transpose([*leading, *sorted(order[n_leading:])])
    expected = expected.reshape(np.prod(expected.shape[:n_leading]), -1)
    for source in (cube, da.from_array(cube, chunks), zarr.array(cube, chunks=chunks)):
        assert_array_equal(open_data(source, sample_dims=leading).compute(), expected)


@pytest.mark.parametrize("route", ["netcdf", "v2", "v3", "array", "dask", "undecoded", "hdf5"])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -32767},
        {"dtype": "float32", "_FillValue": 1e20},
    ],
)
def test_packed_and_masked_values_are_decoded(route, encoding):
    cube = CUBE.where(CUBE.lon + CUBE.lat > 0).drop_vars(["lon", "lat"], errors="ignore")
    cube.name, cube.encoding = "t", dict(encoding)
    cube.to_netcdf("x.nc")
    cube.to_zarr("x.zarr", zarr_format=2 if route == "v2" else 3, consolidated=False)
    source = {
        "netcdf": lambda: "x.nc",
        "array": lambda: "x.zarr/t",
        "dask": lambda: da.from_zarr("x.zarr/t"),
        "undecoded": lambda: xr.open_zarr("x.zarr", mask_and_scale=False, consolidated=False),
        "hdf5": lambda: shutil.copy("x.nc", "x.h5"),
    }.get(route, lambda: "x.zarr")()
    expected = xr.load_dataarray("x.nc").values.reshape(120, 6)
    assert_allclose(open_data(source).compute(), expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"missing value.* in all in rows .*drop_missing"):
        PCA(2).fit(source)


def test_netcdf_masks_as_its_own_library_does():
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("row", 3), file.createDimension("column", 2)
        packed, ranged = (file.createVariable(n, n, ("row", "column")) for n in ("i2", "f4"))
        packed.scale_factor, ranged.valid_range = 0.1, np.float32([0, 100])
        packed[:2], ranged[:2] = [[1, 2], [3, 4]], [[1, 500], [3, 4]]
    with netCDF4.Dataset("x.nc") as file:
        for key in ("i2", "f4"):
            assert_allclose(open_data("x.nc", key).compute(), file[key][:].filled(np.nan))


def test_a_sentinel_fill_value_is_missing_but_an_ordinary_one_is_data():
    for fill in (1, 255, -9999, 1e20):
        values = open_data(zarr.full((4, 2), fill, dtype="f4")).compute()
        assert np.isnan(values).all() if abs(fill) > 255 else (values == fill).all()


def test_column_chunks_are_read_once_a_pass(tmp_path):
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(120, 1)))
    PCA(2).fit(array)
    assert set(reads.values()) == {1}


CLEAN = "a,b,c\n1,2.5,3\n4,5,6\n7,8,9.25\n"


def text_file(content, name="x.csv"):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def cut_short(name):
    with open(name, "r+b") as file:  # noqa: PTH123
        file.truncate(file.seek(0, 2) * 2 // 3)
    return name


def two_arrays():
    zarr.open_group(group()).create_array("y", data=ROWS)
    return "g.zarr"


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (two_arrays, {}, r"several arrays.*--key.*inner/x, y"),
        (two_arrays, {"key": "z"}, "no array 'z'"),
        (lambda: xr.Dataset({"u": CUBE, "v": CUBE}), {}, "several arrays.*u, v"),
        (lambda: CUBE, {"sample_dims": "year"}, "'year'.*time, lat, lon"),
        (lambda: ROWS, {"key": "x"}, "does not apply"),
        (lambda: da.from_zarr(zarr.full((9, 2), 1e20))[1:], {}, "does not decode"),
        (
            lambda: written(SOURCES["npy folder"](), lambda p: text_file("", f"{p}/3")),
            {},
            "left out: 3",
        ),
        (lambda: text_file(CLEAN, "x.xlsx"), {}, "not in a format"),
        (lambda: cells("x.h5ad", lambda x: csr_array(x).tocsc()), {}, "CSC"),
        (lambda: folder(lambda n, part: np.save(n, ROWS[:, : part.stop]), ".npy", "p"), {}, None),
        (lambda: written("x.npy", lambda name: np.save(name, ROWS * 1j)), {}, "complex"),
        (
            lambda: written("x.npy", lambda name: np.save(name, ROWS.astype(str))),
            {},
            "real numbers",
        ),
        *[
            (lambda s=suffix, c=content: text_file(c, f"x.{s}"), {}, message)
            for suffix in ("npy", "h5", "h5ad", "nc", "parquet", "zip", "csv")
            for content, message in ((b"", "is empty"), (b"\x89PNG\xff\0" * 99, r"x\.\w+ is not"))
        ],
        *[
            (lambda kind=kind: cut_short((SOURCES | NAMED)[kind]()), {}, "cut short")
            for kind in ("npy", "hdf5", "netcdf4", "netcdf3", "parquet", "zip")
        ],
    ],
)
def test_one_clear_message(make, options, message):
    if message is None:
        source, message = make(), "differ in their columns"
        np.save("p/odd.npy", ROWS[:, :2])
    else:
        source = make()
    with pytest.raises(ValueError, match=message):
        PCA(1).fit(open_data(source, **options))


def test_a_missing_library_is_named(monkeypatch):
    path = hdf5()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        open_data(path)
