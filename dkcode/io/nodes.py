"""Tell which files of a folder belong to a zarr array or group, without opening it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dkcode.io.folders import Folder

#: The metadata of format 3.
METADATA = "zarr.json"
METADATA_FILES = (METADATA, ".zarray", ".zgroup", ".zattrs", ".zmetadata")
#: What zarr calls a file until it is whole.
ZARR_TEMPORARY = re.compile(r"(c/)?[\w/.]+\.[0-9a-f]{32}\.partial")


class Node(NamedTuple):
    is_array: bool
    zarr_format: int
    metadata: dict[str, Any]

    @property
    def attributes(self) -> dict[str, Any]:
        """Format 2 keeps them in another file, which is not read."""
        return self.metadata.get("attributes") or {}

    def has_chunk(self, name: str) -> bool:
        """Whether this is the name of a chunk of the array, or of a shard."""
        if not self.is_array:
            return False
        if self.zarr_format == 2:
            has_prefix, separator = False, self.metadata.get("dimension_separator") or "."
        else:
            encoding = self.metadata["chunk_key_encoding"]
            has_prefix = encoding["name"] == "default"
            usual = "/" if has_prefix else "."
            separator = encoding.get("configuration", {}).get("separator", usual)
        parts, n_axes = name.split(separator), len(self.metadata["shape"])
        if has_prefix:
            return parts[0] == "c" and len(parts) == n_axes + 1 and all(map(str.isdigit, parts[1:]))
        return len(parts) == max(n_axes, 1) and all(map(str.isdigit, parts))

    def owns(self, name: str) -> bool:
        return name in METADATA_FILES or self.has_chunk(name)


def node_at(folder: Folder) -> Node | None:
    if (metadata := _json_in(folder, METADATA)) and "node_type" in metadata:
        return Node(metadata["node_type"] == "array", 3, metadata)
    for name in (".zarray", ".zgroup"):
        if metadata := _json_in(folder, name):
            return Node(name == ".zarray", 2, metadata)
    return None


def nodes_around(place: str) -> Iterator[tuple[Folder, Node | None]]:
    """Each folder that holds the place, from the nearest out, and what it is."""
    folder = Folder(place).parent()
    while folder:
        try:
            node = node_at(folder)
        except PermissionError:  # rights often end at a prefix
            return
        yield folder, node
        folder = folder.parent()


def _json_in(folder: Folder, name: str) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(found := json.loads(folder.read(name) or b""), dict):
            return found
    return None
