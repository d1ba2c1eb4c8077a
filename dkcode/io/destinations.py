"""Refuse a destination where a write would harm something else, or would not be seen."""

import os
from pathlib import Path

from dkcode import places, tuning
from dkcode.io.claims import is_scratch
from dkcode.io.folders import Folder
from dkcode.io.nodes import METADATA_FILES, Node, node_at, nodes_around


def destination(place: places.Place) -> str:
    """The one spelling by which an output is written."""
    place = places.resolved(place)
    if places.is_url(place) and "::" in place:
        why = "in a URL, '::' joins several places. Choose a name without it."
        raise ValueError(f"Cannot write {places.shown(place)}: {why}")
    return _resolved(place)


def lies_in(inner: places.Place, outer: places.Place) -> bool:
    """Whether `inner` is `outer` or is below it, however either is spelled or linked."""
    inner, outer = _comparable(inner), _comparable(outer)
    if f"{inner}/".startswith(f"{outer.rstrip('/')}/"):
        return True
    if places.is_url(inner) or places.is_url(outer) or not Path(outer).exists():
        return False
    # Hard links, second mounts and file systems that ignore case give one file several paths.
    paths = (Path(inner), *Path(inner).parents)
    return any(path.exists() and path.samefile(outer) for path in paths)


def is_linked_from(place: str, folder: places.Place) -> bool:
    """Whether a symbolic link anywhere in a local folder leads to the place, or above it."""
    top = _comparable(folder)
    pending = [top] if Path(top).is_dir() else []
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_symlink() and lies_in(place, entry.path):
                    return True
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return False


def _resolved(place: str) -> str:
    """Resolve it, even under local://, which is fsspec's second scheme for local files."""
    return places.resolved(place.removeprefix("local://"))


def _comparable(place: places.Place) -> str:
    """One spelling of where it is stored: for zip://x::file:///data.zip, that is /data.zip."""
    text = os.fspath(place)
    text = _resolved(text.rpartition("::")[2] if places.is_url(text) else text)
    if not places.is_url(text):
        return text
    system, path = places.file_system(text)
    return system.unstrip_protocol(path)  # s3a://bucket is s3://bucket


def refuse_part_of_store(file: str) -> None:
    """A file may lie in a store's folder, but not in place of a chunk or of the metadata."""
    if not (file[-1].isdigit() or file.rpartition("/")[2] in METADATA_FILES):
        return  # no store has a file of such a name, and looking takes requests
    for folder, node in nodes_around(file):
        name = file[len(folder.place) :].lstrip("/")
        if node and node.owns(name):
            name = places.shown(file)
            raise ValueError(f"{name} is part of the zarr store {folder}. Choose another path.")


def require_place_for_array(target: Folder) -> None:
    """Refuse a place inside another array, or in a group whose readers would not see it."""
    around = list(nodes_around(target.place))
    for folder, node in around:
        if node and node.is_array:
            raise ValueError(f"{target} lies inside the zarr array {folder}. Choose another path.")
    absent = None
    for depth, (folder, node) in enumerate(around):
        if node is None and folder.exists():
            return  # an ordinary folder: no group further out reaches through it
        if node is None:
            absent = folder
        elif reason := _why_unseen(folder, node, absent, is_parent=depth == 0):
            raise ValueError(
                f"Cannot write {target} into the group {folder}: {reason}. Write the array "
                "outside the group. anndata or xarray can then add it from dask.array.from_zarr."
            )


def _why_unseen(group: Folder, node: Node, absent: Folder | None, is_parent: bool) -> str | None:
    if node.zarr_format == 2:
        return "it is of zarr format 2, so its readers would not see an array of format 3"
    if node.metadata.get("consolidated_metadata"):
        return "its metadata is consolidated, so its readers would not see the new array"
    if node.attributes.get("encoding-type") == "anndata":
        return "it is an AnnData store, whose parts must agree with each other"
    if absent:
        return f"{absent} is not a group in it, so its readers would not see the array"
    if is_parent and _names_dimensions(group):
        return "its arrays name their dimensions, and xarray cannot open it if one does not"
    return None


def _names_dimensions(group: Folder) -> bool:
    names = sorted({*group.names()} - {*METADATA_FILES})[: tuning.EXAMINED_GROUP_MEMBERS]
    members = (node_at(Folder(f"{group.place}/{name}")) for name in names)
    return any(member and member.metadata.get("dimension_names") for member in members)


def require_replaceable(target: Folder) -> Node | None:
    """Return the array that is there, if any. Refuse anything else but an empty folder."""
    node = node_at(target)
    if node and node.is_array:
        if target.is_local and not os.access(target.place, os.W_OK):
            raise PermissionError(f"Cannot replace {target}: it is read-only.")
        return node
    if target.exists() and (target.is_file() or not all(map(is_scratch, target.names()))):
        raise FileExistsError(f"{target} is not a zarr array, so it is never replaced.")
    return None


def already_exists(target: object) -> FileExistsError:
    advice = "Choose another path, or replace it with overwrite=True (--overwrite)."
    return FileExistsError(f"{target} already exists. {advice}")
