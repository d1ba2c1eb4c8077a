"""Training and held-out rows, picked by row number and never copied."""

from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dkcode import parameters
from dkcode.estimators.inputs import as_table
from dkcode.estimators.trainable import Data
from dkcode.matrices import Block, Rows
from dkcode.runtime import Blocks, Demand, Run, uniform_numbers


def split(X: Data, held_out: float = 0.2, seed: int = 0) -> tuple[Any, Any]:
    """Return the training rows and the held-out rows, as lazy dask arrays of floats.

    Each row is held out with probability `held_out`, by a hash of its number and `seed`. So the
    split is the same for any chunks, and a row keeps its side when the store grows. What
    `open_data` returned is split into two of its own kind. So is data whose columns have names or
    coordinates, which a dask array would lose.
    """
    share, seed = parameters.fraction("held_out", held_out), parameters.integer("seed", seed, 0)
    table = as_table(X)
    rows = copy(table.opened.source)
    rows.is_checked = not table.cleaning.skips_rows and table.cleaning.kept is None
    blocks = Blocks.planned(rows, None, Demand(1, row_bytes=rows.bytes_a_row(8)), Run("split"))
    spans = list(pairwise(blocks.plan.edges))
    held = np.array([np.count_nonzero(uniform_numbers(a, b - a, seed) < share) for a, b in spans])
    others = np.diff(blocks.plan.edges) - held
    meta = rows.like(np.empty((0, rows.shape[1]), rows.dtype))
    training = blocks.lazily(partial(_side, share, seed, False), "training", meta, others.tolist())
    unseen = blocks.lazily(partial(_side, share, seed, True), "held-out", meta, held.tolist())
    if X is table or table.feature_names or ((grid := table.recipe.grid) and grid.coordinates):
        return table.with_rows(training), table.with_rows(unseen)
    return training, unseen


def _side(share: float, seed: int, is_held: bool, block: Block) -> Rows:
    return block.rows[(uniform_numbers(block.start, len(block.weights), seed) < share) == is_held]
