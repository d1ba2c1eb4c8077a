"""Libraries that only some users need."""

from importlib import import_module
from typing import Any


def require(module: str, purpose: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        top = module.split(".")[0]
        package = top.replace("_", "-")
        if not (isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] == top):
            words = f"{purpose} needs {package}, which is installed but fails to load: {error}"
            raise ImportError(words) from error
        raise ImportError(
            f"{purpose} needs {package}. Install it with: pip install {package}. "
            f'Or, in a clone of dkcode: pip install ".[{extra}]"'
        ) from error
