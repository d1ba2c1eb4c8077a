"""Keep a fit's journal in a file, and refuse the journal of another fit."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dkcode import places, records
from dkcode.runtime.journal import THRIFT, Entry, KeptJournal
from dkcode.signals import stopping_on_signals
from dkcode.storage.archive import Format
from dkcode.storage.atomic import remove_leftovers, require_file_destination

# It may hold a sample of the rows, so only its owner may read it.
_FORMAT = Format("dkcode-checkpoint", 1, "checkpoint", mode=0o600)
#: The least time between writes.
PAUSE_SECONDS = 1.0
_BYTES_A_SECOND = 2e8


@contextmanager
def checkpointing(place: places.Place, facts: dict[str, Any]) -> Iterator[KeptJournal]:
    """`facts` say which fit this is. The file is written now and then, and on the way out."""
    checkpoint = _Checkpoint(places.absolute(place), facts)
    with stopping_on_signals():
        try:
            yield checkpoint.journal
        except ValueError:  # bad input, which the next run will have mended
            raise
        except BaseException:
            checkpoint.write()
            raise
        checkpoint.write()


class _Checkpoint:
    def __init__(self, place: str, facts: dict[str, Any]) -> None:
        self._place, self._facts = place, facts
        require_file_destination(place)
        remove_leftovers(place)
        entries = self._read() if places.exists(place) else []
        self.journal = KeptJournal(entries, self._consider)
        self._began = self._written_at = time.monotonic()
        self._pause, self._is_stale = PAUSE_SECONDS, False

    def write(self) -> None:
        entries, start = list(self.journal.entries), time.monotonic()
        if not (self._is_stale and any(entry.rows_read for entry in entries)):
            return
        tree, arrays = records.flatten({"facts": self._facts, "entries": entries}, "state")
        try:
            _FORMAT.write(self._place, {"state": tree}, arrays)
            self._is_stale = False
        except OSError as error:
            warnings.warn(
                f"Cannot write the checkpoint {places.shown(self._place)}: {error}. "
                "Any earlier one is still good.",
                stacklevel=1,
            )
        self._written_at = now = time.monotonic()
        # A long fit need not write often to lose only a hundredth of its time.
        self._pause = max(PAUSE_SECONDS, THRIFT * (now - start), (now - self._began) / THRIFT)

    def _consider(self) -> None:
        self._is_stale, waited = True, time.monotonic() - self._written_at
        if waited < self._pause:
            return
        arrays = records.flatten(list(self.journal.entries), "")[1].values()
        foreseen = THRIFT * sum(array.nbytes for array in arrays) / _BYTES_A_SECOND
        if waited >= foreseen:
            self.write()

    def _read(self) -> list[Entry]:
        state = _FORMAT.read(
            self._place, lambda head, arrays: records.rebuild(head["state"], arrays)
        )
        for name, ours in self._facts.items():
            theirs = state["facts"].get(name, ours)  # an earlier dkcode knew fewer facts
            if not np.array_equal(ours, theirs):
                values = " differs" if np.size(ours) > 4 else f" is {theirs} there, and {ours} here"
                raise ValueError(
                    f"The checkpoint {places.shown(self._place)} is of another fit: "
                    f"{name}{values}. Delete it to start again, or name another."
                )
        return state["entries"]
