"""What NMF does differently: a start from the rows' subspace, quick codes, and patience."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from dkcode import tuning
from dkcode.fitting.problem import Trained
from dkcode.fitting.step import Alternation, Extrapolation, State, has_little_left
from dkcode.fitting.training import Trainer
from dkcode.maths.objectives import Objective
from dkcode.maths.rough import RoughObjective
from dkcode.maths.varimax import varimax_atoms
from dkcode.matrices import dense


class NMFTrainer(Trainer):
    def train_thoroughly(self, atoms: np.ndarray) -> Trained:
        """Take minibatches only if there are many rows, and a few rounds show that it is slow."""
        tol, size = self.problem.tol, self._batch_rows
        state, is_slow = State.at(atoms), False
        if len(self.sample) > tuning.FEW_BATCHES * size:
            few, rough_tol = self.sample.thinned(size), tuning.PROBE_SLACK * tol
            probe = self.settle("probe", few, atoms, rough_tol, tuning.PROBE_ROUNDS)
            if is_slow := not probe.converged:
                state, _ = self._minibatches(probe.atoms, size)
                tol /= tuning.PLATEAU_PRECISION if self.sample.is_whole else 1
        if n_rounds := tuning.nmf_rounds(self._free_rounds(self.sample), is_slow):
            finer = replace(self, problem=replace(self.problem, tol=tol))
            state = finer.settle("settle", self.sample, state.atoms, tol, n_rounds, is_shown=True)
        return Trained(state)

    @staticmethod
    def for_steps(objective: Objective, tol: float) -> Objective:
        if tol < tuning.LEAST_SLACK:
            return objective
        return RoughObjective(objective.codebook, objective.operators, min(tol, tuning.MOST_SLACK))

    @cached_property
    def _row_work(self) -> int:
        return tuning.descent_work(self.problem.n_atoms, self.sample.entries)

    def _settling(self, tol: float) -> tuple[type[Alternation], Callable[[State], bool]]:
        return Extrapolation, partial(has_little_left, tol)

    def prepared(self, seeds: np.ndarray) -> np.ndarray:
        """Rows far from zero are served better by the seeds, which a few rounds show."""
        turned, aside = self._from_subspace(seeds), replace(self, run=self.run.aside())
        few = self.sample.thinned(tuning.start_trial_rows(len(seeds)))
        for n_rounds in (1, tuning.START_TRIAL_ROUNDS):
            of_turned, of_seeds = (
                aside.settle("", few, own, 0, n_rounds) for own in (turned, seeds)
            )
            if of_turned.losses[-1] <= of_seeds.losses[-1]:
                return turned
        return seeds

    def _from_subspace(self, seeds: np.ndarray) -> np.ndarray:
        """Where the rows span fewer directions than there are atoms, seeds make up the number."""
        n_rows = tuning.varimax_rows(len(seeds), seeds.shape[1], self.sample.entries)
        part = self.sample.thinned(n_rows).held
        spare = dense(
            part.rows[self.run.rng.integers(len(part.weights), size=tuning.SPARE_GUESSES)]
        )
        found = varimax_atoms(*part, np.vstack([seeds, spare]), len(seeds))
        atoms = self.objective.operators.project(np.vstack([found, seeds[len(found) :]]))
        return atoms.astype(seeds.dtype)
