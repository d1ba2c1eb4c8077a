"""The step and the review of a scheme that learns from a stream."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from dkcode import tuning
from dkcode.backends.cpu import nearest
from dkcode.backends.cpu.blas import one_blas_thread
from dkcode.fitting import doubts
from dkcode.fitting.fits import Result
from dkcode.fitting.problem import Solution
from dkcode.fitting.schedules import shards
from dkcode.fitting.scoring import mean_totals
from dkcode.fitting.step import Alternation, alternate
from dkcode.fitting.stream import Learner, Stream, no_rows
from dkcode.io.sources import Source
from dkcode.maths.numbering import like_old_atoms, order_by_rows
from dkcode.maths.objectives import Objective
from dkcode.maths.stand_ins import means_of, small_groups, stand_ins
from dkcode.maths.statistics import Anchor, Points, Score, Statistics
from dkcode.matrices import Block, Rows, squared_lengths
from dkcode.runtime import Blocks, Demand, Origin, Run, Sample, Weighted, shuffled


class SchemeLearner(Learner):
    """Each batch takes one step. Before that, a review may put better atoms in their place."""

    def __init__(self, spec: Any, earlier: Result, rows: Source, run: Run) -> None:
        super().__init__(spec.for_rows(rows), earlier, rows, run)
        self._atoms = self.spec.given_atoms(rows.dtype)
        if model := earlier.model:
            self._atoms = model.atoms.astype(np.result_type(model.atoms, rows.dtype))
        is_first = not model and rows.shape[0] >= tuning.LEAST_STEADY_ROWS
        #: That of a review. It is full only where a model must follow a change.
        self._effort = tuning.STEADY_EFFORT if is_first else 1.0
        # Now, as the batch may change the codebook's radius.
        if isinstance(anchor := earlier.stream.anchor, Anchor):
            objective = self.spec.objective
            points = stand_ins(anchor, objective.codebook, objective.operators, run.rng)
            self.earlier = replace(earlier, stream=replace(earlier.stream, anchor=points))

    def demand(self) -> Demand:
        demand = self.spec.demand(self.rows)
        wanted = tuning.RESERVOIR_INTAKE * self.size
        return replace(demand, least_sample=self.size, wanted_sample=wanted)

    def begin(self, blocks: Blocks) -> Callable[[Block], Statistics] | None:
        self.spec = self.spec.measured(blocks, self.run, self.earlier.stream.weight)
        return self._summariser(self._atoms) if self.earlier.model else None

    def update(self, stream: Stream, fresh: Statistics | None, blocks: Blocks) -> Result:
        before, atoms = self.earlier.stream, self._atoms
        sums: Any = None
        if fresh:  # a fit leaves no memory, so then the earlier rows are summed anew
            sums = (before.memory or self._sums(before.with_points(), atoms)) + fresh
        is_reviewed = not sums or stream.needs_review
        if is_reviewed and sums and stream.is_steady(sums.usage):
            is_reviewed, self._effort = stream.has_outgrown_review, tuning.STEADY_EFFORT
        if is_reviewed:
            atoms, sums = self._after_review(stream, sums, fresh, blocks)
            stream = stream.as_reviewed(sums.loss, sums.usage.copy())
        if self.spec.stages.learns:  # the batch has been read, so the step reads nothing
            rule = Alternation(self.spec.objective, shards(1, 1), 1, tuning.WORST_ROWS)
            (state,) = alternate([rule], [atoms], lambda *_: [sums], self.run)
            atoms, sums = state.atoms, state.statistics
        return self._result(replace(stream, memory=sums.scaled(1)), atoms, is_reviewed)

    def _after_review(
        self, stream: Stream, sums: Any, fresh: Any, blocks: Blocks
    ) -> tuple[np.ndarray, Statistics]:
        """Return the atoms to go on with, and the sums of all rows for those."""
        atoms, loss = self._review(stream, blocks)
        if atoms is self._atoms and sums and abs(sums.loss - loss) <= tuning.STALE_SUMS * loss:
            return atoms, sums
        if atoms is not self._atoms and self.earlier.model:
            atoms = self._renumbered(atoms, stream.reservoir.rows)
        if atoms is not self._atoms or not fresh:
            fresh = blocks.reduce(self._summariser(atoms), self.run)
        return atoms, self._sums(self.earlier.stream.with_points(), atoms) + fresh

    def _result(self, stream: Stream, atoms: np.ndarray, is_reviewed: bool) -> Result:
        sums: Any = stream.memory
        score, losses = replace(Score.of(sums), weight=stream.weight), (sums.loss / stream.weight,)
        fit = Solution(atoms, score, losses, False, sums.code_gram, is_estimate=True)
        result = replace(self.spec.result(fit, self.rows, 0), stream=stream)
        # The reservoir tells the loss of the mean only while it stands for all rows.
        n_rows = 0 if stream.anchor else len(stream.reservoir.weights)
        is_known = n_rows >= tuning.STREAM_BASELINE_ROWS
        if is_reviewed and is_known and self.spec.stages.learns and not result.model.is_clustering:
            score = replace(Score.of(sums), totals=mean_totals(stream.reservoir))
            more = doubts.if_worse_than_mean(score, self.spec.objective, is_estimate=True)
            return replace(result, doubts=[*result.doubts, *more])
        return result

    def _summariser(self, atoms: np.ndarray) -> Callable[[Block], Statistics]:
        objective, stages = self.spec.objective, self.spec.stages
        if stages.learns:
            objective = stages.trainer.for_steps(objective, self.spec.tol)
        return objective.summariser(atoms, tuning.WORST_ROWS, self.rows.is_sparse)

    @cached_property
    def _constant_loss(self) -> Anchor | None:
        """What gone rows lose beyond their points, whatever the atoms: an anchor with no codes."""
        if not isinstance(gone := self.earlier.stream.anchor, Points):
            return None
        n_atoms, width = self.spec.n_atoms, gone.points.shape[1]
        shape = (n_atoms, n_atoms) if self.spec.objective.mixes_atoms else (n_atoms,)
        return Anchor(np.zeros((n_atoms, width)), np.zeros(shape), gone.loss, 0.0, gone.penalty)

    def _sums(self, held: Weighted, atoms: np.ndarray) -> Statistics:
        (rows, weights), beyond = held, self._constant_loss
        if not len(weights):  # one row without weight gives sums of the right shapes
            rows, weights = self.rows.like(atoms[:1]), np.zeros(1)
        sums = self._summariser(atoms)(Block(rows, weights, 0)).scaled(1)
        return sums + beyond.at(atoms) if beyond else sums

    def _review(self, stream: Stream, blocks: Blocks) -> tuple[np.ndarray, float]:
        """Train on all that is kept. Return the atoms, or clearly better ones, with their loss."""
        problem, atoms, held, run = self.spec, self._atoms, stream.with_points(), self.run
        beyond = self._constant_loss

        def loss(atoms: np.ndarray) -> float:
            return self._sums(held, atoms).loss

        before = np.inf if atoms is None else loss(atoms)
        if not problem.stages.learns and atoms is not None:
            return atoms, before
        sample = Sample(shuffled(run.next_seed(), [held]), Origin.of(blocks), is_whole=False)
        kind, stage = problem.stages.trainer, run.stage("review")
        trainer = kind(problem, sample, stage, anchor=beyond, effort=self._effort)
        init = problem.init if isinstance(problem.init, str) else "k-means++"
        if not problem.stages.learns:
            return (seeds := trainer.seed(init)), loss(seeds)
        starts = [atoms]
        if atoms is None:
            starts = [trainer.prepared(trainer.seed(init))]
        elif self._effort == 1:  # after a great change, new seeds are a better start
            seeds = trainer.prepared(trainer.seed(init))
            if beyond and problem.objective.mixes_atoms and stream.has_changed:
                starts.append(seeds)  # stand-ins favour the old atoms, however those were placed
            elif loss(seeds) < before:
                starts = [seeds]
        trained = (trainer.train_thoroughly(start).state.atoms for start in starts)
        tol, n_rounds = tuning.TRIAL_TOL, tuning.REVIEW_ROUNDS
        settled = (trainer.settle("review", sample, own, tol, n_rounds).atoms for own in trained)
        after, found = min(((loss(own), own) for own in settled), key=itemgetter(0))
        is_fair = stream.is_whole or not stream.memory  # the old atoms have no other rows to serve
        bias = 0 if is_fair else tuning.sampling_bias(problem.n_atoms, len(sample))
        return (found, after) if atoms is None or after < (1 - bias) * before else (atoms, before)

    def _renumbered(self, new: np.ndarray, latest: Rows) -> np.ndarray:
        """Give the atoms that live on the numbers, and the signs, that they had."""
        objective, old = self.spec.objective, self._atoms
        rows, weights = self.earlier.stream.with_points()
        if objective.mixes_atoms or not len(weights):
            return like_old_atoms(objective.codebook, objective.operators, old, new, latest)
        # Only earlier rows count, or a large new cluster would take its neighbour's number.
        was, now = (nearest.assign(rows, weights, atoms).labels for atoms in (old, new))
        return new[order_by_rows(was, now, weights, len(new))]


def stream_after(fit: Solution, rows: Source, objective: Objective, learns: bool) -> Stream:
    """Let a fit's rows count in `partial_fit` without keeping any of them."""
    score = fit.score
    stream = Stream.after_fit(no_rows(rows), score.weight, score.total)
    if objective.mixes_atoms:
        gram = fit.code_gram if fit.code_gram.ndim == 2 else np.diag(fit.code_gram)
        return stream.anchored(Anchor(fit.atoms, gram, score.total, score.weight, score.penalty))
    # A cluster's rows pull on any centre just as their mean does.
    used, means, scatter = score.usage > 0, fit.atoms, score.loss
    if learns and objective.has_atoms_off_means:
        offsets = _offsets_of_means(score.residuals, score.usage)
        means = (means + offsets).astype(means.dtype)
        scatter = max(scatter - score.usage @ squared_lengths(offsets), 0)
    return stream.anchored(Points(means if used.all() else means[used], score.usage[used], scatter))


def _offsets_of_means(residuals: Any, counts: np.ndarray) -> np.ndarray:
    return residuals / np.where(counts > 0, counts, np.inf)[:, None]


@one_blas_thread()
def without_rows(stream: Stream, atoms: np.ndarray, are_off_means: bool) -> Stream:
    """Put sums in the place of the reservoir."""
    if not (n_rows := len(stream.reservoir.weights)):
        return stream
    sums = stream.memory
    assert sums
    if sums.code_gram.ndim == 2:
        return stream.anchored(Anchor.of(atoms, sums))
    rows, weights = stream.with_points()
    clusters = nearest.assign(rows, weights, atoms).labels
    groups = small_groups(rows, weights, clusters, np.arange(len(weights)) < n_rows)
    masses = np.bincount(groups, weights)
    owners = clusters[np.unique(groups, return_index=True)[1]]
    # The reservoir is a sample. It tells where groups lie in their clusters, and the sums the rest.
    offsets = means_of(rows, weights, groups, len(masses))
    offsets -= means_of(offsets, masses, owners, len(atoms))[owners]
    if are_off_means:
        offsets += _offsets_of_means(sums.residuals, sums.usage)[owners]
    counts = np.bincount(owners, masses)[owners]
    masses *= np.where(sums.usage[owners] > 0, sums.usage[owners] / counts, 1)
    scatter = max(sums.loss - masses @ squared_lengths(offsets), 0)
    return stream.anchored(Points((atoms[owners] + offsets).astype(atoms.dtype), masses, scatter))
