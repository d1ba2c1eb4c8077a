"""Tell one data set from another: by its files where that is sure, and otherwise by its values."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from itertools import pairwise
from typing import Any
from zlib import crc32

import numpy as np
from scipy.sparse import issparse

from dkcode import places, tuning
from dkcode.datasets.cleaning import Cleaning
from dkcode.io.sources import Source
from dkcode.io.watch import facts_of_files
from dkcode.matrices import Block, entries, for_entries, standard
from dkcode.runtime import Blocks, Demand, Run

#: `_digest` holds three words for each value.
_SCRATCH_BYTES = 24


def fingerprint(rows: Source, weights: Source | None = None) -> dict[str, Any]:
    """Return facts of which one differs after any change. They are numbers, text and lists.

    No fact depends on the blocks or on the data's place, so a copy that keeps its dates passes.
    Checkpoints hold them by name, so a name never gets another meaning.
    """
    n_rows = rows.shape[0]
    stretches = [(0, n_rows)]
    if not (is_small := n_rows * rows.row_bytes <= tuning.HASHED_WHOLE_BYTES):
        size = min(tuning.HASHED_STRETCH_ROWS, max(2**16 // rows.row_bytes, 1))
        starts = np.linspace(0, n_rows - size, 256 if rows.resident else 3, dtype=int).tolist()
        stretches = [(start, start + size) for start in starts]
    of_files = None if is_small else _version_of_files(rows)
    reads_all = not (is_small or of_files)
    scratch = rows.row_entries if is_small or (reads_all and rows.is_sparse) else 1
    with Run("fingerprint", is_silent=not reads_all) as run:
        blocks = Blocks.planned(rows, weights, Demand(1, _SCRATCH_BYTES * scratch), run).opened(run)
        which = [
            index
            for index, (first, last) in enumerate(pairwise(blocks.plan.edges))
            if reads_all or any(start < last and first < stop for start, stop in stretches)
        ]
        digests = blocks.reduce(partial(_digests, stretches, reads_all), run, which)
        values, of_weights, of_all = digests.tolist()
        facts = {
            "the data's shape": list(map(int, rows.shape)),
            "the data's type": f"sparse {rows.dtype}" if rows.is_sparse else str(rows.dtype),
            "the checksum of the data": f"{values:016x}",
            "the checksum of sample_weight": f"{of_weights:016x}",
            "the total of sample_weight": float(f"{blocks.total_weight:.10g}"),
        }
        if is_small:
            return facts
        if weights:
            (total,) = blocks.reduce_weights(_digest_of_weights, run).tolist()
            facts["the checksum of all of sample_weight"] = f"{total:016x}"
    # A URL alone may not reach what the caller opened with credentials.
    may_list = rows.is_from_place and of_files
    files = [rows.root] if rows.root else rows.files
    listed = [] if rows.resident else [p for p in files if may_list or not places.is_url(p)]
    if stored := [fact for place in listed for fact in _listing(place)]:
        facts["the checksum of its files' sizes and dates"] = crc32(repr(stored).encode())
    return facts | {"the data's version": of_files or f"{of_all:016x} (by its values)"}


def facts_of_cleaning(cleaning: Cleaning) -> dict[str, Any]:
    # Rounded, as the last bits of a mean depend on the blocks.
    arrays = cleaning.kept, cleaning.centre, cleaning.spread
    with np.errstate(over="ignore"):
        learnt = b"".join(array.astype("f4").tobytes() for array in arrays if array is not None)
    return {
        "the scaling": str(cleaning.scale),
        "the checksum of the columns kept and their scales": crc32(learnt),
        "whether rows with missing values are dropped": cleaning.skips_rows,
    }


def _version_of_files(rows: Source) -> str | None:
    """None if the values could change, and the files not show it."""
    parts = [part for watch in rows.watches for part in watch.parts]
    if rows.options is None or not parts or not all(part.is_sure for part in parts):
        return None
    seen = repr([rows.options, *(tuple(part.before or ()) for part in parts)])
    return f"{crc32(seen.encode()):08x} (by its files' sizes and dates, and the options to read it)"


def _listing(place: str) -> list[tuple[Any, ...]]:
    def seconds(date: Any) -> float:
        date = date.timestamp() if isinstance(date, datetime) else date
        return round(date, 2) if isinstance(date, int | float) else 0

    system, path = places.file_system(place)
    return sorted(
        (name.removeprefix(path), facts["size"], seconds(facts.get("mtime")), facts.get("ETag"))
        for name, facts in facts_of_files(system, path).items()
    )


def _digests(stretches: Sequence[tuple[int, int]], of_all: bool, block: Block) -> np.ndarray:
    """Of the stretches' values, of their weights, and of all values."""
    sums = np.zeros(3, np.uint64)
    for start, stop in stretches:
        first, last = max(start - block.start, 0), min(stop - block.start, len(block.weights))
        if first < last:
            numbers = np.arange(first, last) + block.start
            values = _digest_of_entries(block.rows[first:last], numbers)
            sums[:2] += np.array([values, _digest(block.weights[first:last], numbers)], np.uint64)
    if of_all:
        digest = _digest_of_entries if issparse(block.rows) else _digest_of_rows
        sums[2] = digest(block.rows, np.arange(len(block.weights)) + block.start)
    return sums


def _digest_of_entries(rows: Any, numbers: np.ndarray) -> np.uint64:
    starts = numbers * rows.shape[1]
    if issparse(rows):
        return _digest(entries(rows), for_entries(rows, starts) + rows.indices)
    return _digest(entries(rows), np.arange(rows.size) + starts[0])


def _digest_of_rows(rows: np.ndarray, numbers: np.ndarray) -> np.uint64:
    """Several times faster: a row is first reduced to its product with a scrambled vector."""
    words = rows.view(np.uint32)  # in whole words, two changes of sign would cancel
    columns = np.arange(1, words.shape[1] + 1)
    return _digest(np.einsum("ij,j->i", words, _mixed(np.zeros(len(columns)), columns)), numbers)


def _digest_of_weights(start: int, weights: np.ndarray) -> np.ndarray:
    return np.array([_digest(standard(weights, float), np.arange(len(weights)) + start)])


def _digest(values: np.ndarray, places: np.ndarray) -> np.uint64:
    """A sum, so that blocks can add up in any cut, of bits that are mixed with their places."""
    return _mixed(values, places).sum()


def _mixed(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    mixed = places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= values.view(f"u{values.itemsize}")
    for _ in range(2):
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0xD6E8FEB86659FD93)
    return mixed
