"""The one step: encode a batch, blend its statistics into the memory, update the atoms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from dkcode.fitting.loop import iterate
from dkcode.fitting.schedules import Batch, Schedule
from dkcode.maths.codebooks.base import Codebook, Summariser
from dkcode.maths.operators import OperatorClass
from dkcode.maths.statistics import Anchor, Statistics
from dkcode.records import recorded
from dkcode.runtime.blocks import Block, Blocks


@dataclass(frozen=True)
class Scheme:
    """A coding scheme is a choice of these two."""

    codebook: Codebook
    operators: OperatorClass

    def update_work(self, n_atoms: int, width: int) -> int:
        """About the time that a step takes whatever its rows, in float32 multiply-adds."""
        return n_atoms * width * (256 + 32 * n_atoms * self.codebook.mixes_atoms)


@recorded
@dataclass(frozen=True)
class State:
    """Everything that the next step depends on."""

    atoms: np.ndarray
    #: The atoms as this round began.
    earlier_atoms: np.ndarray
    #: Statistics for `atoms`, by slot of the schedule. Emptied when atoms are moved by hand.
    memory: tuple[Statistics, ...] = ()
    #: The last update, before momentum was added.
    updated_atoms: np.ndarray | None = None
    n_steps: int = 0
    #: The mean loss met in each finished round.
    losses: tuple[float, ...] = ()
    converged: bool = False

    @property
    def statistics(self) -> Statistics:
        return reduce(add, self.memory)

    @property
    def shift(self) -> np.ndarray:
        """How far the atoms have moved in this round."""
        return np.subtract(self.atoms, self.earlier_atoms, dtype=np.float64)


@dataclass(frozen=True)
class Alternation:
    """Fits a scheme to blocks. Full passes and minibatches differ only in the schedule."""

    scheme: Scheme
    blocks: Blocks
    schedule: Schedule
    #: Says after a round whether the fit has converged.
    settled: Callable[[State], bool] | None = None
    #: The number of worst-fitted rows carried, and so of dead atoms that one step can revive.
    n_worst: int = 16
    #: May move atoms after a step, to escape a local optimum. Returns the same array if not.
    escape: Callable[[State], np.ndarray] | None = None
    #: Stands in for the codebook's own, where the atoms do not live in the space of the rows.
    summariser: Callable[[np.ndarray, int], Callable[[Block], Statistics]] | None = None
    #: Stands for earlier rows, beside those of the blocks.
    anchor: Anchor | None = None
    observers: tuple[Callable[[State], None], ...] = ()

    def run(self, atoms: np.ndarray, max_rounds: int) -> State:
        def stop(state: State) -> bool:
            return state.converged or len(state.losses) >= max_rounds

        return iterate(partial(self.step, max_rounds), State(atoms, atoms), stop, self.observers)

    def step(self, max_rounds: int, state: State) -> State:
        which = self.schedule.batch(state.n_steps).blocks
        fresh = self.blocks.reduce(self.summariser_at(state), which)
        if self.anchor:
            fresh += self.anchor.at(state.atoms).scaled(len(which) / len(self.blocks))
        return self.advance(max_rounds, state, fresh)

    def summariser_at(self, state: State) -> Callable[[Block], Statistics]:
        return (self.summariser or self._own_summariser)(state.atoms, self.n_worst)

    def advance(self, max_rounds: int, state: State, fresh: Statistics) -> State:
        """Finish a step, given the statistics of its batch."""
        atoms, slots = state.atoms, dict(enumerate(state.memory))
        batch = self.schedule.batch(state.n_steps)
        if batch.rate < 1 and batch.slot in slots:
            fresh = slots[batch.slot].blended(fresh, batch.rate)
        slots[batch.slot] = fresh
        begins_round = state.n_steps % self.schedule.n_steps == 0
        state = replace(
            state,
            memory=tuple(slots.values()),
            n_steps=state.n_steps + 1,
            earlier_atoms=atoms if begins_round else state.earlier_atoms,
        )
        # Until every slot is filled, the memory speaks for only a part of the data.
        if len(slots) == self.schedule.n_slots:
            state = self._update(state, batch)
        if ends_round := state.n_steps % self.schedule.n_steps == 0:
            state = replace(state, losses=(*state.losses, state.statistics.mean_loss))
        # Moving atoms empties the memory, which several slots take a whole round to fill.
        may_escape = (ends_round or self.schedule.n_slots == 1) and len(state.losses) < max_rounds
        if self.escape and may_escape and (moved := self.escape(state)) is not state.atoms:
            atoms = self.scheme.operators.project(moved)
            return replace(state, atoms=atoms, updated_atoms=None, memory=())
        return replace(state, converged=bool(ends_round and self.settled and self.settled(state)))

    def _own_summariser(self, atoms: np.ndarray, n_worst: int) -> Callable[[Block], Statistics]:
        is_sparse = self.blocks.source.is_sparse
        return partial(_summarise, self.scheme.codebook.summariser(atoms, n_worst, is_sparse))

    def _update(self, state: State, batch: Batch) -> State:
        atoms, memory, total = state.atoms, list(state.memory), state.statistics
        if not total.weight:
            raise ValueError("There is nothing to fit: the rows are all zero, or have no weight.")
        if len(dead := np.flatnonzero(total.usage == 0)):
            memory[batch.slot] = self.scheme.codebook.recode(memory[batch.slot], atoms, dead)
            total = reduce(add, memory)
            if self.scheme.codebook.mixes_atoms and len(rows := total.worst.rows[: len(dead)]):
                atoms = atoms.copy()  # no code uses these atoms, so the statistics still hold
                atoms[dead[: len(rows)]] = self.scheme.operators.adopt(rows)
        atoms = updated = self.scheme.operators.update(atoms, total)
        if batch.momentum and state.updated_atoms is not None:
            move = (updated - state.updated_atoms) * (total.usage > 0)[:, None]
            atoms = self.scheme.operators.project(updated + batch.momentum * move)
        atoms = atoms.astype(state.atoms.dtype, copy=False)
        shift = np.subtract(atoms, state.atoms, dtype=np.float64)
        restated = tuple(part.after(shift) for part in memory)
        return replace(state, atoms=atoms, updated_atoms=updated, memory=restated)


def levelled_off(tol: float, state: State) -> bool:
    """Whether the round's move of the atoms was worth at most `tol` of the loss."""
    statistics, shift = state.statistics, state.shift
    worth = np.vdot(statistics.absorbed(shift), shift)
    return bool(worth <= tol * statistics.loss or not statistics.loss)


def stopped_falling(tol: float, patience: int, state: State) -> bool:
    """Whether the last `patience` rounds lowered the loss by at most `tol` of it, each."""
    earlier, recent = state.losses[:-patience], state.losses[-patience:]
    if not recent[-1]:
        return True
    if earlier:
        return min(earlier) - min(recent) <= patience * tol * min(recent)
    # New codes gain about as much again as the move of the atoms did.
    return len(recent) == 1 and all(state.statistics.usage) and levelled_off(tol / 2, state)


def _summarise(summarise: Summariser, block: Block) -> Statistics:
    return summarise(block.rows, block.weights)
