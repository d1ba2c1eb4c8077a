"""Values that stay where tasks run, and are computed again if their worker is lost."""

from collections.abc import Callable, Iterable
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from dkcode.backends.cpu.blas import on_one_blas_thread
from dkcode.runtime.clock import Clock
from dkcode.runtime.executor import Graph, Scheduler, Work, unique_name
from dkcode.runtime.progress import Progress

#: Stands for a kept value among the arguments of later calls.
Kept = Any


class Shelf:
    """Each method calls a function once for each tuple of arguments, a task a call."""

    def __init__(self, scheduler: Scheduler, max_tasks: int, title: str, clock: Clock) -> None:
        self._scheduler, self._max_tasks, self._clock = scheduler, max_tasks, clock
        self._silent = Progress(title, is_silent=True)

    def keep(
        self, stage: str, function: Callable[..., Any], calls: Iterable[tuple], dealt: bool = False
    ) -> list[Kept]:
        """With `dealt`, the results go to the workers in turn."""
        return self._scheduler.keep(self._work(stage, function, calls), dealt)

    def fetch(self, stage: str, function: Callable[..., Any], calls: Iterable[tuple]) -> list[Any]:
        return self._scheduler.run(self._work(stage, function, calls))

    def put(self, stage: str, values: Iterable[Any]) -> list[Kept]:
        """Send values one by one, as dask warns of a large graph."""
        return [self.keep(stage, same, [(DataNode(None, value),)])[0] for value in values]

    def _work(self, stage: str, function: Callable[..., Any], calls: Iterable[tuple]) -> Work:
        title = self._silent.title
        model, name = unique_name(f"{title}-model"), unique_name(f"{title}-{stage}")
        tasks: Graph = {
            (name, index): Task((name, index), on_one_blas_thread, TaskRef(model), *arguments)
            for index, arguments in enumerate(calls)
        }
        graph, keys = {model: DataNode(model, function)} | tasks, list(tasks)
        return Work(graph, keys, keys, self._silent, self._max_tasks, stage, self._clock.check)


def same(value: Any) -> Any:
    return value
