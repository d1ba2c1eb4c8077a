"""Plots, summaries and the report."""

import shutil

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import counted, mixtures, squared_distances, store
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import dkcode
from dkcode import NMF, PCA, KernelCoding, KernelKMeans, KMeans, plot
from dkcode.cli.main import main
from dkcode.plot.report import write_report

matplotlib.use("agg")
ROWS = mixtures(600, 36)
HOSTILE = '<img src=x onerror="document.title=1">'


@pytest.fixture
def ax():
    return Figure().subplots()


def test_pictures_show_the_models_numbers(ax):
    model = KMeans(4, solver="full", random_state=0).fit(ROWS)
    distances = squared_distances(ROWS, model.components_)
    assert plot.usage(model, ROWS, ax) is ax
    assert [bar.get_height() for bar in ax.patches] == np.bincount(distances.argmin(1)).tolist()
    assert_array_equal(plot.loss(model).lines[0].get_ydata(), model.history_)
    assert_allclose(plot.atoms(model, shape=(36,)).lines[2].get_ydata(), model.components_[2])
    tile = plot.atoms(model).images[0].get_array()[:6, 7:13, 0]
    assert np.corrcoef(tile.ravel(), model.components_[1])[0, 1] > 0.99
    worst = [label.get_text() for label in plot.worst_rows(model, ROWS).get_xticklabels()]
    assert worst == [str(row) for row in np.argsort(-distances.min(1))[:6]]
    row, rebuilt = (
        line.get_ydata() for line in plot.reconstructions(model, ROWS, n_rows=1, shape=(36,)).lines
    )
    assert_allclose(rebuilt, model.components_[model.predict(row[None])[0]])
    values = np.linalg.eigvalsh(np.cov(ROWS.T))[::-1]
    heights = [bar.get_height() for bar in plot.scree(PCA(3).fit(ROWS)).patches]
    assert_allclose(heights, values[:3] / values.sum())
    result = dkcode.select_k(PCA(), ROWS, [1, 2, 4])
    assert list(plot.selection(result).lines[0].get_ydata()) == [
        r.held_out_loss for r in result.table
    ]


def test_a_sampled_picture_reads_few_blocks(ax, tmp_path, tune):
    model = NMF(2, solver="full", max_iter=2).fit(ROWS)
    tune(BLOCK_BYTES=1)
    array, reads = counted(store(tmp_path / "x", ROWS, chunks=(10, 36)))
    points = plot.codes(model, array, ax, n_rows=50).collections[0].get_offsets()
    assert (len(points), sum(reads.values())) == (50, 16)
    assert squared_distances(points, model.transform(ROWS)).min(axis=1).max() < 1e-12


def test_a_map_has_north_at_the_top_and_gaps_where_cells_were_dropped(ax):
    values = ROWS.reshape(600, 6, 6) + np.arange(6)[:, None] * 100
    values[:, 0, 0] = np.nan
    cube = xr.DataArray(values, {"lat": np.arange(6)}, ("time", "lat", "lon"))
    picture = plot.atoms(KMeans(1).fit(dkcode.open_data(cube, drop_missing="columns")), ax)
    pixels = picture.images[0].get_array()
    assert pixels[0, 3, 0] > pixels[5, 3, 0]
    assert np.ptp(pixels[5, 0]) > 0 == np.ptp(pixels[5, 1])  # a colour among greys


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (KMeans(3, spherical=True), csr_array(ROWS)),
        (PCA(1), ROWS[:, :1]),
        (KernelKMeans(3), ROWS),
        (KernelCoding(PCA(2), n_landmarks=20), ROWS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_reports_on_other_kinds_of_model(model, rows, tmp_path):
    table = dkcode.open_data(rows, scale="deviation")
    write_report(tmp_path / "r.html", [("m", model.fit(table))], table, held_out=False)
    page = (tmp_path / "r.html").read_text()
    assert page.count("<img") >= 3
    assert f"{model.loss_:.6g}" in page


def test_summaries_in_a_notebook():
    model = KMeans(3, random_state=np.random.default_rng(0), init=ROWS[:3].tolist())
    assert "loss" not in model._repr_html_().split("</style>")[0]
    assert f"{model.fit(ROWS).loss_:.6g}" in model._repr_mimebundle_()["text/html"]
    assert "With probability" in dkcode.certify(model, ROWS)._repr_html_()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser(tmp_path, monkeypatch):
    from playwright.sync_api import sync_playwright

    monkeypatch.chdir(tmp_path)
    rows, name = ROWS[:, :4].copy(), "<b>m.npz"
    rows[123] += 40 * np.array([1, -1, 1, -1])
    pd.DataFrame(rows, columns=[HOSTILE, r"$\nonsense$", "c", "d"]).to_parquet("x.parquet")
    assert main(["fit", "pca", "x.parquet", "-k", "1", "-o", name]) == 0
    assert main(["report", name, "x.parquet", "-o", "report.html"]) == 0
    model, requests = dkcode.load(name), []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 420, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        text = page.inner_text("body")
        widths = page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)")
        assert page.title() == "dkcode report"
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert len(widths) == 6
    assert min(widths) > 100
    assert [url for url in requests if not url.startswith("data:")] == [requests[0]]
    worst = np.asarray(model.reconstruction_error("x.parquet")).argmax()
    for part in (HOSTILE, name, f"{model.loss_:.6g}", "With probability", f"row {worst}"):
        assert part in text
