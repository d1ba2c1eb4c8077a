"""Read and check a cluster file. It is data: no key names code to import or a command to run."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from dask.utils import parse_bytes, parse_timedelta

from dkcode import places


@dataclass(frozen=True)
class Config:
    """docs/clusters.md describes the keys."""

    kind: str
    wait: float | None = None
    dashboard_port: int = 8787
    #: The minimum and the maximum.
    workers: tuple[int, int] | None = None
    threads: int | None = None
    memory: int | None = None
    address: str | None = None
    scheduler_file: str | None = None
    tls_ca_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    interface: str | None = None
    queue: str | None = None
    account: str | None = None
    walltime: str | None = None
    directives: tuple[str, ...] = ()
    log_directory: str | None = None
    shared_directory: str | None = None


_WORD_CHARACTERS = "letters, digits and .:@/+=,-_"
_START_KEYS = ("dashboard_port", "threads", "memory")
_BATCH_KEYS = (
    *(*_START_KEYS, "workers", "interface", "queue", "account", "walltime"),
    *("directives", "log_directory", "shared_directory"),
)
_KEYS = {
    "local": (*_START_KEYS, "workers"),
    "existing": ("address", "scheduler_file", "tls_ca_file", "tls_cert", "tls_key"),
    "slurm": _BATCH_KEYS,
    "pbs": _BATCH_KEYS,
    "allocation": (*_START_KEYS, "interface"),
}


def read_config(target: places.Place) -> Config:
    """`target` is a cluster file, a scheduler's address, or dask's own scheduler file."""
    text = os.fspath(target)
    if re.fullmatch(r"\w+://.*|[\w.-]+:\d+", text):
        return Config("existing", address=text)
    if (path := Path(text).expanduser()).suffix == ".json":
        return Config("existing", scheduler_file=str(path))
    if not path.is_file():
        raise FileNotFoundError(f"There is no cluster file at {path}.")
    try:
        # Every value stays text, or YAML would read a walltime of 12:00:00 as a number.
        given = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f": see line {mark.line + 1}" if mark else ""
        raise ValueError(f"{path} is not valid YAML{where}.") from None
    try:
        return _checked(given)
    except ValueError as error:
        raise ValueError(f"In {path}: {error}") from None


def plain_word(text: Any) -> str:
    """Refuse text that would not stay one word in a job script."""
    if not re.fullmatch(r"[\w.:@/+=,-]+", text):
        raise ValueError(f"{text!r} may hold only {_WORD_CHARACTERS}")
    return text


def _checked(given: Any) -> Config:
    if not isinstance(given, dict):
        raise ValueError("expected lines of the form key: value.")
    kind = str(given.get("kind"))
    known = ("kind", "wait", *_KEYS.get(kind, [key for keys in _KEYS.values() for key in keys]))
    for key in given.keys() - known:
        close = get_close_matches(str(key), known, 1)
        advice = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
        for_kind = f" for kind: {kind}" if kind in _KEYS else ""
        raise ValueError(f"the key {key!r} is unknown{for_kind}. {advice}")
    if kind not in _KEYS:
        raise ValueError(f"kind must be one of {', '.join(_KEYS)}, not {given.get('kind')!r}.")
    values = {}
    for key, text in given.items():
        parse, expected = _VALUES.get(key, (plain_word, f"one word of {_WORD_CHARACTERS}"))
        try:
            values[key] = parse(text)
        except ValueError, TypeError, KeyError, AttributeError, IndexError:
            raise ValueError(f"{key} must be {expected}.") from None
    for key in ("workers", "threads", "memory") if kind in ("slurm", "pbs") else ():
        if key not in values:
            raise ValueError(f"kind: {kind} needs the key {key!r}.")
    if kind == "existing" and len(values.keys() & {"address", "scheduler_file"}) != 1:
        raise ValueError("give one of address and scheduler_file.")
    if len(values.keys() & {"tls_ca_file", "tls_cert", "tls_key"}) in (1, 2):
        raise ValueError("give tls_ca_file, tls_cert and tls_key together.")
    return Config(**values)


def _at_least(least: float, value: Any) -> Any:
    if value < least:
        raise ValueError
    return value


def _workers(text: Any) -> tuple[int, int]:
    if not isinstance(text, dict):
        return (_at_least(1, int(text)),) * 2
    if text.keys() - {"minimum", "maximum"}:
        raise ValueError
    least = _at_least(0, int(text.get("minimum", 0)))
    return least, _at_least(max(least, 1), int(text["maximum"]))


def _directives(lines: Any) -> tuple[str, ...]:
    if not isinstance(lines, list) or not all(s.startswith("-") and s.isprintable() for s in lines):
        raise ValueError
    return tuple(lines)


def _path(text: str) -> str:
    return str(Path(text).expanduser().absolute())


_PLAIN_PATH = (lambda text: plain_word(_path(text)), "a path without spaces or quotes")
_VALUES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "wait": (lambda text: _at_least(0, parse_timedelta(text)), "a time such as 30m"),
    "dashboard_port": (lambda text: range(2**16).index(int(text)), "a port, or 0 for any"),
    "workers": (_workers, "a count, or {minimum: 0, maximum: 20}"),
    "threads": (lambda text: _at_least(1, int(text)), "a count"),
    "memory": (lambda text: _at_least(2**20, parse_bytes(text)), "a size such as 4GB"),
    "directives": (_directives, "a list of the batch system's options, each on one line"),
    **dict.fromkeys(("scheduler_file", "tls_ca_file", "tls_cert", "tls_key"), (_path, "a path")),
    **dict.fromkeys(("log_directory", "shared_directory"), _PLAIN_PATH),
}
