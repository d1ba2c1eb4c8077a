"""Work on values that stay where tasks run, and are computed again if their worker is lost."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dask.task_spec import DataNode

from dkcode.runtime.executor import Calls, Executor, Kept, Monitor
from dkcode.runtime.run import Run


class OnWorkers(NamedTuple):
    """Each method calls a function once for each tuple of arguments, in tasks named `stage`."""

    executor: Executor
    run: Run

    def keep(
        self, stage: str, function: Any, calls: Iterable[tuple], in_turn: bool = False
    ) -> list[Kept]:
        return self.executor.keep(Calls(function, list(calls)), self._monitor(stage), in_turn)

    def fetch(self, stage: str, function: Callable[..., Any], calls: Iterable[tuple]) -> list[Any]:
        return self.executor.fetch(Calls(function, list(calls)), self._monitor(stage))

    def put(self, stage: str, values: Iterable[Any]) -> list[Kept]:
        """Send values one by one, as dask warns of a large graph."""
        return [self.keep(stage, same, [(DataNode(None, value),)])[0] for value in values]

    def _monitor(self, stage: str) -> Monitor:
        return self.run.stage(stage).monitor(advances=False)


def same(value: Any) -> Any:
    return value
