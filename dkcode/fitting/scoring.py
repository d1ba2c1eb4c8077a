"""The last stage, which measures the atoms on all rows; and its stand-in under a budget."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dkcode import tuning
from dkcode.fitting.partial_reads import mean_of_all
from dkcode.fitting.problem import Problem, Problems, Solution
from dkcode.fitting.step import State, stopped_falling
from dkcode.maths.statistics import Score, totals_of
from dkcode.matrices import Block, squared_lengths
from dkcode.runtime import Blocks, Drawn, Observer, Run, Sample, Weighted
from dkcode.runtime.drawing import sampled_blocks


def score(problems: Problems, states: list[State], blocks: Blocks, run: Run) -> list[Solution]:
    def scores(atoms: Sequence[np.ndarray], run: Run) -> Sequence[Score]:
        return blocks.reduce_each([_scorer(problems[-1], blocks, own) for own in atoms], run)

    found = scores(atoms := [state.atoms for state in states], run := run.stage("score"))
    if not problems[-1].objective.codebook.is_exact:  # the last atoms may not be the best
        best = list(map(_best_atoms, states, found, strict=True))
        if any(new is not old for new, old in zip(best, atoms, strict=True)):
            atoms, found = best, scores(best, run.part("again"))
    return [
        Solution(own, total, state.losses, state.converged, _code_gram(state, total))
        for own, total, state in zip(atoms, found, states, strict=True)
    ]


class BestSoFar:
    """Keeps the fits of the finished starts, and offers the clock the best at each moment."""

    def __init__(self, problems: Problems, blocks: Blocks, run: Run) -> None:
        self._problems, self._problem, self._blocks, self._run = problems, problems[-1], blocks, run
        #: For each start, the solution of each problem.
        self.finished: list[list[Solution]] = []
        self._sample_totals: np.ndarray | float = 0.0

    def note_sample(self, sample: Drawn) -> None:
        """Where no scoring pass may follow, the sample must tell the loss of the mean."""
        if self._problem.max_time or self._problem.stages.share < 1:
            self._sample_totals = sample.visit(_first_totals, self._run.stage("baseline"))

    def fits(self) -> list[Solution]:
        each = zip(*self.finished, strict=True)
        return [min(fits, key=lambda fit: fit.score.total) for fits in each]

    def offer(self, state: State, on_sample: bool = True) -> None:
        def so_far() -> list[Solution]:
            self.finished.append([self._estimate(state, on_sample)])
            return self.fits()

        if len(self._problems) == 1 and state.memory:
            self._run.clock.offer(so_far)

    def estimates(self, states: Sequence[State]) -> list[Solution]:
        """For states that were trained on the sample alone."""
        self._run.clock.offer(None)  # it would only begin this again
        return [self._estimate(state, on_sample=True) for state in states]

    def _estimate(self, state: State, on_sample: bool) -> Solution:
        """Take the loss from the last steps where they know it, and measure it elsewhere."""
        blocks, objective = self._blocks, self._problem.objective
        sums = state.statistics.scaled(blocks.total_weight / state.statistics.weight)
        met, unseen = Score.of(sums), objective.on_sample()[1] if on_sample else 0.0
        # The loss, the penalty, and then `Score.totals`: all for a weight of one.
        known = np.zeros(4 + state.atoms.shape[1])
        known[:2] = met.loss / met.weight + unseen, met.penalty / met.weight
        known[2:] = self._sample_totals
        measure = partial(_sums, _scorer(self._problem, blocks, state.atoms), len(known))
        means = mean_of_all(blocks, self._known_blocks(state, on_sample), known, measure, self._run)
        # Rows that lack their totals would make the others speak for all.
        totals = means[2:] if np.isclose(means[2], 1) else 0.0
        loss, penalty = means[:2] * met.weight
        found = replace(met, loss=loss, penalty=penalty, totals=totals)
        losses = (found.total / found.weight,) if on_sample or not state.losses else state.losses
        return Solution(state.atoms, found, losses, False, sums.code_gram, is_estimate=True)

    def _known_blocks(self, state: State, on_sample: bool) -> Sequence[int]:
        """The blocks for which the loss met in the last steps can stand."""
        blocks = self._blocks
        if blocks.weights:  # all were read, and a few would miss the weight
            return range(len(blocks))
        if not on_sample:
            is_fresh = state.losses and stopped_falling(tuning.STALE_GAIN, state)
            return range(len(blocks)) if is_fresh or self._run.clock.interruption else ()
        if self._problem.max_time:  # the clock chose both the blocks and the last step
            return ()
        return sampled_blocks(blocks, self._problem.stages.share)


def mean_totals(sample: Weighted) -> np.ndarray:
    """`Score.totals` for a weight of one."""
    totals = totals_of(*sample, squared_lengths(sample.rows))
    return totals / totals[0]


def _first_totals(sample: Sample, run: Run, observe: Observer) -> np.ndarray:
    return mean_totals(sample.thinned(tuning.BASELINE_ROWS).held)


def _scorer(problem: Problem, blocks: Blocks, atoms: np.ndarray) -> Callable[[Block], Score]:
    return problem.objective.scorer(atoms, blocks.source.is_sparse, not blocks.source.lazy)


def _best_atoms(state: State, last: Score) -> np.ndarray:
    if state.best_atoms is not None and last.total / last.weight > min(state.losses):
        return state.best_atoms
    return state.atoms


def _sums(scorer: Callable[[Block], Score], size: int, block: Block) -> np.ndarray:
    found = scorer(block)
    return np.hstack([found.loss, found.penalty, np.broadcast_to(found.totals, size - 2)])


def _code_gram(state: State, found: Score) -> np.ndarray:
    if not state.memory or state.statistics.code_gram.ndim == 1:
        return found.usage
    return state.statistics.code_gram * (found.weight / state.statistics.weight)
