"""Paths and URLs."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dkcode import tuning

Place = str | os.PathLike[str]


def is_url(place: Place) -> bool:
    return "://" in os.fspath(place)


def is_web(place: Place) -> bool:
    """Whether it is on a web server, which may list no folder and send only whole files."""
    return os.fspath(place).lower().startswith(("http://", "https://"))


def has_suffix(place: Place, suffixes: tuple[str, ...]) -> bool:
    """Upper and lower case count the same, and a URL's query is ignored."""
    text = os.fspath(place)
    return (urlsplit(text).path if is_web(text) else text).lower().endswith(suffixes)


def absolute(place: Place) -> str:
    """Make a path absolute, as workers may run in other folders. A URL stays a URL."""
    text = os.fspath(place).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else str(Path(text).expanduser().absolute())


def resolved(place: Place) -> str:
    """One spelling for each place, with links followed."""
    return absolute(place) if is_url(absolute(place)) else str(Path(absolute(place)).resolve())


def file_system(place: Place) -> tuple[Any, str]:
    """Return fsspec's file system, and the path within it."""
    if not is_url(local := absolute(place)):  # fsspec would take a :: in the name for a chain
        return LocalFileSystem(), local
    try:
        system, path = url_to_fs(absolute(place), **(_web_options() if is_web(place) else {}))
    except ImportError as error:
        raise ImportError(f"{shown(place)} needs another package: {error}") from error
    system.invalidate_cache()  # listings of object stores go stale
    return system, path


def _web_options() -> dict[str, Any]:
    """By default a request may take five minutes in all, which is too little for a large file."""
    from aiohttp import ClientTimeout

    seconds = tuning.SILENT_SERVER_SECONDS
    return {"timeout": ClientTimeout(sock_connect=seconds, sock_read=seconds)}


def exists(place: Place) -> bool:
    system, path = file_system(place)
    return bool(system.exists(path))


def shown(text: object) -> str:
    """Leave out the passwords and signatures of any URLs."""
    text = re.sub(r"://[^/\s]*@", "://", str(text))
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def unseen_by_worker(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"A worker cannot see {name}. Either it was deleted, or it is not at that path on every "
        "worker: use an absolute path on a shared file system."
    )
