"""What a fit has finished, so that another process can go on from there.

A fit is a fixed sequence of loops, some inside others. Each loop holds one entry: its latest state.
A finished step drops the entries of the loops inside it. A resumed fit runs the same code, and
each loop starts from its entry.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dkcode.io.sources import Source
from dkcode.records import recorded
from dkcode.runtime.budget import Budget
from dkcode.runtime.clock import Clock
from dkcode.runtime.plan import BudgetError, Demand, Plan, make_plan

State = TypeVar("State")
#: Work goes on for this many times as long as it takes to keep its result.
THRIFT = 100


class Journal:
    """Counts a fit's reads and holds its clock. This kind keeps no entry."""

    is_kept = False

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock, self.rows_read = clock or Clock(), 0

    def follow(self, rng: np.random.Generator) -> None:
        """Keep this generator's state with every entry."""

    def resume(self, name: str, first: State) -> tuple[State, Callable[[Any], None]]:
        """Return the state from which a loop starts, and the observer of its steps."""
        return first, _ignore

    def resume_gathered(
        self, name: str, gather: Callable[[State], Any]
    ) -> tuple[Any, Callable[[State], None]]:
        """For a state that lies on the workers, and is fetched only as often as that is cheap.

        Return what `gather` last gave, or None. No loop may run inside this one's steps.
        """
        saved, record = self.resume(name, None)
        due = time.monotonic()

        def observe(state: State) -> None:
            nonlocal due
            if self.is_kept and (start := time.monotonic()) >= due:
                gathered = gather(state)
                due = start + THRIFT * (time.monotonic() - start)
                record(gathered)

        return saved, observe

    def stage(self, name: str, work: Callable[[], State]) -> State:
        """A loop of one step."""
        result: Any
        result, record = self.resume(name, None)
        if result is None:
            record(result := work())
        return result

    def plan(self, rows: Source, weights: Source | None, demand: Demand, budget: Budget) -> Plan:
        return make_plan(rows, weights, demand, budget)


@recorded
class Entry(NamedTuple):
    name: str
    state: Any  # None until the first step is done
    rows_read: int
    generators: list[Any]


class KeptJournal(Journal):
    """`changed` is called after each step. The entries are whole at any moment."""

    is_kept = True

    def __init__(self, entries: list[Entry], changed: Callable[[], None]) -> None:
        super().__init__()
        self.entries, self._changed, self._place = entries, changed, 0
        self._generators: list[np.random.BitGenerator] = []

    def follow(self, rng: np.random.Generator) -> None:
        self._generators.append(rng.bit_generator)

    def resume(self, name: str, first: State) -> tuple[State, Callable[[Any], None]]:
        place, self._place = self._place, self._place + 1
        if place == len(self.entries):
            self.entries.append(self._entry(name, None))
        entry = self.entries[place]
        if entry.name != name:
            raise ValueError(
                f"The checkpoint is at the stage {entry.name!r}, where this fit is at {name!r}. "
                "Delete it to start again."
            )
        self.rows_read = entry.rows_read
        for generator, state in zip(self._generators, entry.generators, strict=True):
            generator.state = state

        def record(state: Any) -> None:
            self.entries[place:] = [self._entry(name, state)]
            self._place = place + 1
            self._changed()

        return first if entry.state is None else entry.state, record

    def plan(self, rows: Source, weights: Source | None, demand: Demand, budget: Budget) -> Plan:
        """Keep the first plan, and the first refusal too: a solver may have been chosen by it."""
        saved: Any
        saved, record = self.resume("plan", None)
        if isinstance(saved, str):
            raise BudgetError(saved)
        try:
            plan = make_plan(rows, weights, demand, budget, like=saved)
        except BudgetError as error:
            if saved:
                raise MemoryError(f"The checkpoint was planned for more memory. {error}") from None
            record(str(error))
            raise
        if not saved:
            record((list(plan.edges), plan.sample_rows))
        return plan

    def _entry(self, name: str, state: Any) -> Entry:
        return Entry(name, state, self.rows_read, [each.state for each in self._generators])


def _ignore(state: object) -> None:
    return None
