"""Files in a local or remote folder, by their literal names.

fsspec's rm, copy and mv take patterns, so that `out[1].zarr` means `out1.zarr`. None is used.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dkcode import places, tuning


class Folder:
    """A folder that can be sent to a worker. Names are relative to it, and joined by "/"."""

    def __init__(self, place: str) -> None:
        self.place, self.is_local = place, not places.is_url(place)
        self._system, self._root = places.file_system(place)

    def __str__(self) -> str:
        return places.shown(self.place)

    def exists(self) -> bool:
        self._system.invalidate_cache()
        return bool(self._system.exists(self._root))

    def is_file(self) -> bool:
        return bool(self._system.isfile(self._root))

    def parent(self) -> Folder | None:
        if self.is_local:
            return None if self.place == "/" else Folder(str(Path(self.place).parent))
        above = self.place.rpartition("/")[0]
        return Folder(above) if above.partition("://")[2].strip("/") else None

    def names(self) -> list[str]:
        """List the files and folders directly in it."""
        if self.is_local:
            return [path.name for path in Path(self._root).iterdir()]
        self._system.invalidate_cache()
        found = self._system.ls(self._root, detail=False)
        return [name for path in found if (name := path[len(self._root) :].strip("/"))]

    def sizes(self) -> dict[str, int]:
        """The size of each file below it, by name. A link counts as a file, and is not followed."""
        if self.is_local:
            return {name: facts.st_size for name, facts in local_files(self._root, follow=False)}
        self._system.invalidate_cache()
        files, prefix = self._system.find(self._root, detail=True), f"{self._root}/"
        return {
            path.removeprefix(prefix): facts["size"]
            for path, facts in files.items()
            if path.startswith(prefix) and not path.endswith("/")  # that only marks a folder
        }

    def read(self, name: str) -> bytes | None:
        try:
            return self._system.cat_file(self._path(name))
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            return None

    def write(self, name: str, content: bytes | memoryview) -> None:
        """Write a file. A local folder that has been deleted is not made again."""
        self._system.pipe_file(self._path(name), content if self.is_local else bytes(content))

    def create(self, name: str, content: bytes) -> None:
        """Make the folder and a file in it. Of several who try at once, one succeeds."""
        if self.is_local:
            Path(self._root).mkdir(parents=True, exist_ok=True)
        self._system.pipe_file(self._path(name), content, mode="create")

    def move(self, name: str, new_name: str) -> None:
        """The file appears whole. If it has been removed, nothing appears."""
        if not self.is_local:
            self.copy_from(self, name, new_name)
            return self.remove(name)
        for parent in reversed(Path(new_name).parents[:-1]):
            Path(self._root, parent).mkdir(exist_ok=True)
        Path(self._path(name)).replace(self._path(new_name))

    def copy_from(self, other: Folder, name: str, new_name: str) -> None:
        self._system.cp_file(other._path(name), self._path(new_name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def remove_if_empty(self) -> None:
        """Remove the empty folders in it, and then itself. An object store has no folders."""
        if self.is_local:
            for folder, _, _ in os.walk(self._root, topdown=False):
                with suppress(OSError):  # it is not empty
                    Path(folder).rmdir()

    def for_each(self, action: Callable[[str], None], names: Iterable[str]) -> None:
        if self.is_local:
            for name in names:
                action(name)
            return
        remaining = iter(names)
        with ThreadPoolExecutor(tuning.REQUESTS_AT_ONCE) as pool:
            while batch := list(islice(remaining, tuning.REQUESTS_AT_ONCE)):
                list(pool.map(action, batch))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


def local_files(folder: str, follow: bool, above: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield the name of each file below a folder, and its status. `follow` applies to links."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=follow):
                yield from local_files(entry.path, follow, f"{above}{entry.name}/")
                continue
            with suppress(FileNotFoundError):  # a writer has just moved it
                yield above + entry.name, entry.stat(follow_symlinks=follow)
