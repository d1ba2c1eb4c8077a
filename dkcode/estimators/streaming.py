"""Where a batch meets the stream that came before it."""

from copy import copy

import numpy as np

from dkcode.estimators.training import Job
from dkcode.solvers.stream import Stream, no_rows


def going_on(stream: Stream | None, job: Job, ageing: float) -> tuple[Stream, Job]:
    """Return the aged stream, and the job in its type, with a generator that follows from it."""
    stream = stream or Stream(no_rows(job.rows), True, int(job.rng.integers(2**63)))
    rows = copy(job.rows)
    rows.dtype = stream.reservoir.rows.dtype
    rng = np.random.default_rng([stream.seed, stream.n_batches])
    return stream.aged(ageing), job._replace(rows=rows, rng=rng)
