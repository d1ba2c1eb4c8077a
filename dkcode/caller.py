"""Warnings that point at the user's line, however deep in dkcode they arise."""

import inspect
import warnings

# scikit-learn and contextlib wrap dkcode's methods.
_NOT_THE_USER = {"dkcode", "sklearn", "contextlib"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
