"""The little of the data that a picture needs."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import is_clusterer

from dkcode.io.sources import Source
from dkcode.matrices import Rows, dense
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.progress import Progress
from dkcode.runtime.sample import drawn, shuffled
from dkcode.theory.measuring import open_blocks

_SAMPLED_BLOCKS = 16
_SAMPLE_BYTES = 2**26


def sample_of(model: Any, X: Any, n_rows: int) -> Rows:
    """About `n_rows` rows, as the model sees them, from blocks all through the data."""
    rows = model._open(X)
    n_rows = min(n_rows, max(_SAMPLE_BYTES // rows.bytes_a_row(8), 8))
    with Progress("plot") as progress:
        blocks = Blocks.open(rows, None, model._demand(rows, 0), progress)
        which = blocks.spread(_SAMPLED_BLOCKS / len(blocks))
        chance = (1.2 * n_rows + 20) / blocks.rows_in(which)
        return shuffled(0, list(blocks.reduce(partial(_draw, chance), which))).rows[:n_rows]


def on_prepared(model: Any, method: str, rows: Rows) -> np.ndarray:
    """Call a method on rows that are already scaled, and leave its result in those units."""
    bare = copy(model)
    for name in ("_recipe", "feature_names_in_", "_sklearn_output_config"):
        vars(bare).pop(name, None)
    if (kept := model._recipe.cleaning.kept) is not None:
        bare.n_features_in_ = int(kept.sum())
    with config_context(transform_output="default"):
        return dense(getattr(bare, method)(rows))


def rebuilt(model: Any, rows: Rows) -> np.ndarray:
    codes = on_prepared(model, "predict" if is_clusterer(model) else "transform", rows)
    return on_prepared(model, "inverse_transform", codes)


def cluster_sizes(model: Any, X: Any) -> np.ndarray:
    rows = model._open(X)
    return _pass(model, rows, partial(_count, model._row_labels(), model._n_features_out))


@dataclass(frozen=True)
class Worst:
    """The worst-fitted rows, worst first."""

    numbers: np.ndarray
    errors: np.ndarray
    rows: np.ndarray
    limit: int

    def __add__(self, other: Self) -> Self:
        numbers, rows = np.append(self.numbers, other.numbers), np.vstack([self.rows, other.rows])
        errors = np.append(self.errors, other.errors)
        order = np.argsort(-errors, kind="stable")[: self.limit]
        return type(self)(numbers[order], errors[order], rows[order], self.limit)


def worst_of(model: Any, X: Any, limit: int) -> Worst:
    if hasattr(model, "landmarks_"):
        model._require_diagonal()
    rows = model._open(X)
    return _pass(model, rows, partial(_worst, model._row_errors(), limit))


def _pass(model: Any, rows: Source, summarise: Callable[[Block], Any]) -> Any:
    with Progress("plot") as progress:
        return open_blocks([model], rows, progress).reduce(summarise)


def _draw(chance: float, block: Block) -> tuple[Any]:
    return (drawn(block, np.full(len(block.weights), chance), 0),)


def _count(labels: Callable[[Block], np.ndarray], n_clusters: int, block: Block) -> np.ndarray:
    return np.bincount(labels(block), block.weights, n_clusters)


def _worst(errors_of: Callable[[Block], np.ndarray], limit: int, block: Block) -> Worst:
    errors = errors_of(block)
    counted = np.flatnonzero(block.weights)
    order = counted[np.argsort(-errors[counted], kind="stable")[:limit]]
    return Worst(block.start + order, errors[order], dense(block.rows[order]), limit)
