"""What a fit has finished, by stage, so that another process can go on from there.

A resumed fit runs the same code, and each stage starts from the entry under its key. Keys are
paths, such as "start 0/refine/pass". A stage's new entry replaces those of the stages inside it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """A stage's latest state, with the fit's reads and its generator's state at that moment."""

    state: Any
    rows_read: int
    generator: Any


class Journal:
    """Counts a fit's reads. Given `changed`, it keeps entries too, and calls that after each."""

    def __init__(
        self, entries: dict[str, Entry] | None = None, changed: Callable[[], None] | None = None
    ) -> None:
        self.entries, self._changed, self.is_kept = entries or {}, changed, changed is not None
        self.rows_read = 0
        self._entered: set[str] = set()

    def enter(self, key: str) -> Entry | None:
        if key in self._entered:
            raise RuntimeError(f"Two stages have the key {key!r}. Give each a name of its own.")
        self._entered.add(key)
        return self.entries.get(key)

    def record(self, key: str, entry: Entry) -> None:
        assert self._changed
        inner = f"{key}/"
        # One assignment, so that a signal finds the entries whole.
        others = {name: own for name, own in self.entries.items() if not name.startswith(inner)}
        self.entries = others | {key: entry}
        self._entered = {name for name in self._entered if not name.startswith(inner)}
        self._changed()
