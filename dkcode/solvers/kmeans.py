"""k-means on the whole data: plan, sample, refine, score."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dkcode.core.codebooks import OneHot
from dkcode.core.moves import move_atoms, propose_outliers
from dkcode.core.nearest import assign, row_work, scratch_bytes
from dkcode.core.operators import FreeAtoms, UnitAtoms, unit_rows
from dkcode.core.statistics import Statistics
from dkcode.data.blas import one_blas_thread
from dkcode.data.blocks import Block, Blocks
from dkcode.data.plan import Demand
from dkcode.data.progress import Progress
from dkcode.data.sampling import draw_sample
from dkcode.data.sources import Source
from dkcode.solvers.alternation import Alternation, Scheme, State, levelled_off
from dkcode.solvers.kmeans_sample import SampleFit, default_batch_size
from dkcode.solvers.schedules import shards

_SAMPLE_ROWS_AN_ATOM = 2048
# With the sampling pass and the scoring pass, a default fit reads the data at most 8 times.
_REFINING_PASSES = 6
_LLOYD_PASSES = 300


@dataclass(frozen=True)
class Score:
    """How well atoms fit all rows."""

    loss: float
    counts: np.ndarray
    labels: tuple[np.ndarray, ...]  # by block, if they were asked for

    def __add__(self, other: Self) -> Self:
        loss, counts = self.loss + other.loss, self.counts + other.counts
        return type(self)(loss, counts, self.labels + other.labels)


class Clustering(NamedTuple):
    state: State
    score: Score
    n_passes: int


@dataclass(frozen=True)
class KMeansSolver:
    """The checked parameters of a fit; `KMeans` describes them."""

    n_atoms: int
    solver: str
    init: str | np.ndarray
    n_init: int
    max_iter: int | None
    tol: float
    batch_size: int | None
    spherical: bool

    def fit(
        self,
        rows: Source,
        weights: Source | None,
        rng: np.random.Generator,
        progress: Progress,
        report: Callable[[int, float], None],
    ) -> Clustering:
        """`report` is given each iteration's number and mean loss."""
        prepare = on_sphere if self.spherical else None
        blocks = Blocks.open(rows, weights, self._demand(rows), progress, prepare)
        refine = self._refinement(blocks)

        def observe(state: State) -> None:
            if state.n_steps % refine.schedule.n_steps == 0:
                report(len(state.losses), state.losses[-1])

        def finish(atoms: np.ndarray) -> tuple[State, Score]:
            state = refine.run(atoms, self._max_passes, [observe])
            return state, blocks.reduce(partial(score_block, state.atoms, not rows.lazy))

        with one_blas_thread():
            starts = self._starts(blocks, rng)
            state, score = min(map(finish, starts), key=lambda result: result[1].loss)
        return Clustering(state, score, blocks.passes)

    @property
    def _scheme(self) -> Scheme:
        return Scheme(OneHot(), UnitAtoms() if self.spherical else FreeAtoms())

    @property
    def _max_passes(self) -> int:
        default = _LLOYD_PASSES if self.solver == "full" else _REFINING_PASSES
        return default if self.max_iter is None else self.max_iter

    @property
    def _trains_on_sample(self) -> bool:
        return self.solver != "full" and self.max_iter != 0

    def _batch_size(self, width: int) -> int:
        return self.batch_size or default_batch_size(self.n_atoms, width)

    def _n_worst(self, width: int) -> int:
        # Lloyd's algorithm repairs every empty cluster at once; the others look for rare clusters.
        return self.n_atoms if self.solver == "full" else min(max(2**15 // width, 16), 256)

    def _most_shards(self, width: int) -> int:
        return 1 if self.solver == "full" else min(max(2**23 // (self.n_atoms * width), 1), 8)

    def _demand(self, rows: Source) -> Demand:
        n_rows, width = rows.shape
        sums = 8 * self.n_atoms * width
        summary = sums + self._n_worst(width) * width * rows.dtype.itemsize
        samples = self._trains_on_sample or isinstance(self.init, str)
        rows_an_atom = _SAMPLE_ROWS_AN_ATOM if self._trains_on_sample else 128
        wanted = max(rows_an_atom * self.n_atoms, 2**16)
        return Demand(
            row_work=row_work(self.n_atoms, width),
            row_bytes=self.spherical * width * rows.dtype.itemsize,
            task_bytes=scratch_bytes(self.n_atoms, width),
            summary_bytes=summary,
            client_bytes=2 * self._most_shards(width) * summary + 6 * sums,
            least_sample=samples * min(max(4 * self.n_atoms, 64), n_rows),
            # Most of the data costs more to pick out than all of it.
            wanted_sample=samples * (n_rows if n_rows < 1.5 * wanted else wanted),
            rereads=True,
        )

    def _starts(self, blocks: Blocks, rng: np.random.Generator) -> list[np.ndarray]:
        """Return the atoms from which to refine on all rows."""
        given = None
        if not isinstance(self.init, str):
            given = self._scheme.operators.project(self.init.astype(blocks.source.dtype))
            if not self._trains_on_sample:
                return [given]
        fit = SampleFit(self._scheme, draw_sample(blocks, rng), self.n_atoms, rng)
        effort = 1 if self._trains_on_sample else 4
        starts = [
            fit.seed(str(self.init), effort) if given is None else given for _ in range(self.n_init)
        ]
        if not self._trains_on_sample:
            return starts
        batch_size, search = self._batch_size(blocks.width), self.solver == "auto"
        trained = [fit.train(atoms, batch_size, search) for atoms in starts]
        return [min(trained, key=fit.loss)] if self.n_init > 1 else trained

    def _refinement(self, blocks: Blocks) -> Alternation:
        # A shard has several blocks, to keep several workers busy.
        possible = min(len(blocks) // 8, blocks.n_rows // self._batch_size(blocks.width))
        schedule = shards(len(blocks), min(max(possible, 1), self._most_shards(blocks.width)))
        is_lloyd = self.solver == "full"
        return Alternation(
            self._scheme,
            blocks,
            schedule,
            settled=partial(_barely_moved if is_lloyd else levelled_off, self.tol),
            n_worst=self._n_worst(blocks.width),
            escape=None if is_lloyd else _claim_rare_clusters,
        )


def on_sphere(block: Block) -> Block:
    """Scale rows to length one. A zero row has no direction, so it loses its weight."""
    rows, has_direction = unit_rows(block.rows)
    return Block(rows, block.weights * has_direction, block.start)


def score_block(atoms: np.ndarray, with_labels: bool, block: Block) -> Score:
    labels, errors, counts, _ = assign(block.rows, block.weights, atoms)
    return Score(block.weights @ errors, counts, (labels,) if with_labels else ())


def _claim_rare_clusters(state: State) -> np.ndarray:
    """Give atoms to far rows that the sample missed, wherever that lowers the loss."""
    statistics = state.statistics
    return move_atoms(state.atoms, statistics.usage, propose_outliers(statistics.worst))


def _barely_moved(tol: float, statistics: Statistics, atoms: np.ndarray, shift: np.ndarray) -> bool:
    """scikit-learn's rule: the squared shift is at most `tol` times the mean column variance."""
    atoms, shares = atoms.astype(np.float64), statistics.usage / statistics.weight
    within = max(statistics.mean_loss - shares @ np.square(shift).sum(axis=1), 0)
    variance = within + shares @ np.square(atoms - shares @ atoms).sum(axis=1)
    rounding = 1e-30 * np.vdot(atoms, atoms) + 1e-26 * statistics.mean_loss
    return bool(np.vdot(shift, shift) <= tol * variance / atoms.shape[1] + rounding)
