"""Training on a sample in memory: seeding, a search among local optima, and minibatches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import ClassVar

import numpy as np

from dkcode.fitting.extrapolation import run_extrapolated
from dkcode.fitting.loop import iterate
from dkcode.fitting.schedules import moving_average, shards
from dkcode.fitting.step import Alternation, Scheme, State, stopped_falling
from dkcode.maths.seeding import SEEDINGS
from dkcode.maths.statistics import Anchor
from dkcode.matrices import dense, squared_lengths, unit_rows
from dkcode.runtime.plan import TASK_WORK
from dkcode.runtime.sample import Sample, Weighted

# Moves are judged on this many rows an atom.
_HEAD_ROWS_AN_ATOM = 128
# Multiply-adds, about a fifth of a second, that a stage may always spend.
FREE_WORK = 2**33
_FAILURES_ALLOWED = 5


@dataclass(frozen=True)
class _Search:
    best: State
    n_failures: int = 0
    n_rounds: int = 0


@dataclass(frozen=True)
class SampleFit:
    """The stages of a fit that read only the sample."""

    scheme: Scheme
    sample: Sample
    n_atoms: int
    rng: np.random.Generator
    #: Sees each state that could serve as the model.
    observe: Callable[[State], None]
    anchor: Anchor | None = None
    _least_search_rounds: ClassVar[int] = 20
    #: The rows an atom to which a budget may shrink a batch.
    _least_batch: ClassVar[int] = 4

    @cached_property
    def _row_work(self) -> int:
        return self.scheme.codebook.row_work(self.n_atoms, self.sample.entries)

    @cached_property
    def _block_work(self) -> int:
        """The least that is worth a task, and the K × d sums that it returns."""
        return max(TASK_WORK, 1536 * self.n_atoms * self.sample.shape[1])

    @cached_property
    def _head(self) -> Sample:
        cheap = min(max(FREE_WORK // (500 * self._row_work), 4096), 2**14)
        return self.sample.thinned(max(_HEAD_ROWS_AN_ATOM * self.n_atoms, cheap))

    def _free_rounds(self, part: Sample) -> int:
        """How many rounds over these rows cost too little to matter."""
        update = self.scheme.update_work(self.n_atoms, part.shape[1])
        return FREE_WORK // (len(part) * self._row_work + update)

    def seed(self, method: str, effort: int) -> np.ndarray:
        """Seed from as many rows as a bounded time and memory allow, `effort` times over."""
        affordable = min(2**29 // self._row_work, 2**19 // self.sample.entries)
        n_rows = max(4 * self.n_atoms, min(affordable, max(32 * self.n_atoms, 4096)))
        seed = int(self.rng.integers(2**63))
        pick = partial(_seeds, method, self._as_seen_by_seeding, self.n_atoms, seed)
        rows = self.sample.thinned(effort * n_rows).apply("seed", pick)
        return self.scheme.operators.adopt(rows).astype(rows.dtype)

    @staticmethod
    def _as_seen_by_seeding(part: Weighted) -> Weighted:
        """Codes can scale an atom, so seeds should differ in direction."""
        lengths = squared_lengths(part.rows)
        shares = lengths / (lengths.max() or 1) + 1e-30
        return Weighted(unit_rows(part.rows)[0], part.weights * shares)

    def train(self, atoms: np.ndarray, batch_size: int, tol: float) -> State:
        """Use minibatches, or full passes and trial moves wherever they are the cheaper way."""
        is_small = len(self._head) == len(self.sample) and self._free_rounds(self.sample) >= 20
        state = State(atoms, atoms)
        if not is_small:
            state = self.minibatches(atoms, batch_size)[0]
        is_cheap = is_small or self._free_rounds(self._head) >= self._least_search_rounds
        if is_cheap and self.scheme.codebook.traps_atoms:
            state = self._search(state.atoms)
        if (rounds := min(2 * self._free_rounds(self.sample), 300)) > 8:
            state = self.settle(self.sample, state.atoms, tol, rounds)
        return state

    def _n_blocks(self, part: Sample) -> int:
        return min(len(part) * self._row_work // self._block_work, 32)

    def _alternation(self, part: Sample, settled: Callable[[State], bool]) -> Alternation:
        blocks = part.blocks(self._n_blocks(part))
        return Alternation(self.scheme, blocks, shards(len(blocks), 1), settled, anchor=self.anchor)

    def settle(
        self, part: Sample, atoms: np.ndarray, tol: float = 2e-4, max_rounds: int = 20
    ) -> State:
        alternation = self._alternation(part, partial(stopped_falling, tol, 2))
        return run_extrapolated(alternation, atoms, max_rounds)

    def _move(self, state: State, n_failures: int) -> np.ndarray:
        """Put a badly fitted row in place of an atom that another could stand in for."""
        atoms, statistics = state.atoms.copy(), state.statistics
        if not len(statistics.worst.rows):
            return state.atoms
        gram = atoms.astype(np.float64) @ atoms.T
        gaps = gram.diagonal() + gram.diagonal()[:, None] - 2 * np.abs(gram)
        np.fill_diagonal(gaps, gaps.max() + 1)
        cheapest = np.argsort(statistics.usage * gaps.min(axis=1), kind="stable")
        row = statistics.worst.rows[n_failures % len(statistics.worst.rows)]
        atoms[cheapest[n_failures % len(atoms)]] = self.scheme.operators.adopt(row[None])[0]
        return atoms

    def _search(self, atoms: np.ndarray) -> State:
        """Try moves, each followed by a few full rounds, and keep what helps."""
        affordable_rounds = max(self._free_rounds(self._head), 50)

        def attempt(search: _Search) -> _Search:
            best = search.best
            if (moved := self._move(best, search.n_failures)) is best.atoms:
                return replace(search, n_failures=search.n_failures + 1)
            trial = self.settle(self._head, self.scheme.operators.project(moved))
            n_rounds = search.n_rounds + trial.n_steps
            if trial.losses[-1] < best.losses[-1] * (1 - 1e-3):
                return _Search(trial, 0, n_rounds)
            return _Search(best, search.n_failures + 1, n_rounds)

        def stop(search: _Search) -> bool:
            return search.n_failures > _FAILURES_ALLOWED or search.n_rounds >= affordable_rounds

        self.observe(first := self.settle(self._head, atoms))
        return iterate(attempt, _Search(first), stop, [lambda s: self.observe(s.best)]).best

    def _minibatch_rounds(self, n_steps: int) -> int:
        return max(-(-200 // n_steps), 2)

    def _escape(self, n_steps: int, batch_size: float) -> Callable[[State], np.ndarray] | None:
        """Return what moves atoms between that many minibatches, untried."""
        return None

    def minibatches(
        self, atoms: np.ndarray, batch_size: int, most_rows: float = inf
    ) -> tuple[State, float]:
        """Return the state, and how many rows were encoded: about `most_rows` at most."""
        n_batches = max(round(len(self.sample) / batch_size), 1)
        n_steps, n_rounds = n_batches, self._minibatch_rounds(n_batches)
        if most_rows < n_rounds * len(self.sample):
            # Many small steps get further than a few large ones.
            least = min(
                self._least_batch * self.n_atoms, max(int(most_rows) // 6, 4 * self.n_atoms)
            )
            batch_size = min(batch_size, max(int(most_rows) // 64, least))
            n_batches = max(round(len(self.sample) / batch_size), 1)
            n_all = max(int(most_rows * n_batches / len(self.sample) + 1e-9), 1)
            n_rounds = min(n_rounds, max(n_all // 4, 1))
            n_steps = n_all // n_rounds
        # An even number of blocks a batch keeps pairs of threads busy.
        pairs = min(max(batch_size * self._row_work // (4 * self._block_work), 1), 16)
        is_light = batch_size * self._row_work < TASK_WORK // 2
        n_lanes = 1 if is_light else min(2 * pairs, len(self.sample) // n_batches)
        blocks = self.sample.blocks(n_batches * n_lanes, n_lanes)
        seed, momentum = int(self.rng.integers(2**63)), self.scheme.codebook.momentum
        alternation = Alternation(
            self.scheme,
            blocks,
            moving_average(n_batches, n_lanes, n_steps, n_rounds, seed, momentum),
            escape=self._escape(n_rounds * n_steps, len(self.sample) / n_batches),
            anchor=self.anchor,
            observers=(self.observe,),
        )
        return alternation.run(atoms, n_rounds), n_rounds * n_steps * len(self.sample) / n_batches


def _seeds(
    method: str, view: Callable[[Weighted], Weighted], n_atoms: int, seed: int, part: Weighted
) -> np.ndarray:
    return dense(part.rows[SEEDINGS[method](*view(part), n_atoms, np.random.default_rng(seed))])
