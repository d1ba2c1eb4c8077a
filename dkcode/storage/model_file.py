"""A model as one .npz file: a JSON header and plain arrays. docs/model-format.md describes it."""

import io
import json
import os
import zipfile
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dkcode._version import __version__
from dkcode.storage.atomic import replacing

FORMAT_VERSION = 1
_SECTIONS = ("parameters", "attributes")


class ModelRecord(NamedTuple):
    """Values are arrays, the records of inner estimators, or JSON's scalars and lists."""

    estimator: str
    parameters: dict[str, Any]
    attributes: dict[str, Any]


def write_model(path: str | os.PathLike[str], record: ModelRecord) -> None:
    arrays: dict[str, Any] = {}
    header = {"format": "dkcode", "format_version": FORMAT_VERSION, "written_by": __version__}
    header |= _describe(record, "", arrays) | {"arrays": list(arrays)}
    with replacing(Path(path).expanduser()) as file:
        np.savez(file, allow_pickle=False, header=np.array(json.dumps(header).encode()), **arrays)


def read_model(path: str | os.PathLike[str]) -> ModelRecord:
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}: the path does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a model file.")
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(_read_array(archive, "header").item())
                if (version := header["format_version"]) <= FORMAT_VERSION:
                    for member in header["arrays"]:
                        *place, name = member.split("/")
                        array = _read_array(archive, member)
                        reduce(getitem, place, header)[name] = array if array.ndim else array.item()
                    return _record(header)
        except Exception as error:  # a broken archive can raise nearly anything
            raise ValueError(f"{path} is damaged, or is not a dkcode model ({error}).") from error
    raise ValueError(
        f"{path} has format version {version}, which is newer than this dkcode reads "
        f"({FORMAT_VERSION}). Upgrade dkcode to {header.get('written_by', 'a later version')}."
    )


def _describe(record: ModelRecord, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the record's part of the header, and put what JSON cannot hold in `arrays`."""
    header: dict[str, Any] = {"estimator": record.estimator}
    for section in _SECTIONS:
        header[section] = {}
        for name, value in getattr(record, section).items():
            member = f"{prefix}{section}/{name}"
            if isinstance(value, ModelRecord):
                header[section][name] = _describe(value, f"{member}/", arrays)
            elif isinstance(value, np.ndarray) or value in (np.inf, -np.inf):
                arrays[member] = value
            else:
                header[section][name] = value.item() if isinstance(value, np.generic) else value
    return header


def _record(header: dict[str, Any]) -> ModelRecord:
    sections = (
        {name: _record(v) if isinstance(v, dict) else v for name, v in header[section].items()}
        for section in _SECTIONS
    )
    return ModelRecord(header["estimator"], *sections)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading the member to its end is what verifies its checksum.
    return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
