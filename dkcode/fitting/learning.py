"""`partial_fit` for every model with a reservoir: read the batch once, update, and thin."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting.fits import Result
from dkcode.fitting.stream import Stream, no_rows
from dkcode.io.sources import Source
from dkcode.maths.statistics import Statistics
from dkcode.matrices import Block, dense
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.run import Run
from dkcode.runtime.sample import Weighted


class Learner(ABC):
    """What a family of models does with one batch. `earlier` holds the stream before it."""

    def __init__(self, spec: Any, earlier: Result, rows: Source, run: Run, n_atoms: int) -> None:
        if n_atoms and earlier.model and n_atoms != earlier.model.n_atoms:
            raise ValueError(f"K has changed to {n_atoms}. Call fit to start again.")
        self.spec, self.earlier, self.rows, self.run = spec, earlier, rows, run
        #: The reservoir's.
        self.size = tuning.reservoir_rows(n_atoms, rows.bytes_a_row(rows.dtype.itemsize))

    @abstractmethod
    def demand(self) -> Demand: ...

    @abstractmethod
    def summariser(self, blocks: Blocks) -> Callable[[Block], Statistics] | None:
        """Return what gives a block's sums for the earlier model, if there is one."""

    @abstractmethod
    def update(self, stream: Stream, fresh: Statistics | None, blocks: Blocks) -> Result:
        """The stream now holds the batch, whose sums are `fresh`."""


def learn_from_batch(
    kind: Callable[..., Learner],
    spec: Any,
    earlier: Result,
    rows: Source,
    weights: Source | None,
    ageing: float,
    run: Run,
) -> Result:
    stream, rows = _in_common_type(
        earlier.stream or Stream(no_rows(rows), True, run.next_seed()), rows
    )
    run = run.of_fit(stream.generator(), spec.is_verbose).stage("stream")
    learner = kind(spec, replace(earlier, stream=stream.aged(ageing)), rows, run)
    blocks = Blocks.planned(rows, weights, learner.demand(), run, spec.prepare).opened(run)
    summarise, before = learner.summariser(blocks), learner.earlier.stream
    errors = earlier.model.precise().errors if earlier.model else None
    stream, fresh = before.absorb(blocks, learner.size, summarise, errors, run)
    result = learner.update(stream, fresh, blocks)
    if not result.model:
        return result
    with one_blas_thread():
        stream = result.stream.thinned(learner.size, result.model, run.rng)
    return replace(result, stream=stream, n_passes=blocks.passes(run), is_estimate=True)


def _in_common_type(stream: Stream, rows: Source) -> tuple[Stream, Source]:
    """Batches may take turns at being dense or sparse, and float32 or float64."""
    rows, (kept, weights) = copy(rows), stream.reservoir
    rows.dtype = np.result_type(kept.dtype, rows.dtype)
    kept = rows.like(kept) if rows.is_sparse else dense(kept)
    return replace(stream, reservoir=Weighted(kept.astype(rows.dtype, copy=False), weights)), rows
