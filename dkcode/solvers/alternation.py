"""The one step: encode a batch, blend its statistics into the memory, update the atoms."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from dkcode.core.codebooks import Codebook
from dkcode.core.operators import OperatorClass
from dkcode.core.statistics import Statistics
from dkcode.data.blocks import Block, Blocks
from dkcode.solvers.loop import iterate
from dkcode.solvers.schedules import Schedule


@dataclass(frozen=True)
class Scheme:
    """A coding scheme is a choice of these two."""

    codebook: Codebook
    operators: OperatorClass


@dataclass(frozen=True)
class State:
    """Everything that the next step depends on."""

    atoms: np.ndarray
    #: The atoms as this round began.
    earlier_atoms: np.ndarray
    #: Statistics for `atoms`, by slot of the schedule. Emptied when atoms are moved by hand.
    memory: tuple[Statistics, ...] = ()
    n_steps: int = 0
    #: The mean loss met in each finished round.
    losses: tuple[float, ...] = ()
    converged: bool = False

    @property
    def statistics(self) -> Statistics:
        return reduce(add, self.memory)


#: Says from a round's statistics, its final atoms and their shift whether the fit has converged.
Settled = Callable[[Statistics, np.ndarray, np.ndarray], bool]


@dataclass(frozen=True)
class Alternation:
    """Fits a scheme to blocks. Full passes and minibatches differ only in the schedule."""

    scheme: Scheme
    blocks: Blocks
    schedule: Schedule
    settled: Settled | None = None
    #: The number of worst-fitted rows carried, and so of dead atoms that one step can revive.
    n_worst: int = 16
    #: May move atoms after a round, to escape a local optimum. Returns the same array if not.
    escape: Callable[[State], np.ndarray] | None = None

    def run(
        self, atoms: np.ndarray, max_rounds: int, observers: Iterable[Callable[[State], None]] = ()
    ) -> State:
        def stop(state: State) -> bool:
            return state.converged or len(state.losses) >= max_rounds

        return iterate(partial(self.step, max_rounds), State(atoms, atoms), stop, observers)

    def step(self, max_rounds: int, state: State) -> State:
        atoms, slots = state.atoms, dict(enumerate(state.memory))
        batch = self.schedule.batch(state.n_steps)
        summarise = partial(_summarise, self.scheme.codebook, atoms, self.n_worst)
        fresh = self.blocks.reduce(summarise, batch.blocks)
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
            state = self._update(state, batch.slot)
        if state.n_steps % self.schedule.n_steps == 0:
            state = self._end_round(state, may_escape=len(state.losses) + 1 < max_rounds)
        return state

    def _update(self, state: State, slot: int) -> State:
        memory, total = list(state.memory), state.statistics
        if not total.weight:
            raise ValueError("There is nothing to fit: the rows are all zero, or have no weight.")
        if len(dead := np.flatnonzero(total.usage == 0)):
            memory[slot] = self.scheme.codebook.revive(memory[slot], state.atoms, dead)
            total = reduce(add, memory)
        atoms = self.scheme.operators.update(state.atoms, total)
        shift = np.subtract(atoms, state.atoms, dtype=np.float64)
        return replace(state, atoms=atoms, memory=tuple(part.after(shift) for part in memory))

    def _end_round(self, state: State, may_escape: bool) -> State:
        total = state.statistics
        state = replace(state, losses=(*state.losses, total.mean_loss))
        if self.escape and may_escape and (moved := self.escape(state)) is not state.atoms:
            atoms = self.scheme.operators.project(moved)
            return replace(state, atoms=atoms, memory=())
        if self.settled is None:
            return state
        shift = np.subtract(state.atoms, state.earlier_atoms, dtype=np.float64)
        return replace(state, converged=self.settled(total, state.atoms, shift))


def levelled_off(tol: float, statistics: Statistics, atoms: np.ndarray, shift: np.ndarray) -> bool:
    """Whether the round's move of the atoms was worth at most `tol` of the loss."""
    return bool(np.vdot(statistics.absorbed(shift), shift) <= tol * statistics.loss)


def _summarise(codebook: Codebook, atoms: np.ndarray, n_worst: int, block: Block) -> Statistics:
    return codebook.summarise(block.rows, block.weights, atoms, n_worst)
