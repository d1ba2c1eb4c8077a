"""What k-means does differently on the sample: it merges and splits clusters."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from dkcode.backends.cpu.nearest import Matcher
from dkcode.fitting.step import State, levelled_off
from dkcode.fitting.training import SampleFit
from dkcode.maths.moves import Proposals, move_atoms, propose_splits
from dkcode.runtime.blocks import Block
from dkcode.runtime.sample import Sample, Weighted

# Neighbours adjust after a move, so it pays even if it seems to cost twice its gain.
_BOLD = 0.5
# After what share of the minibatches atoms move, judged on what share of the head, and how boldly.
# Moves start early, as wide rows leave most seeds alone in their clusters. The last leaves time
# to settle.
_MOVES = (
    (0.03, 0.25, _BOLD),
    (0.08, 0.25, _BOLD),
    (0.16, 0.5, _BOLD),
    (0.27, 0.5, _BOLD),
    (0.4, 0.75, _BOLD),
    (0.54, 1.0, _BOLD),
    (0.68, 1.0, 1.0),
)
# These follow while some split stands out from the noise, as where two true clusters share an atom.
_LATE_MOVES = ((0.74, 1.0, 1.0), (0.8, 1.0, 1.0), (0.86, 1.0, 1.0))
_STANDS_OUT = 3
# Rows an atom. Under a budget too small for these, moves do harm.
_ROWS_BEFORE_MOVE, _ROWS_AFTER_MOVE = 12, 100


class KMeansSampleFit(SampleFit):
    _least_search_rounds = 200  # its minibatches make moves of their own
    _least_batch = 24  # with fewer, small clusters die

    @staticmethod
    def _as_seen_by_seeding(part: Weighted) -> Weighted:
        return part

    def train(self, atoms: np.ndarray, batch_size: int, tol: float) -> State:
        # Settling to the last digit pays only where the sample is all of the data.
        return super().train(atoms, batch_size, tol / 100 if self.sample.is_whole else tol)

    def settle(
        self, part: Sample, atoms: np.ndarray, tol: float = 2e-4, max_rounds: int = 20
    ) -> State:
        return self._alternation(part, partial(levelled_off, tol)).run(atoms, max_rounds)

    def _splits(self, part: Sample, atoms: np.ndarray) -> Proposals:
        match = partial(_matched, Matcher(atoms))
        propose = partial(_propose_splits, atoms)
        return part.apply_after("split", match, self._n_blocks(part), propose)

    def _move(self, state: State, n_failures: int) -> np.ndarray:
        gamble = self.rng if n_failures else None
        counts, splits = state.statistics.usage, self._splits(self._head, state.atoms)
        moved = move_atoms(state.atoms, counts, splits, discount=_BOLD, rng=gamble)
        if moved is state.atoms and gamble:  # two atoms are too few for a merge beside a split
            return self.seed("k-means++", 1)
        return moved

    def _minibatch_rounds(self, n_steps: int) -> int:
        return max(min(64 // n_steps, 4 * self._free_rounds(self.sample)), -(-32 // n_steps), 5)

    def _escape(self, n_steps: int, batch_size: float) -> Callable[[State], np.ndarray]:
        moves: dict[int, list[float]] = {}
        rows_an_atom = batch_size / self.n_atoms
        for when, *how in _MOVES:
            step = int(n_steps * when)
            since, left = (rows_an_atom * n for n in (step - max(moves, default=0), n_steps - step))
            if since >= _ROWS_BEFORE_MOVE and left >= _ROWS_AFTER_MOVE:
                moves[step] = how
        late = [(int(n_steps * when), how) for when, *how in _LATE_MOVES]

        def escape(state: State) -> np.ndarray:
            if state.n_steps not in moves:
                return state.atoms
            statistics, (share, discount) = state.statistics, moves[state.n_steps]
            part = self._head.thinned(ceil(share * len(self._head)))
            counts = statistics.usage * (part.total_weight / statistics.weight)
            splits = self._splits(part, state.atoms)
            stands_out = splits.gains.max() > _STANDS_OUT * np.median(splits.gains)
            if state.n_steps == max(moves) and stands_out:
                moves.update([(step, how) for step, how in late if step > state.n_steps][:1])
            return move_atoms(state.atoms, counts, splits, discount=discount)

        return escape


def _matched(match: Matcher, block: Block) -> tuple[np.ndarray, np.ndarray]:
    return match(block.rows, block.weights)[:2]


def _propose_splits(atoms: np.ndarray, matches: Sequence[Any], part: Weighted) -> Proposals:
    labels, errors = map(np.concatenate, zip(*matches, strict=True))
    return propose_splits(part.rows, part.weights, labels, errors, atoms)
