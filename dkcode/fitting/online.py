"""The step and the review of a scheme that learns from a stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import numpy as np

from dkcode.backends.cpu import nearest
from dkcode.fitting.schedules import shards
from dkcode.fitting.specs import SchemeSolver
from dkcode.fitting.step import Alternation, State
from dkcode.fitting.stream import Errors, Stream
from dkcode.maths.groups import means_of, small_groups
from dkcode.maths.numbering import like_old_atoms, order_by_rows
from dkcode.maths.statistics import Anchor, Points, Statistics
from dkcode.matrices import Rows, squared_lengths
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.sample import Sample, Weighted, shuffled

# Sums whose loss is further than this share from the reservoir's are out of date.
_STALE = 0.1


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
        if atoms is not None and fresh and not sums:  # a fit leaves no memory
            sums = self._sums(before.with_points(), self._beyond_points(before), atoms) + fresh
        if not sums or stream.needs_review:
            beyond, earlier = self._beyond_points(stream), before.with_points()
            found, loss = self._review(stream, beyond, atoms, rng)
            if found is not atoms:
                if errors and atoms is not None:
                    found = self._renumbered(atoms, found, earlier, stream.reservoir.rows)
                atoms, sums, fresh = found, None, None
            if not sums or abs(sums.loss - loss) > _STALE * loss:
                fresh = fresh or self.blocks.reduce(self.summariser(found))
                sums = self._sums(earlier, beyond, found) + fresh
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

    def _beyond_points(self, stream: Stream) -> Anchor | None:
        """The part of the loss that no atoms change."""
        if not isinstance(gone := stream.anchor, Points):
            return None
        n_atoms, width = self.solver.settings.n_atoms, gone.points.shape[1]
        shape = (n_atoms, n_atoms) if self.solver.scheme.codebook.mixes_atoms else (n_atoms,)
        return Anchor(np.zeros((n_atoms, width)), np.zeros(shape), gone.loss, 0.0, gone.penalty)

    def _sums(self, held: Weighted, beyond: Anchor | None, atoms: np.ndarray) -> Statistics:
        rows, weights = held
        if not len(weights):  # one row without weight gives sums of the right shapes
            rows, weights = self.blocks.source.like(atoms[:1]), np.zeros(1)
        sums = self.summariser(atoms)(Block(rows, weights, 0)).scaled(1)
        return sums + beyond.at(atoms) if beyond else sums

    def _review(
        self,
        stream: Stream,
        beyond: Anchor | None,
        atoms: np.ndarray | None,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, float]:
        """Train on all that is kept. Return the atoms, or clearly better ones, with their loss."""
        settings, held = self.solver.settings, stream.with_points()

        def loss(atoms: np.ndarray) -> float:
            return self._sums(held, beyond, atoms).loss

        before = np.inf if atoms is None else loss(atoms)
        if settings.max_iter == 0 and atoms is not None:
            return atoms, before
        sample = Sample(shuffled(int(rng.integers(2**63)), [held]), self.blocks, is_whole=False)
        fit = self.solver.sample_fit(
            self.solver.scheme, sample, settings.n_atoms, rng, lambda state: None, beyond
        )
        seeds = fit.seed(settings.init if isinstance(settings.init, str) else "k-means++", 1)
        if settings.max_iter == 0:
            return seeds, loss(seeds)
        if atoms is None:
            starts = [seeds]
        elif beyond and self.solver.scheme.codebook.mixes_atoms and stream.has_changed:
            starts = [atoms, seeds]  # stand-ins favour the old atoms, however those were placed
        else:  # after a great change, new seeds are a better start than the old atoms
            starts = [seeds if loss(seeds) < before else atoms]
        batch_size = self.solver.batch_size(self.blocks.source, len(sample))
        trained = (fit.train(start, batch_size, settings.tol).atoms for start in starts)
        settled = (fit.settle(sample, own, max_rounds=5).atoms for own in trained)
        after, found = min(((loss(own), own) for own in settled), key=itemgetter(0))
        # Atoms fit the rows that they were trained on better than they fit the others.
        luck = 0 if stream.is_whole or not stream.memory else 3 * settings.n_atoms / len(sample)
        if atoms is None or after < (1 - min(luck, 0.2)) * before:
            return found, after
        return atoms, before

    def _renumbered(
        self, old: np.ndarray, new: np.ndarray, earlier: Weighted, latest: Rows
    ) -> np.ndarray:
        """Give the atoms that live on the numbers, and the signs, that they had."""
        scheme, (rows, weights) = self.solver.scheme, earlier
        if scheme.codebook.mixes_atoms or not len(weights):
            return like_old_atoms(scheme.codebook, scheme.operators, old, new, latest)
        # Only earlier rows count, or a large new cluster would take its neighbour's number.
        was, now = (nearest.assign(rows, weights, atoms).labels for atoms in (old, new))
        return new[order_by_rows(was, now, weights, len(new))]


def without_rows(stream: Stream, atoms: np.ndarray) -> Stream:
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
    counts = np.bincount(owners, masses)[owners]
    masses *= np.where(sums.usage[owners] > 0, sums.usage[owners] / counts, 1)
    scatter = max(sums.loss - masses @ squared_lengths(offsets), 0)
    return stream.anchored(Points((atoms[owners] + offsets).astype(atoms.dtype), masses, scatter))
