"""Run a stage of many short steps as tasks on the worker that holds its data.

Each task resumes the stage from a journal, as after a kill, and stops again in about a second. So
the client still keeps the checkpoint, the clock and the progress bar, and any task can run twice.
"""

import time
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dkcode import tuning
from dkcode.io.keys import unique_name
from dkcode.runtime.cluster import ClusterExecutor
from dkcode.runtime.executor import Executor, Kept
from dkcode.runtime.graphs import Calls
from dkcode.runtime.run import Journal, Observer, Run

#: Takes the kept value and a run. It shows the observer each state that could serve as a result.
Stage = Callable[[Any, Run, Observer], Any]


@dataclass(frozen=True)
class _Visit:
    stage: Stage
    name: Hashable
    #: Of the run: its key, its stage's name, and its generator as the stage began.
    place: tuple[str, str, Any]
    journal: Journal
    seconds: float = 0.0
    workers: Any = None


class _Report(NamedTuple):
    #: The stage's result and the generator's state, once it has ended.
    ended: tuple[Any, Any] | None
    journal: Journal
    observed: list[Any]
    #: What the progress bar would show, and the time that the task took.
    shown: tuple[str, float]
    seconds: float


class _Pause(Exception):
    pass


def visit(held: Kept, stage: Stage, run: Run, observe: Observer) -> Any:
    """Return what `stage` returns."""
    executor = run.executor
    assert isinstance(executor, ClusterExecutor)
    place, seconds = (run.key, run.name, run.rng), tuning.visit_seconds(0)
    plan = _Visit(stage, unique_name("visit"), place, run.journal.ahead())
    while True:
        run.clock.check()
        seconds, start = min(seconds, run.clock.seconds_left), time.monotonic()
        plan = replace(plan, seconds=seconds, workers=executor.workers.threads())
        (report,) = executor.fetch(Calls(_on_worker, [(plan, held)]), run.monitor(advances=False))
        overhead = time.monotonic() - start - report.seconds
        run.progress.show(*report.shown)
        run.journal.adopt(report.journal, has_ended=bool(report.ended))
        for state in report.observed:
            observe(state)
        if report.ended:
            result, run.rng.bit_generator.state = report.ended
            return result
        plan = replace(plan, journal=report.journal)
        seconds = tuning.visit_seconds(overhead)


def with_own_threads(work: Callable[..., Any], *arguments: Any) -> Any:
    """The body of a task that may use all its worker's threads. `work` is first given a run."""
    from distributed import get_worker

    with Run("", is_silent=True, executor=Executor(n_threads=get_worker().state.nthreads)) as run:
        return work(run, *arguments)


def _on_worker(plan: _Visit, held: Any) -> _Report:
    from distributed import get_worker

    from dkcode.runtime.team import Leader

    start, observed = time.monotonic(), list[Any]()

    def pause_if_due() -> None:
        if time.monotonic() - start >= plan.seconds:
            raise _Pause

    def observe(state: Any) -> None:
        observed[:] = [state]

    leader, journal = Leader(get_worker(), plan.workers, plan.name), plan.journal.anew(pause_if_due)
    with Run("", journal, is_silent=True, executor=leader) as run:
        run.key, run.name, run.rng = deepcopy(plan.place)
        try:
            ended = plan.stage(held, run, observe), run.rng.bit_generator.state
            leader.dismiss()
        except _Pause:
            ended = None
    shown = run.progress.stage, run.progress.share
    return _Report(ended, journal.portable(), observed, shown, time.monotonic() - start)
