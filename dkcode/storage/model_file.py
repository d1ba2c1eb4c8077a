"""A model as one .npz file: a JSON header and plain arrays. docs/model-format.md describes it."""

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dkcode._version import __version__
from dkcode.storage.atomic import replacing

FORMAT_VERSION = 1
_SECTIONS = ("parameters", "attributes")


class ModelRecord(NamedTuple):
    """Values are arrays, or whatever JSON can hold."""

    estimator: str
    parameters: dict[str, Any]
    attributes: dict[str, Any]


def write_model(path: str | os.PathLike[str], record: ModelRecord) -> None:
    header: dict[str, Any] = {
        "format": "dkcode",
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "estimator": record.estimator,
    }
    arrays: dict[str, Any] = {}
    for section in _SECTIONS:
        header[section] = {}
        for name, value in getattr(record, section).items():
            # JSON has no infinity.
            if isinstance(value, np.ndarray) or value in (np.inf, -np.inf):
                arrays[f"{section}/{name}"] = value
            else:
                header[section][name] = value.item() if isinstance(value, np.generic) else value
    header["arrays"] = list(arrays)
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
                        section, name = member.split("/")
                        array = _read_array(archive, member)
                        header[section][name] = array if array.ndim else array.item()
                    return ModelRecord(header["estimator"], *(header[part] for part in _SECTIONS))
        except Exception as error:  # a broken archive can raise nearly anything
            raise ValueError(f"{path} is damaged, or is not a dkcode model ({error}).") from error
    raise ValueError(
        f"{path} has format version {version}, which is newer than this dkcode reads "
        f"({FORMAT_VERSION}). Upgrade dkcode to {header.get('written_by', 'a later version')}."
    )


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading the member to its end is what verifies its checksum.
    return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
