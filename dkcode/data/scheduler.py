"""Run task graphs on whichever dask scheduler is active."""

import warnings
from collections.abc import Collection, Hashable
from contextlib import nullcontext
from typing import Any
from uuid import uuid4

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, Task, TaskRef

from dkcode.data.budget import Budget, configured_limit, machine_memory
from dkcode.data.progress import Progress

Graph = dict[Hashable, Any]


def unique_name(prefix: str) -> str:
    """Name a group of tasks. A token of the inputs would go stale when a store is rewritten."""
    return f"{prefix}-{uuid4().hex}"


class LocalScheduler:
    """Tasks run from this process: on threads, unless dask is configured otherwise."""

    shares_memory = True

    def __init__(self, get: Any = dask.threaded.get) -> None:
        self._get = get
        self.threads = dask.config.get("num_workers", None) or CPU_COUNT

    def budget(self) -> Budget:
        return Budget(configured_limit() or machine_memory())

    def run(
        self,
        graph: Graph,
        keys: list[Hashable],
        counted: Collection[Hashable],
        progress: Progress,
        max_tasks: int,
    ) -> list[Any]:
        """Compute `keys`, at most `max_tasks` at once, reporting each `counted` task."""
        watched = set(counted)

        def report(key: Hashable, *_: object) -> None:
            if key in watched:
                progress.advance()

        with Callback(posttask=report) if progress.enabled else nullcontext():
            return list(self._get(graph, keys, num_workers=min(self.threads, max_tasks)))

    def keep(
        self, graph: Graph, keys: list[Hashable], progress: Progress, max_tasks: int
    ) -> list[Any]:
        """Compute `keys`, and return graph nodes that stand for the results."""
        return [DataNode(None, value) for value in self.run(graph, keys, keys, progress, max_tasks)]


class ClusterScheduler:
    """Tasks run on the workers of a `distributed` client, whose threads the plan has sized."""

    shares_memory = False

    def __init__(self, client: Any) -> None:
        self._client = client

    def budget(self) -> Budget:
        if not self._client.nthreads():
            warnings.warn("The cluster has no workers yet; waiting for one.", stacklevel=2)
            # A task, unlike plain waiting, makes an adaptive cluster grow.
            self._client.submit(_nothing, pure=False).result()
        limit = configured_limit()
        workers = []
        for worker in self._client.scheduler_info(n_workers=-1)["workers"].values():
            own = worker["memory_limit"] or machine_memory()
            workers.append((min(own, limit or own), worker["nthreads"]))
        return Budget(limit or machine_memory(), tuple(workers))

    def run(
        self,
        graph: Graph,
        keys: list[Hashable],
        counted: Collection[Hashable],
        progress: Progress,
        max_tasks: int,
    ) -> list[Any]:
        if not progress.enabled:
            return list(self._client.get(graph, keys))
        from distributed import as_completed

        # Futures of the counted tasks themselves would hold all their results in memory.
        name = unique_name("progress")
        marks = {(name, i): Task((name, i), _nothing, TaskRef(k)) for i, k in enumerate(counted)}
        results, waiting = self._client.get(graph | marks, [keys, list(marks)], sync=False)
        try:
            for mark in as_completed(waiting, loop=self._client.loop):
                if mark.status != "finished":
                    break
                progress.advance()
            return list(self._client.gather(results))
        finally:
            self._client.cancel([*results, *waiting])

    def keep(
        self, graph: Graph, keys: list[Hashable], progress: Progress, max_tasks: int
    ) -> list[Any]:
        # Unlike scattered data, computed results are made again if their worker dies.
        return list(self._client.get(graph, keys, sync=False))


Scheduler = LocalScheduler | ClusterScheduler


def active_scheduler() -> Scheduler:
    from distributed import Client

    get = get_scheduler() or dask.threaded.get
    owner = getattr(get, "__self__", None)
    return ClusterScheduler(owner) if isinstance(owner, Client) else LocalScheduler(get)


def _nothing(*_: object) -> None:
    return None
