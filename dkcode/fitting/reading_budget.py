"""How much of the data a budget in passes or in seconds allows a stage to read."""

import time
from math import isfinite

from dkcode.runtime.blocks import Block, Blocks

# Fewer would say too little of an ordered store, however short the time is.
_LEAST_BLOCKS = 16


def share_to_read(blocks: Blocks, max_iter: float | None, of_time: float) -> float:
    """The stage may take the share `of_time` of the time that is left."""
    if blocks.is_weighted:  # the weight may all lie in the blocks that would be left out
        return 1.0
    share, clock = min(max_iter or 1, 1), blocks.journal.clock

    def affordable() -> float:
        which, start = blocks.spread(blocks.n_threads() / len(blocks)), time.monotonic()
        blocks.reduce(_nothing, which)
        seconds = (time.monotonic() - start) * len(blocks) / len(which)
        return max(
            min(share, of_time * clock.seconds_left / seconds),
            min(share, _LEAST_BLOCKS / len(blocks)),
        )

    is_timed = isfinite(clock.seconds_left)
    is_slow = is_timed and len(blocks) > _LEAST_BLOCKS and not blocks.source.resident
    found = blocks.journal.stage("share", affordable if is_slow else lambda: share)
    if found < share and not is_timed:
        raise ValueError(
            "The checkpoint is of another fit: under max_time, it read only a part of the data. "
            "Delete it to start again."
        )
    return found


def _nothing(block: Block) -> int:
    return 0
