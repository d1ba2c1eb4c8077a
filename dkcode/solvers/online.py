"""The step and the review of a scheme that learns from a stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dkcode.core.statistics import Statistics
from dkcode.data.blocks import Block, Blocks
from dkcode.solvers.alternation import Alternation, State
from dkcode.solvers.fit import SchemeSolver
from dkcode.solvers.schedules import shards
from dkcode.solvers.stream import Errors, Stream


@dataclass(frozen=True)
class Online:
    """`blocks` holds the latest batch."""

    solver: SchemeSolver
    blocks: Blocks

    @cached_property
    def _alternation(self) -> Alternation:
        return Alternation(self.solver.scheme, self.blocks, shards(len(self.blocks), 1))

    def summariser(self, atoms: np.ndarray) -> Callable[[Block], Statistics]:
        return self._alternation.summariser_at(State(atoms, atoms))

    def learn(
        self,
        before: Stream,
        atoms: np.ndarray | None,
        size: int,
        errors: Errors | None,
        rng: np.random.Generator,
    ) -> tuple[Stream, np.ndarray]:
        """`errors` is None until there is a model. `size` is the reservoir's."""
        summarise = self.summariser(atoms) if errors and atoms is not None else None
        stream, fresh = before.absorb(self.blocks, size, summarise, errors, rng)
        sums = before.memory + fresh if before.memory and fresh else None
        if not sums or stream.needs_review:
            if (better := self.review(stream, atoms, rng)) is not None:
                atoms, sums = better, None
            assert atoms is not None
            sums = sums or self.of_reservoir(before, atoms) + self.blocks.reduce(
                self.summariser(atoms)
            )
            stream = stream.as_reviewed(sums.loss)
        assert atoms is not None
        atoms, memory = self.step(atoms, sums)
        return replace(stream, memory=memory), atoms

    def step(self, atoms: np.ndarray, sums: Statistics) -> tuple[np.ndarray, Statistics]:
        """Update the atoms from the statistics of all rows, and restate those."""
        if self.solver.settings.max_iter == 0:
            return atoms, sums.scaled(1)
        state = self._alternation.advance(1, State(atoms, atoms), sums)
        return state.atoms, state.statistics.scaled(1)

    def of_reservoir(self, stream: Stream, atoms: np.ndarray) -> Statistics:
        rows, weights = stream.reservoir_like(self.blocks.source)
        if not len(weights):  # one row without weight gives sums of the right shapes
            rows, weights = self.blocks.source.like(atoms[:1]), np.zeros(1)
        sums = self.summariser(atoms)(Block(rows, weights, 0)).scaled(1)
        return sums + stream.anchor.at(atoms) if stream.anchor else sums

    def review(
        self, stream: Stream, atoms: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return atoms that are trained on the reservoir, if they are clearly better."""
        if (settings := self.solver.settings).max_iter == 0 and atoms is not None:
            return None
        sample = stream.sample(self.blocks, rng)
        fit = self.solver.sample_fit(
            self.solver.scheme, sample, settings.n_atoms, rng, lambda state: None, stream.anchor
        )
        # After a great change, new seeds are a better start than the old atoms.
        seeds = fit.seed(settings.init if isinstance(settings.init, str) else "k-means++", 1)
        if settings.max_iter == 0:
            return seeds
        before = np.inf if atoms is None else self.of_reservoir(stream, atoms).loss
        start = seeds if atoms is None or self.of_reservoir(stream, seeds).loss < before else atoms
        batch_size = self.solver.batch_size(self.blocks.source, len(sample))
        trained = fit.train(start, batch_size, settings.tol).atoms
        found = fit.settle(sample, trained, max_rounds=5).atoms
        # Atoms fit the rows that they were trained on better than they fit the others.
        luck = 0 if stream.is_whole or not stream.memory else 3 * settings.n_atoms / len(sample)
        return (
            found if self.of_reservoir(stream, found).loss < (1 - min(luck, 0.2)) * before else None
        )
