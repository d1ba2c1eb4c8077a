"""The stages that read only the sample: seeding, minibatches, and a search among local optima."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from dkcode import tuning
from dkcode.fitting import step
from dkcode.fitting.problem import Problem, Trained
from dkcode.fitting.schedules import moving_average, shards
from dkcode.fitting.step import Alternation, Extrapolation, State
from dkcode.maths.objectives import Objective
from dkcode.maths.seeding import SEEDINGS
from dkcode.maths.statistics import Anchor
from dkcode.matrices import dense, squared_lengths, unit_rows
from dkcode.runtime import Run, Sample, Weighted, ignore


class Search(NamedTuple):
    best: State
    n_failures: int = 0
    n_rounds: int = 0


@dataclass(frozen=True)
class Trainer:
    """For any objective. `kmeans.py` overrides the moves, and `nmf.py` the start."""

    problem: Problem
    sample: Sample
    run: Run
    #: Sees each state that could serve as the model.
    observe: Callable[[State], None] = ignore
    #: In a stream, it stands for earlier rows beside those of the sample.
    anchor: Anchor | None = None
    #: Scales the work that counts as free, and that of a minibatch.
    effort: float = 1.0

    def seed(self, method: str, effort: int = 1) -> np.ndarray:
        """Pick rows of the sample as atoms, from `effort` times as many rows as usual."""
        n_atoms, run = self.problem.n_atoms, self.run
        n_rows = effort * tuning.seeding_rows(n_atoms, self._row_work, self.sample.entries)
        part, rng = self.sample.thinned(n_rows).held, np.random.default_rng(run.next_seed())
        rows = dense(part.rows[SEEDINGS[method](*self._as_seen_by_seeding(part), n_atoms, rng)])
        return self.objective.operators.adopt(rows).astype(rows.dtype)

    def train_thoroughly(self, atoms: np.ndarray) -> Trained:
        """Take minibatches; and try moves and take full rounds, as far as those cost little."""
        state, free_rounds = State.at(atoms), self._free_rounds(self.sample)
        stages, is_small = self.problem.stages, self._is_small
        if not is_small:
            state, _ = self._minibatches(atoms, self._batch_rows)
        is_cheap = is_small or self._free_rounds(self._search_rows) >= stages.rounds_to_search
        if is_cheap and self.objective.codebook.traps_atoms:
            state = self._search(state.atoms)
        if n_rounds := tuning.final_rounds(free_rounds):
            tol = self.problem.tol / (stages.whole_sample_precision if self.sample.is_whole else 1)
            state = self.settle("settle", self.sample, state.atoms, tol, n_rounds)
        return Trained(state)

    def train_on_minibatches(self, atoms: np.ndarray) -> Trained:
        """Take only minibatches, within the budget of passes."""
        least = len(self.sample) // tuning.MOST_MINIBATCHES
        size = self.problem.batch_size or max(self._batch_rows, least)
        n_rows, budget = self.sample.origin.n_weighted, self.problem.stages.pass_budget
        state, n_encoded = self._minibatches(atoms, size, (budget or inf) * n_rows)
        return Trained(state, n_encoded / n_rows)

    def loss_of(self, start: Trained) -> float:
        """On the whole sample."""
        blocks = self.sample.blocks(tuning.COMPARISON_BLOCKS, self.run)
        scorer = self.objective.scorer(start.state.atoms, blocks.source.is_sparse, False)
        return float(blocks.reduce(scorer, self.run).total)

    def settle(
        self,
        key: str,
        part: Sample,
        atoms: np.ndarray,
        tol: float,
        most: int,
        is_shown: bool = False,
    ) -> State:
        """Take at most `most` full rounds on a part of the sample. `key` names them.

        A fit that ends early may return a state that `is_shown`.
        """
        run = self.run.part(key)
        blocks = part.for_steps(1, max(self._n_blocks(part), 1), self._row_work, run)
        kind, settled = self._settling(tol)
        rule = kind(self.objective, shards(len(blocks), 1), most, tuning.WORST_ROWS, settled)
        observers = [lambda one: self.observe(one[0].before_leap or one[0])] if is_shown else []
        read = step.reader(blocks, run, self.anchor)
        (state,) = step.alternate([rule], [atoms], read, run, observers)
        return state.before_leap or state

    @cached_property
    def objective(self) -> Objective:
        return self.for_steps(self.problem.objective.on_sample()[0], self.problem.tol)

    def _minibatches(self, atoms: np.ndarray, size: int, most: float = inf) -> tuple[State, float]:
        """Return the state, and how many rows were encoded: about `most` at most."""
        n_rows, run = len(self.sample), self.run.part("minibatches")
        n_batches = a_round = max(round(n_rows / size), 1)  # the batches, and the steps of a round
        n_rounds = self._minibatch_rounds(a_round)
        if most < n_rounds * n_rows:  # then take smaller batches, in rounds that leave some out
            least = self.problem.stages.least_rows_an_atom
            size = min(size, tuning.batch_size_within(int(most), self.problem.n_atoms, least))
            n_batches = max(round(n_rows / size), 1)
            affordable = max(int(most * n_batches / n_rows + 1e-9), 1)
            n_rounds = min(n_rounds, max(affordable // tuning.LEAST_STEPS_A_ROUND, 1))
            a_round = affordable // n_rounds
        n_groups = tuning.blocks_a_batch(size * self._row_work, self._block_work)
        n_groups = min(n_groups, n_rows // n_batches)
        blocks = self.sample.for_steps(n_batches, n_groups, self._row_work, run)
        momentum, n_steps = self.objective.codebook.momentum, n_rounds * a_round
        schedule = moving_average(n_batches, n_groups, a_round, n_rounds, run.next_seed(), momentum)
        escape = self._escape(n_steps, n_rows / n_batches)
        rule = Alternation(self.objective, schedule, n_steps, tuning.WORST_ROWS, escape=escape)
        read, observers = step.reader(blocks, run, self.anchor), [lambda one: self.observe(*one)]
        (state,) = step.alternate([rule], [atoms], read, run, observers)
        return state, n_steps * n_rows / n_batches

    def _search(self, atoms: np.ndarray, patience: int | None = None) -> State:
        """Try moves, each followed by a few full rounds, and keep what helps."""
        most_failures = tuning.SEARCH_FAILURES if patience is None else patience
        most_rounds = max(self._free_rounds(self._search_rows), tuning.LEAST_SEARCH_ROUNDS)

        def settled(key: str, atoms: np.ndarray) -> State:
            return self.settle(key, self._search_rows, atoms, tuning.TRIAL_TOL, tuning.TRIAL_ROUNDS)

        def attempt(search: Search) -> Search:
            best, n_failures, n_rounds = search
            if (moved := self._move(best, n_failures)) is best.atoms:
                return Search(best, n_failures + 1, n_rounds)
            trial = settled("search/trial", self.objective.operators.project(moved))
            if trial.losses[-1] < best.losses[-1] * (1 - tuning.TRIAL_GAIN):
                return Search(trial, 0, n_rounds + trial.n_steps)
            return Search(best, n_failures + 1, n_rounds + trial.n_steps)

        def stop(search: Search) -> bool:
            return search.n_failures > most_failures or search.n_rounds >= most_rounds

        first, observers = Search(settled("before search", atoms)), [lambda s: self.observe(s.best)]
        return self.run.part("search").iterate(attempt, first, stop, observers).best

    @cached_property
    def _search_rows(self) -> Sample:
        """The part of the sample on which moves are judged."""
        n_rows = tuning.search_rows(self.problem.n_atoms, self._row_work)
        return self.sample.thinned(n_rows)

    @cached_property
    def _row_work(self) -> int:
        return self.objective.codebook.row_work(self.problem.n_atoms, self.sample.entries)

    @property
    def _block_work(self) -> int:
        return tuning.block_work(self.problem.n_atoms, self.sample.shape[1])

    @property
    def _batch_rows(self) -> int:
        origin, problem = self.sample.origin, self.problem
        return problem.batch_rows(origin.width, origin.row_entries, len(self.sample), self.effort)

    def _n_blocks(self, part: Sample) -> int:
        return min(len(part) * self._row_work // self._block_work, tuning.SAMPLE_BLOCKS)

    def _free_rounds(self, part: Sample) -> int:
        """How many rounds over these rows cost too little to matter."""
        update = tuning.update_work(self.problem.n_atoms, part.shape[1], self.objective.mixes_atoms)
        return int(self.effort * tuning.FREE_WORK) // (len(part) * self._row_work + update)

    # k-means and NMF override the rest.

    @staticmethod
    def for_steps(objective: Objective, tol: float) -> Objective:
        """Return one whose sums are quicker to find, and as good to within `tol`."""
        return objective

    @property
    def _is_small(self) -> bool:
        """Whether full rounds and the search take the place of minibatches."""
        is_free = self.effort * self._free_rounds(self.sample) >= tuning.FREE_ROUNDS_OF_SMALL_SAMPLE
        return is_free and len(self._search_rows) == len(self.sample)

    def prepared(self, seeds: np.ndarray) -> np.ndarray:
        """Return a better start than the seeds themselves, if there is one."""
        return seeds

    @staticmethod
    def _as_seen_by_seeding(part: Weighted) -> Weighted:
        """Codes can scale an atom, so seeds should differ in direction."""
        lengths = squared_lengths(part.rows)
        shares = lengths / (lengths.max() or 1) + 1e-30
        return Weighted(unit_rows(part.rows)[0], part.weights * shares)

    def _settling(self, tol: float) -> tuple[type[Alternation], Callable[[State], bool]]:
        """The rule of full rounds on the sample, and when they end."""
        return Extrapolation, partial(step.stopped_falling, tol, patience=tuning.LEAP_PATIENCE)

    def _minibatch_rounds(self, steps_a_round: int) -> int:
        return max(-(-tuning.MINIBATCH_STEPS // steps_a_round), tuning.LEAST_MINIBATCH_ROUNDS)

    def _escape(self, n_steps: int, batch_size: float) -> Callable[[State], State] | None:
        """Return what moves atoms between that many minibatches, without trying the move first."""
        return None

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
        atoms[cheapest[n_failures % len(atoms)]] = self.objective.operators.adopt(row[None])[0]
        return atoms


def seed(trainer: Trainer) -> list[np.ndarray]:
    """Return the first atoms of each start."""
    problem, run = trainer.problem, trainer.run.stage("seed")
    if (given := problem.given_atoms(trainer.sample.held.rows.dtype)) is not None:
        return [given] * problem.n_init
    effort = 1 if problem.stages.train else tuning.UNTRAINED_SEEDING_EFFORT
    own = replace(trainer, run=run)

    def draw() -> np.ndarray:
        seeds = own.seed(str(problem.init), effort)
        return own.prepared(seeds) if problem.stages.is_thorough else seeds

    return run.once(lambda _: [draw() for _ in range(problem.n_init)])


def train(trainer: Trainer, seeds: list[np.ndarray]) -> list[Trained]:
    """Return the best of the trained starts; or all the seeds, if the solver does not train."""
    method, run = trainer.problem.stages.train, trainer.run.stage("train")
    if not method:
        return [Trained(State.at(atoms)) for atoms in seeds]

    def with_next_start(so_far: tuple[int, float, Any]) -> tuple[int, float, Trained]:
        count, least, best = so_far
        own = replace(trainer, run=run.part(f"start {count}"))
        found = method(own, seeds[count])
        loss = own.loss_of(found) if len(seeds) > 1 else 0.0
        return (count + 1, loss, found) if not count or loss < least else (count + 1, least, best)

    first: tuple[int, float, Any] = 0, 0.0, None
    return [run.iterate(with_next_start, first, lambda so_far: so_far[0] == len(seeds))[2]]
