"""How much of the data a budget in passes or in seconds allows a stage to read."""

import time
from math import isfinite

from dkcode import tuning
from dkcode.matrices import Block
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.run import Run


def share_to_read(blocks: Blocks, most: float, of_time: float, run: Run) -> float:
    """At most the share `most` of the blocks, and within the share `of_time` of the time left."""
    if blocks.weights:  # the weight may all lie in the blocks that would be left out
        return 1.0
    is_timed, least = isfinite(run.clock.seconds_left), tuning.LEAST_TIMED_BLOCKS / len(blocks)

    def affordable(run: Run) -> float:
        if not is_timed or least >= 1 or blocks.source.resident:
            return most
        which, start = blocks.spread(blocks.executor.n_threads() / len(blocks)), time.monotonic()
        blocks.reduce(_nothing, run, which)
        seconds = (time.monotonic() - start) * len(blocks) / len(which)
        return min(most, max(of_time * run.clock.seconds_left / seconds, least))

    share = run.part("share").once(affordable)
    if share < most and not is_timed:
        raise ValueError(
            "The checkpoint is of another fit: under max_time, it read only a part of the data. "
            "Delete it to start again."
        )
    return share


def _nothing(block: Block) -> int:
    return 0
