"""A task's reads travel as bytes, or the scheduler would rebuild one for every block."""

import pickle
from typing import Any

import numpy as np


class Sealed:
    """Those of one graph share `arrays`, so that an array that all hold is sent once."""

    def __init__(self, value: Any, arrays: dict[Any, np.ndarray]) -> None:
        self._value, self._arrays = value, arrays

    def opened(self) -> Any:
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        from distributed.protocol.pickle import dumps

        buffers: list[pickle.PickleBuffer] = []
        head = dumps(self._value, buffer_callback=buffers.append)
        views = (np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers)
        shared = [self._arrays.setdefault((own.ctypes.data, own.size), own) for own in views]
        return _Pickled, (head, shared)


class _Pickled:
    def __init__(self, head: bytes, buffers: list[Any]) -> None:
        self._head, self._buffers = head, buffers

    def opened(self) -> Any:
        return pickle.loads(self._head, buffers=self._buffers)
