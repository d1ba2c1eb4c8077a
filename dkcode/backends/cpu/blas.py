"""One BLAS thread a task: dask supplies the parallelism, and results do not vary with cores."""

import functools
import threading
from contextlib import ContextDecorator, ExitStack

import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded to be found
from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)


class one_blas_thread(ContextDecorator):
    """The limit is process-wide, so the first thread in sets it and the last one out lifts it."""

    _lock, _limit, _holders = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._limit.enter_context(_controller().limit(limits=1, user_api="blas"))
            one_blas_thread._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            one_blas_thread._holders -= 1
            if not self._holders:
                self._limit.close()
