"""What the pipeline is asked to solve, and the sizes that follow from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import numpy as np

from dkcode import tuning
from dkcode.fitting.fits import Spec
from dkcode.fitting.schedules import Schedule, shards
from dkcode.fitting.step import State
from dkcode.io.sources import Source
from dkcode.maths.objectives import Objective
from dkcode.maths.statistics import Score
from dkcode.runtime import Demand


class Trained(NamedTuple):
    """A start after its training; and the passes that this was worth, where a budget counts it."""

    state: State
    spent: float = 0.0


class Solution(NamedTuple):
    """What the pipeline returns."""

    atoms: np.ndarray
    score: Score
    losses: tuple[float, ...]  # the mean met in each training pass
    converged: bool
    #: YᵀY, or its diagonal, as the last steps found it.
    code_gram: np.ndarray
    #: Whether the score comes from those steps and a few blocks, and not from a pass of its own.
    is_estimate: bool = False


@dataclass(frozen=True, kw_only=True)
class Stages:
    """What `solver` and `max_iter` stand for. `solvers.py` chooses it."""

    name: str
    #: Sample: the share of the blocks that it is drawn from.
    share: float
    #: Seed and train: a `Trainer` class, and its method that trains on seeds, if any does.
    trainer: Any
    train: Callable[[Any, np.ndarray], Trained] | None
    #: Whether that method searches, and may start from better atoms than the seeds.
    is_thorough: bool
    #: See their names in `tuning`.
    rounds_to_search: int
    least_rows_an_atom: int
    whole_sample_precision: float
    #: Refine: False if the first atoms are to stay as they are.
    learns: bool
    #: The most passes that the user allows, training included; or None for the defaults below.
    pass_budget: float | None
    most_passes: int
    most_shared_passes: int
    passes_after_whole_sample: float = inf
    #: Whether each pass is one step that revives every dead atom, as in Lloyd's algorithm.
    is_textbook: bool
    #: Of `tol` and the state; and see `Alternation`.
    settled: Callable[[float, State], bool]
    escape: Callable[[State], State] | None

    def passes_left(self, spent: float, n_fits: int) -> float:
        """For refining, after training that was worth `spent` passes."""
        if self.pass_budget is None:
            return self.most_passes if n_fits == 1 else self.most_shared_passes
        is_free = self.pass_budget >= 1 and spent <= tuning.FREE_PASSES
        return self.pass_budget if is_free else self.pass_budget - spent


@dataclass(frozen=True, kw_only=True)
class Problem(Spec):
    """An objective, and how to minimise it by alternation."""

    objective: Objective
    stages: Stages
    init: str | np.ndarray
    n_init: int
    tol: float
    batch_size: int | None

    @property
    def needs_sample(self) -> bool:
        return bool(self.stages.train) or isinstance(self.init, str)

    def demand(self, rows: Source) -> Demand:
        (n_rows, width), n_atoms, share = rows.shape, self.n_atoms, self.stages.share
        sums = 8 * self.objective.numbers_in_sums(n_atoms, width)
        summary = sums + self.n_worst(rows) * width * rows.dtype.itemsize
        an_atom = tuning.TRAINING_ROWS_AN_ATOM if self.stages.train else tuning.SEEDING_ROWS_AN_ATOM
        wanted = max(an_atom * n_atoms, tuning.SAMPLE_ROWS)
        if n_rows < tuning.WHOLE_SAMPLE_FACTOR * wanted:
            wanted = n_rows
        is_hurried = bool(self.max_time) and not rows.resident
        # One start's state, the best so far, and the seeds; and their copies for sending.
        in_training = 10 * min(self.n_init, 2) + 2 * self.n_init
        search = self.relocation_bytes(n_rows, self._space(rows)[0])
        return Demand(
            row_work=self.objective.codebook.row_work(n_atoms, rows.row_entries),
            task_bytes=self.objective.codebook.scratch_bytes(n_atoms, width),
            summary_bytes=summary,
            # Each shard's sums, old and new; and the update's own arrays.
            client_bytes=2 * self._most_shards(rows) * summary + 6 * sums + search,
            training_bytes=in_training * sums + search if self.stages.train else 0,
            least_sample=min(tuning.least_sample(n_atoms), n_rows) if self.needs_sample else 0,
            wanted_sample=wanted if self.needs_sample else 0,
            rereads=share == 1 and not is_hurried,
            is_partial=share < 1 or is_hurried,
        )

    def relocation_bytes(self, n_rows: int, width: int) -> int:
        """For k-means' search among that many rows, or 0 if it has none."""
        is_plain = self.objective.is_kmeans and not self.objective.has_atoms_off_means
        # The rows and the chains' bounds, old and new, are in float64.
        n_numbers = n_rows * (width + 2 * tuning.RELOCATION_CHAINS * (self.n_atoms + 4))
        is_small = n_rows <= tuning.RELOCATION_ROWS and n_numbers <= tuning.RELOCATION_NUMBERS
        return 8 * n_numbers if is_plain and is_small and self.stages.is_thorough else 0

    def given_atoms(self, dtype: np.dtype) -> Any:
        """`init`, for rows of this type; None if it is a name."""
        if isinstance(atoms := self.init, str):
            return None
        if self.stages.learns:
            return self.objective.operators.project(atoms.astype(dtype)).astype(dtype, copy=False)
        # The fused one-hot path works in the rows' type; the others take atoms as they are.
        return atoms.astype(np.result_type(atoms, dtype) if self.objective.mixes_atoms else dtype)

    def batch_rows(self, width: int, row_entries: int, n_rows: int, effort: float = 1) -> int:
        """The size of a minibatch, among that many rows of the data."""
        width, entries = self.objective.space(width, row_entries)
        work = self.objective.codebook.row_work(self.n_atoms, entries)
        sizes = n_rows, self.n_atoms, width, work
        return self.batch_size or tuning.batch_size(*sizes, self.objective.mixes_atoms, effort)

    def n_worst(self, rows: Source) -> int:
        if self.stages.is_textbook:
            return self.n_atoms
        return tuning.worst_rows_of_pass(self._space(rows)[0])

    def schedule(self, rows: Source, n_blocks: int) -> Schedule:
        """Of the passes over all rows."""
        n_batches = rows.shape[0] // self.batch_rows(rows.shape[1], rows.row_entries, rows.shape[0])
        possible = min(n_blocks // tuning.BLOCKS_A_SHARD, n_batches)
        return shards(n_blocks, min(max(possible, 1), self._most_shards(rows)))

    def _most_shards(self, rows: Source) -> int:
        # The best iterate of a greedy encoder is known only if a pass uses one set of atoms.
        if self.stages.is_textbook or not self.objective.codebook.is_exact:
            return 1
        width = self._space(rows)[0]
        return tuning.most_shards(self.objective.numbers_in_sums(self.n_atoms, width))

    def _space(self, rows: Source) -> tuple[int, int]:
        return self.objective.space(rows.shape[1], rows.row_entries)


#: They differ only in K, the largest last, and share every read.
Problems = Sequence[Problem]
