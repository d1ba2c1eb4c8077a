"""Which blocks each step reads, and how long their statistics are remembered."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import cos, pi
from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """Statistics from `blocks` enter the memory's `slot` at `rate`."""

    blocks: Sequence[int]
    slot: int
    rate: float
    #: The share of their last move by which the atoms go on beyond their update.
    momentum: float = 0.0


class Schedule(NamedTuple):
    """A round is `n_steps` batches that read every block once."""

    batch: Callable[[int], Batch]  # of the step with this number
    n_steps: int
    n_slots: int


def shards(n_blocks: int, n_shards: int) -> Schedule:
    """Remember each shard's latest statistics, and renew one shard a step.

    No part of the data is ever forgotten, so its order does not matter. This is incremental EM
    (Neal and Hinton, 1998); with one shard it is plain alternation.
    """

    def batch(step: int) -> Batch:
        shard = step % n_shards
        return Batch(range(shard, n_blocks, n_shards), shard, 1.0)

    return Schedule(batch, n_shards, n_shards)


def moving_average(
    n_blocks: int, n_steps: int, n_rounds: int, last_rate: float, seed: int, momentum: float = 0.0
) -> Schedule:
    """Average random batches. Rate and momentum fall along a cosine. Rows must be shuffled."""

    @lru_cache(maxsize=1)
    def order(round_number: int) -> list[int]:
        return np.random.default_rng([seed, round_number]).permutation(n_blocks).tolist()

    def batch(step: int) -> Batch:
        round_number, place = divmod(step, n_steps)
        left = (1 + cos(pi * step / (n_rounds * n_steps))) / 2
        rate = last_rate + (1 - last_rate) * left
        return Batch(order(round_number)[place::n_steps], 0, rate, momentum * left)

    return Schedule(batch, n_steps, 1)
