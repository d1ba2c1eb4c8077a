"""What k-means does differently on the sample: it merges and splits clusters."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from dkcode.core.moves import Proposals, move_atoms, propose_splits
from dkcode.core.nearest import Matcher
from dkcode.data.blocks import Block, Blocks
from dkcode.data.sampling import Sample, Weighted
from dkcode.solvers.alternation import State, levelled_off
from dkcode.solvers.sample import SampleFit

# Neighbours adjust after a move, so it pays even if it seems to cost twice its gain.
_BOLD = 0.5


class KMeansSampleFit(SampleFit):
    @staticmethod
    def _as_seen_by_seeding(part: Weighted) -> Weighted:
        return part

    def train(self, atoms: np.ndarray, batch_size: int) -> State:
        is_small, state = len(self._head) == len(self.sample), State(atoms, atoms)
        if is_small or self._free_rounds(self._head) >= 200:
            state = self._search(atoms)
        if not is_small:
            state = self.minibatches(state.atoms, batch_size)[0]
        # Settling to the last digit pays only where the sample is all of the data.
        rounds = 100 if is_small else min(self._free_rounds(self.sample), 100)
        if self.sample.is_whole and rounds > 8:
            state = self.settle(self.sample, state.atoms, tol=1e-6, max_rounds=rounds)
        return state

    def settle(
        self, part: Sample, atoms: np.ndarray, tol: float = 2e-4, max_rounds: int = 20
    ) -> State:
        return self._alternation(part, partial(levelled_off, tol)).run(atoms, max_rounds)

    def _splits(self, atoms: np.ndarray) -> Proposals:
        blocks = self._head_blocks
        labels = blocks.reduce(partial(_labels, Matcher(atoms, blocks.source.is_sparse)))
        return self._head.apply("split", partial(_propose_splits, np.concatenate(labels), atoms))

    @cached_property
    def _head_blocks(self) -> Blocks:
        return self._blocks(self._head)

    def _move(self, state: State, n_failures: int) -> np.ndarray:
        gamble = self.rng if n_failures else None
        counts, splits = state.statistics.usage, self._splits(state.atoms)
        moved = move_atoms(state.atoms, counts, splits, discount=_BOLD, gamble=gamble)
        if moved is state.atoms and gamble:  # two atoms are too few for a merge beside a split
            return self.seed("k-means++", 1)
        return moved

    def _minibatch_rounds(self, n_steps: int) -> int:
        return max(64 // n_steps, 8)

    def _escape(self, n_rounds: int) -> Callable[[State], np.ndarray]:
        # Five rounds end in moves. The last is cautious, and leaves time to settle.
        discounts = {n_rounds * eighth // 8: _BOLD for eighth in range(1, 5)}
        discounts[n_rounds * 5 // 8] = 1.0

        def escape(state: State) -> np.ndarray:
            if len(state.losses) not in discounts:
                return state.atoms
            statistics = state.statistics
            counts = statistics.usage * (self._head.total_weight / statistics.weight)
            splits = self._splits(state.atoms)
            return move_atoms(state.atoms, counts, splits, discount=discounts[len(state.losses)])

        return escape


def _labels(match: Matcher, block: Block) -> tuple[np.ndarray]:
    return (match(block.rows, block.weights).labels,)


def _propose_splits(labels: np.ndarray, atoms: np.ndarray, part: Weighted) -> Proposals:
    return propose_splits(part.rows, part.weights, labels, atoms)
