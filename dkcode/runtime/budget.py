"""How much memory a job may use."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import dask
import psutil
from dask.utils import parse_bytes

from dkcode import tuning


@dataclass(frozen=True)
class Budget:
    """Memory limits of whole processes, in bytes."""

    client: int
    #: The limit and thread count of each worker. Empty when tasks run in the client.
    workers: tuple[tuple[int, int], ...] = ()
    #: When tasks run in the client: its threads, and what tells the memory that no process uses.
    threads: int = 1
    free: Callable[[], float] = lambda: inf


def configured_limit() -> int | None:
    """Read `dkcode.memory-limit` from dask's config."""
    setting = dask.config.get("dkcode.memory-limit", None)
    if setting is None:
        return None
    try:
        limit = parse_bytes(setting)
    except ValueError, TypeError, AttributeError:
        limit = 0
    if limit <= 0:
        raise ValueError(f"The memory limit must be a size such as '2GB', not {setting!r}.")
    return limit


def machine_memory() -> int:
    """The memory of this machine, or of the container or batch job that holds the process."""
    from distributed.system import MEMORY_LIMIT

    return int(MEMORY_LIMIT)


def free_memory() -> int:
    return psutil.virtual_memory().available


def usable(limit: int) -> int:
    """The part of a process's limit that arrays may fill."""
    return max(int(min(limit - tuning.INTERPRETER_BYTES, limit * tuning.ARRAY_SHARE)), 0)


def limit_for(array_bytes: int) -> int:
    """The least limit of which `array_bytes` are usable."""
    return int(max(array_bytes + tuning.INTERPRETER_BYTES, array_bytes / tuning.ARRAY_SHARE) + 2)


def format_size(n_bytes: float) -> str:
    """Round up to three digits, so that a size can be given back as a limit."""
    step = 10 ** max(len(str(int(n_bytes))) - 3, 0)
    rounded = -(-int(n_bytes) // step) * step
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded}B"
