"""Ending a fit early, with the best model so far."""

import time
from collections.abc import Callable
from math import inf
from typing import Any, TypeVar

Result = TypeVar("Result")


class OutOfTime(Exception):
    """Unwinds to `Clock.best_effort`."""


class Clock:
    def __init__(self) -> None:
        self._deadline = inf
        #: Set by a solver as soon as it has a model. Returns the result as it would be now.
        self.so_far: Callable[[], Any] | None = None
        #: For the fit to raise again, once the estimator has taken that result.
        self.interruption: KeyboardInterrupt | None = None

    def limit(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> None:
        if self.so_far and self.seconds_left < 0:
            raise OutOfTime

    def best_effort(self, work: Callable[[], Result]) -> Result:
        """Return the work's result; or, if time runs out or the user interrupts, that so far."""
        try:
            return work()
        except (OutOfTime, KeyboardInterrupt) as reason:
            if not self.so_far:
                raise
            if isinstance(reason, KeyboardInterrupt):
                self.interruption = reason
            return self.so_far()
        finally:
            self.so_far = None
