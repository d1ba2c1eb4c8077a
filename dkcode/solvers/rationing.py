"""How much of the data a budget in passes or in seconds allows a stage to read."""

import time
from math import isfinite

from dkcode.data.blocks import Block, Blocks


def share_to_read(blocks: Blocks, max_iter: float | None, of_time: float) -> float:
    """The stage may take the share `of_time` of the time that is left."""
    share, clock = min(max_iter or 1, 1), blocks.journal.clock

    def affordable() -> float:
        which, start = blocks.spread(blocks.n_threads() / len(blocks)), time.monotonic()
        blocks.reduce(_nothing, which)
        seconds = (time.monotonic() - start) * len(blocks) / len(which)
        return max(min(share, of_time * clock.seconds_left / seconds), 0.0)

    is_timed = isfinite(clock.seconds_left) and len(blocks) > blocks.n_threads()
    return blocks.journal.stage("share", affordable if is_timed else lambda: share)


def _nothing(block: Block) -> int:
    return 0
