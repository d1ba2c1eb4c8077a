"""CSV, Parquet and data frames open to the numbers that people put in them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from helpers import mixtures

from dkcode import PCA, open_data

ROWS = np.round(mixtures(120, 6), 3)
NAMES = list("abcdef")
FRAME = pd.DataFrame(ROWS, columns=NAMES)
CUBE = xr.DataArray(ROWS.reshape(120, 2, 3), dims=("time", "lat", "lon"), name="t")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr("dkcode.data.plan.BLOCK_BYTES", 1500)
    monkeypatch.chdir(tmp_path)


def written(name, write):
    write(name)
    return name


def lists(name, rows, **options):
    pq.write_table(pa.table({"v": rows}), name, **options)
    return name


CLEAN = "a,b,c\n1,2.5,3\n4,5,6\n7,8,9.25\n"


def text_file(content, name="x.csv"):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("6\n", "6\n\n\n") + "\n",
        CLEAN.strip(),
        CLEAN.replace("\n", ",\n"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    ],
)
def test_csv_as_people_save_it(content):
    table = open_data(text_file(content))
    assert table.compute().tolist() == [[1, 2.5, 3], [4, 5, 6], [7, 8, 9.25]]
    assert table.feature_names == ["a", "b", "c"]


def test_csv_loses_and_rounds_nothing():
    lines = ["1,2"] * 30_000
    assert open_data(text_file("\n".join([*lines, "1.5,2"]))).compute()[-1, 0] == 1.5
    for odd in ("1,2,3", "1", "# 1,2", "1,x"):
        with pytest.raises(ValueError, match="Line: 30001"):
            open_data(text_file("\n".join([*lines, odd, "1,2"])))
    assert len(open_data(text_file("0,1\n5,6\n"), header=False)) == 2
    assert len(open_data(text_file("0,1\n5,6\n"), header=True)) == 1


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: FRAME.assign(name="n"), {}, r"name \(text\).*--columns a,b,c"),
        (lambda: FRAME, {"columns": ["a", "z"]}, "no column z"),
        (lambda: written("x.pq", FRAME.assign(s="n").to_parquet), {}, r"s \(text\)"),
        (lambda: lists("x.pq", [[1.0, 2], [3, 4], [5]]), {}, "ragged: row 2 has 1"),
        (lambda: text_file("Results\n" + CLEAN), {}, "title"),
        (lambda: text_file("1,2\n" + "1,2,3\n" * 9), {}, "first 1 line"),
        (lambda: text_file("a;b\n1,5;2,5\n3,5;4,5\n"), {}, "not numbers|first 1 line"),
        (lambda: text_file("1,#DIV/0!,3\n5,6,7\n8,9,1\n"), {}, "header or a row"),
        (lambda: text_file(CLEAN.replace("8", "−8")), {}, r"b \(text, such as '−8'\)"),
        (lambda: text_file("0,1,2\n5,6,7\n"), {}, "header or a row"),
        (lambda: text_file("a,b\n"), {}, "no rows|not numbers"),
    ],
)
def test_one_clear_message(make, options, message):
    source = make()
    with pytest.raises(ValueError, match=message):
        PCA(1).fit(open_data(source, **options))
