"""New data is read as the fit's was, and is checked against it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import mixtures
from numpy.testing import assert_allclose

import dkcode
from dkcode import PCA, open_data

ROWS = np.round(mixtures(120, 6), 3)
NAMES = list("abcdef")
FRAME = pd.DataFrame(ROWS, columns=NAMES)
CUBE = xr.DataArray(ROWS.reshape(120, 2, 3), dims=("time", "lat", "lon"), name="t")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr("dkcode.data.plan.BLOCK_BYTES", 1500)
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
    model = PCA(2).fit(placed := CUBE.assign_coords(lat=[1, 2]))
    for other, message in ((placed[:, ::-1], "latitudes"), (ROWS.reshape(-1, 3, 2), "has shape")):
        with pytest.raises(ValueError, match=message):
            model.transform(other)
    assert_allclose(model.transform(CUBE.transpose("lon", "time", "lat")), model.transform(CUBE))
