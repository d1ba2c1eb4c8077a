"""Libraries that only some users need."""

from importlib import import_module
from typing import Any


def require(module: str, purpose: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.split(".")[0].replace("_", "-")
        raise ImportError(
            f"{purpose} needs {package}. Install it with: pip install {package}. "
            f'Or, in a clone of dkcode: pip install ".[{extra}]"'
        ) from error
