"""The stages of a fit, for one solver or for several that share every read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import ceil

import numpy as np

from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting.estimate import mean_of_all
from dkcode.fitting.loop import Report, iterate
from dkcode.fitting.specs import Fit, SchemeSolver, Score, Start, mean_totals
from dkcode.fitting.step import State, stopped_falling
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.sample import Sample, sampled_blocks

# With the sampling pass and the scoring pass, a default fit reads the data at most 8 times.
_MOST_PASSES = {"auto": 6, "minibatch": 100, "full": 300}
# The slowest of several fits sets the pace, and its last passes change no comparison.
_SHARED_PASSES = 3
# Training on the sample counts against a budget of passes only beyond this much.
_FREE_PASSES = 0.1
# After a pass that gained more than this share, the loss that it met is out of date.
_STALE_GAIN = 0.05
# Enough rows to tell the loss of the mean.
_BASELINE_ROWS = 4096

#: Each fit's state, and the atoms with which it met its lowest loss.
Pairs = list[tuple[State, np.ndarray]]


def fit_together(
    solvers: Sequence[SchemeSolver], blocks: Blocks, rng: np.random.Generator, report: Report
) -> list[Fit]:
    """The solvers may differ only in K, the largest last. `report` follows that one's passes."""
    with one_blas_thread():
        return blocks.journal.clock.best_effort(_Stages(solvers, blocks, rng, report).run)


class _Stages:
    def __init__(
        self,
        solvers: Sequence[SchemeSolver],
        blocks: Blocks,
        rng: np.random.Generator,
        report: Report,
    ) -> None:
        self.solvers, self.blocks, self.rng, self.report = solvers, blocks, rng, report
        self.settings, self.schedule = (
            solvers[-1].settings,
            solvers[-1].alternation(blocks).schedule,
        )
        if self.schedule.n_steps > 1:
            batches = map(self.schedule.batch, range(self.schedule.n_steps))
            blocks.turns = [index for batch in batches for index in batch.blocks]
        self._finished: list[list[Fit]] = []
        #: `Score.totals` for a weight of one, where a budget may leave no scoring pass.
        self._sample_means: np.ndarray | None = None

    def run(self) -> list[Fit]:
        for starts in zip(*self.blocks.journal.stage("starts", self._starts), strict=True):
            self._finished.append(self._refine(starts))
        return _best(self._finished)

    def _starts(self) -> list[list[Start]]:
        sample = cache(self._draw)
        return [
            solver.starts(self.blocks, sample, self.rng, self._offer) for solver in self.solvers
        ]

    def _draw(self) -> Sample:
        sample = self.solvers[-1].draw(self.blocks, self.rng)
        if self.settings.is_timed or 0 < (self.settings.max_iter or 0) < 1:
            self._sample_means = sample.thinned(_BASELINE_ROWS).apply("sample", mean_totals)
        return sample

    def _offer(self, state: State, on_sample: bool = True) -> None:
        def so_far() -> list[Fit]:
            return _best([*self._finished, [self._estimate(self.solvers[0], state, on_sample)]])

        if len(self.solvers) == 1 and state.memory:
            self.blocks.journal.clock.so_far = so_far

    def _estimate(self, solver: SchemeSolver, state: State, on_sample: bool) -> Fit:
        """Take the loss from the last steps where they know it, and measure it elsewhere."""
        sums = state.statistics.scaled(self.blocks.total_weight / state.statistics.weight)
        met = Score.of(sums)
        loss = met.loss / met.weight + (solver.loss_beyond_sample() if on_sample else 0.0)
        known = np.zeros(4 + state.atoms.shape[1])
        known[:2] = loss, met.penalty / met.weight
        if self._sample_means is not None:
            known[2:] = self._sample_means
        measure = partial(_sums, solver.scorer(self.blocks, state.atoms), len(known))
        means = mean_of_all(self.blocks, self._known_blocks(state, on_sample), known, measure)
        # Rows that lack their totals would make the others speak for all.
        totals = means[2:] if np.isclose(means[2], 1) else 0.0
        loss, penalty = means[:2] * met.weight
        score = replace(met, loss=loss, penalty=penalty, totals=totals)
        losses = (score.total / score.weight,) if on_sample or not state.losses else state.losses
        return Fit(state.atoms, score, losses, False, sums.code_gram, True)

    def _known_blocks(self, state: State, on_sample: bool) -> Sequence[int]:
        """The blocks for which the loss met in the last steps can stand."""
        blocks, clock = self.blocks, self.blocks.journal.clock
        if blocks.is_weighted:  # all were read, and a few would miss the weight
            return range(len(blocks))
        if not on_sample:
            is_fresh = state.losses and stopped_falling(_STALE_GAIN, 1, state)
            return range(len(blocks)) if is_fresh or clock.interruption else ()
        if self.settings.is_timed:  # the clock chose both the blocks and the last step
            return ()
        return sampled_blocks(blocks, min(self.settings.max_iter or 1, 1))

    def _refine(self, starts: Sequence[Start]) -> list[Fit]:
        settings, states = self.settings, [start.state for start in starts]
        self._offer(states[-1])
        if states[-1].losses and not self.solvers[-1].enough_passes(self.blocks):
            for iteration, loss in enumerate(states[-1].losses, 1):
                self.report(iteration, loss)
            tol = settings.tol
            states = [
                replace(s, converged=s.converged or stopped_falling(tol, 1, s)) for s in states
            ]
            return self._scored(states, [state.atoms for state in states])
        most = _MOST_PASSES[settings.solver] if settings.max_iter is None else settings.max_iter
        if settings.max_iter is None and len(self.solvers) > 1 and settings.solver != "full":
            most = _SHARED_PASSES
        spent = 0 if settings.max_iter is None else max(start.spent for start in starts)
        spent = spent if spent > _FREE_PASSES or most < 1 else 0
        if spent and most - spent < 1:  # a part of a pass would know only a part of the data
            states = [replace(s, losses=s.losses[-ceil(spent - 1e-9) :]) for s in states]
            self.report(len(states[-1].losses), states[-1].losses[-1])
            if most < 1:
                self.blocks.journal.clock.so_far = None  # it would only begin this again
                pairs = zip(self.solvers, states, strict=True)
                return [self._estimate(solver, state, True) for solver, state in pairs]
            return self._scored(states, [state.atoms for state in states])
        return self._scored(*self._passes(states, int((most - spent) * self.schedule.n_steps)))

    def _passes(
        self, starts: Sequence[State], n_steps: int
    ) -> tuple[list[State], list[np.ndarray]]:
        """Return the final states, and the atoms with which each met its lowest loss."""
        blocks, schedule = self.blocks, self.schedule
        alternations = [replace(s.alternation(blocks), schedule=schedule) for s in self.solvers]

        enough = self.solvers[-1].enough_passes(blocks)

        def is_finished(state: State) -> bool:
            is_calm = len(state.memory) == schedule.n_slots and not state.n_steps % schedule.n_steps
            has_enough = is_calm and len(state.losses) >= enough
            return state.converged or state.n_steps >= n_steps or has_enough

        def unfinished(pairs: Pairs) -> list[int]:
            return [i for i, (state, _) in enumerate(pairs) if not is_finished(state)]

        def step(before: Pairs) -> Pairs:
            live, pairs = unfinished(before), list(before)
            batch = schedule.batch(pairs[live[0]][0].n_steps)
            summarisers = [alternations[i].summariser_at(pairs[i][0]) for i in live]
            for i, fresh in zip(live, blocks.reduce_each(summarisers, batch.blocks), strict=True):
                state, best = pairs[i]
                state = alternations[i].advance(n_steps // schedule.n_steps, state, fresh)
                ends_pass = state.n_steps % schedule.n_steps == 0
                is_best = ends_pass and state.losses[-1] == min(state.losses)
                pairs[i] = state, state.earlier_atoms if is_best else best
                if ends_pass and i == live[-1]:
                    self.report(len(state.losses), state.losses[-1])
            return pairs

        def offer(pairs: Pairs) -> None:
            if len((state := pairs[-1][0]).memory) == schedule.n_slots:
                self._offer(state, on_sample=False)

        blocks.stage = "train"
        first = [(State(start.atoms, start.atoms), start.atoms) for start in starts]
        first, record = blocks.journal.resume("passes", first)
        offer(first)
        pairs = iterate(step, first, lambda pairs: not unfinished(pairs), [record, offer])
        return [state for state, _ in pairs], [best for _, best in pairs]

    def _scored(self, states: Sequence[State], best: Sequence[np.ndarray]) -> list[Fit]:
        def scores(atoms: Sequence[np.ndarray]) -> Sequence[Score]:
            pairs = zip(self.solvers, atoms, strict=True)
            return self.blocks.reduce_each([solver.scorer(self.blocks, a) for solver, a in pairs])

        self.blocks.stage = "score"
        found = scores(atoms := [state.atoms for state in states])
        # A greedy encoder's last atoms can be worse than earlier ones.
        revised = [
            earlier if score.total / score.weight > min(s.losses, default=np.inf) else s.atoms
            for s, score, earlier in zip(states, found, best, strict=True)
        ]
        is_revised = any(new is not old for new, old in zip(revised, atoms, strict=True))
        if is_revised and not self.solvers[-1].scheme.codebook.is_exact:
            atoms, found = revised, scores(revised)
        return [
            Fit(own, score, state.losses, state.converged, _code_gram(state, score))
            for own, score, state in zip(atoms, found, states, strict=True)
        ]


def _sums(scorer: Callable[[Block], Score], size: int, block: Block) -> np.ndarray:
    score = scorer(block)
    return np.hstack([score.loss, score.penalty, np.broadcast_to(score.totals, size - 2)])


def _code_gram(state: State, score: Score) -> np.ndarray:
    if not state.memory or state.statistics.code_gram.ndim == 1:
        return score.usage
    return state.statistics.code_gram * (score.weight / state.statistics.weight)


def _best(attempts: Sequence[Sequence[Fit]]) -> list[Fit]:
    return [min(fits, key=lambda fit: fit.score.total) for fits in zip(*attempts, strict=True)]
