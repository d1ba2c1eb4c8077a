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
_SOURCES = Path(__file__).parents[1]

_OPTIONS = {"nogil": True, "fastmath": _FAST_MATH, "error_model": "numpy", "no_cfunc_wrapper": True}
_entry = numba.njit(**_OPTIONS)
#: For functions that only compiled ones call. They are inlined, as passing arrays is costly.
helper = numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, for C-contiguous arrays, scalars and tuples of them.

    The function must not write to its arguments. The result is a plain function, so a task
    graph carries only its name and every worker finds the machine code in its own cache.
    Of dkcode it may use only `backends`, since an edit elsewhere would not renew that cache.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return code_for(*arguments)(*arguments)

    code_for = machine_code(function)
    return call


def machine_code(function: Callable[..., Any], written: int = -1) -> Callable[..., Any]:
    """Return what gives its compiled form for some arguments. It may write to the `written` one.

    It renames the function, so wrap that first.
    """
    function.__qualname__ += "_" + _source_digest()
    return lambda *arguments: _compile(function, _kind(arguments), written)


@functools.cache
def _source_digest() -> str:
    # Part of each cache entry's name: numba alone misses an edit to a helper in another file.
    sources = sorted(_SOURCES.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _kind(argument: Any) -> Any:
    """What decides the numba type of a scalar or a tuple, and is much quicker to find."""
    if type(argument) is not tuple:
        return type(argument)
    return tuple([(a.dtype, a.ndim) if isinstance(a, np.ndarray) else _kind(a) for a in argument])


def _numba_type(kind: Any, readonly: bool) -> Any:
    if isinstance(kind, type):
        return numba.from_dtype(np.dtype(kind))
    if isinstance(kind[0], np.dtype):
        # Read-only array types accept writable arrays too, which halves what is compiled.
        return numba.types.Array(numba.from_dtype(kind[0]), kind[1], "C", readonly=readonly)
    return numba.types.Tuple([_numba_type(part, readonly) for part in kind])


@functools.cache
def _compile(function: Callable[..., Any], kinds: tuple[Any, ...], written: int) -> Any:
    signature = tuple(_numba_type(kind, place != written) for place, kind in enumerate(kinds))
    dispatcher = _entry(function)
    try:
        dispatcher.enable_caching()
        # Two unlocked writers can corrupt numba's cache.
        with FileLock(Path(dispatcher.stats.cache_path) / "compile.lock"):
            dispatcher.compile(signature)
    except RuntimeError, OSError:  # no folder is writable, the disk is full, or it has no locks
        if not dispatcher.signatures:
            dispatcher = _entry(function)
            dispatcher.compile(signature)
    dispatcher.disable_compile()
    (found,) = dispatcher.overloads.values()
    dispatcher.address = found.library.get_pointer_to_function(found.fndesc.llvm_func_name)
    return dispatcher
