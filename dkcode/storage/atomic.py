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


@contextmanager
def replacing(place: places.Place, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file has the permissions `mode`, less the umask.

    One that replaces another keeps those of the old file's permissions that `mode` allows.
    """
    if places.is_url(place := places.resolved(place)):
        yield (buffer := io.BytesIO())
        system, name = places.file_system(place)
        system.pipe_file(name, buffer.getvalue())  # an object appears only when it is whole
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
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(place: places.Place) -> None:
    """Delete what killed writers of this file left beside it."""
    if not places.is_url(place := places.resolved(place)):
        path = Path(place)
        for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
            leftover.unlink(missing_ok=True)


def require_file_destination(place: places.Place) -> None:
    if places.is_url(place := places.resolved(place)):
        system, name = places.file_system(place)
        probe = f"{name}.{uuid4().hex[:8]}.partial"  # only a write shows that one is allowed
        try:
            system.pipe_file(probe, b"")
            system.rm_file(probe)
        except OSError as error:
            raise OSError(f"Cannot write {places.shown(place)}: {error}") from error
        return
    path = Path(place)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the folder {path.parent} is read-only.")
