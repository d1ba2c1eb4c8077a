import json
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from dask.utils import key_split
from helpers import blobs, store, true_loss
from numpy.testing import assert_allclose, assert_array_equal

import dkcode
from dkcode.cli.main import main

ROWS = blobs()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    store("x.zarr", ROWS, chunks=(300, 5))

    def run(line):
        return main(shlex.split(line)), *capsys.readouterr()

    return run


def test_kmeans_from_fit_to_labels(run):
    status, out, err = run("fit kmeans x.zarr -k 4 -o m.npz --memory-limit 1GB --json")
    model = dkcode.load("m.npz")
    assert (status, err) == (0, "")
    assert json.loads(out)["loss"] == pytest.approx(true_loss(ROWS, model.components_))
    assert run("encode m.npz x.zarr -o labels.zarr")[0] == 0
    assert_array_equal(zarr.open_array("labels.zarr")[:], model.predict(ROWS))
    assert "4 × 5" in run("info m.npz")[1]
    assert json.loads(run("info labels.zarr --json")[1])["data"] == [2000]


def test_options_reach_the_model(run):
    store("w.zarr", abs(ROWS[:, 0]))
    options = "--solver krylov --seed 3 --max-iter 50 --tol 1e-7 --whiten --no-center"
    assert run(f"fit pca x.zarr -k 0.8 -o m.npz --weights w.zarr {options}")[0] == 0
    expected = dkcode.PCA(
        0.8, solver="krylov", random_state=3, max_iter=50, tol=1e-7, whiten=True, center=False
    ).fit(ROWS, sample_weight=abs(ROWS[:, 0]))
    assert dkcode.load("m.npz").get_params() == expected.get_params()
    assert run("encode m.npz x.zarr -o codes.zarr")[0] == 0
    assert_allclose(zarr.open_array("codes.zarr")[:], expected.transform(ROWS), atol=1e-8)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nmf --atoms acute", dkcode.NMF(3, atoms="acute")),
        ("sparse -p inf --radius 2", dkcode.SparseCoding(3, p=float("inf"), radius=2)),
        ("dictionary --alpha 0.3", dkcode.DictionaryLearning(3, alpha=0.3)),
        ("dictionary --n-nonzero-coefs 2", dkcode.DictionaryLearning(3, n_nonzero_coefs=2)),
    ],
)
def test_the_other_schemes(run, line, expected):
    status, out, _ = run(f"fit {line} x.zarr -k 3 -o m.npz --solver full --max-iter 3 --json")
    expected.set_params(solver="full", max_iter=3, random_state=0).fit(ROWS)
    assert status == 0
    assert json.loads(out, parse_constant=pytest.fail)["loss"] == pytest.approx(expected.loss_)
    assert run("encode m.npz x.zarr -o codes.zarr")[0] == 0
    assert_allclose(zarr.open_array("codes.zarr")[:], expected.transform(ROWS), atol=1e-8)


@pytest.mark.parametrize("solver", ["auto", "nystroem"])
def test_kernel_kmeans(run, solver):
    options = f"--kernel poly --degree 2 --coef0 3 --gamma 0.1 --n-landmarks 15 --solver {solver}"
    facts = json.loads(run(f"fit kernel-kmeans x.zarr -k 3 -o m.npz {options} --json")[1])
    settings = {"kernel": "poly", "degree": 2, "coef0": 3, "gamma": 0.1, "n_landmarks": 15}
    expected = dkcode.KernelKMeans(3, solver=solver, random_state=0, **settings).fit("x.zarr")
    assert (facts["solver"], facts["loss"]) == (expected.solver_, expected.loss_)
    assert run("encode m.npz x.zarr -o labels.zarr")[0] == 0
    assert_array_equal(zarr.open_array("labels.zarr")[:], expected.labels_)


def test_info_on_models_with_parts(run):
    inner = dkcode.CodingScheme(2, codebook=dkcode.codebooks.LpBall(2), solver="full", max_iter=1)
    dkcode.KernelCoding(inner, n_landmarks=9).fit(ROWS).save("m.npz")
    assert "codebook=LpBall(p=2, radius=1)" in run("info m.npz --json")[1]


def test_certify(run):
    store("new.zarr", ROWS[1000:])
    (model := dkcode.KMeans(3).fit(ROWS[:1000])).save("m.npz")
    out = run("certify m.npz new.zarr --held-out --two-sided --delta 0.1 --cap 30 --json")[1]
    expected = dkcode.certify(model, ROWS[1000:], 0.1, True, two_sided=True, cap=30)
    assert (json.loads(out)["lower"], json.loads(out)["gap"]) == (expected.lower, expected.gap)
    assert "With probability at least 95%" in run("certify m.npz x.zarr --radius 20")[1]
    assert "beyond radius=1" in run("certify m.npz x.zarr --radius 1")[2]


def test_select(run):
    facts = json.loads(run("select pca x.zarr -k 1,2,3 --whiten --target 5 -o m.npz --json")[1])
    assert facts["k"] == dkcode.select_k(dkcode.PCA(), ROWS, [1, 2, 3], target=5).k
    assert (
        dkcode.load("m.npz").get_params()
        == dkcode.PCA(facts["k"], whiten=True, random_state=0).get_params()
    )
    status, out, err = run("select pca x.zarr -k 1,2 -o none.npz")
    assert (status, "No clear answer" in out, "not written" in err) == (1, True, True)


def test_given_atoms(run):
    store("atoms.zarr", ROWS[:3])
    assert run("fit sparse x.zarr -k 3 --init atoms.zarr --max-iter 0 -o m.npz")[0] == 0
    assert run("fit kmeans x.zarr --init m.npz --max-iter 0 -o n.npz")[0] == 0
    assert_array_equal(dkcode.load("n.npz").components_, ROWS[:3])


def test_a_dry_run_fits_nothing_and_starts_nothing(run):
    Path("c.yaml").write_text("kind: pbs\nworkers: 9\nthreads: 2\nmemory: 3GB")
    status, out, _ = run("fit kernel-kmeans x.zarr -k 3 -o m.npz --dry-run --json --cluster c.yaml")
    plan = json.loads(out)
    assert (status, plan["solver"]) == (0, "exact")
    assert plan["blocks"] * plan["rows_per_block"] >= 2000
    assert 0 < plan["memory_needed_per_worker"] < 3e9
    assert "krylov" in run("fit pca x.zarr -k 2 --solver krylov -o m.npz --dry-run")[1]
    assert sorted(path.name for path in Path().iterdir()) == ["c.yaml", "x.zarr"]


@pytest.mark.parametrize("scheme", ["kmeans", "pca", "nmf", "kernel-kmeans"])
def test_a_dry_run_decodes_no_chunk(scheme, run):
    line = f"fit {scheme} x.zarr -k 3 -o m.npz --dry-run --json"
    expected = run(line)
    for chunk in Path("x.zarr").glob("c/*/*"):
        chunk.write_bytes(b"spoilt")
    assert run(line) == expected
    assert expected[0] == 0


def test_a_dry_run_counts_the_blocks_of_the_fit(run, tune):
    tune(BLOCK_BYTES=25_000)
    line, tasks = "fit kmeans x.zarr -k 3 --solver full -o m.npz --json", []
    plan = json.loads(run(f"{line} --dry-run")[1])
    with Callback(pretask=lambda key, *_: tasks.append(key_split(key))):
        assert run(line)[0] == 0
    assert tasks.count("KMeans-score") == plan["blocks"] > 1


def test_update_reads_on_from_the_rows_seen(run):
    assert run("fit pca x.zarr -k 2 -o m.npz")[0] == 0
    zarr.open_array("x.zarr", mode="r+").append(ROWS[:500] + 3)
    assert json.loads(run("update m.npz x.zarr -o m.npz --overwrite --json")[1])["new_rows"] == 500
    expected = dkcode.PCA(2).fit("x.zarr")
    assert_allclose(dkcode.load("m.npz").components_, expected.components_)
    store("other.zarr", np.tile(ROWS, (2, 1)))
    assert "not the last row" in run("update m.npz other.zarr -o n.npz")[2]
    store("few.zarr", ROWS[:9])
    assert "--from-row 0" in run("update m.npz few.zarr -o n.npz")[2]
    assert run("update m.npz few.zarr -o n.npz --from-row 0")[0] == 0
    assert dkcode.load("n.npz").n_samples_seen_ == 2509


def test_a_table_from_fit_to_codes(run):
    Path("t.csv").write_text("id;a;b\nx;1;10\ny;2;\nz;3;50\nw;5;20\n")
    assert "--columns a,b" in run("fit pca t.csv -k 1 -o m.npz")[2]
    assert "--drop-missing" in run("fit pca t.csv -k 1 -o m.npz --columns a,b")[2]
    _, out, _ = run(
        "fit pca t.csv -k 1 -o m.npz --columns a,b --drop-missing rows --scale standard"
    )
    assert all(part in out for part in ("4 × 2", "float64", "a, b"))
    assert run("encode m.npz t.csv -o c.zarr")[0] == 0
    rows = np.array([[1, 10], [3, 50], [5, 20]])
    expected = dkcode.PCA(1).fit_transform((rows - rows.mean(0)) / rows.std(0))
    assert_allclose(zarr.open_array("c.zarr")[:], np.insert(expected, 1, np.nan, axis=0))
    assert run("convert t.csv t.zarr --columns b,a")[0] == 0
    assert json.loads(run("info t.zarr --json")[1])["columns"] == ["b", "a"]


def test_info_says_when_a_layout_is_slow(run):
    for name, chunks in (("tall", (10**7, 1)), ("tiny", (100, 50)), ("good", (10**5, 50))):
        zarr.create_array(name, shape=(10**7, 50), chunks=chunks, dtype="f4")
        assert ("dkcode convert" in run(f"info {name}")[1]) == (name != "good")


def test_a_running_cluster(run, two_workers):
    address = two_workers.scheduler.address
    before = two_workers.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    assert run(f"fit kmeans x.zarr -k 3 --spherical -o m.npz --cluster {address}")[0] == 0
    assert two_workers.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > before
    assert dkcode.load("m.npz").spherical


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit kmeans typo.zarr -k 3 -o new.npz", "does not exist"),
        ("fit kmeans x.zarr -k 3000 -o new.npz", "more than the number of rows"),
        ("fit kmeans x.zarr -k 3 -o m.npz", "--overwrite"),
        ("fit kmeans x.zarr -k 3 -o absent/new.npz", "does not exist"),
        ("fit kmeans x.zarr -k 3 -o x.zarr/zarr.json --overwrite", "part of the input"),
        ("fit kmeans x.zarr -k 3 -o new.npz --whiten", "only to pca"),
        ("fit kmeans x.zarr -k 3 -o new.npz --alpha 0", "only to dictionary"),
        ("fit kmeans x.zarr -k 3 -o new.npz --init x.zarr", "needs 3 rows"),
        ("fit pca x.zarr -o new.npz", "Give -k"),
        ("fit nmf x.zarr -k 3 -o new.npz", "--atoms acute"),
        ("fit sparse x.zarr -k 3 -o new.npz -p 0.5", "not convex"),
        ("fit pca x.zarr -k 3 -o new.npz --solver fast", "solver must be one of"),
        ("fit pca x.zarr -k 3 -o new.npz --memory-limit lots", "must be a size"),
        ("fit pca x.zarr -k 3 -o new.npz --memory-limit 10kB", "needs a memory limit of"),
        ("encode m.npz x.zarr -o x.zarr --overwrite", "would overwrite the input"),
        ("encode m.npz x.zarr -o m.npz --overwrite", "never replaced"),
        ("encode x.zarr m.npz -o codes.zarr", "not a model file"),
        ("info x.zarr/zarr.json", "not a dkcode model"),
        ("info typo", "does not exist"),
    ],
)
def test_a_mistake_is_one_message_and_changes_nothing(run, line, message):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    dkcode.PCA(2).fit(ROWS).save("m.npz")
    before = files()
    status, out, err = run(line)
    assert (status, out) == (1, "")
    assert err.count("dkcode: error:") == 1
    assert message in err.splitlines()[-1]
    assert files() == before


@pytest.mark.slow
def test_the_demo_reports_true_losses(run):
    status, out, _ = run("demo -o demo")
    assert status == 0
    patches = zarr.open_array("demo/patches.zarr")[:]
    centres = dkcode.load("demo/kmeans.npz").components_
    errors = patches - centres[zarr.open_array("demo/kmeans-codes.zarr")[:]]
    assert f"loss {(errors**2).sum(dtype=float) / len(patches):.4f}" in out
    for name in ("pca", "nmf", "sparse", "dictionary"):
        model = dkcode.load(f"demo/{name}.npz")
        errors = patches - model.inverse_transform(zarr.open_array(f"demo/{name}-codes.zarr")[:])
        assert (errors**2).sum(dtype=float) / len(patches) == pytest.approx(model.loss_, 1e-3)
    assert "--overwrite" in run("demo -o demo")[2]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "dkcode", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "encode" in done.stdout
    assert "numpy" not in done.stderr


def test_a_fit_imports_no_other_scheme_and_no_cluster_code():
    script = "import sys, dkcode.cli.fit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "dkcode.cli.fit" in loaded
    for name in ("cli.dry_run", "cluster", "fitting.kernel", "fitting.pca", "fitting.pipeline"):
        assert find_spec(f"dkcode.{name}")
        assert f"dkcode.{name}" not in loaded


def test_a_selected_model_is_updated_with_only_the_new_rows(run):
    assert run("select pca x.zarr -k 1,4 --target 5 -o m.npz")[0] == 0
    zarr.open_array("x.zarr", mode="r+").append(ROWS[:70])
    assert json.loads(run("update m.npz x.zarr -o new.npz --json")[1])["new_rows"] == 70
    store("other.zarr", ROWS[::-1])
    assert "not the last row" in run("update m.npz other.zarr -o other.npz")[2]
