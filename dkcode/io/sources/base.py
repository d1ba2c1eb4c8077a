"""What every source of rows provides."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dkcode import tuning
from dkcode.io.keys import Graph
from dkcode.io.watch import Watch


class Reads(NamedTuple):
    """A node for each block, to nest inside the task that uses it, and what they depend on."""

    nodes: list[Any]
    graph: Graph


class Source(ABC):
    """A matrix of rows, or a vector of their weights."""

    #: Whether results for this source stay lazy.
    lazy = True
    #: Whether the rows can be used where they lie, in the client's memory.
    resident = False
    #: Whether each read waits for a server.
    is_remote = False
    #: The passes over the rows that opening it took.
    passes_spent = 0
    #: The files or folders that hold it, as far as they are known.
    files: Sequence[str] = ()
    #: The stored array, if its file may hold others too, as in HDF5.
    in_shared_file: Any = None
    #: Its files as they were when it was opened.
    watches: tuple[Watch, ...] = ()
    #: Whether it was opened from a path or a URL, and not from an object.
    is_from_place = False
    #: That place, if it is one file or a remote store. Checkpoints hold a checksum of its listing.
    root: str | None = None
    #: If its files alone decide its values, the options that they are read with.
    options: dict[str, Any] | None = None
    #: The number that messages give to its first row.
    first_row = 0
    #: Whether a row with a missing value is passed over, and is not an error.
    skips_missing = False
    #: Whether a value that no fit can take is an error.
    is_checked = True

    def __init__(self, array: Any, sparse_entries: float | None = None) -> None:
        """For a sparse matrix, give about how many entries a row stores."""
        if np.dtype(array.dtype).kind not in "biuf":
            raise ValueError(f"The data must be real numbers, but its type is {array.dtype}.")
        self.array = array
        self.shape: tuple[int, ...] = array.shape
        self.is_sparse = sparse_entries is not None
        self.row_entries = prod(self.shape[1:]) if sparse_entries is None else ceil(sparse_entries)
        self.row_bytes = self.bytes_a_row(array.dtype.itemsize)
        is_single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
        #: The type that rows are computed in.
        self.dtype: np.dtype[np.floating] = np.dtype(np.float32 if is_single else np.float64)

    def bytes_a_row(self, itemsize: int) -> int:
        """The size of a row whose values take `itemsize` bytes each."""
        index_bytes = 4 if self.is_sparse else 0  # for each entry's column, and the row's start
        return self.row_entries * (itemsize + index_bytes) + index_bytes

    def require_unchanged(self) -> None:
        for watch in self.watches:
            watch.check()

    def like(self, array: np.ndarray) -> Any:
        """Return the array, in sparse form if the rows are."""
        return csr_array(array) if self.is_sparse else array

    @property
    def boundaries(self) -> Sequence[int]:
        """The rows, from 0 up, at which a read can start without waste."""
        return range(self.shape[0])

    @property
    def least_rows(self) -> int:
        """Smaller blocks than this would waste most of a pass."""
        return min(max(tuning.REQUEST_BYTES // self.row_bytes, 1), tuning.ROWS_WORTH_A_READ)

    def warn_of_waste(self, n_rows: int) -> None:  # noqa: B027
        """Warn if memory allows only blocks of this size, and they make reading slow."""

    def read_bytes(self, n_rows: int) -> int:
        """The memory that a read of this many rows may take."""
        return n_rows * self.row_bytes

    def slowness(self) -> str | None:
        """Say why its layout is slow to read, if it is."""
        return None

    @abstractmethod
    def reads(self, edges: Sequence[int]) -> Reads:
        """Describe the reads of the blocks between consecutive `edges`."""


def shaped(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that takes no memory, and stands for one of this shape and type."""
    return np.broadcast_to(np.zeros(1, dtype), tuple(shape))


def unmasked(array: np.ndarray) -> np.ndarray:
    """Turn masked entries into NaN, so that they are reported and not fitted."""
    if np.ma.is_masked(array):
        return np.where(np.ma.getmask(array), np.nan, array)
    return np.asarray(array)


def spans(starts: Sequence[int], start: int, stop: int) -> list[tuple[int, slice]]:
    """Of the parts between consecutive `starts`: which hold these rows, and where in them."""
    return [
        (part, slice(max(start - starts[part], 0), min(stop, starts[part + 1]) - starts[part]))
        for part in range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        if starts[part + 1] > starts[part]
    ]
