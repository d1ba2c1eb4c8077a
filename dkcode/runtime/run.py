"""A job's progress, clock and checkpoint, and the one loop.

A resumed fit runs the same code, and each stage starts from the journal's entry under its key. Keys
are paths, such as "start 0/refine/pass". A new entry replaces those inside it and after it.
"""

import time
from collections.abc import Callable, Iterable
from copy import copy
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np

from dkcode import threads, tuning
from dkcode.runtime.cluster import active_executor
from dkcode.runtime.executor import Executor
from dkcode.runtime.graphs import Monitor
from dkcode.runtime.progress import Progress


class Entry(NamedTuple):
    """A stage's latest state, with the fit's reads and its generator's state at that moment."""

    state: Any
    rows_read: int
    generator: Any


class Journal:
    """Counts a fit's reads. Given `changed`, it keeps entries too, and calls that after each."""

    def __init__(
        self, entries: dict[str, Entry] | None = None, changed: Callable[[], None] | None = None
    ) -> None:
        self.entries, self._changed, self.is_kept = entries or {}, changed, changed is not None
        self.rows_read = 0
        self._entered: set[str] = set()
        self._has_recorded = False

    def enter(self, key: str) -> Entry | None:
        if key in self._entered:
            raise RuntimeError(f"Two stages have the key {key!r}. Give one its own with run.part.")
        self._entered.add(key)
        return self.entries.get(key)

    def record(self, key: str, entry: Entry) -> None:
        assert self._changed
        self._entered = {name for name in self._entered if not name.startswith(f"{key}/")}
        # Later stages went on from an earlier state. A pass only reads, so it outdates none.
        kept = self.entries.keys() if key.rpartition("/")[2] == "pass" else self._entered
        earlier = {name: own for name, own in self.entries.items() if name in kept}
        self.entries = earlier | {key: entry}  # at once, so that a signal finds the entries whole
        self._has_recorded = True
        self._changed()

    # A stage that runs in another process has a journal of its own.

    def ahead(self) -> Journal:
        """The entries of the stages that have not begun, in portable form."""
        other = Journal({key: own for key, own in self.entries.items() if key not in self._entered})
        other.rows_read = self.rows_read
        return other

    def anew(self, changed: Callable[[], None]) -> Journal:
        """The same entries, for stages that begin again."""
        other = Journal(self.entries, changed)
        other.rows_read = self.rows_read
        return other

    def portable(self) -> Journal:
        other = copy(self)
        other._changed = None
        return other

    def adopt(self, other: Journal, has_ended: bool) -> None:
        """Take what has become of the entries that were `ahead`."""
        if not self._changed:
            return
        earlier = {key: own for key, own in self.entries.items() if key in self._entered}
        self._entered |= other._entered if has_ended else set()
        if other._has_recorded:
            self.entries = earlier | other.entries
            self._changed()


type Observer[State] = Callable[[State], None]


def ignore(state: object) -> None:
    """The observer of what nobody follows."""


class OutOfTime(Exception):
    """Unwinds to `Clock.best_effort`."""


class Clock:
    def __init__(self) -> None:
        self._deadline = inf
        self._so_far: Callable[[], Any] | None = None
        #: For the fit to raise again, once the estimator has taken the result so far.
        self.interruption: KeyboardInterrupt | None = None

    def limit(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def offer(self, so_far: Callable[[], Any] | None) -> None:
        """Say how to get a result if the work ends now. Without one, time never runs out."""
        self._so_far = so_far

    def check(self) -> None:
        if self._so_far and self.seconds_left < 0:
            raise OutOfTime

    def best_effort[State](self, work: Callable[[], State]) -> State:
        """Return the work's result; or, if time runs out or the user interrupts, that so far."""
        try:
            return work()
        except (OutOfTime, KeyboardInterrupt) as reason:
            so_far, self._so_far = self._so_far, None
            if not so_far:
                raise
            if isinstance(reason, KeyboardInterrupt):
                self.interruption = reason
            return so_far()
        finally:
            self._so_far = None


class Run:
    """Passed to all that reads rows. Its stages are copies that differ in `key` and `name`.

    As a context manager, it lends this process's threads to the code within. Then it closes its
    progress bar, and frees what it left on the workers.
    """

    def __init__(
        self,
        title: str,
        journal: Journal | None = None,
        is_silent: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self.executor = executor or active_executor()
        self.clock, self.journal = Clock(), journal or Journal()
        self.progress = Progress(title, self.executor.dashboard_link, is_silent)
        #: The stage's place in a checkpoint, and what the progress bar and the dashboard call it.
        self.key, self.name = "", "pass"
        #: A fit's generator, whose state is kept with each entry of the checkpoint.
        self.rng: Any = None
        self._is_verbose = False

    def stage(self, name: str) -> Self:
        return self._with(key=self.part(name).key, name=name)

    def named(self, name: str) -> Self:
        """The same stage, shown under another name."""
        return self._with(name=name)

    def part(self, key: str) -> Self:
        """A stage that is shown under this one's name."""
        return self._with(key=f"{self.key}/{key}".lstrip("/"))

    def aside(self) -> Self:
        """For work that no checkpoint keeps, and whose reads are not the fit's passes."""
        return self._with(journal=Journal())

    def of_fit(self, rng: np.random.Generator, is_verbose: bool) -> Self:
        return self._with(rng=rng, _is_verbose=is_verbose or self._is_verbose)

    def next_seed(self) -> int:
        return int(self.rng.integers(2**63))

    def iterate[State](
        self,
        step: Callable[[State], State],
        state: State,
        stop: Callable[[State], bool],
        observers: Iterable[Observer] = (),
    ) -> State:
        """Take steps until `stop` holds, from `state` or from where the checkpoint stands.

        Steps return new states and change no old one. Observers see the first state too.
        """
        state, record = self.resume(state)
        while True:
            for observe in observers:
                observe(state)
            if stop(state):
                return state
            record(state := step(state))

    def once[State](self, work: Callable[[Self], State]) -> State:
        """Do this stage's work, unless the checkpoint has its result."""
        result: Any
        result, record = self.resume(None)
        if result is None:
            record(result := work(self))
        return result

    def resume(self, first: Any) -> tuple[Any, Observer]:
        """Return the state from which this stage starts, and what records a later one."""
        if not self.journal.is_kept:
            return first, ignore
        if entry := self.journal.enter(self.key):
            first, self.journal.rows_read, self.rng.bit_generator.state = entry
        return first, self._record

    def resume_from_workers(self, fetch: Callable[[Any], Any]) -> tuple[Any, Observer]:
        """The same for a state that lies on the workers, and is fetched only while that is cheap.

        What is returned is what `fetch` last gave, or None.
        """
        saved, record = self.resume(None)
        due = time.monotonic()

        def record_if_due(state: Any) -> None:
            nonlocal due
            if self.journal.is_kept and (start := time.monotonic()) >= due:
                fetched = fetch(state)
                due = start + tuning.WORK_PER_CHECKPOINT * (time.monotonic() - start)
                record(fetched)

        return saved, record_if_due

    def report(self, iteration: int, loss: float) -> None:
        self.progress.note = f"loss {loss:.6g}"
        if self._is_verbose:
            self.progress.log(f"iteration {iteration}, loss {loss:.6g}")

    def monitor(self, advances: bool = True) -> Monitor:
        """For this stage's tasks. Those that read no block do not move the progress bar."""
        return Monitor(self.progress, self.name, self.clock.check, advances)

    def __enter__(self) -> Self:
        self._threads = threads.using(self.executor.own_threads)
        self._threads.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.__exit__()
        self.executor.release()
        self.progress.close()

    def _record(self, state: Any) -> None:
        entry = Entry(state, self.journal.rows_read, self.rng.bit_generator.state)
        self.journal.record(self.key, entry)

    def _with(self, **changes: Any) -> Self:
        other = object.__new__(type(self))  # copy() is slow enough to show in small fits
        other.__dict__ = vars(self) | changes
        return other
