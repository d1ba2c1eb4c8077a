"""The life of a store that is written: begun or taken up again, filled, and marked complete."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

import numpy as np
import zarr
from zarr.storage import MemoryStore, StorePath

from dkcode import places
from dkcode.io.claims import Claim, taken_over
from dkcode.io.destinations import already_exists, require_place_for_array, require_replaceable
from dkcode.io.folders import Folder
from dkcode.io.lost_chunks import COMPLETE, WRITTEN_SHAPE
from dkcode.io.nodes import METADATA, ZARR_TEMPORARY, Node, node_at
from dkcode.io.swapping import discard, swap_in

#: The attribute that says what is being written, so that only the same job finishes it.
_JOB = "dkcode_job"


def _in_memory(metadata: Any) -> tuple[zarr.Array, dict[str, Any]]:
    """An empty array, and the files that zarr makes as it is written to."""
    files: dict[str, Any] = {}
    # With every chunk stored, those that exist are those that are done.
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(MemoryStore(files)), config)), files


class ChunkWriter:
    """Writes whole chunks, or shards, into a claimed folder. It travels to the workers."""

    def __init__(self, claim: Claim, node: Node, name: str) -> None:
        self._claim, self._node, self.name = claim, node, name
        array = zarr.Array.from_dict(StorePath(MemoryStore()), node.metadata)
        self.metadata, self.object_shape = array.metadata, array.shards or array.chunks

    def finished_chunks(self) -> set[str]:
        sizes = self._claim.folder.sizes()
        for name in filter(ZARR_TEMPORARY.fullmatch, sizes):
            self._claim.remove(name)
        return {name for name, size in sizes.items() if size and self._node.has_chunk(name)}

    def write(self, region: tuple[slice, ...], values: np.ndarray) -> None:
        array, encoded = _in_memory(self.metadata)
        array[region] = values
        try:
            for key, content in encoded.items():
                self._claim.put(key, memoryview(content.as_numpy_array()))
        except OSError:
            if self._claim.folder.read(METADATA) is None:
                raise places.unseen_by_worker(str(self._claim.folder)) from None
            raise


class OutputStore:
    """A new array is written in its place. A replacement is written beside it, and swapped in.

    `job` has digests of what is written. The first is recorded, and an unfinished array that bears
    any of them is taken up again. With none, no later run can finish the array.
    """

    def __init__(self, place: str, overwrite: bool, job: Sequence[str]) -> None:
        self._target, self._overwrite = Folder(place), overwrite
        self._can_resume, self._job = bool(job), job or [uuid4().hex]
        require_place_for_array(self._target)
        beside = [Folder(f"{place}.{digest[:8]}.partial") for digest in self._job]
        begun = [folder for folder in beside if overwrite and self._begun_in(folder)]
        self._beside = (begun or beside)[0]
        self._work = self._target
        if not self._begun_in(self._target) and (begun or self._target.exists()):
            self._write_beside()

    @contextmanager
    def writing(self, template: zarr.Array) -> Iterator[ChunkWriter]:
        """The `with` block must write every unfinished chunk. `template` gives the layout."""
        self._begin(template)
        (claim := Claim(self._work)).take()
        # Read only now: until it was claimed, another writer could finish or replace it.
        if not (node := self._begun_in(self._work)):
            claim.release()
            raise taken_over(self._target)
        try:
            yield ChunkWriter(claim, node, str(self._target).rpartition("/")[2])
            claim.put(METADATA, self._marked_complete(node))
            if self._work is not self._target:
                swap_in(claim, self._target)
        except BaseException as error:
            if isinstance(error, OSError) and not claim.is_held():
                raise taken_over(self._target) from None
            self._give_up(claim, error)
            raise
        claim.release()

    def _begun_in(self, folder: Folder) -> Node | None:
        """The array in the folder, if it is this job's, and is not yet a finished output."""
        node = node_at(folder)
        if not node or node.attributes.get(_JOB) not in self._job:
            return None
        return None if folder is self._target and node.attributes.get(COMPLETE) else node

    def _write_beside(self) -> None:
        if not self._overwrite:
            raise already_exists(self._target)
        require_replaceable(self._target)
        self._work = self._beside

    def _begin(self, template: zarr.Array) -> None:
        marks: Any = {COMPLETE: False, _JOB: self._job[0], WRITTEN_SHAPE: list(template.shape)}
        array, encoded = _in_memory(template.metadata)
        array.update_attributes(marks)
        while not self._begun_in(self._work):
            try:
                return self._work.create(METADATA, encoded[METADATA].to_bytes())
            except FileNotFoundError:  # a writer that gives up removes its folder
                if self._work is self._target:
                    raise
                raise taken_over(self._target) from None
            except FileExistsError:
                if self._begun_in(self._work):
                    return
                if self._work is not self._target:
                    raise taken_over(self._target) from None
                self._write_beside()  # another writer has just begun there

    def _marked_complete(self, node: Node) -> bytes:
        attributes = node.attributes | {COMPLETE: True}
        if not self._can_resume:
            del attributes[_JOB]  # it is random, and equal arrays should give equal files
        return json.dumps(node.metadata | {"attributes": attributes}, indent=2).encode()

    def _give_up(self, claim: Claim, error: BaseException) -> None:
        """Keep an unfinished replacement only if a rerun could finish it: not after bad input."""
        is_useless = not self._can_resume or isinstance(error, ValueError)
        with suppress(OSError):  # the first error is the one to report
            if claim.folder is self._beside and is_useless:
                discard(claim)
            claim.release()
