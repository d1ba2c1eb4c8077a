import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.exceptions import NotFittedError

import dkcode
from dkcode import PCA, KMeans
from dkcode.cli.main import main
from dkcode.storage.schema import flatten

ROWS = blobs(200, 3, dtype=np.float32)


@pytest.fixture
def saved(tmp_path):
    KMeans(2, random_state=0).fit(ROWS).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


def contents(model):
    own = {k: v for k, v in vars(model).items() if k not in ("labels_", "_stream", "_recipe")}
    return own, flatten([model._stream, model._recipe], "")


def rewrite(path, arrays=(), **changes):
    members = dict(np.load(path))
    header = json.loads(members["header"].item()) | changes
    np.savez(path, **{**members, "header": json.dumps(header).encode(), **dict(arrays)})


@pytest.mark.parametrize(
    "model",
    [
        KMeans(np.int64(3), spherical=True, random_state=1),
        KMeans(2, init=ROWS[:2].tolist(), solver="full"),
        PCA(0.9, whiten=True),
        PCA(2, center=False, solver="krylov"),
    ],
)
def test_a_model_comes_back_whole(model, tmp_path):
    frame = pd.DataFrame(ROWS, columns=["a", "größe", "c/d"])
    model.fit(frame).save(tmp_path / "model", keep_rows=True)
    loaded = dkcode.load(tmp_path / "model")
    assert type(loaded) is type(model)
    assert_equal(contents(loaded), contents(model))
    assert_array_equal(loaded.transform(frame), model.transform(frame), strict=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_random_generator_is_not_saved(tmp_path):
    KMeans(2, random_state=np.random.RandomState(0)).fit(ROWS).save(tmp_path / "model")
    assert dkcode.load(tmp_path / "model").random_state is None


def test_files_of_format_1_open():
    folder, rows = Path(__file__).parent / "models", np.array([[1.0, 0.0], [9.0, 4.0]])
    assert_allclose(
        dkcode.load(folder / "kmeans-1.npz").transform(rows), [[1, 9], [97**0.5, 17**0.5]]
    )
    assert_allclose(dkcode.load(folder / "pca-1.npz").transform(rows), [[-4], [4]])
    for name in ("kmeans", "pca", "nmf", "kernel"):
        model = dkcode.load(folder / f"{name}-1.npz")
        assert model.reconstruction_error(rows).shape == (2,)
        assert model.partial_fit(rows).n_samples_seen_ == 6


@pytest.mark.parametrize(
    ("name", "n_needed", "n_held"),
    [
        *((f"{kind}-fit", 0, 0) for kind in ("kmeans", "nmf", "pca", "scaled")),
        ("pca-streamed", 0, 0),
        *((f"{kind}-streamed", 0, 60) for kind in ("kmeans", "nmf")),
        *((f"{kind}-updated", 0, 20) for kind in ("kmeans", "nmf")),
        *((f"nystroem-{how}", 8, 60) for how in ("fit", "streamed")),
        *((f"kernel_coding-{how}", 8, 60) for how in ("fit", "streamed")),
        ("exact-fit", 60, 60),
    ],
)
def test_every_state_of_format_1_opens_whole_and_goes_on(name, n_needed, n_held, tmp_path, capsys):
    """The first release wrote these files, each from 60 rows."""
    folder = Path(__file__).parent / "models" / "format-1"
    path, expected = folder / f"{name}.npz", np.load(folder / "expected.npz")
    model, rows = dkcode.load(path), expected["rows"]
    assert_allclose(model.transform(rows[:4]), expected[name], atol=1e-9)
    assert main(["info", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["training_rows_held"] == n_held
    for keep_rows, count in ((True, n_held), (False, n_needed)):
        model.save(tmp_path / "m", keep_rows=keep_rows)
        stored = (tmp_path / "m").read_bytes()
        assert sum(row.tobytes() in stored for row in rows) == count
    both = np.vstack([rows, rows[:40] + 3])
    for going_on in (model, dkcode.load(tmp_path / "m")):
        assert going_on.partial_fit(both[60:]).n_samples_seen_ == 100
        errors = np.asarray(going_on.reconstruction_error(both))
        assert going_on.loss_ == pytest.approx(errors.mean(), rel=0.3)


def test_no_damage_goes_unnoticed(saved):
    good, expected = saved.read_bytes(), contents(dkcode.load(saved))
    for place in range(0, len(good), 7):
        saved.write_bytes(good[:place])
        with pytest.raises(ValueError, match="damaged"):
            dkcode.load(saved)
        saved.write_bytes(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
        try:
            loaded = dkcode.load(saved)
        except ValueError as error:
            assert "damaged" in str(error)
        else:  # the bit was in a field that nothing reads, such as a date
            assert_equal(contents(loaded), expected)


def test_a_newer_format_says_so(saved):
    rewrite(saved, format_version=3, written_by="9.0")
    with pytest.raises(ValueError, match=r"format version 3, which is newer.*9\.0"):
        dkcode.load(saved)


def test_nothing_in_a_file_is_imported_or_unpickled(saved):
    assert all(name.endswith(".npy") for name in zipfile.ZipFile(saved).namelist())
    rewrite(saved, estimator="collections.Counter")
    with pytest.raises(ValueError, match="does not know"):
        dkcode.load(saved)
    rewrite(saved, {"attributes/history_": np.array([{}])}, estimator="KMeans")
    with pytest.raises(ValueError, match="damaged"):
        dkcode.load(saved)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        PCA(2).fit(ROWS).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_bad_paths_and_unfitted_models(tmp_path):
    with pytest.raises(NotFittedError):
        PCA().save(tmp_path / "model")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        PCA().fit(ROWS).save(tmp_path / "absent" / "model")
    with pytest.raises(FileNotFoundError, match="no model at"):
        dkcode.load(tmp_path / "model")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        dkcode.load(tmp_path)
