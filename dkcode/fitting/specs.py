"""What a scheme's fit needs at each stage: plan, sample, refine, score."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import ClassVar, NamedTuple, Self

import numpy as np

from dkcode.fitting.reading_budget import share_to_read
from dkcode.fitting.schedules import Schedule, shards
from dkcode.fitting.step import Alternation, Scheme, State, stopped_falling
from dkcode.fitting.training import SampleFit
from dkcode.io.sources import Source
from dkcode.maths.codebooks.base import Codebook
from dkcode.maths.statistics import Statistics
from dkcode.matrices import Rows, squared_lengths
from dkcode.records import recorded
from dkcode.runtime.blocks import Block, Blocks
from dkcode.runtime.plan import TASK_WORK, Demand
from dkcode.runtime.sample import Sample, Weighted, draw_sample

_SAMPLE_ROWS = 2**16
_SAMPLE_ROWS_AN_ATOM = 2048


@recorded
@dataclass(frozen=True)
class Score:
    """How well atoms fit all rows, in weighted sums."""

    loss: float
    penalty: float
    weight: float
    usage: np.ndarray  # (K,) the squares of each atom's coefficients
    labels: tuple[np.ndarray, ...] = ()  # by block, if they were asked for
    #: The rows' weight, their squared lengths, and then the rows: what the mean's loss needs.
    totals: np.ndarray | float = 0.0

    @classmethod
    def of(cls, sums: Statistics) -> Self:
        return cls(sums.loss - 2 * sums.penalty, sums.penalty, sums.weight, sums.usage)

    @property
    def total(self) -> float:
        """What a fit minimises, on the scale of `Statistics.loss`."""
        return self.loss + 2 * self.penalty

    def __add__(self, other: Self) -> Self:
        return type(self)(*(value + vars(other)[name] for name, value in vars(self).items()))


class Fit(NamedTuple):
    atoms: np.ndarray
    score: Score
    losses: tuple[float, ...]  # the mean met in each training pass
    converged: bool
    #: YᵀY, or its diagonal, as the last steps found it.
    code_gram: np.ndarray
    #: Whether the score comes from those steps and a few blocks, and not from a pass of its own.
    is_estimate: bool = False


@recorded
class Start(NamedTuple):
    state: State
    #: The training so far, in passes, where a budget counts it.
    spent: float = 0.0


@dataclass(frozen=True)
class Settings:
    """The checked parameters of a fit; the estimators describe them."""

    n_atoms: int
    solver: str
    init: str | np.ndarray
    n_init: int
    max_iter: float | None
    tol: float
    batch_size: int | None
    is_timed: bool = False

    @property
    def trains_on_sample(self) -> bool:
        return self.solver != "full" and self.max_iter != 0

    def draw(self, blocks: Blocks, rng: np.random.Generator) -> Sample:
        share = share_to_read(blocks, self.max_iter, 1 / 3)
        return draw_sample(blocks, rng, share, on_workers=self.solver == "minibatch")


@dataclass(frozen=True)
class SchemeSolver:
    """Fits any scheme by alternation."""

    scheme: Scheme
    settings: Settings
    sample_fit: ClassVar[type[SampleFit]] = SampleFit
    #: Training on a sample that holds every row leaves little for further passes to gain.
    passes_after_whole_sample: ClassVar[int] = 0

    def demand(self, rows: Source) -> Demand:
        (n_rows, width), settings = rows.shape, self.settings
        n_atoms, codebook = settings.n_atoms, self.scheme.codebook
        sums = 8 * n_atoms * (width + n_atoms * codebook.mixes_atoms)
        summary = sums + self._n_worst(width) * width * rows.dtype.itemsize
        samples = settings.trains_on_sample or isinstance(settings.init, str)
        rows_an_atom = _SAMPLE_ROWS_AN_ATOM if settings.trains_on_sample else 128
        wanted = max(rows_an_atom * n_atoms, _SAMPLE_ROWS)
        return Demand(
            row_work=codebook.row_work(n_atoms, rows.row_entries),
            task_bytes=codebook.scratch_bytes(n_atoms, width),
            summary_bytes=summary,
            client_bytes=2 * self._most_shards(width) * summary + 6 * sums,
            least_sample=samples * min(max(4 * n_atoms, 64), n_rows),
            # Most of the data costs more to pick out than all of it.
            wanted_sample=samples * (n_rows if n_rows < 1.5 * wanted else wanted),
            rereads=(settings.max_iter or 1) >= 1 and (rows.resident or not settings.is_timed),
            is_partial=0 < (settings.max_iter or 0) < 1
            or (settings.is_timed and not rows.resident),
            solver=settings.solver,
        )

    def starts(
        self,
        blocks: Blocks,
        draw: Callable[[], Sample],
        rng: np.random.Generator,
        observe: Callable[[State], None],
    ) -> list[Start]:
        """Return the states from which to refine on all rows."""
        settings, given = self.settings, None
        if not isinstance(settings.init, str):
            given = self.from_given(settings.init, blocks.source.dtype)
            if not settings.trains_on_sample:
                return [Start(State(given, given))]
        sample = draw()
        fit = self.sample_fit(self.scheme, sample, settings.n_atoms, rng, observe)
        effort = 1 if settings.trains_on_sample else 4
        starts = [
            fit.seed(str(settings.init), effort) if given is None else given
            for _ in range(settings.n_init)
        ]
        if not settings.trains_on_sample:
            return [Start(State(atoms, atoms)) for atoms in starts]
        batch_size = self.batch_size(blocks.source, len(sample))
        if settings.solver == "auto":
            trained = [Start(fit.train(atoms, batch_size, settings.tol)) for atoms in starts]
        else:
            # Steps on a cluster each wait for the scheduler, so they must not be too many.
            batch_size = settings.batch_size or max(batch_size, len(sample) // 64)
            most_rows = (settings.max_iter or inf) * blocks.n_weighted
            results = (fit.minibatches(atoms, batch_size, most_rows) for atoms in starts)
            trained = [Start(state, n_rows / blocks.n_weighted) for state, n_rows in results]
        if len(trained) == 1:
            return trained
        rows = sample.blocks(8)
        return [min(trained, key=lambda s: rows.reduce(self.scorer(rows, s.state.atoms)).total)]

    def draw(self, blocks: Blocks, rng: np.random.Generator) -> Sample:
        return self.settings.draw(blocks, rng)

    def loss_beyond_sample(self) -> float:
        """The mean loss that steps on the sample cannot see."""
        return 0.0

    def _shape(self, rows: Source) -> tuple[int, int]:
        """The width of the atoms, and how many entries a row has in their space."""
        return rows.shape[1], rows.row_entries

    def from_given(self, atoms: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if self.settings.max_iter != 0:
            return self.scheme.operators.project(atoms.astype(dtype)).astype(dtype, copy=False)
        # The fused one-hot path works in the rows' type; the others take atoms as they are.
        return atoms.astype(
            np.result_type(atoms, dtype) if self.scheme.codebook.mixes_atoms else dtype
        )

    def scorer(self, blocks: Blocks, atoms: np.ndarray) -> Callable[[Block], Score]:
        return partial(score_block, self.scheme.codebook, atoms)

    def alternation(self, blocks: Blocks) -> Alternation:
        patience = 1 if self.scheme.codebook.is_exact else 5
        settled = partial(stopped_falling, self.settings.tol, patience)
        n_worst = self._n_worst(self._shape(blocks.source)[0])
        return Alternation(self.scheme, blocks, self._shards(blocks), settled, n_worst)

    def enough_passes(self, blocks: Blocks) -> float:
        """After this many, a fit goes on only if it has just moved atoms by hand."""
        settings, is_whole = self.settings, blocks.plan.sample_rows >= blocks.n_weighted
        is_default = settings.solver == "auto" and settings.max_iter is None
        is_enough = is_default and is_whole and not settings.is_timed
        return self.passes_after_whole_sample if is_enough else inf

    def batch_size(self, rows: Source, n_rows: int) -> int:
        """With fewer rows an atom, atoms settle on single rows; with less work, threads idle."""
        n_atoms, codebook = self.settings.n_atoms, self.scheme.codebook
        width, entries = self._shape(rows)
        least, n_tasks = (8 * n_atoms, 1) if codebook.mixes_atoms else (32 * n_atoms, 2)
        work = max(n_tasks * TASK_WORK, 2 * self.scheme.update_work(n_atoms, width))
        worthwhile = work // codebook.row_work(n_atoms, entries)
        least = min(least, max(n_rows // 6, 8 * n_atoms))  # few rows still give several steps
        return self.settings.batch_size or max(least, min(worthwhile, 2**14))

    def _n_worst(self, width: int) -> int:
        # Full passes revive every dead atom at once; the others look for rare rows.
        is_full = self.settings.solver == "full"
        return self.settings.n_atoms if is_full else min(max(2**15 // width, 16), 256)

    def _most_shards(self, width: int) -> int:
        # The best iterate of a greedy encoder is known only if a pass uses one set of atoms.
        if self.settings.solver == "full" or not self.scheme.codebook.is_exact:
            return 1
        n_atoms = self.settings.n_atoms
        numbers = n_atoms * (width + n_atoms * self.scheme.codebook.mixes_atoms)
        return min(max(2**22 // numbers, 1), 8)

    def _shards(self, blocks: Blocks) -> Schedule:
        # A shard has several blocks, to keep several workers busy.
        n_batches = blocks.n_rows // self.batch_size(blocks.source, blocks.n_rows)
        possible = min(len(blocks) // 8, n_batches)
        most = self._most_shards(self._shape(blocks.source)[0])
        return shards(len(blocks), min(max(possible, 1), most))


def score_block(codebook: Codebook, atoms: np.ndarray, block: Block) -> Score:
    loss, penalty, usage = 0.0, 0.0, np.zeros(len(atoms))
    totals = np.zeros(2 + atoms.shape[1])
    for tile in codebook.tiles(block.rows, atoms):
        weights = block.weights[tile.part]
        loss += weights @ tile.errors(tile.compact_codes())
        penalty += weights @ codebook.penalty(tile.codes)
        usage += weights @ np.square(tile.codes)
        totals += _totals(tile.rows, weights, tile.squared_lengths)
    return Score(loss, penalty, block.weights.sum(), usage, totals=totals)


def mean_totals(sample: Weighted) -> np.ndarray:
    """`Score.totals` for a weight of one."""
    totals = _totals(*sample, squared_lengths(sample.rows))
    return totals / totals[0]


def _totals(rows: Rows, weights: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return np.hstack([weights.sum(), weights @ squares, weights @ rows])
