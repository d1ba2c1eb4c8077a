"""One BLAS thread a task: dask supplies the parallelism, and results do not vary with cores."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded to be found
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders = 0
_limit = ExitStack()
_controller = functools.cache(ThreadpoolController)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is process-wide, so the first thread in sets it and the last one out lifts it."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


def on_one_blas_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    with one_blas_thread():
        return function(*arguments)
