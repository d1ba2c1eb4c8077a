"""Wait for a cluster's workers and results, and say so when nothing can come."""

import asyncio
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import wait
from pkgutil import resolve_name
from typing import Any

import dask
from dask.utils import format_time, parse_timedelta

from dkcode import tuning
from dkcode._version import __version__


class Workers:
    def __init__(self, client: Any) -> None:
        self._client, self._empty_since = client, 0.0
        self._threads: dict[str, int] = {}
        self._called_at = -tuning.ROLL_CALL_SECONDS

    def threads(self) -> dict[str, int]:
        """Each worker's thread count, at most a few seconds old."""
        if time.monotonic() - self._called_at >= tuning.ROLL_CALL_SECONDS:
            self._call_roll()
        return self._threads

    def arrived(self) -> dict[str, Any]:
        """Describe the workers, once there is one."""
        while not (workers := self._client.scheduler_info(n_workers=-1)["workers"]):
            # A task, unlike plain waiting, makes an adaptive cluster grow.
            self.wait([self._client.submit(int, pure=False)], self.threads)
        self.threads()
        return workers

    def wait(self, futures: list[Any], poll: Callable[[], object]) -> None:
        """Return when all have finished, and raise if one has failed."""
        self._wait(futures, poll)
        if failed := [future for future in futures if future.status in ("error", "cancelled")]:
            self.gather(failed[:1], poll)

    def gather(self, futures: list[Any], poll: Callable[[], object]) -> list[Any]:
        """If a worker leaves with a finished result, that is waited for like any other."""
        from distributed import KilledWorker

        async def results() -> Any:
            return await self._client.gather(futures, asynchronous=True)

        gathering = asyncio.run_coroutine_threadsafe(results(), self._client.loop.asyncio_loop)
        try:
            while wait([gathering], tuning.POLL_SECONDS).not_done:
                self._wait(futures, poll)
            return list(gathering.result())
        except KilledWorker as error:  # not retried: after Client.retry, a future can wait for ever
            raise MemoryError(
                f"Workers keep dying while they run {error.task}. The usual cause is lack of "
                "memory: see their logs, and give them more or set a lower --memory-limit. If they "
                "die for other reasons, raise dask's distributed.scheduler.allowed-failures."
            ) from error
        finally:
            gathering.cancel()

    def _wait(self, futures: list[Any], poll: Callable[[], object]) -> None:
        """Return when all have finished, or one has failed."""
        looked_at = free_at = time.monotonic()
        for future in futures:
            while not _ends_soon(future):
                self.threads()
                poll()
                if time.monotonic() - looked_at < tuning.ROLL_CALL_SECONDS:
                    continue
                if any(other.status == "error" for other in futures):
                    return
                paused = self._client.run_on_scheduler(move_stranded, [f.key for f in futures])
                looked_at = time.monotonic()
                if not paused:
                    free_at = looked_at
                elif looked_at - free_at > min(tuning.WORKER_PAUSE_SECONDS, _patience()):
                    raise MemoryError(
                        f"The worker at {paused[0]} stays paused, as its memory is nearly full, "
                        "and no other can do its work. Give the workers more memory, or free some."
                    )

    def _call_roll(self) -> None:
        threads = self._client.nthreads()
        if new := sorted(threads.keys() - self._threads.keys()):
            self._require_our_version(new)
            if new[0].startswith("tls://"):
                self._contain_tls_errors(new)
        self._threads, self._called_at = threads, time.monotonic()
        if threads:
            self._empty_since = 0.0
            return
        patience = _patience()
        if not self._empty_since:
            self._empty_since = self._called_at
            warnings.warn(
                f"The cluster has no workers; waiting up to {format_time(patience)} for one.",
                stacklevel=1,
            )
        if self._called_at - self._empty_since > patience:
            raise TimeoutError(
                f"No worker arrived within {format_time(patience)}. See the queue and the workers' "
                "logs. To wait longer, raise `wait` in the cluster file, or dkcode.worker-timeout."
            )

    def _require_our_version(self, addresses: list[str]) -> None:
        # The function is the standard library's, so it runs where dkcode is missing.
        name = "dkcode:__version__"
        found = self._client.run(resolve_name, name, workers=addresses, on_error="return")
        for address, version in found.items():
            if isinstance(version, ImportError | AttributeError | str) and version != __version__:
                has = f"has dkcode {version}" if isinstance(version, str) else "lacks dkcode"
                raise ImportError(
                    f"The worker at {address} {has}, but this process runs {__version__}. "
                    "Install the same version on every worker and on the scheduler."
                )

    def _contain_tls_errors(self, addresses: list[str]) -> None:
        from dkcode.runtime.tls import contain_errors

        contain_errors()
        self._client.run_on_scheduler(contain_errors)
        self._client.run(contain_errors, workers=addresses, on_error="ignore")  # some may have left


def _patience() -> float:
    return parse_timedelta(dask.config.get("dkcode.worker-timeout", "1h"))


def _ends_soon(future: Any) -> bool:
    try:
        future.done() or future.exception(tuning.POLL_SECONDS)  # waits, and fetches no result
    except TimeoutError:
        return False
    return True


def move_stranded(keys: list[Hashable], dask_scheduler: Any) -> list[str]:
    """On the scheduler, place tasks anew. Return the paused workers that the keys still wait for.

    dask leaves a task with a worker that has paused. And it offers a new worker no task that
    prefers another, even one that has gone.
    """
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
