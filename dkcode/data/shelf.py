"""Values that stay where tasks run, and are computed again if their worker is lost."""

from collections.abc import Callable, Iterable
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from dkcode.data.blas import on_one_blas_thread
from dkcode.data.progress import Progress
from dkcode.data.scheduler import Graph, Scheduler, unique_name

#: Stands for a kept value among the arguments of later calls.
Kept = Any


class Shelf:
    """Each method calls a function once for each tuple of arguments, a task a call."""

    def __init__(self, scheduler: Scheduler, max_tasks: int, title: str) -> None:
        self._scheduler, self._max_tasks = scheduler, max_tasks
        self._silent = Progress(title)
        self._silent.enabled = False

    def keep(self, stage: str, function: Callable[..., Any], calls: Iterable[tuple]) -> list[Kept]:
        graph, keys = self._graph(stage, function, calls)
        return self._scheduler.keep(graph, keys, self._silent, self._max_tasks)

    def fetch(self, stage: str, function: Callable[..., Any], calls: Iterable[tuple]) -> list[Any]:
        graph, keys = self._graph(stage, function, calls)
        return self._scheduler.run(graph, keys, keys, self._silent, self._max_tasks)

    def _graph(
        self, stage: str, function: Callable[..., Any], calls: Iterable[tuple]
    ) -> tuple[Graph, list[Any]]:
        model, name = unique_name("model"), unique_name(f"{self._silent.title}-{stage}")
        tasks: Graph = {
            (name, index): Task((name, index), on_one_blas_thread, TaskRef(model), *arguments)
            for index, arguments in enumerate(calls)
        }
        return {model: DataNode(model, function)} | tasks, list(tasks)
