"""What each stage of a fit costs each process of a cluster."""

import time
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil

from dkcode.fitting import pipeline

_STAGES = {"sample": "draw", "train": "starts_of", "refine": "refine", "score": "score"}


class Cost(NamedTuple):
    seconds: float
    #: CPU seconds. Those of workers are added up.
    client: float
    scheduler: float
    workers: float
    tasks: float
    loopback_bytes: float


def costs_of(fit, client):
    """By stage; "rest" has all that lies outside them."""
    spent = defaultdict(lambda: np.zeros(len(Cost._fields)))

    def meters():
        theirs = dict(client.run(_process_and_clock).values())  # workers may share a process
        central = client.run_on_scheduler(_clock_and_tasks)
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        own = time.perf_counter(), time.process_time()
        return np.array([*own, central[0], sum(theirs.values()), central[1], sent])

    def metered(stage, function):
        def call(*arguments):
            before = meters()
            result = function(*arguments)
            spent[stage] += meters() - before
            return result

        return call

    with ExitStack() as stack:
        for stage, name in _STAGES.items():
            wrapped = metered(stage, getattr(pipeline, name))
            stack.enter_context(mock.patch.object(pipeline, name, wrapped))
        metered("whole", fit)()
    spent["rest"] = spent.pop("whole") - sum(spent.values())
    return {stage: Cost(*own) for stage, own in spent.items()}


def _process_and_clock():
    return psutil.Process().pid, time.process_time()


def _clock_and_tasks(dask_scheduler):
    return time.process_time(), dask_scheduler.n_tasks
