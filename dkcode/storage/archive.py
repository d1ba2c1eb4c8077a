"""One .npz file with a JSON header and plain arrays: the form of models and of checkpoints."""

import io
import json
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dkcode import places
from dkcode._version import __version__
from dkcode.storage.atomic import replacing

Content = TypeVar("Content")
Arrays = dict[str, np.ndarray]


class Format(NamedTuple):
    name: str
    version: int
    noun: str
    mode: int = 0o666

    def write(
        self, place: places.Place, header: dict[str, Any], arrays: Arrays, mode: int | None = None
    ) -> None:
        """`mode` gives this file's widest permissions, in place of the format's."""
        facts = {"format": self.name, "format_version": self.version, "written_by": __version__}
        text = json.dumps(facts | header | {"arrays": list(arrays)})
        with replacing(place, self.mode if mode is None else mode) as file:
            np.savez(file, allow_pickle=False, header=np.array(text.encode()), **arrays)

    def read(
        self, place: places.Place, parse: Callable[[dict[str, Any], Arrays], Content]
    ) -> Content:
        (system, path), name = places.file_system(place), places.shown(place)
        if not system.exists(path):
            raise FileNotFoundError(f"There is no {self.noun} at {name}: the path does not exist.")
        if system.isdir(path):
            raise IsADirectoryError(f"{name} is a folder, not a {self.noun} file.")
        with system.open(path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    header = json.loads(_read_array(archive, "header").item())
                    if header["format"] != self.name:
                        raise ValueError(f"its format is {header['format']!r}")
                    if (version := header["format_version"]) <= self.version:
                        return parse(header, {m: _read_array(archive, m) for m in header["arrays"]})
            except Exception as error:  # a broken archive can raise nearly anything
                raise ValueError(
                    f"{name} is damaged, or is not a dkcode {self.noun} ({error})."
                ) from error
        raise ValueError(
            f"{name} has format version {version}, which is newer than this dkcode reads "
            f"({self.version}). Upgrade dkcode to {header.get('written_by', 'a later version')}."
        )


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading the member to its end is what verifies its checksum.
    return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
