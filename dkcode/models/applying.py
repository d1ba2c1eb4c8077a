"""Run a model's methods on all the rows. `title` names the work on the progress bar."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from math import prod
from typing import Any

import numpy as np

from dkcode.datasets.cleaning import Cleaning
from dkcode.io.sources import Source
from dkcode.matrices import Block, Rows
from dkcode.models.base import Model
from dkcode.runtime import Blocks, Demand, Prepare, Run
from dkcode.runtime.blocks import mapped

#: A NumPy array for data in memory, and otherwise a lazy dask array.
Output = Any
Method = Callable[[Block], Rows]


def codes(model: Model, rows: Source, title: str) -> Output:
    meta, scratch = model.no_codes(rows.dtype), model.encoding_scratch(rows)
    return _map(model, model.encode, rows, meta, scratch, title, model.check)


def numbers(model: Model, method: Method, rows: Source, title: str, dtype: Any = None) -> Output:
    """Of a method that gives one number a row; by default, in the rows' type."""
    meta = np.empty(0, dtype or rows.dtype)
    function = partial(_as_type, method, meta.dtype)
    return _map(model, function, rows, meta, model.error_scratch(rows), title, model.check)


def decoded(model: Model, method: Method, codes: Source, cleaning: Cleaning, title: str) -> Output:
    """Return rows in the data's own units and columns."""
    codes = copy(codes)
    codes.skips_missing = cleaning.skips_rows
    dtype = model.atoms.dtype if model.is_clustering else codes.dtype
    meta = cleaning.undone(np.empty((0, model.atoms.shape[1]), dtype))
    scratch = model.decoding_scratch(codes) + (2 * meta.shape[1] if cleaning.changes_rows else 0)
    return _map(model, partial(_in_own_units, method, cleaning), codes, meta, scratch, title, None)


def score(model: Model, rows: Source, weights: Source | None, title: str) -> float:
    """The weighted mean of the rows' scores; for a clustering, their weighted sum."""
    with Run(title) as run:
        demand = model.demand(rows, 8 * model.error_scratch(rows))
        blocks = Blocks.planned(rows, weights, demand, run, model.check).opened(run)
        total, weight = blocks.reduce(partial(_sum_scores, model), run)
    return float(total if model.is_clustering else total / weight)


def blocks_to_measure(models: Sequence[Model], rows: Source, run: Run) -> Blocks:
    """Blocks as the fit saw them, with room for errors in float64. The models differ only in K."""
    demands = [m.demand(rows, 8 * m.error_scratch(rows) + 16 * rows.row_entries) for m in models]
    return Blocks.planned(rows, None, Demand.together(demands), run, models[0].prepare).opened(run)


def _map(
    model: Model, method: Method, rows: Source, meta: Rows, scratch: int, title: str, check: Prepare
) -> Output:
    demand = model.demand(rows, 8 * scratch + meta.dtype.itemsize * prod(meta.shape[1:]))
    return mapped(method, rows, demand, check, meta, title)


def _as_type(method: Method, dtype: np.dtype, block: Block) -> np.ndarray:
    return method(block).astype(dtype, copy=False)


def _in_own_units(decode: Method, cleaning: Cleaning, block: Block) -> Rows:
    return cleaning.undone(decode(block))


def _sum_scores(model: Model, block: Block) -> np.ndarray:
    return np.array([model.total_score(block), block.weights.sum()])
