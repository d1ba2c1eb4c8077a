"""Let one writer at a time change a store, with no lock that a dead writer could leave held.

The latest writer to claim a folder has it. A writer puts each file in three steps: it writes a
draft, confirms that the claim is still its own, and moves the draft into place. Whoever claims
the folder then removes the drafts that are there. So a writer that has lost its claim either
sees that, or finds its draft gone, however long it was suspended between any two steps.
"""

import re
from collections.abc import Callable
from functools import partial
from uuid import uuid4

from dkcode.io.folders import Folder

_CLAIM = ".dkcode-writer"
_DRAFT = re.compile(r"\.dkcode-[0-9a-f]{32}\.partial")


def is_scratch(name: str) -> bool:
    """Whether a file is in a store only while it is written."""
    return name == _CLAIM or bool(_DRAFT.fullmatch(name))


class Claim:
    """The right to change a folder. It can travel to a worker."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self._token = folder, uuid4().hex.encode()

    def take(self) -> None:
        try:
            self.folder.write(_CLAIM, self._token)
            drafts = [name for name in self.folder.names() if _DRAFT.fullmatch(name)]
        except FileNotFoundError:
            raise taken_over(self.folder) from None
        self.confirm()  # so none of those drafts belongs to a later writer
        self.folder.for_each(self.folder.remove, drafts)

    def is_held(self) -> bool:
        return self.folder.read(_CLAIM) == self._token

    def confirm(self) -> None:
        if not self.is_held():
            raise taken_over(self.folder)

    def release(self) -> None:
        if self.is_held():
            self.folder.remove(_CLAIM)

    def put(self, name: str, content: bytes | memoryview) -> None:
        self._place(name, partial(self.folder.write, content=content))

    def copy_from(self, other: Folder, name: str) -> None:
        self._place(name, partial(self.folder.copy_from, other, name))

    def remove(self, name: str) -> None:
        self.confirm()
        self.folder.remove(name)

    def _place(self, name: str, write_draft: Callable[[str], None]) -> None:
        draft = f".dkcode-{uuid4().hex}.partial"
        try:
            write_draft(draft)
            self.confirm()
            self.folder.move(draft, name)
        except BaseException:
            self.folder.remove(draft)
            raise


def taken_over(folder: Folder) -> OSError:
    return OSError(
        f"Another writer took over {folder} while this one was writing it, or it was deleted. "
        "Give each writer its own output."
    )
