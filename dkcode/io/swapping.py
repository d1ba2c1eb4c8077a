"""Put a finished array in the place of another. Files that are no part of the old one stay."""

import errno
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from json import dumps
from pathlib import Path
from uuid import uuid4

from dkcode.io.claims import Claim, is_scratch, taken_over
from dkcode.io.destinations import require_replaceable
from dkcode.io.folders import Folder
from dkcode.io.lost_chunks import COMPLETE
from dkcode.io.nodes import METADATA, ZARR_TEMPORARY, Node, node_at


def swap_in(work: Claim, target: Folder) -> None:
    """Replace the array at `target`, if there is one, by that in the claimed folder."""
    require_replaceable(target)  # hours may have passed since the first look
    work.confirm()
    if target.is_local:
        _rename_over(work, target)
    else:
        _copy_over(work, target)


def discard(work: Claim) -> None:
    """Delete the array in a claimed folder, unless another writer has taken it up."""
    if work.is_held():
        _remove_array(work.folder)


def _rename_over(work: Claim, target: Folder) -> None:
    path = Path(target.place)
    aside = path.with_name(f"{path.name}.{uuid4().hex[:8]}.old")
    try:
        if target.exists():  # unless a writer stopped between these two renames
            Claim(target).take()
            shutil.copymode(path, work.folder.place)  # a private store stays private
            path.rename(aside)
        work.confirm()
        Path(work.folder.place).rename(path)
    except BaseException as error:
        if aside.exists() and not path.exists():
            aside.rename(path)
        elif aside.exists():
            _retire(aside, path)
        if getattr(error, "errno", None) in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise taken_over(target) from None
        raise
    work.folder = target
    _retire(aside, path)


def _retire(aside: Path, successor: Path) -> None:
    """Delete the old array, and move any other files in its folder to that of the new one."""
    if not (old := Folder(str(aside))).exists():
        return
    with _warning_if_left(old):
        node = node_at(old)
        for name in old.sizes():
            if not _is_of_array(node, name) and not os.path.lexists(successor / name):
                (successor / name).parent.mkdir(parents=True, exist_ok=True)
                (aside / name).rename(successor / name)
        _remove_array(old)


@contextmanager
def _warning_if_left(folder: Folder) -> Iterator[None]:
    """The output is whole by now, so what cannot be cleared away beside it is no failure."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"Cannot delete {folder}: {error}", stacklevel=1)


def _copy_over(work: Claim, target: Folder) -> None:
    """Objects cannot be renamed. The target is marked incomplete until the last is copied."""
    new = node_at(work.folder)
    if new is None:
        raise taken_over(target)
    chunks = {name for name in work.folder.sizes() if new.has_chunk(name)}
    work.confirm()  # so no other writer has discarded any of those chunks
    (claim := Claim(target)).take()
    try:
        old = require_replaceable(target)
        # It names no job, or a later run would take the old chunks for finished ones.
        claim.put(METADATA, dumps(new.metadata | {"attributes": {COMPLETE: False}}).encode())
        needless = {name for name in target.sizes() if old and old.owns(name)} - {METADATA, *chunks}
        target.for_each(claim.remove, needless)
        target.for_each(partial(claim.copy_from, work.folder), chunks)
        claim.put(METADATA, dumps(new.metadata, indent=2).encode())
    except FileNotFoundError:  # its draft was removed
        claim.confirm()
        raise
    finally:
        claim.release()
    with _warning_if_left(work.folder):
        discard(work)


def _is_of_array(node: Node | None, name: str) -> bool:
    return bool(is_scratch(name) or (node and (node.owns(name) or ZARR_TEMPORARY.fullmatch(name))))


def _remove_array(folder: Folder) -> None:
    (claim := Claim(folder)).take()  # tasks that are still running can add nothing more
    node = node_at(folder)
    names = [name for name in folder.sizes() if _is_of_array(node, name) and not is_scratch(name)]
    folder.for_each(claim.remove, (name for name in names if name != METADATA))
    claim.remove(METADATA)  # last, as it says whose chunks are left if this is interrupted
    claim.release()
    folder.remove_if_empty()
