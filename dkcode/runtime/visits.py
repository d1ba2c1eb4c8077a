"""Run a stage of many short steps as tasks on the worker that holds its data.

Each task resumes the stage from a journal, as after a kill, and stops again in about a second. So
the client still keeps the checkpoint, the clock and the progress bar, and any task can run twice.
"""

import time
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dkcode import caller, tuning
from dkcode.io.keys import unique_name
from dkcode.runtime.cluster import ClusterExecutor
from dkcode.runtime.executor import Executor, Kept
from dkcode.runtime.graphs import Calls
from dkcode.runtime.run import Journal, Observer, Run

#: Takes the kept value and a run. It shows the observer each state that could serve as a result.
Stage = Callable[[Any, Run, Observer], Any]
#: On a worker, the journal for the next visit to each kept value. It goes when that value does.
_left: WeakKeyDictionary[Any, dict[tuple[Hashable, int], Journal]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Visit:
    stage: Stage
    name: Hashable
    #: Of the run: its key, its stage's name, and its generator as the stage began.
    place: tuple[str, str, Any]
    #: None if the worker should have the one that the last visit left, which may be large.
    journal: Journal | None
    number: int = 0
    seconds: float = 0.0
    workers: Any = None


class _Report(NamedTuple):
    #: The stage's result and the generator's state, once it has ended.
    ended: tuple[Any, Any] | None
    journal: Journal
    observed: list[Any]
    warned: list[tuple[str, type[Warning]]]
    #: What the progress bar would show, and the time that the task took.
    shown: tuple[str, float]
    seconds: float


class _Pause(Exception):
    pass


def visit(held: Kept, stage: Stage, run: Run, observe: Observer) -> Any:
    """Return what `stage` returns."""
    executor = run.executor
    assert isinstance(executor, ClusterExecutor)
    journal, overhead = run.journal.ahead(), 0.0
    plan = _Visit(stage, unique_name("visit"), (run.key, run.name, run.rng), journal)
    while True:
        run.clock.check()
        # If time is up and there is no result yet, visits grow longer again.
        seconds = min(tuning.visit_seconds(overhead), abs(run.clock.seconds_left - overhead))
        plan = replace(plan, seconds=seconds, workers=executor.workers.threads())
        start = time.monotonic()
        (report,) = executor.fetch(Calls(_on_worker, [(plan, held)]), run.monitor(advances=False))
        if not report:
            plan = replace(plan, journal=journal)
            continue
        overhead = time.monotonic() - start - report.seconds
        run.progress.show(*report.shown)
        run.journal.adopt(journal := report.journal, has_ended=bool(report.ended))
        for warning in report.warned:
            caller.warn(*warning)
        for state in report.observed:
            observe(state)
        if report.ended:
            result, run.rng.bit_generator.state = report.ended
            return result
        plan = replace(plan, journal=None, number=plan.number + 1)


def with_own_threads(work: Callable[..., Any], *arguments: Any) -> Any:
    """The body of a task that may use all its worker's threads. `work` is first given a run."""
    from distributed import get_worker

    with Run("", is_silent=True, executor=Executor(n_threads=get_worker().state.nthreads)) as run:
        return work(run, *arguments)


def _on_worker(plan: _Visit, held: Any) -> _Report | None:
    """Return None to ask for the journal."""
    from distributed import get_worker

    from dkcode.runtime.team import Leader

    start, observed = time.monotonic(), list[Any]()
    if not (journal := plan.journal or _left.pop(held, {}).get((plan.name, plan.number))):
        return None

    def pause_if_due() -> None:
        if time.monotonic() - start >= plan.seconds:
            raise _Pause

    def observe(state: Any) -> None:
        observed[:] = [state]

    leader, journal = Leader(get_worker(), plan.workers, plan.name), journal.anew(pause_if_due)
    with caller.overheard() as warned, Run("", journal, is_silent=True, executor=leader) as run:
        run.key, run.name, run.rng = deepcopy(plan.place)
        try:
            ended = plan.stage(held, run, observe), run.rng.bit_generator.state
            leader.dismiss()
        except _Pause:
            ended, _left[held] = None, {(plan.name, plan.number + 1): journal.portable()}
    shown, seconds = (run.progress.stage, run.progress.share), time.monotonic() - start
    return _Report(ended, journal.portable(), observed, list(warned), shown, seconds)
