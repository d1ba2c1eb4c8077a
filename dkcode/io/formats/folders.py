"""Folders of files that each hold some of the rows."""

import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from dkcode import places
from dkcode.io.formats.layout import Opened, listed
from dkcode.io.formats.parquet import PARQUET_SUFFIXES
from dkcode.io.sources import Joined

_SUFFIXES = {"NumPy": (".npy",), "Parquet": PARQUET_SUFFIXES}
_a_few = partial(listed, most=5)
#: Files that may lie beside the rows.
_NOTES = (".md", ".txt", ".json", ".yaml", ".yml", ".crc")
#: Tables that keep a log of which files count, by the name of that log.
_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}
_ICEBERG_LOG = re.compile(r"/metadata/[^/]*\.metadata\.json")
_DATABRICKS_LOG = re.compile(r"/_(started|committed)_\d+$")
_UNFINISHED = re.compile(r"/(_temporary|\.spark-staging-[^/]*|\.hive-staging[^/]*|__magic[^/]*)/")
_PART_OF_A_TABLE = re.compile(r"/([^/]*=[^/]*|[\d-]+|data)$")
# A partition's name may begin with an underscore.
_HIDDEN = re.compile(r"/(\.|_[^/=]*(/|$))")


def files_in(place: str) -> list[str]:
    """List them, each with a slash in front. Refuse a table with a log, or unfinished output."""
    system, path = places.file_system(place)
    found = [name.removeprefix(path) for name in system.find(path)]
    if not places.is_url(place):  # fsspec passes over the folders that it may not read
        for _, inner, _ in os.walk(path, onerror=_raise, followlinks=True):
            inner[:] = [name for name in inner if not _HIDDEN.search(f"/{name}")]
    # Object stores mark a folder with an empty object.
    folders = {posixpath.dirname(name) for name in found if not name.endswith("/")}
    names = [n for n in found if n and not n.endswith(("/", "_$folder$")) and n not in folders]
    if table := _table_within(names) or _table_around(place):
        raise ValueError(
            f"{places.shown(place)} holds files of {table}, whose log says which of them count: "
            "others hold deleted or unfinished rows. Write its live rows to a folder of plain "
            "Parquet with its own library, and read that."
        )
    if unfinished := next(filter(None, map(_UNFINISHED.search, names)), None):
        raise ValueError(
            f"{places.shown(place)} has files in {unfinished[1]}: the job that writes it failed, "
            "or is still running. If its other files are complete, remove that folder."
        )
    return names


def open_folder(place: str, names: list[str], open_file: Callable[[str, str], Opened]) -> Opened:
    """Files join in the order of their names, with 2 before 10. `open_file` takes a kind first."""

    def in_order(name: str) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    # Parquet's libraries hide the names that begin with an underscore. NumPy has no such rule.
    hidden = {name for name in names if _HIDDEN.search(name)}
    unread = {name for name in hidden if "/." not in name and name.lower().endswith(".npy")}
    names = [name for name in names if name not in hidden]
    by_kind = {
        kind: sorted((name for name in names if name.lower().endswith(ends)), key=in_order)
        for kind, ends in _SUFFIXES.items()
    }
    found, shown = {kind: files for kind, files in by_kind.items() if files}, places.shown(place)
    if len(found) != 1:
        has = "both" if found else _a_few([name[1:] for name in (*names, *unread)]) or "nothing"
        raise ValueError(
            f"{shown} is not a zarr store, nor a folder of .npy or Parquet files: it holds {has}."
        )
    ((kind, files),) = found.items()
    if odd := [n[1:] for n in {*names, *unread} - {*files} if not n.lower().endswith(_NOTES)]:
        raise ValueError(f"{shown} also holds files that would be left out: {_a_few(sorted(odd))}.")
    every = {name: open_file(kind, place + name) for name in files}
    files = [name for name in files if every[name].source.shape[0]] or files[:1]
    parts = [every[name] for name in files]
    columns = attrgetter("layout.feature_shape", "layout.dims", "layout.feature_names")
    for name, part in zip(files, parts, strict=True):
        if columns(part) != columns(parts[0]):
            raise ValueError(
                f"The files of {shown} differ in their columns: {files[0][1:]} has "
                f"{_columns_of(parts[0])}, and {name[1:]} has {_columns_of(part)}."
            )
    source = Joined([part.source for part in parts], shown)  # type: ignore[misc]
    return Opened(source, parts[0].layout._replace(sample_shape=source.shape[:1]), parts[0].reading)


def _raise(error: OSError) -> None:
    raise error


def _table_within(names: list[str]) -> str | None:
    for name in names:
        if log := next((part for part in name.split("/") if part in _LOGS), None):
            return _LOGS[log]
        if _ICEBERG_LOG.search(name):
            return "an Iceberg table"
        if _DATABRICKS_LOG.search(name):
            return "a Databricks table"
    return None


def _table_around(place: str) -> str | None:
    """The folder may be a partition of a table, or the data of one."""
    if places.is_web(place):
        return None
    system, path = places.file_system(places.resolved(place))
    with suppress(PermissionError):  # access may be granted to this folder alone
        while _PART_OF_A_TABLE.search(path):
            path = posixpath.dirname(path)
            for log, table in _LOGS.items():
                if system.isdir(f"{path}/{log}"):
                    return table
            if system.isdir(log := f"{path}/metadata"):
                return _table_within(system.ls(log, detail=False))
    return None


def _columns_of(part: Opened) -> str:
    return listed(part.layout.feature_names or [f"rows of shape {part.layout.feature_shape}"])
