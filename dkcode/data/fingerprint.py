"""Tell one data set from another, at a small part of the cost of a pass."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any
from zlib import crc32

import numpy as np
from scipy.sparse import issparse

from dkcode import places
from dkcode.data.blocks import Block, Blocks
from dkcode.data.plan import Demand
from dkcode.data.progress import Progress
from dkcode.data.sources import Source
from dkcode.matrices import entries, for_entries

_WHOLE_BYTES = 2**25
_STRETCH_ROWS = 256


def fingerprint(rows: Source, weights: Source | None = None) -> dict[str, Any]:
    """Small data is hashed whole. Of larger data a few stretches are, and its files are listed.

    No fact depends on the blocks or on the data's place, so a copy that keeps its dates passes.
    """
    n_rows = rows.shape[0]
    stretches = [(0, n_rows)]
    if not (is_small := n_rows * rows.row_bytes <= _WHOLE_BYTES):
        size = min(_STRETCH_ROWS, max(2**16 // rows.row_bytes, 1))
        starts = np.linspace(0, n_rows - size, 256 if rows.resident else 3, dtype=int).tolist()
        stretches = [(start, start + size) for start in starts]
    demand = Demand(1, row_bytes=is_small * 24 * rows.row_entries)
    blocks = Blocks.open(rows, weights, demand, Progress("fingerprint", is_silent=True))
    which = [
        index
        for index, (first, last) in enumerate(pairwise(blocks.plan.edges))
        if any(start < last and first < stop for start, stop in stretches)
    ]
    values, of_weights = blocks.reduce(partial(_digests, stretches), which).tolist()
    stored = [] if is_small else [fact for place in rows.files for fact in _listing(place)]
    return {
        "the data's shape": list(map(int, rows.shape)),
        "the data's type": f"{'sparse ' * rows.is_sparse}{rows.dtype}",
        "the checksum of the data": f"{values:016x}",
        "the checksum of sample_weight": f"{of_weights:016x}",
        "the total of sample_weight": float(f"{blocks.total_weight:.10g}"),
    } | (
        {"the checksum of its files' sizes and dates": crc32(repr(stored).encode())}
        if stored
        else {}
    )


def _listing(place: str) -> list[tuple[Any, ...]]:
    system, path = places.file_system(place)
    files = system.find(path, detail=True)
    return sorted(
        (name.removeprefix(path), facts["size"], round(facts.get("mtime", 0), 2), facts.get("ETag"))
        for name, facts in files.items()
    )


def _digests(stretches: Sequence[tuple[int, int]], block: Block) -> np.ndarray:
    sums = np.zeros(2, np.uint64)
    for start, stop in stretches:
        first, last = max(start - block.start, 0), min(stop - block.start, len(block.weights))
        if first < last:
            rows, numbers = block.rows[first:last], np.arange(first, last) + block.start
            places = numbers * rows.shape[1]
            if issparse(rows):
                places = for_entries(rows, places) + rows.indices
            else:
                places = np.arange(rows.size) + places[0]
            found = _digest(entries(rows), places), _digest(block.weights[first:last], numbers)
            sums += np.array(found, np.uint64)
    return sums


def _digest(values: np.ndarray, places: np.ndarray) -> np.uint64:
    """A sum, so that blocks can add up in any cut, of bits that are mixed with their places."""
    mixed = places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= values.view(f"u{values.itemsize}")
    for _ in range(2):
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0xD6E8FEB86659FD93)
    return mixed.sum()
