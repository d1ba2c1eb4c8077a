"""Nothing but the named output is ever replaced or deleted."""

import io
import os
import tracemalloc
import zipfile
from pathlib import Path

import anndata
import dask.array as da
import numpy as np
import pytest
import xarray
import zarr
from helpers import assert_same_model, blobs, store
from loopback import s3_bucket
from numpy.testing import assert_array_equal

import dkcode
from dkcode import write_zarr
from dkcode.cli.main import main
from dkcode.storage.atomic import NewFile, replacing

ROWS = blobs(40, 3)
PATTERNS = ["out[1]", "out*", "out?", "out{1,2}", "out", "out#1"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket("outputs") as system:
        yield system


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [*PATTERNS, "out::1"])
def test_a_local_name_is_never_a_pattern(name):
    write_zarr(ROWS, "out1")
    before = contents()
    write_zarr(ROWS + 1, name, chunks=(10, 3))
    assert_array_equal(write_zarr(ROWS[:5], name, overwrite=True)[:], ROWS[:5])
    assert before.items() < contents().items()
    assert sorted(map(str, Path().iterdir())) == sorted(["out1", name])


@pytest.mark.slow
@pytest.mark.parametrize("name", PATTERNS[:5])
def test_a_remote_name_is_never_a_pattern(name, bucket):
    top = f"outputs/{PATTERNS.index(name)}"
    others = {f"{top}/out1/c/0/0": b"one", f"{top}/{name}/notes.txt": b"two"}
    zarr.create_array(f"s3://{top}/{name}", data=ROWS, chunks=(20, 3), zarr_format=2)
    for path, content in others.items():
        bucket.pipe_file(path, content)
    assert_array_equal(write_zarr(ROWS[:5], f"s3://{top}/{name}", overwrite=True)[:], ROWS[:5])
    bucket.invalidate_cache()
    assert {*bucket.find(top)} == {*others, f"{top}/{name}/zarr.json", f"{top}/{name}/c/0/0"}
    with pytest.raises(ValueError, match="would overwrite the input"):
        write_zarr(da.from_zarr(f"s3://{top}/{name}") + 1, f"s3a://{top}/{name}", overwrite=True)
    with pytest.raises(ValueError, match="Choose a name without it"):
        write_zarr(ROWS, f"s3://{top}/{name}::file", overwrite=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_other_files_in_a_replaced_store_stay(zarr_format):
    store("x", ROWS, chunks=(10, 2), zarr_format=zarr_format)
    others = [Path("x", name) for name in ("notes.txt", "2024", "c/0/mine.partial", "inner/0.0")]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
    Path("x").chmod(0o700)
    assert_array_equal(write_zarr(ROWS[:5], "x", overwrite=True)[:], ROWS[:5])
    assert {*contents()} == {*others, Path("x/zarr.json"), Path("x/c/0/0")}
    assert all(path.read_text() == path.name for path in others)
    assert Path("x").stat().st_mode & 0o777 == 0o700


def test_nothing_is_written_into_another_array():
    store("x", ROWS, chunks=(10, 3))
    before, model = contents(), dkcode.PCA(2).fit(ROWS)
    for place in ("x/c/9", "x/codes"):
        with pytest.raises(ValueError, match="inside the zarr array"):
            write_zarr(ROWS, place, overwrite=True)
    for place in ("x/c/0/0", "x/zarr.json"):
        with pytest.raises(ValueError, match="part of the zarr store"):
            model.save(place)
    assert contents() == before


def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="a device or a pipe"):
        dkcode.PCA(2).fit(ROWS).save("pipe")


def labelled(**options):
    xarray.Dataset({"v": (("time", "x"), ROWS)}).to_zarr("g", **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "place"),
    [
        (lambda: anndata.AnnData(ROWS).write_zarr("g"), "g/obsm/codes"),
        (lambda: zarr.create_group("g", zarr_format=2), "g/new/codes"),
        (lambda: zarr.create_group("g"), "g/new/codes"),
        (lambda: labelled(zarr_format=3, consolidated=True), "g/codes"),
        (lambda: labelled(zarr_format=3, consolidated=False), "g/codes"),
    ],
)
def test_a_group_whose_readers_would_not_see_the_array(make, place):
    make()
    before = contents()
    with pytest.raises(ValueError, match="Write the array outside the group"):
        write_zarr(ROWS, place)
    assert contents() == before


def test_a_plain_group_shows_the_array():
    zarr.create_group("g").create_group("inner")
    write_zarr(ROWS, "g/inner/codes")
    assert "inner/codes" in dict(zarr.open_group("g").members(max_depth=None))


def test_a_command_writes_beside_its_data_in_a_group():
    zarr.create_group("g").create_array("x", data=ROWS)
    assert main(["convert", "g", "g/copy", "--key", "x"]) == 0
    assert_array_equal(zarr.open_array("g/copy")[:], ROWS)
    before = contents()
    for output in ("g", "g/x", "g/x/c", "g/zarr.json"):
        assert main(["convert", "g", output, "--key", "x", "--overwrite"]) != 0
    assert contents() == before


def test_packed_values_are_written_decoded():
    stored = np.array([[[10, -9999]], [[30, 40]]], "i2")
    packed = zarr.create_array("p", data=stored, fill_value=-9999, attributes={"scale_factor": 0.5})
    for number, array in enumerate([packed, da.from_zarr("p"), da.from_array(packed)]):
        assert_array_equal(write_zarr(array, f"copy{number}")[:], [[[5, np.nan]], [[15, 20]]])
    with pytest.raises(ValueError, match="packed or masked"):
        write_zarr(da.from_zarr("p")[:1], "part")
    rows = dkcode.open_data("p").to_dask()[1:]
    assert_array_equal(write_zarr(rows, "part")[:], [[15, 20]])


@pytest.fixture
def inputs():
    write_zarr(ROWS, "x.zarr")
    np.save("w.npy", np.ones(40))
    np.save("atoms.npy", ROWS[:2])
    dkcode.KMeans(2, random_state=0).fit(ROWS[:30]).save("m.npz")
    Path("cluster.yaml").write_text("kind: local\n")
    Path("link").symlink_to("m.npz")
    Path("hard").hardlink_to("m.npz")
    Path("parts").mkdir()
    np.save("real.npy", ROWS)
    Path("parts/0.npy").symlink_to("../real.npy")


@pytest.mark.parametrize(
    "line",
    [
        *(f"report m.npz -o {o}" for o in ("m.npz", "link", "hard", "file://$/m.npz")),
        "report link -o local://$/parts/../m.npz",
        "fit kmeans x.zarr -k 2 -o x.zarr/new.npz",
        "fit kmeans x.zarr -k 2 --weights w.npy -o w.npy",
        "fit kmeans x.zarr -k 2 --init atoms.npy -o atoms.npy",
        "fit kmeans x.zarr -k 2 --cluster cluster.yaml -o cluster.yaml",
        "fit kmeans x.zarr --init m.npz --checkpoint link -o new.npz",
        "fit kmeans x.zarr -k 2 --checkpoint x.zarr/state -o new.npz",
        "fit kmeans parts -k 2 -o real.npy",
        "select kmeans real.npy -k 2,3 -o real.npy",
        "update m.npz real.npy -o real.npy",
        "encode m.npz parts -o parts/codes",
        "convert parts parts/all.zarr",
        "convert x.zarr file://$/x.zarr/",
    ],
)
def test_no_command_writes_over_or_inside_an_input(line, inputs, tmp_path, capsys):
    before = contents()
    assert main([*line.replace("$", str(tmp_path)).split(), "--overwrite"]) == 1
    assert "the input" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("line", ["update m.npz x.zarr", "fit kmeans x.zarr --init m.npz"])
def test_a_model_may_be_replaced_by_its_continuation(line, inputs):
    line += " --from-row 30" if line.startswith("update") else ""
    assert main(f"{line} -o m.npz".split()) == 1
    assert main(f"{line} -o m.npz --overwrite".split()) == 0
    assert dkcode.load("m.npz").n_samples_seen_ == 40


def test_a_checkpoint_never_replaces_another_file(inputs):
    before = contents()
    for other in ("w.npy", "m.npz"):
        assert main(f"fit pca x.zarr -k 2 --checkpoint {other} -o new --overwrite".split()) == 1
    assert contents() == before


@pytest.mark.parametrize("line", ["fit pca x.zarr -k 2", "update m.npz x.zarr --from-row 30"])
def test_a_file_that_appears_during_the_work_is_kept(line, inputs, monkeypatch, capsys):
    def meanwhile(*arguments, **named):
        Path("out").write_text("theirs")
        savez(*arguments, **named)

    savez = np.savez
    monkeypatch.setattr(np, "savez", meanwhile)
    assert main(f"{line} -o out".split()) == 1
    assert "already exists" in capsys.readouterr().err
    assert Path("out").read_text() == "theirs"


@pytest.mark.slow
def test_an_object_that_appears_during_the_work_is_kept(bucket):
    with pytest.raises(FileExistsError), replacing(NewFile("s3://outputs/model")):
        bucket.pipe_file("outputs/model", b"theirs")
    assert bucket.cat_file("outputs/model") == b"theirs"


@pytest.mark.parametrize(
    ("old", "mode", "new"), [(0o644, 0o600, 0o600), (0o600, 0o666, 0o600), (0o666, 0o666, 0o666)]
)
def test_permissions_of_a_replaced_file(old, mode, new):
    Path("f").touch()
    Path("f").chmod(old)
    with replacing("f", mode):
        pass
    assert Path("f").stat().st_mode & 0o777 == new


def rezipped(path, change=lambda name, content: [content]):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile("new.npz", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            with new.open(name, "w") as member:
                member.writelines(change(name, old.read(name)))
    return "new.npz"


def test_a_model_that_was_zipped_again_opens():
    model = dkcode.PCA(2).fit(np.pad(ROWS, ((0, 0), (0, 300))))  # mostly zeros
    model.save("m.npz")
    assert_same_model(dkcode.load(rezipped("m.npz")), model)


@pytest.mark.parametrize(("held", "words"), [(2**27, "would unpack to"), (8, "declares the shape")])
def test_a_model_that_would_unpack_to_far_more_is_refused_from_its_headers(held, words):
    def swollen(name, content):
        if name != "attributes/components_.npy":
            return [content]
        facts = {"descr": "|u1", "fortran_order": False, "shape": (2**27,)}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), facts)
        return [header.getvalue(), *[bytes(held // 8)] * 8]

    dkcode.PCA(2).fit(ROWS).save("m.npz")
    path = rezipped("m.npz", swollen)
    tracemalloc.start()
    with pytest.raises(ValueError, match=words):
        dkcode.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
