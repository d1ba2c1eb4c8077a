"""Warnings that point at the user's line, however deep in dkcode they arise."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

# scikit-learn and contextlib wrap dkcode's methods.
_NOT_THE_USER = {"dkcode", "sklearn", "contextlib"}
_Heard = dict[tuple[str, type[Warning]], None]
_heard: ContextVar[_Heard] = ContextVar("heard")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def overheard() -> Iterator[_Heard]:
    """Collect the warnings of work for a caller in another process, and do not show them.

    `catch_warnings` would take those of other tasks too, and is not safe beside another.
    """
    _listen()
    warnings.simplefilter("default", append=True)  # only so that earlier ones can come again
    token = _heard.set({})
    try:
        yield _heard.get()
    finally:
        _heard.reset(token)


@cache
def _listen() -> None:
    show = warnings.showwarning

    def note(message: Any, category: type[Warning], *place: Any, **named: Any) -> None:
        if (heard := _heard.get(None)) is None:
            show(message, category, *place, **named)
        else:
            heard[str(message), category] = None

    warnings.showwarning = note
