"""Turn a batch system's signals into an exit that unwinds, so that work is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Stopped(SystemExit):
    """Exits with a shell's status for the signal: 128 plus its number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Handlers that the program has set are left alone.

    A library may turn an interruption into an error of its own. It comes out as the interruption.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in _SIGNALS if is_main and signal.getsignal(n) is signal.SIG_DFL]
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        for other in taken:  # a second signal must not cut the saving short
            signal.signal(other, signal.SIG_IGN)
        received.append(number)
        raise Stopped(number)

    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    except Exception as error:
        if received:
            raise Stopped(received[0]) from error
        if _follows_ctrl_c(error):
            raise KeyboardInterrupt from error
        raise
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _follows_ctrl_c(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None
