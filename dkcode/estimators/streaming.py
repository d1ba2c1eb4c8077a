"""Where a batch meets the stream that came before it."""

from copy import copy
from dataclasses import replace

import numpy as np

from dkcode.estimators.training import Job
from dkcode.fitting.stream import Stream, no_rows
from dkcode.matrices import dense
from dkcode.runtime.sample import Weighted


def going_on(stream: Stream | None, job: Job, ageing: float) -> tuple[Stream, Job]:
    """Return the aged stream, and the job with the stream's generator and the wider type."""
    stream = stream or Stream(no_rows(job.rows), True, int(job.rng.integers(2**63)))
    rows = copy(job.rows)
    kept, weights = stream.reservoir
    rows.dtype = np.result_type(kept.dtype, rows.dtype)
    kept = rows.like(kept) if rows.is_sparse else dense(kept)  # the two kinds may take turns
    stream = replace(stream, reservoir=Weighted(kept.astype(rows.dtype, copy=False), weights))
    rng = np.random.default_rng([stream.seed, stream.n_batches])
    return stream.aged(ageing), job._replace(rows=rows, rng=rng)
