"""k-means on a sample in memory: seeding, a search among local optima, and minibatches."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dkcode.core.moves import Proposals, move_atoms, propose_splits
from dkcode.core.nearest import assign, row_work
from dkcode.core.seeding import greedy_kmeans_plusplus, random_rows
from dkcode.data.plan import TASK_WORK
from dkcode.data.sampling import Sample
from dkcode.solvers.alternation import Alternation, Scheme, State, levelled_off
from dkcode.solvers.loop import iterate
from dkcode.solvers.schedules import moving_average, shards

SEEDINGS = {"k-means++": greedy_kmeans_plusplus, "random": random_rows}

# Splits are judged on this many rows an atom: enough to see a cluster's shape.
_HEAD_ROWS_AN_ATOM = 128
# Neighbours adjust after a move, so it pays even if it seems to cost twice its gain.
_BOLD = 0.5
# Multiply-adds, about a fifth of a second, that a search may always spend.
_FREE_WORK = 2**33
_FAILURES_ALLOWED = 5


def default_batch_size(n_atoms: int, width: int) -> int:
    """With fewer rows an atom, atoms settle on single rows; with less work, threads idle."""
    return max(32 * n_atoms, min(2 * TASK_WORK // row_work(n_atoms, width), 2**14))


@dataclass(frozen=True)
class _Search:
    best: State
    n_failures: int = 0
    n_rounds: int = 0


@dataclass(frozen=True)
class SampleFit:
    """The stages of k-means that read only the sample."""

    scheme: Scheme
    sample: Sample
    n_atoms: int
    rng: np.random.Generator

    @property
    def _row_work(self) -> int:
        return row_work(self.n_atoms, self.sample.rows.shape[1])

    @cached_property
    def _head(self) -> Sample:
        cheap = min(max(_FREE_WORK // (500 * self._row_work), 4096), 2**14)
        return self.sample.thinned(max(_HEAD_ROWS_AN_ATOM * self.n_atoms, cheap))

    def seed(self, method: str, effort: int) -> np.ndarray:
        """Seed from as many rows as a bounded time and memory allow, `effort` times over."""
        affordable = min(2**29 // self._row_work, 2**21 // self.sample.rows.shape[1])
        n_rows = max(4 * self.n_atoms, min(affordable, max(32 * self.n_atoms, 4096)))
        part = self.sample.thinned(effort * n_rows)
        seeds = SEEDINGS[method](part.rows, part.weights, self.n_atoms, self.rng)
        return self.scheme.operators.project(seeds)

    def train(self, atoms: np.ndarray, batch_size: int, search: bool) -> np.ndarray:
        """With `search`, use full passes and trial moves wherever they are the cheaper way."""
        is_small = len(self._head) == len(self.sample)
        if search and (is_small or 200 * len(self._head) * self._row_work <= _FREE_WORK):
            atoms = self._search(atoms)
        if not (search and is_small):
            atoms = self._minibatches(atoms, batch_size)
        # Settling to the last digit pays only where the sample is all of the data.
        rounds = 100 if is_small else min(_FREE_WORK // (len(self.sample) * self._row_work), 100)
        if search and self.sample.is_whole and rounds > 8:
            atoms = self._lloyd(self.sample, atoms, tol=1e-6, max_rounds=rounds).atoms
        return atoms

    def loss(self, atoms: np.ndarray) -> float:
        return self.sample.weights @ assign(self.sample.rows, self.sample.weights, atoms).errors

    def _lloyd(
        self, part: Sample, atoms: np.ndarray, tol: float = 2e-4, max_rounds: int = 20
    ) -> State:
        blocks = part.blocks(min(len(part) * self._row_work // TASK_WORK, 32))
        schedule, settled = shards(len(blocks), 1), partial(levelled_off, tol)
        return Alternation(self.scheme, blocks, schedule, settled).run(atoms, max_rounds)

    def _splits(self, atoms: np.ndarray) -> Proposals:
        head = self._head
        labels = assign(head.rows, head.weights, atoms).labels
        return propose_splits(head.rows, head.weights, labels, atoms)

    def _search(self, atoms: np.ndarray) -> np.ndarray:
        """Try moves, each followed by a few rounds of Lloyd's algorithm, and keep what helps."""
        affordable_rounds = max(_FREE_WORK // (len(self._head) * self._row_work), 50)

        def attempt(search: _Search) -> _Search:
            best = search.best
            gamble = self.rng if search.n_failures else None
            counts, splits = best.statistics.usage, self._splits(best.atoms)
            moved = move_atoms(best.atoms, counts, splits, discount=_BOLD, gamble=gamble)
            if moved is best.atoms and not gamble:
                return replace(search, n_failures=1)
            if moved is best.atoms:  # two atoms are too few for a merge beside a split
                moved = self.seed("k-means++", 1)
            trial = self._lloyd(self._head, self.scheme.operators.project(moved))
            n_rounds = search.n_rounds + trial.n_steps
            if trial.losses[-1] < best.losses[-1] * (1 - 1e-3):
                return _Search(trial, 0, n_rounds)
            return _Search(best, search.n_failures + 1, n_rounds)

        def stop(search: _Search) -> bool:
            return search.n_failures > _FAILURES_ALLOWED or search.n_rounds >= affordable_rounds

        return iterate(attempt, _Search(self._lloyd(self._head, atoms)), stop).best.atoms

    def _minibatches(self, atoms: np.ndarray, batch_size: int) -> np.ndarray:
        n_steps = max(round(len(self.sample) / batch_size), 1)
        n_rounds = max(64 // n_steps, 8)
        # An even number of blocks a batch keeps pairs of threads busy.
        pairs = min(max(batch_size * self._row_work // (4 * TASK_WORK), 1), 16)
        is_light = batch_size * self._row_work < TASK_WORK // 2
        blocks = self.sample.blocks(n_steps * (1 if is_light else 2 * pairs))
        # An average remembers about one round at most; a batch that is the whole needs none.
        last_rate = max(0.1, 1 / n_steps)
        seed = int(self.rng.integers(2**63))
        schedule = moving_average(len(blocks), n_steps, n_rounds, last_rate, seed)
        # Five rounds end in moves. The last is cautious, and leaves time to settle.
        discounts = {n_rounds * eighth // 8: _BOLD for eighth in range(1, 5)}
        discounts[n_rounds * 5 // 8] = 1.0

        def escape(state: State) -> np.ndarray:
            if len(state.losses) not in discounts:
                return state.atoms
            statistics = state.statistics
            counts = statistics.usage * (self._head.weights.sum() / statistics.weight)
            splits = self._splits(state.atoms)
            return move_atoms(state.atoms, counts, splits, discount=discounts[len(state.losses)])

        return Alternation(self.scheme, blocks, schedule, escape=escape).run(atoms, n_rounds).atoms
