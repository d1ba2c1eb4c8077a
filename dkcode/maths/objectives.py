"""An objective is a loss with its constraints. It owns its sums, and the update from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dkcode.backends.binding import Backend, Routine
from dkcode.maths.codebooks.base import Codebook, Summariser
from dkcode.maths.codebooks.named import OneHot
from dkcode.maths.operators import FreeAtoms, OperatorClass
from dkcode.maths.statistics import Score, Statistics, totals_of
from dkcode.maths.tiles import Tiler
from dkcode.matrices import Block, squared_lengths

SumsOf = Callable[[Block], Statistics]
ScoreOf = Callable[[Block], Score]


@dataclass(frozen=True)
class Objective:
    """The sum of ‖x − yT‖² + 2·penalty(y), over codes y of a codebook and atoms T of a class."""

    #: Whether it is the plain loss of k-means, which that scheme's moves and stopping rules assume.
    is_kmeans: ClassVar[bool] = False
    codebook: Codebook
    operators: OperatorClass

    def summariser(self, atoms: np.ndarray, n_worst: int, sparse: bool) -> SumsOf:
        """Return the function of a block from whose sum `update` works."""
        bind = _bind_own_sums if self.codebook.has_own_sums else self._bind
        return partial(sums_by, Routine(bind, self.codebook, atoms, n_worst, sparse))

    def scorer(self, atoms: np.ndarray, sparse: bool, with_labels: bool) -> ScoreOf:
        """Return the function of a block that says how well the atoms fit it."""
        return partial(_score_tiles, self.codebook, Routine(Tiler, self.codebook, atoms, sparse))

    def update(self, atoms: np.ndarray, sums: Statistics) -> np.ndarray:
        """Return better atoms. Those that no code uses start again from the worst rows."""
        dead = (sums.usage == 0).nonzero()[0]
        if self.mixes_atoms and len(rows := sums.worst.rows[: len(dead)]):
            atoms = atoms.copy()  # no code uses these atoms, so the sums still hold
            atoms[dead[: len(rows)]] = self.operators.adopt(rows)
        return self.operators.update(atoms, sums)

    def recode(self, sums: Statistics, atoms: np.ndarray, dead: np.ndarray) -> Statistics:
        """Before an update, hand the worst rows to the `dead` atoms, if their codes can be told."""
        return self.codebook.recode(sums, atoms, dead)

    @property
    def mixes_atoms(self) -> bool:
        return self.codebook.mixes_atoms

    @property
    def has_atoms_off_means(self) -> bool:
        """Whether it has clusters whose best atoms are not their means, as on the sphere."""
        return self.is_kmeans and not isinstance(self.operators, FreeAtoms)

    @property
    def reported_scale(self) -> float:
        """With a penalty, users know the objective as half the error plus the penalty."""
        return 0.5 if self.codebook.is_penalised else 1.0

    def numbers_in_sums(self, n_atoms: int, width: int) -> int:
        return n_atoms * (width + n_atoms if self.mixes_atoms else width)

    @staticmethod
    def _bind(backend: Backend, codebook: Any, atoms: Any, n_worst: int, sparse: bool) -> Any:
        """Return a function from rows and their weights to their sums."""
        return partial(Tiler(backend, codebook, atoms, sparse).statistics, n_worst=n_worst)

    # The rest matters where atoms lie in another space than the rows, as with a kernel.

    def space(self, width: int, n_entries: int) -> tuple[int, int]:
        """For rows of this width and this many stored entries: the same in the atoms' space."""
        return width, n_entries

    def on_sample(self) -> tuple[Objective, float]:
        """The objective for a sample in the atoms' space, and the mean loss that it cannot see."""
        return self, 0.0


@dataclass(frozen=True)
class NearestAtom(Objective):
    """k-means, whose sums come from one fused routine with no codes in between."""

    is_kmeans = True

    def scorer(self, atoms: np.ndarray, sparse: bool, with_labels: bool) -> ScoreOf:
        with_residuals = self.has_atoms_off_means
        return partial(_score_matches, matching(atoms), atoms, with_labels, with_residuals)

    @staticmethod
    def _bind(backend: Backend, codebook: Any, atoms: Any, n_worst: int, sparse: bool) -> Any:
        return partial(Statistics.of_matches, backend.matcher(atoms), n_worst)


def objective_of(codebook: Codebook, operators: OperatorClass) -> Objective:
    is_nearest = isinstance(codebook, OneHot) and type(codebook).encode is OneHot.encode
    return (NearestAtom if is_nearest else Objective)(codebook, operators)


def matching(atoms: np.ndarray) -> Routine:
    """Return a routine that matches rows of the atoms' type, given their weights."""
    return Routine(_bind_matcher, atoms)


def _bind_matcher(backend: Backend, atoms: np.ndarray) -> Any:
    return backend.matcher(atoms)


def _bind_own_sums(backend: Backend, codebook: Codebook, *arguments: Any) -> Summariser:
    return codebook.summariser(*arguments)


def sums_by(summarise: Routine, block: Block) -> Statistics:
    return summarise.bound(block.rows, block.weights)


def _score_tiles(codebook: Codebook, tiler: Routine, block: Block) -> Score:
    loss, penalty = 0.0, 0.0
    usage: Any = 0.0
    totals: Any = 0.0
    for tile in tiler.bound(block.rows):
        weights = block.weights[tile.part]
        loss += weights @ tile.errors(tile.compact_codes())
        penalty += weights @ codebook.penalty(tile.codes)
        usage += weights @ np.square(tile.codes)
        totals += totals_of(tile.rows, weights, tile.squared_lengths)
    return Score(loss, penalty, block.weights.sum(), usage, totals=totals)


def _score_matches(
    match: Routine, atoms: np.ndarray, with_labels: bool, with_residuals: bool, block: Block
) -> Score:
    labels, errors, counts, residuals = match.bound(block.rows, block.weights)
    loss = np.dot(block.weights, errors)
    # The clusters' sums give those of the rows, with no other look at them.
    energy = loss + 2 * np.einsum("ij,ij", residuals, atoms) + counts @ squared_lengths(atoms)
    sums = np.einsum("i,ij->j", counts, atoms) + residuals.sum(axis=0)
    totals = np.hstack([counts.sum(), energy, sums])
    score = Score(loss, 0.0, counts.sum(), counts, (labels,) if with_labels else (), totals)
    return replace(score, residuals=residuals) if with_residuals else score
