"""One BLAS thread a task: dask supplies the parallelism, and results do not vary with cores."""

import functools
import threading
from contextlib import ContextDecorator
from typing import Any, ClassVar

import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded to be found
from threadpoolctl import OpenBLASController, ThreadpoolController


class one_blas_thread(ContextDecorator):
    """The limit is process-wide, so the first thread in sets it and the last one out lifts it."""

    _lock, _holders = threading.Lock(), 0
    _counts: ClassVar[list[int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:  # threadpoolctl's own `limit` takes longer than a short job
                self._counts[:] = [library.get_num_threads() for library in _libraries()]
                _set_threads([1] * len(self._counts))
            one_blas_thread._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            one_blas_thread._holders -= 1
            if not self._holders:
                _set_threads(self._counts)


def _set_threads(counts: list[int]) -> None:
    for library, count in zip(_libraries(), counts, strict=True):
        library.set_num_threads(count)
    # threadpoolctl would now ignore every other thread, and another may be the last one out.
    OpenBLASController.clear_controlling_thread()


@functools.cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers
