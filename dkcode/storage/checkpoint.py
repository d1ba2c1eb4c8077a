"""Keep a fit's journal in a file, and refuse the journal of another fit."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dkcode import places, tuning
from dkcode.runtime import Entry, Journal
from dkcode.signals import stopping_on_signals
from dkcode.storage import migrations, schema
from dkcode.storage.archive import Format
from dkcode.storage.atomic import remove_leftovers, require_file_destination

# It may hold a sample of the rows, so only its owner may read it.
_FORMAT = Format("dkcode-checkpoint", 2, "checkpoint", mode=0o600)


@contextmanager
def checkpointing(place: places.Place, facts: dict[str, Any]) -> Iterator[Journal]:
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
        entries = self._read() if places.exists(place) else {}
        self.journal = Journal(entries, self._consider)
        self._began = self._written_at = time.monotonic()
        self._pause, self._is_stale = tuning.CHECKPOINT_SECONDS, False

    def write(self) -> None:
        entries, start = self.journal.entries, time.monotonic()
        if not (self._is_stale and any(entry.rows_read for entry in entries.values())):
            return
        tree, arrays = schema.flatten({"facts": self._facts, "entries": entries}, "state")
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
        # A long fit need not write often to lose only a small share of its time.
        ratio, least = tuning.WORK_PER_CHECKPOINT, tuning.CHECKPOINT_SECONDS
        self._pause = max(least, ratio * (now - start), (now - self._began) / ratio)

    def _consider(self) -> None:
        self._is_stale, waited = True, time.monotonic() - self._written_at
        if waited < self._pause:
            return
        arrays = schema.flatten(self.journal.entries, "")[1].values()
        to_write = sum(array.nbytes for array in arrays) / tuning.CHECKPOINT_BYTES_A_SECOND
        if waited >= tuning.WORK_PER_CHECKPOINT * to_write:
            self.write()
        else:  # measuring the entries after every step would slow down small steps
            self._pause = waited + tuning.CHECKPOINT_SECONDS

    def _read(self) -> dict[str, Entry]:
        state = _FORMAT.read(self._place, _parse)
        for name, ours in self._facts.items():
            theirs = state["facts"].get(name, ours)  # an earlier dkcode knew fewer facts
            if not np.array_equal(ours, theirs):
                values = " differs" if np.size(ours) > 4 else f" is {theirs} there, and {ours} here"
                raise ValueError(
                    f"The checkpoint {places.shown(self._place)} is of another fit: "
                    f"{name}{values}. Delete it to start again, or name another."
                )
        return state["entries"]


def _parse(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    read = migrations.checkpoint_of_format_1 if header["format_version"] == 1 else schema.rebuild
    return read(header["state"], arrays)
