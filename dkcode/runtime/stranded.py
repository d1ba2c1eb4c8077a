"""Have dask place again the tasks that it would leave waiting for ever.

It leaves a task with a worker that has paused. And it offers a new worker no task that prefers
another, even one that has gone.
"""

from collections.abc import Hashable, Iterator
from typing import Any


def move_stranded(keys: list[Hashable], dask_scheduler: Any) -> list[str]:
    """Runs on the scheduler. Return the paused workers for which the keys must go on waiting."""
    scheduler = dask_scheduler
    paused = {worker for worker in scheduler.workers.values() if worker.status.name == "paused"}
    if not (paused or scheduler.unrunnable):
        return []
    if not scheduler.running:
        return sorted(worker.address for worker in paused if not worker.executing)
    stranded, needed = [], set()
    for task in _unfinished(scheduler, keys):
        worker = task.processing_on
        if task.state == "no-worker" or (worker in paused and task not in worker.executing):
            if task.loose_restrictions or scheduler.valid_workers(task) != set():
                stranded.append(task.key)
            else:  # as the outputs of a shuffle, which lie on one worker's disk
                needed |= {w.address for w in paused} & {*(task.worker_restrictions or ())}
    scheduler.transitions(dict.fromkeys(stranded, "released"), "dkcode-stranded")
    return sorted(needed)


def _unfinished(scheduler: Any, keys: list[Hashable]) -> Iterator[Any]:
    """The keys' tasks, and all that they wait for. Other users' tasks are left alone."""
    pending = [scheduler.tasks[key] for key in keys if key in scheduler.tasks]
    seen = set(pending)
    while pending:
        yield (task := pending.pop())
        waited_for = {*(task.waiting_on or ())} - seen
        pending.extend(waited_for)
        seen |= waited_for
