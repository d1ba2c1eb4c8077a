"""The one loop."""

from collections.abc import Callable, Iterable
from typing import TypeVar

State = TypeVar("State")
#: Takes each iteration's number and mean loss.
Report = Callable[[int, float], None]


def iterate(
    step: Callable[[State], State],
    state: State,
    stop: Callable[[State], bool],
    observers: Iterable[Callable[[State], None]] = (),
) -> State:
    """Take steps until `stop` holds. Steps return new states and change no old one."""
    while not stop(state):
        state = step(state)
        for observe in observers:
            observe(state)
    return state
