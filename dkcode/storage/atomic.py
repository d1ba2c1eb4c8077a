"""Write a file so that a crash leaves either the old one or the whole new one."""

import glob
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from dkcode import places
from dkcode.io.destinations import already_exists, destination, refuse_part_of_store


class NewFile(str):
    """A place where no file may be replaced, even one that appears while this one is made."""


@contextmanager
def replacing(place: places.Place, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file has the permissions `mode`, less the umask.

    One that replaces another keeps those of the old file's permissions that `mode` allows.
    """
    must_be_new = isinstance(place, NewFile)
    if places.is_url(place := destination(place)):
        _require_remote_file(place)
        yield (buffer := io.BytesIO())
        _upload(place, buffer.getvalue(), must_be_new)
        return
    require_file_destination(path := Path(place))
    temporary = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    if replaces := path.exists():
        mode &= path.stat().st_mode
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            if replaces:
                temporary.chmod(mode)  # whatever the umask
            yield file
            file.flush()
            os.fsync(file.fileno())
        if must_be_new:
            _rename_if_free(temporary, path)
        else:
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _upload(url: str, content: bytes, must_be_new: bool) -> None:
    """An object appears only when it is whole."""
    system, name = places.file_system(url)
    # Not every store that speaks S3 heeds the condition on the write.
    if must_be_new and system.exists(name):
        raise already_exists(places.shown(url))
    try:
        system.pipe_file(name, content, mode="create" if must_be_new else "overwrite")
    except FileExistsError:
        raise already_exists(places.shown(url)) from None


def _rename_if_free(temporary: Path, path: Path) -> None:
    try:
        path.hardlink_to(temporary)  # unlike a rename, it fails if the name is taken
    except OSError:
        if path.exists():
            raise already_exists(path) from None
        temporary.replace(path)  # this file system has no hard links


def remove_leftovers(place: places.Place) -> None:
    """Delete what killed writers of this file left beside it."""
    if not places.is_url(place := destination(place)):
        path = Path(place)
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
            leftover.unlink(missing_ok=True)


def require_file_destination(place: places.Place) -> None:
    if places.is_url(place := destination(place)):
        system, name = places.file_system(place)
        probe = f"{name}.{uuid4().hex[:8]}.partial"  # only a write shows that one is allowed
        try:
            system.pipe_file(probe, b"")
            system.rm_file(probe)
        except OSError as error:
            raise OSError(f"Cannot write {places.shown(place)}: {error}") from error
        return _require_remote_file(place)
    path = Path(place)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a device or a pipe. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the folder {path.parent} is read-only.")
    refuse_part_of_store(place)


def _require_remote_file(url: str) -> None:
    system, name = places.file_system(url)
    if system.isdir(name):
        raise IsADirectoryError(f"{places.shown(url)} is a folder. Give the name of a file.")
    refuse_part_of_store(url)
