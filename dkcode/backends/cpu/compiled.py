"""Compile hot loops once a machine, safely beside other processes."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from filelock import FileLock

# Full fast-math would also assume that no value is infinite.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}

#: For helpers that only compiled functions call. A call would push seven words for each array.
helper = numba.njit(nogil=True, fastmath=_FAST_MATH, error_model="numpy", forceinline=True)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, for C-contiguous arrays and scalars.

    The function must not write to its arguments. The result is a plain function, so a task
    graph carries only its name and every worker finds the machine code in its own cache.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        kinds = tuple([(array.dtype, array.ndim) for array in map(np.asarray, arguments)])
        return _compile(function, kinds)(*arguments)

    function.__qualname__ += "_" + _source_digest()
    return call


@functools.cache
def _source_digest() -> str:
    # Part of each cache entry's name: numba alone misses an edit to a helper in another file.
    sources = sorted(Path(__file__).parents[2].joinpath("maths").rglob("*.py")) + sorted(
        Path(__file__).parents[1].rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@functools.cache
def _compile(function: Callable[..., Any], kinds: tuple[tuple[np.dtype, int], ...]) -> Any:
    # Read-only array types accept writable arrays too, which halves what is compiled.
    signature = tuple(
        numba.types.Array(numba.from_dtype(dtype), ndim, "C", readonly=True)
        if ndim
        else numba.from_dtype(dtype)
        for dtype, ndim in kinds
    )
    dispatcher = helper(function)
    try:
        dispatcher.enable_caching()
        # Two unlocked writers can corrupt numba's cache.
        with FileLock(Path(dispatcher.stats.cache_path) / "compile.lock"):
            dispatcher.compile(signature)
    except (RuntimeError, OSError):  # no folder is writable, the disk is full, or it has no locks
        if not dispatcher.signatures:
            dispatcher = helper(function)
            dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher
