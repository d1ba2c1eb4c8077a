"""Which blocks each step reads, and how long their sums are remembered."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import cos, pi
from typing import NamedTuple

import numpy as np

from dkcode import tuning


class Batch(NamedTuple):
    """Sums from `blocks` enter the memory's `slot` at `rate`."""

    blocks: Sequence[int]
    slot: int
    rate: float
    #: The share of their last move by which the atoms go on beyond their update.
    momentum: float = 0.0


class Schedule(NamedTuple):
    """A round reads every block once, unless a budget cuts it short. A slot holds one sum."""

    batch: Callable[[int], Batch]  # of the step with this number
    steps_a_round: int
    n_slots: int


def shards(n_blocks: int, n_shards: int) -> Schedule:
    """Remember each shard's latest sums, and renew one shard a step.

    No part of the data is ever forgotten, so its order does not matter. This is incremental EM
    (Neal and Hinton, 1998); with one shard it is plain alternation.
    """

    def batch(step: int) -> Batch:
        shard = step % n_shards
        return Batch(range(shard, n_blocks, n_shards), shard, 1.0)

    return Schedule(batch, n_shards, n_shards)


def moving_average(
    n_batches: int, n_groups: int, a_round: int, n_rounds: int, seed: int, momentum: float = 0.0
) -> Schedule:
    """Average random batches. Rate and momentum fall along a cosine. Rows must be shuffled.

    A round has `a_round` steps. Block i is in group i mod `n_groups`. A batch has one of each.
    """
    # An average remembers all the rows once at most; a batch that is the whole needs none.
    last_rate = max(tuning.LAST_RATE, 1 / n_batches)

    @lru_cache(maxsize=1)
    def batches(number: int) -> list[list[int]]:
        blocks = np.arange(n_batches * n_groups).reshape(n_batches, n_groups)
        return np.random.default_rng([seed, number]).permuted(blocks, axis=0).tolist()

    def batch(step: int) -> Batch:
        number, place = divmod(step, n_batches)
        left = (1 + cos(pi * step / (n_rounds * a_round))) / 2
        rate = last_rate + (1 - last_rate) * left
        return Batch(batches(number)[place], 0, rate, momentum * left)

    return Schedule(batch, a_round, 1)
