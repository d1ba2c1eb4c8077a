"""The little of the data that a picture needs. Its rows are scaled, as the model takes them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dkcode import tuning
from dkcode.estimators.access import model_of, rows_for
from dkcode.maths.statistics import WorstRows
from dkcode.matrices import Block, Rows, dense
from dkcode.models.applying import blocks_to_measure
from dkcode.models.base import Model
from dkcode.runtime import Blocks, Run, shuffled
from dkcode.runtime.drawing import drawn


def sample_of(estimator: Any, X: Any, n_rows: int) -> Rows:
    """About `n_rows` rows, from blocks all through the data."""
    rows, model = rows_for(estimator, X), model_of(estimator)
    n_rows = min(n_rows, max(tuning.PICTURE_BYTES // rows.bytes_a_row(8), 8))
    with Run("plot") as run:
        blocks = Blocks.planned(rows, None, model.demand(rows, 0), run, model.check).opened(run)
        which = blocks.spread(tuning.PICTURE_BLOCKS / len(blocks))
        chance = (1.2 * n_rows + 20) / blocks.rows_in(which)  # so that too few are seldom drawn
        return shuffled(0, list(blocks.reduce(partial(_draw, chance), run, which))).rows[:n_rows]


def applied(method: Callable[[Block], Rows], rows: Rows) -> np.ndarray:
    """Call a model's method on a few rows."""
    return dense(method(Block(rows, np.ones(rows.shape[0]), 0)))


def rebuilt(model: Model, rows: Rows) -> np.ndarray:
    if model.is_clustering:
        return model.atoms[applied(model.labels, rows)]
    return applied(model.decode, applied(model.encode, rows))


def cluster_sizes(estimator: Any, X: Any) -> np.ndarray:
    return _pass(estimator, X, partial(_count, model_of(estimator)))


def worst_of(estimator: Any, X: Any, limit: int) -> WorstRows:
    (model := model_of(estimator)).require_distances()
    return _pass(estimator, X, partial(_worst, model.precise(), limit))


def _pass(estimator: Any, X: Any, summarise: Callable[[Block], Any]) -> Any:
    with Run("plot") as run:
        blocks = blocks_to_measure([model_of(estimator)], rows_for(estimator, X), run)
        return blocks.reduce(summarise, run)


def _draw(chance: float, block: Block) -> tuple[Any]:
    return (drawn(block, np.full(len(block.weights), chance), 0),)


def _count(model: Model, block: Block) -> np.ndarray:
    return np.bincount(model.labels(block), block.weights, model.n_atoms)


def _worst(model: Model, limit: int, block: Block) -> WorstRows:
    numbers = block.start + np.arange(len(block.weights))
    return WorstRows.among(block.rows, block.weights, model.errors(block), limit, numbers)
