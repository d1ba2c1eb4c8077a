"""Tell, from a library's exception, why a file could not be read."""

import json
import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from typing import NamedTuple
from zipfile import BadZipFile

from dkcode import places

_DAMAGE = (
    BadGzipFile,
    BadZipFile,
    EOFError,
    UnicodeDecodeError,
    json.JSONDecodeError,
    struct.error,
    zlib.error,
)


class Cause(NamedTuple):
    kind: type[Exception]
    text: str


_REFUSED = Cause(PermissionError, "the server refuses access. Check the credentials")
_ABSENT = Cause(FileNotFoundError, "it does not exist")


@contextmanager
def explained(place: str, kind: str) -> Iterator[None]:
    """Give libraries' errors a message that names the place and the cause.

    A plain ValueError passes: dkcode's readers raise those, with such a message already.
    """
    name, earlier = places.shown(place), sys.exception()
    try:
        yield
    except Exception as error:
        for link in _chain(error, "__context__"):
            # Some libraries turn a signal into an error of their own.
            if isinstance(link, KeyboardInterrupt | SystemExit) and link is not earlier:
                raise link from None
        if type(error) is ValueError or isinstance(error, ImportError | MemoryError):
            raise
        detail = places.shown(str(list(_chain(error, "__cause__"))[-1]) or repr(error))
        cause = cause_of(error)
        if cause is _ABSENT:
            raise FileNotFoundError(f"There is no data at {name}: {cause.text}.") from error
        if cause:
            raise cause.kind(f"Cannot read {name}; {cause.text}: {detail}") from error
        # HDF5, NetCDF and Arrow raise a plain OSError, with no errno.
        if isinstance(error, _DAMAGE) or type(error).__name__ in ("OSError", "ArrowInvalid"):
            fault = f"It may be damaged, cut short or in another format: {detail}"
        else:
            fault = f"{type(error).__name__}: {places.shown(error)}"
        raise ValueError(f"{name} is not readable as {kind}. {fault}") from error


def cause_of(error: BaseException) -> Cause | None:
    """The cause, if it is known to be other than damage."""
    # The innermost first: fsspec reports every failure of a web server as a missing file.
    causes = map(_own_cause, reversed(list(_chain(error, "__cause__"))))
    return next(filter(None, causes), None)


def _own_cause(error: BaseException) -> Cause | None:
    # By name, as the libraries of object stores are optional.
    library, name = type(error).__module__.split(".")[0], type(error).__name__
    if library == "aiohttp" and (status := getattr(error, "status", None)):
        known = {401: _REFUSED, 403: _REFUSED, 404: _ABSENT, 410: _ABSENT}
        return known.get(status, Cause(ConnectionError, f"the server answers with error {status}"))
    if library == "botocore" and any(word in name for word in ("Credential", "Token", "Profile")):
        return Cause(PermissionError, "the credentials are missing or have expired")
    is_network = library == "aiohttp" or isinstance(error, ConnectionError | TimeoutError)
    if is_network or name in ("EndpointConnectionError", "ConnectionClosedError", "gaierror"):
        return Cause(ConnectionError, "the connection to the server failed")
    if isinstance(error, PermissionError):
        return _REFUSED if error.errno is None else Cause(PermissionError, "permission is denied")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return _ABSENT
    if isinstance(error, BlockingIOError):
        return Cause(OSError, "another program has locked it, as one that writes to it does")
    if isinstance(error, OSError) and (error.errno or 0) > 0:  # NetCDF's own codes are negative
        return Cause(OSError, "the system reports an error")
    if isinstance(error, NotImplementedError | ImportError):
        return Cause(ValueError, "it uses a feature that the installed libraries lack")
    return None


def _chain(error: BaseException | None, link: str) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = getattr(error, link)
