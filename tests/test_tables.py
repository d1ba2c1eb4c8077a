"""CSV, Parquet and data frames open to the numbers that people put in them."""

import ast
import gzip
import io
import os
import re
import shlex
import shutil
import signal
import threading
from contextlib import suppress
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import dask
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from helpers import mixtures
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import lists, written

from dkcode import PCA, load, open_data
from dkcode.cli.main import main

ROWS = np.round(mixtures(120, 6), 3)
NAMES = list("abcdef")
FRAME = pd.DataFrame(ROWS, columns=NAMES)
CLEAN = "a,b,c\n1,2.5,3\n4,-5,6\n7,8,1200.25\n"
BARE = CLEAN.partition("\n")[2]
VALUES = [[1, 2.5, 3], [4, -5, 6], [7, 8, 1200.25]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
NAN = np.nan


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tune, tmp_path):
    tune(BLOCK_BYTES=1500)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_pieces(tune):
    """Some hundred lines then take the path of a large file."""
    tune(CSV_PIECE_BYTES=500, CSV_CHUNK_BYTES=500)


def text_file(content, name="x.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def saved(**options):
    np.savetxt(text := io.StringIO(), VALUES, **options)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.replace(",", separator) for separator in (";", "|", "\t", " ", ", ", "  ,  ")),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("6\n", "6\n\n \t\n") + "\n,,\n,,\n",
        CLEAN.strip(),
        CLEAN.replace("\n", ",\n"),
        "a,b,c\n" + BARE.replace("\n", ",,\n"),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
        '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
        "Results\n" + CLEAN,
        "Sales, by region, for 2024\n\n" + CLEAN,
        "Report,,\n,,\n" + CLEAN,
        "# Exported: 2024-01-01\nRows,3\n" + CLEAN,
        "a,b,c\n# in metres\n" + BARE,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "sep=:\n" + CLEAN.replace(",", ":"),
        GERMAN,
        GERMAN.replace(";", "\t"),
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\u00a0200").encode("cp1252"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        CLEAN.replace(",", ";").replace("1200", "1'200"),
        'a,b,c\n1,"2,5",3\n4,-5,6\n7,8,"1200,25"\n',
        CLEAN.replace("2.5", "+2.5").replace("7", "007").replace("-", "−"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        saved(header="a b c"),
        saved(header="Two lines\na,b,c", delimiter=","),
        saved(header="a b c", fmt="%10.2f", comments=""),
        '"","a","b","c"\n"1",1,2.5,3\n"2",4,-5,6\n"3",7,8,1200.25\n',
        '"a" "b" "c"\n"9" 1 2.5 3\n"2" 4 -5 6\n"5" 7 8 1200.25\n',
        "a b c\n1 1 2.5 3\n2 4 -5 6\n3 7 8 1200.25\n",
        "a\tb\tc\nx y\t1\t2.5\t3\nz\t4\t-5\t6\nw\t7\t8\t1200.25\n",
    ],
)
def test_csv_as_people_save_it(content):
    table = open_data(text_file(content))
    assert table.compute().tolist() == VALUES
    assert table.feature_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    "content",
    [
        BARE,
        "Results\n" + BARE,
        "Results,,\n,,\n" + BARE,
        GERMAN.partition("\n")[2],
        saved(),
        saved(fmt="%10.2f", header="made by the second run"),
    ],
)
def test_csv_without_a_header(content):
    table = open_data(text_file(content))
    assert table.compute().tolist() == VALUES
    assert table.feature_names is None


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("t,T\n1,2\n", {"columns": ["T"]}, [[2]]),
        ("# rooms,# baths\n1,2\n", {"columns": ["# rooms"]}, [[1]]),
        ("a,a\n1,2\n", {"columns": ["a_1"]}, [[2]]),
        ("column1,column2\n1,2\n", {}, [[1, 2]]),
        ("1," * 10 + "7\n", {"columns": ["column10", "column03"]}, [[7, 1]]),
        ("größe,€\n1,2\n".encode("cp1252"), {"columns": ["€", "größe"]}, [[2, 1]]),
        ("n,x\n'tis,1\nfoo,2\ngirls',3\n", {"columns": ["x"]}, [[1], [2], [3]]),
        ('n,x\n5" pipe,1\n"Big" Joe,2\n6" pipe,3\n', {"columns": ["x"]}, [[1], [2], [3]]),
        ('n,x\n"two\nlines, 9",1\n#fff,2\n', {"columns": ["x"]}, [[1], [2]]),
        (f"n,x\n{'long ' * 30_000},1\nb,2\n", {"columns": ["x"]}, [[1], [2]]),
        ("a,b\nTrue,1\nFalse,NA\n,3\n", {}, [[1, 1], [0, NAN], [NAN, 3]]),
        ("a,b\n,\n1,2\n,\n3,4\n", {}, [[NAN, NAN], [1, 2], [NAN, NAN], [3, 4]]),
        ("a,b\n1,\n2,\n", {}, [[1, NAN], [2, NAN]]),
        ('x\n1.5\n\n""\n2\n', {}, [[1.5], [NAN], [2]]),
        ("sep=;\nx\n1 234\n2 345\n", {}, [[1234], [2345]]),
        ("mean height\n1.5\n2.5\n", {}, [[1.5], [2.5]]),
        ("1,2,3\n4,5,7\n", {}, [[1, 2, 3], [4, 5, 7]]),
        ("0,1\n5,6\n", {"header": False}, [[0, 1], [5, 6]]),
        ("0,1\n5,6\n", {"header": True}, [[5, 6]]),
        ("Spectra\n400,410\n0.5,0.25\n", {"header": True}, [[0.5, 0.25]]),
        ("name,400,410\nx,0.5,0.25\n", {"columns": [410]}, [[0.25]]),
        ("101,5\n99,7\n", {"decimal": ","}, [[101.5], [99.7]]),
        ("101,5\n99,7\n", {"decimal": "."}, [[101, 5], [99, 7]]),
        ("x\n101,5\n99\n", {"decimal": ","}, [[101.5], [99]]),
        ("1,5 2,5\n3,5 4,5\n", {"decimal": ","}, [[1.5, 2.5], [3.5, 4.5]]),
        ("a,b\n1,2\n", {"decimal": ","}, [[1, 2]]),
        ("a;b\n1.234;5\n", {"decimal": ","}, [[1234, 5]]),
        ("a;b\n1.234;5\n", {"decimal": "."}, [[1.234, 5]]),
        ('a,b\n"1,234",5\n', {"decimal": ","}, [[1.234, 5]]),
        ('a,b\n"1,234",5\n', {"decimal": "."}, [[1234, 5]]),
        ("a;b\n1.234;0.5\n", {}, [[1.234, 0.5]]),
        ("a;b\n1.234;0,5\n", {}, [[1234, 0.5]]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_csv_cells(content, options, expected):
    assert_array_equal(open_data(text_file(content), **options).compute(), expected)


@pytest.mark.parametrize(
    ("rows", "form", "separator"),
    [
        (np.arange(12).reshape(4, 3) + 5, "%d", ", "),
        (np.arange(12).reshape(4, 3) + 5, "%d", " ,"),
        (np.arange(20).reshape(10, 2)[::-1] + 1, "%d", ","),
        (np.random.default_rng(0).integers(10, 99, (200, 2)), "%d", ","),
        (np.round(abs(ROWS) + 1, 3), "%8.3f", ", "),
        (np.round(abs(ROWS) + 1, 3), "%.3f", "\t"),
        (np.round(abs(ROWS[:, :1]) + 1, 3), "%.3f", ","),
        (np.vstack([[0, 1, 3], ROWS[:, :3]]), "%.18e", ","),
    ],
)
def test_plain_numbers_are_not_in_doubt(rows, form, separator):
    np.savetxt("x.csv", rows, form, separator)
    assert_array_equal(open_data("x.csv").compute(), rows)


@pytest.mark.parametrize("names", [["25%", "50%"], ["2020-01-01", "2020-01-02"], ["0-9", "10-19"]])
def test_names_without_letters(names):
    pd.DataFrame(ROWS[:5, :2], columns=names).to_csv("x.csv", index=False)
    assert open_data("x.csv").feature_names == names


@pytest.mark.parametrize("form", [None, "%.1f", "%.2f"])
def test_a_long_column_with_decimal_commas_is_in_doubt(form):
    column = pd.Series(ROWS.ravel())
    column.to_csv("x.csv", sep=";", decimal=",", float_format=form, header=False, index=False)
    with pytest.raises(ValueError, match="decimal=','"):
        open_data("x.csv")


def test_a_model_remembers_the_decimal_mark():
    text_file("a;b\n1.000;5\n3.000;5\n")
    assert main(["fit", "pca", "x.csv", "-k", "1", "-o", "m.npz", "--decimal", ","]) == 0
    assert_allclose(abs(load("m.npz").transform("x.csv")), [[1000], [1000]])


def test_the_folder_of_a_csv_file_is_no_column():
    Path("seed=7").mkdir()
    assert open_data(text_file("x,seed\n1,10\n", "seed=7/x.csv")).compute().tolist() == [[1, 10]]


@pytest.mark.slow
def test_a_wide_csv_file(tune):
    tune(BLOCK_BYTES=2**25)
    rows = np.random.default_rng(0).integers(0, 255, (3, 20_000))
    np.savetxt("x.csv", rows, "%d", ",")
    assert_array_equal(open_data("x.csv").compute(), rows)


@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    notes=st.lists(st.text("ab é€,;'\"\n", max_size=12), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_pandas_writes(small_pieces, notes, separator, decimal, end, encoding):
    frame = FRAME.assign(note=np.resize(notes, len(FRAME)))[["a", "note", "b"]]
    frame.to_csv("x.csv", sep=separator, decimal=decimal, lineterminator=end, encoding=encoding)
    assert_array_equal(open_data("x.csv", columns=["b", "a"]).compute(), ROWS[:, [1, 0]])


@pytest.mark.parametrize(
    ("usual", "late", "options", "expected"),
    [
        ("1,2,3", "1.5,2,3", {}, [1.5, 2, 3]),
        ("1,2,", "1,2,9", {}, [1, 2, 9]),
        ("1;2;3", "1,5;2;3", {}, [1.5, 2, 3]),
        ("1.5,2,3", '"1,200.5",2,3', {}, [1200.5, 2, 3]),
        ("a,1", '"b, c",2', {"columns": ["column1"]}, [2]),
        ("a,1", "é,2", {"columns": ["column1"]}, [2]),
    ],
)
def test_what_comes_late_is_read(small_pieces, usual, late, options, expected):
    text = "\n".join([usual] * 1200 + [late]).encode("cp1252")
    table = open_data(text_file(text), **options)
    assert table.shape == (1201, len(expected))
    assert table.to_dask()[-1].compute().tolist() == expected


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "odd", ["1;2;3", "1", "# 1;2", "1;x", "1;T", "1,5;2", '"1;2', '"1;2\n"1;2', "a;b"]
)
def test_a_late_fault_is_found_by_its_line(small_pieces, odd, end):
    lines = ["Title", "", "a;b", *["0.5;2", " "] * 200, odd, "1;2"]
    with pytest.raises(ValueError, match=r"Line 404 of \S*x.csv"):
        open_data(text_file(end.join(lines)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n" + "1,2,3\n" * 9, "Line 1 .* has 2 cell"),
        ("a,b,c\n1\n" + BARE, "Line 2 .* has 1 cell"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "Line 1 .* has 2 cell"),
        ("a,b,c\nkg,m,s\n" + BARE, "Line 2 .*'kg,m,s'.* one header"),
        ("a,b,c\n1,x,3\n" + BARE, "Line 2 .* 'x' in b"),
        ("1,#DIV/0!,3\n" + BARE, "header or a row"),
        ("NA,NA,NA\n" + BARE, "header or a row"),
        ("0,1,2\n5,6,7\n", "header or a row"),
        ("400,410,420\n0.3,0.5,0.2\n0.2,0.25,0.7\n", "Line 1 .*'400,410,420'.* header or a row"),
        ("2019,2020,2021\n1500,2900,1100\n3000,1200,2500\n", "header or a row"),
        ("101,5\n99,7\n", "Line 1 .*'101,5'.*decimal=','"),
        ("x\n101,5\n99,7\n", "Line 2 .*'101,5'.*decimal=','"),
        ("1,5 2,5\n3,5 4,5\n", "Line 1 .*decimal=','"),
        ("x\n1 234\n2 345\n", "Line 2 .* one number or several"),
        ("a;b\n1.200;3.400\n", "Line 2 .*'1.200'.*decimal='.'"),
        ("a;b\n5;1.234\n6;950\n", "Line 2 .*'1.234'.*decimal='.'"),
        ('a,b\n5,950\n6,"1,234"\n', "Line 3 .*'1,234'.*decimal=','"),
        ("n,a,b\nx,1,2\ny,3,5\nTotal,4,7\n", r"n \(text"),
        (",a,b\nx,1,2\ny,3,5\nTotal,4,7\n", "Line 4 .* totals"),
        ("a,b\n" + "1,2.5\n" * 10 + "10,25\n", "Line 12 .* totals"),
        ("a,b\n", "no rows"),
        ("a,b\nx,y\nz,w\n", "no column of numbers"),
    ],
)
def test_csv_in_doubt_or_at_fault(content, message):
    with pytest.raises(ValueError, match=message):
        open_data(text_file(content))


def without_the_copy(place):
    """Open it, and take away what a worker on another host would not see."""
    Path("scratch").mkdir(exist_ok=True)
    with dask.config.set({"temporary-directory": "scratch"}):
        table = open_data(place)
    shutil.rmtree("scratch")
    return table


@pytest.fixture
def server():
    """It wants a signature, and gives neither lengths nor ranges."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path[1:].partition("?")
            is_there = query == "signature=SECRET" and Path(path).is_file()
            self.send_response(200 if is_there else 404)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(Path(path).read_bytes() if is_there else b"")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}/{{}}?signature=SECRET".format
        http.shutdown()


def every_kind_of_place(server):
    FRAME.to_csv("bom.csv", encoding="utf-8-sig")
    FRAME.to_csv("wide.csv", encoding="utf-16")
    FRAME.to_csv("x.csv.gz")
    return ["bom.csv", "wide.csv", "x.csv.gz", server("bom.csv"), server("x.csv.gz")]


def test_rows_are_read_without_the_clients_copy(small_pieces, server):
    fsspec.filesystem("memory").pipe("/tables/x.csv", FRAME.to_csv().encode())
    for place in [*every_kind_of_place(server), "memory://tables/x.csv"]:
        assert_array_equal(without_the_copy(place).compute(), ROWS)


@pytest.mark.slow
def test_workers_need_not_see_the_clients_copy(small_pieces, server):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    tables = [without_the_copy(place) for place in every_kind_of_place(server)]
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
        for table in tables:
            assert_array_equal(table.compute(), ROWS)
        assert_allclose(PCA(1).fit(tables[-1]).mean_, ROWS.mean(0))


def test_a_replaced_file_is_never_mixed_with_the_old(server):
    url = server(text_file(gzip.compress(CLEAN.encode()), "x.csv.gz"))
    assert without_the_copy(url).compute()[0, 0] == 1
    old = without_the_copy(text_file(CLEAN))
    text_file(gzip.compress(CLEAN.replace("1,", "9,").encode()), "x.csv.gz")
    text_file(CLEAN.replace("1,", "9,"))
    assert without_the_copy(url).compute()[0, 0] == 9
    with pytest.raises(ValueError, match="changed"):
        old.compute()


def test_a_signature_stays_out_of_messages(server):
    with pytest.raises(ValueError, match="Line 5") as raised:
        open_data(server(text_file(CLEAN + "1\n")))
    assert "SECRET" not in str(raised.value)


def test_the_copy_goes_with_the_table():
    Path("scratch").mkdir()
    with dask.config.set({"temporary-directory": "scratch"}):
        table = open_data(text_file(CLEAN))
    assert len(list(Path("scratch").iterdir())) == 1
    del table
    assert not list(Path("scratch").iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_is_not_reported_as_bad_data(monkeypatch, capsys, number):
    def interrupted(*_, **__):
        try:
            os.kill(os.getpid(), number)
            threading.Event().wait(5)
        except BaseException as stop:  # as compiled libraries do
            raise RuntimeError("Query interrupted") from stop

    monkeypatch.setattr("pyarrow.csv.read_csv", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["fit", "pca", text_file(CLEAN), "-k", "1", "-o", "m.npz"]) == 128 + number
    finally:
        signal.signal(signal.SIGINT, before)
    assert "damaged" not in capsys.readouterr().err


def test_parquet_of_every_kind_of_number():
    columns = {"a.b": [1, None], "a": [True, None], "c": [Decimal("1.5"), None], "d": [0.5, 2]}
    pq.write_table(pa.table(columns), "x.pq")
    assert_array_equal(open_data("x.pq").compute(), [[1, 1, 1.5, 0.5], [NAN, NAN, NAN, 2]])
    assert_array_equal(open_data("x.pq", columns=["d", "a", "d"]).compute()[0], [0.5, 1, 0.5])


@pytest.mark.slow
def test_wide_parquet(tune):
    tune(BLOCK_BYTES=2**25)
    rows = np.random.default_rng(0).random((3, 10_000))
    pq.write_table(pa.table(list(rows.T), names=list(map(str, range(10_000)))), "x.pq")
    assert_array_equal(open_data("x.pq").compute(), rows)


@pytest.mark.parametrize(
    ("frame", "shape"),
    [
        (pd.DataFrame({"id": range(120), "text": "a", "v": list(ROWS)}), (120, 6)),
        (pd.DataFrame({"id": range(120), "v": list(ROWS)}), (120, 6)),
        (FRAME.assign(text="a").rename(columns={"a": "it's a"}), (120, 6)),
        (pd.DataFrame(np.tile(ROWS, 5)).add_prefix("x").assign(text="a"), (120, 12)),
    ],
)
def test_the_advised_columns_open(frame, shape):
    for data in (frame, written("x.pq", frame.to_parquet), dd.read_parquet("x.pq")):
        with pytest.raises(ValueError, match="columns=") as raised:
            open_data(data)
        columns = ast.literal_eval(re.search(r"columns=(\[.*?\])", str(raised.value))[1])
        assert open_data(data, columns=columns).shape == shape
    flag = re.search(r"\(--columns (.*?)\)", str(raised.value))[1]
    assert shlex.split(flag) == [",".join(columns)]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_lists_in_frames_and_series(dtype):
    rows = ROWS.astype(dtype)
    cells = [None] * 50 + list(rows[50:])
    rows[:50] = NAN
    frame = pd.DataFrame({"v": cells})
    frame.to_parquet("x.pq", row_group_size=40)
    lazy = dd.read_parquet("x.pq", split_row_groups=True)
    typed = pd.read_parquet("x.pq", dtype_backend="pyarrow")
    for data in ("x.pq", frame, frame["v"], lazy, lazy["v"], typed, dd.from_pandas(typed, 2)):
        assert_array_equal(open_data(data).compute(), rows, strict=True)


def test_a_series_of_numbers_weighs_rows():
    weights = pd.Series(np.arange(120.0))
    for series in (weights, dd.from_pandas(weights, 3)):
        mean = PCA(1).fit(FRAME, sample_weight=series).mean_
        assert_allclose(mean, np.average(ROWS, 0, weights))


def twice_named():
    pq.write_table(pa.table([[1], [2], [3]], names=["a", "a", "b"]), "x.pq")
    return "x.pq"


RAGGED = [[1.0, 2], [3, 4], [5]]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: FRAME.assign(name="n"), {}, r"name \(text\).*--columns a,b,c"),
        (lambda: FRAME, {"columns": ["a", "z"]}, "no column z"),
        (lambda: FRAME.set_axis(list("aacdef"), axis=1), {"columns": ["a"]}, "several columns"),
        (twice_named, {}, "several columns named a"),
        (lambda: written("x.pq", FRAME.assign(s="n").to_parquet), {}, r"s \(text\)"),
        (lambda: lists("x.pq", RAGGED), {}, "ragged: row 2 has 1"),
        (lambda: pd.Series(RAGGED), {}, "ragged: row 2 has 1"),
        (lambda: dd.read_parquet(lists("x.pq", RAGGED)), {}, "ragged: a row has 1"),
        (lambda: pd.DataFrame({"v": [["a"], ["b"]]}), {}, "lists of other things"),
        (lambda: dd.from_pandas(pd.DataFrame({"v": RAGGED}), 1), {}, "convert-string"),
        (lambda: text_file(CLEAN), {"header": False}, "Line 1 .*header=True"),
    ],
)
def test_one_clear_message(make, options, message):
    source = make()
    with pytest.raises(ValueError, match=message):
        PCA(1).fit(open_data(source, **options))
