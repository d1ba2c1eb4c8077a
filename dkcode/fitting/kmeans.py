"""What k-means does differently: it leaves local optima by merging and splitting clusters."""

from collections.abc import Callable
from functools import cached_property, partial
from math import ceil

import numpy as np
from scipy.sparse import issparse

from dkcode import tuning
from dkcode.fitting.step import Alternation, State, levelled_off
from dkcode.fitting.training import Trainer
from dkcode.maths.moves import move_atoms, propose_outliers, propose_splits
from dkcode.maths.relocations import relocated
from dkcode.matrices import dense
from dkcode.runtime import Run, Sample, Weighted


def claim_rare_clusters(state: State) -> State:
    """After a pass, give centres to far rows that the sample missed, where that lowers the loss."""
    sums = state.statistics
    return state._replace(atoms=move_atoms(state.atoms, sums.usage, propose_outliers(sums.worst)))


class KMeansTrainer(Trainer):
    @property
    def _is_small(self) -> bool:
        return self._is_wide or super()._is_small

    @cached_property
    def _search_rows(self) -> Sample:
        return self.sample if self._is_wide else super()._search_rows

    @property
    def _is_wide(self) -> bool:
        """Whether a minibatch's centres would be so noisy that one cluster took all the rows."""
        (n_rows, width), is_dense = self.sample.shape, not issparse(self.sample.held.rows)
        can_settle = tuning.final_rounds(self._free_rounds(self.sample)) > 0
        return is_dense and can_settle and tuning.are_rows_wide(n_rows, width, self.problem.n_atoms)

    @property
    def _is_dear(self) -> bool:
        """Whether its rounds cost so much that only a sure move is worth trying."""
        is_free = self._free_rounds(self.sample) >= tuning.FREE_ROUNDS_OF_SMALL_SAMPLE
        return self._is_wide and not is_free

    @staticmethod
    def _as_seen_by_seeding(part: Weighted) -> Weighted:
        return part

    def _settling(self, tol: float) -> tuple[type[Alternation], Callable[[State], bool]]:
        return Alternation, partial(levelled_off, tol)

    def _minibatch_rounds(self, steps_a_round: int) -> int:
        free_rounds = self._free_rounds(self.sample) if self.effort == 1 else 0
        return tuning.kmeans_minibatch_rounds(steps_a_round, free_rounds)

    def _escape(self, n_steps: int, batch_size: float) -> Callable[[State], State]:
        planned: dict[int, tuple[float, float]] = {}
        rows_an_atom = batch_size / self.problem.n_atoms
        for when, share, discount in tuning.MOVES:
            step = int(n_steps * when)
            since = rows_an_atom * (step - max(planned, default=0))
            left = rows_an_atom * (n_steps - step)
            if since >= tuning.ROWS_BEFORE_MOVE and left >= tuning.ROWS_AFTER_MOVE:
                planned[step] = share, discount
        late = [int(n_steps * when) for when in tuning.LATE_MOVES]

        def escape(state: State) -> State:
            if state.n_steps not in (*planned, state.next_escape):
                return state
            sums, (share, discount) = state.statistics, planned.get(state.n_steps, (1.0, 1.0))
            part = self._search_rows.thinned(ceil(share * len(self._search_rows)))
            splits = propose_splits(*part.held, state.atoms)
            stands_out = splits.gains.max() > tuning.OUTSTANDING_SPLIT * np.median(splits.gains)
            if state.n_steps >= max(planned) and stands_out:
                following = min((step for step in late if step > state.n_steps), default=None)
                state = state._replace(next_escape=following)
            counts = sums.usage * (part.total_weight / sums.weight)
            return state._replace(atoms=move_atoms(state.atoms, counts, splits, discount=discount))

        return escape

    def _search(self, atoms: np.ndarray, patience: int | None = None) -> State:
        """On few rows, random relocations take over once the likeliest move has failed."""
        part = self._search_rows
        has_room = self.problem.relocation_bytes(self.sample.origin.n_weighted, part.shape[1])
        if not (has_room and self.sample.is_whole and len(atoms) > 1):
            return super()._search(atoms, 0 if self._is_dear else patience)
        found = super()._search(atoms, patience=0)

        def relocate(run: Run) -> np.ndarray:
            work = tuning.relocation_work(len(part), *atoms.shape)
            return relocated(dense(part.held.rows), part.held.weights, found.atoms, work, run.rng)

        tried = self.settle("relocated", part, self.run.part("relocations").once(relocate), 0, 1)
        return tried if tried.losses[-1] < found.losses[-1] else found

    def _move(self, state: State, n_failures: int) -> np.ndarray:
        """After a failure, the move is a random one."""
        rng = self.run.rng if n_failures else None
        part, counts, discount = self._search_rows, state.statistics.usage, tuning.MOVE_DISCOUNT
        if self._is_dear:
            part = part.thinned(tuning.search_rows(len(counts), self._row_work))
            counts, discount = counts * (part.total_weight / state.statistics.weight), 1.0
        splits = propose_splits(*part.held, state.atoms)
        moved = move_atoms(state.atoms, counts, splits, discount=discount, rng=rng)
        if moved is state.atoms and rng:  # two atoms are too few for a merge beside a split
            return self.seed("k-means++")
        return moved
