"""The one step (encode a batch, blend in its sums, update the atoms), its driver, and its ends."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import add
from typing import Any, NamedTuple

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu.sums import combination, difference
from dkcode.fitting.schedules import Batch, Schedule
from dkcode.maths.objectives import Objective
from dkcode.maths.statistics import Anchor, Statistics
from dkcode.runtime import Blocks, Observer, Run


class State(NamedTuple):
    """Everything that the next step depends on."""

    atoms: np.ndarray
    #: The atoms as this round began.
    earlier_atoms: np.ndarray
    #: Sums for `atoms`, by slot of the schedule. Emptied when an escape moves the atoms.
    memory: tuple[Statistics, ...] = ()
    #: The last update, before momentum was added.
    updated_atoms: np.ndarray | None = None
    n_steps: int = 0
    #: The mean loss met in each finished round, and the atoms that met the lowest.
    losses: tuple[float, ...] = ()
    best_atoms: np.ndarray | None = None
    converged: bool = False
    #: A step at which an escape has chosen to act again.
    next_escape: int | None = None
    #: If `atoms` were extrapolated: the state before that, and how far the next leap may go.
    before_leap: State | None = None
    reach: float | None = None

    @classmethod
    def at(cls, atoms: np.ndarray) -> State:
        return cls(atoms, atoms)

    @property
    def statistics(self) -> Statistics:
        return reduce(add, self.memory)

    @property
    def shift(self) -> np.ndarray:
        """How far the atoms have moved in this round."""
        return difference(self.atoms, self.earlier_atoms)


@dataclass(frozen=True)
class Alternation:
    """The rule of one fit's steps. Full passes and minibatches differ only in the schedule."""

    objective: Objective
    schedule: Schedule
    max_steps: int
    #: The number of worst-fitted rows carried, and so of dead atoms that one step can revive.
    n_worst: int
    #: Says after a round whether the fit has converged.
    settled: Callable[[State], bool] | None = None
    #: May give a state other atoms after a step, to leave a local optimum.
    escape: Callable[[State], State] | None = None
    #: After this many rounds, the fit goes on only to make up for an escape.
    enough_rounds: float = inf

    def is_finished(self, state: State) -> bool:
        is_calm = self.knows_all_rows(state) and self.ends_round(state)
        has_enough = is_calm and len(state.losses) >= self.enough_rounds
        return state.converged or state.n_steps >= self.max_steps or has_enough

    def ends_round(self, state: State) -> bool:
        return state.n_steps % self.schedule.steps_a_round == 0

    def knows_all_rows(self, state: State) -> bool:
        """Until every slot is filled, the memory speaks for only a part of the data."""
        return len(state.memory) == self.schedule.n_slots

    def advance(self, state: State, fresh: Statistics) -> State:
        """Take a step, given the sums of its batch. It reads nothing."""
        slots, batch = dict(enumerate(state.memory)), self.schedule.batch(state.n_steps)
        if batch.rate < 1 and batch.slot in slots:
            fresh = slots[batch.slot].blended(fresh, batch.rate)
        state = state._replace(
            memory=tuple((slots | {batch.slot: fresh}).values()),
            n_steps=state.n_steps + 1,
            earlier_atoms=state.atoms if self.ends_round(state) else state.earlier_atoms,
        )
        if self.knows_all_rows(state):
            state = self._update(state, batch)
        if ends_round := self.ends_round(state):
            losses = (*state.losses, state.statistics.mean_loss)
            best = state.earlier_atoms if losses[-1] == min(losses) else state.best_atoms
            state = state._replace(losses=losses, best_atoms=best)
        # An escape empties the memory, which several slots take a whole round to fill.
        has_time = len(state.losses) < self.max_steps // self.schedule.steps_a_round
        if self.escape and has_time and (ends_round or self.schedule.n_slots == 1):
            atoms, state = state.atoms, self.escape(state)
            if state.atoms is not atoms:
                atoms = self.objective.operators.project(state.atoms)
                return state._replace(atoms=atoms, updated_atoms=None, memory=())
        is_settled = ends_round and self.settled and self.settled(state)
        return state._replace(converged=True) if is_settled else state

    def _update(self, state: State, batch: Batch) -> State:
        memory, total = list(state.memory), state.statistics
        if not total.weight:
            raise ValueError("There is nothing to fit: the rows are all zero, or have no weight.")
        if len(dead := (total.usage == 0).nonzero()[0]):
            memory[batch.slot] = self.objective.recode(memory[batch.slot], state.atoms, dead)
            total = reduce(add, memory)
        atoms = updated = self.objective.update(state.atoms, total)
        if batch.momentum and state.updated_atoms is not None:
            move, momenta = (
                difference(updated, state.updated_atoms),
                batch.momentum * (total.usage > 0),
            )
            atoms = self.objective.operators.project(combination(1, updated, momenta, move))
        atoms = atoms.astype(state.atoms.dtype, copy=False)
        shift = difference(atoms, state.atoms)
        restated = tuple(part.after(shift) for part in memory)
        return state._replace(atoms=atoms, updated_atoms=updated, memory=restated)


class Extrapolation(Alternation):
    """Full rounds, each from a little beyond where the last ended (Ang and Gillis, 2019).

    A round that raises the loss is taken back. The result is the last state's `before_leap`.
    """

    def advance(self, state: State, fresh: Statistics) -> State:
        before, reach = state.before_leap or state, state.reach or tuning.FIRST_REACH
        after = super().advance(before._replace(atoms=state.atoms), fresh)
        if before.losses and after.losses[-1] > before.losses[-1]:
            has_leapt = state.atoms is not before.atoms
            kept = before._replace(n_steps=after.n_steps, converged=not has_leapt)
            return kept._replace(before_leap=kept, reach=reach / tuning.REACH_SHRINKAGE)
        beyond = after.atoms + (reach if before.losses else 0.0) * (after.atoms - before.atoms)
        atoms = self.objective.operators.project(beyond).astype(after.atoms.dtype, copy=False)
        reach = min(tuning.REACH_GROWTH * reach, 1)
        return after._replace(atoms=atoms, before_leap=after, reach=reach)


#: Given some fits' rules and atoms, and the numbers of a batch's blocks, returns each fit's sums.
Read = Callable[[list[tuple[Alternation, np.ndarray]], Sequence[int]], Sequence[Statistics]]


def alternate(
    rules: Sequence[Alternation],
    starts: Sequence[np.ndarray],
    read: Read,
    run: Run,
    observers: Iterable[Observer] = (),
) -> list[State]:
    """Step each fit until it is finished. The fits have one schedule, and share every read."""

    def unfinished(states: list[State]) -> list[int]:
        return [i for i, state in enumerate(states) if not rules[i].is_finished(state)]

    def step(states: list[State]) -> list[State]:
        live, states = unfinished(states), list(states)
        batch = rules[0].schedule.batch(states[live[0]].n_steps)
        sums = read([(rules[i], states[i].atoms) for i in live], batch.blocks)
        for i, fresh in zip(live, sums, strict=True):
            states[i] = rules[i].advance(states[i], fresh)
        return states

    first = [State.at(atoms) for atoms in starts]
    return run.iterate(step, first, lambda states: not unfinished(states), observers)


def reader(blocks: Blocks, run: Run, anchor: Anchor | None = None) -> Read:
    """An `anchor` stands for earlier rows. Each batch gets its share of it."""

    def read(fits: list[tuple[Alternation, np.ndarray]], which: Sequence[int]) -> Any:
        sparse = blocks.source.is_sparse
        each = [rule.objective.summariser(atoms, rule.n_worst, sparse) for rule, atoms in fits]
        found = blocks.reduce_each(each, run, which)
        if not anchor:
            return found
        earlier = (anchor.at(atoms).scaled(len(which) / len(blocks)) for _, atoms in fits)
        return list(map(add, found, earlier, strict=True))

    return read


def levelled_off(tol: float, state: State) -> bool:
    """Whether the round's move of the atoms was worth at most `tol` of the loss."""
    statistics, shift = state.statistics, state.shift
    worth = np.vdot(statistics.absorbed(shift), shift)
    return bool(worth <= tol * statistics.loss or not statistics.loss)


def stopped_falling(tol: float, state: State, patience: int = 1) -> bool:
    """Whether the last `patience` rounds lowered the loss by at most `tol` of it, each."""
    earlier, recent = state.losses[:-patience], state.losses[-patience:]
    if not recent[-1]:
        return True
    if earlier:
        return min(earlier) - min(recent) <= patience * tol * min(recent)
    # New codes gain about as much again as the move of the atoms did.
    return len(recent) == 1 and all(state.statistics.usage) and levelled_off(tol / 2, state)


def has_little_left(tol: float, state: State) -> bool:
    """Whether the loss falls ever more slowly, and so will fall by at most `tol` of it in all."""
    losses, least = state.losses, tuning.LEAST_TREND_ROUNDS
    if not losses[-1] or (losses[2:] and stopped_falling(tuning.NO_GAIN * tol, state)):
        return True

    def is_fading(span: int) -> bool:
        first, middle, last = losses[-2 * span - 1 :: span]
        earlier, later = (first - middle) / last, (middle - last) / last
        # If the gains go on shrinking alike, they add up to later² / (earlier − later).
        return later * later <= tol * (earlier - later) and later <= least * tol

    return len(losses) > 2 * least and is_fading(least) and is_fading(max(len(losses) // 4, least))


def barely_moved(tol: float, state: State) -> bool:
    """scikit-learn's rule: the squared shift is at most `tol` times the mean column variance."""
    statistics, shift = state.statistics, state.shift
    atoms, shares = state.atoms.astype(np.float64), statistics.usage / statistics.weight
    within = max(statistics.mean_loss - shares @ np.square(shift).sum(axis=1), 0)
    variance = within + shares @ np.square(atoms - shares @ atoms).sum(axis=1)
    rounding = 1e-30 * np.vdot(atoms, atoms) + 1e-26 * statistics.mean_loss
    return bool(np.vdot(shift, shift) <= tol * variance / atoms.shape[1] + rounding)
