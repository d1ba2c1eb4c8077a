"""What the commands share: where work runs, where it may write, and how results print."""

import json
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask

from dkcode.data.budget import INTERPRETER_BYTES, configured_limit, format_size


@contextmanager
def resources(options: Namespace) -> Iterator[None]:
    """Apply --memory-limit and --cluster."""
    with ExitStack() as stack:
        if options.memory_limit is not None:
            stack.enter_context(dask.config.set({"dkcode.memory-limit": options.memory_limit}))
        if (limit := configured_limit()) and limit < 2 * INTERPRETER_BYTES:
            warnings.warn(
                f"Arrays will stay within {format_size(limit / 2)}, but Python and its libraries "
                f"take about 300MB more, so the process may exceed {format_size(limit)}.",
                stacklevel=1,
            )
        if options.cluster is not None:
            from distributed import Client

            stack.enter_context(Client(options.cluster))
        yield


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Choose another path, or add --overwrite.")


def show(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):{width}}  {_readable(value)}")


def _readable(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return " × ".join(map(_readable, value))
    if isinstance(value, dict):
        return ", ".join(f"{name}={setting}" for name, setting in value.items())
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return str(value)
