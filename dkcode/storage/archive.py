"""One .npz file with a JSON header and plain arrays: the form of models and of checkpoints."""

import json
import zipfile
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dkcode import places
from dkcode._version import __version__
from dkcode.io.formats.arrays import npy_header
from dkcode.storage.atomic import replacing

Arrays = dict[str, np.ndarray]

# dkcode stores arrays as they are, but a user may zip them again. A file may unpack to this much,
_HARMLESS_BYTES = 2**27
# or to this many times its size. Fitted arrays shrink by far less, and zeros by a thousand.
_MOST_GROWTH = 100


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

    def read[Content](
        self, place: places.Place, parse: Callable[[dict, Arrays], Content]
    ) -> Content:
        (system, path), name = places.file_system(place), places.shown(place)
        if not system.exists(path):
            raise FileNotFoundError(f"There is no {self.noun} at {name}: the path does not exist.")
        if system.isdir(path):
            raise IsADirectoryError(f"{name} is a folder, not a {self.noun} file.")
        size = system.size(path)
        with system.open(path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    _require_modest(archive, size)
                    header = json.loads(_read_array(archive, "header").item())
                    if header["format"] != self.name:
                        raise ValueError(f"its format is {header['format']!r}")
                    if (version := header["format_version"]) <= self.version:
                        members = dict.fromkeys(header["arrays"])
                        return parse(header, {m: _read_array(archive, m) for m in members})
            except _TooLarge as error:
                raise ValueError(
                    f"{name} is not opened: its {size:,} bytes would unpack to {error.args[0]:,}. "
                    "dkcode does not compress its files. If you trust this one, unzip it, and zip "
                    "it again with no compression (zip -0)."
                ) from None
            except MemoryError:
                raise
            except Exception as error:  # a broken archive can raise nearly anything
                words = f"{name} is damaged, or is not a dkcode {self.noun} ({error})."
                raise ValueError(words) from error
        raise ValueError(
            f"{name} has format version {version}, which is newer than this dkcode reads "
            f"({self.version}). Upgrade dkcode to {header.get('written_by', 'a later version')}."
        )


class _TooLarge(Exception):
    """Holds the number of bytes that an archive would unpack to."""


def _require_modest(archive: zipfile.ZipFile, size: int) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(_HARMLESS_BYTES, _MOST_GROWTH * size):
        raise _TooLarge(unpacked)


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """It is read piece by piece, so a member whose sizes lie is never unpacked whole."""
    facts = archive.getinfo(f"{name}.npy")
    with archive.open(facts) as member:
        shape, _, dtype = npy_header(member)
        if member.tell() + prod(shape) * max(dtype.itemsize, 1) != facts.file_size:
            raise ValueError(f"{name} declares the shape {shape}, but has {facts.file_size} bytes")
        member.seek(0)
        # This reaches the member's end, which is what verifies its checksum.
        return np.lib.format.read_array(member, allow_pickle=False)
