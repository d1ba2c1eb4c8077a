"""The one step, with parts other than those of k-means plugged in."""

import numpy as np
import pytest
from helpers import blobs, true_loss

from dkcode import open_data, tuning
from dkcode.codebooks import Linear, OneHot
from dkcode.fitting.schedules import moving_average, shards
from dkcode.fitting.step import Alternation, alternate, reader
from dkcode.maths.objectives import objective_of
from dkcode.operators import FreeAtoms, UnitAtoms
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.plan import Demand
from dkcode.runtime.run import Run


def fitted(codebook, operators, rows, start, n_rounds, n_shards=1):
    """The last state of a fit to the rows in many blocks."""
    with Run("test") as run:
        blocks = Blocks.planned(open_data(rows).source, None, Demand(tuning.TASK_WORK), run)
        objective, schedule = objective_of(codebook, operators), shards(len(blocks), n_shards)
        rule = Alternation(objective, schedule, n_rounds * n_shards, tuning.WORST_ROWS)
        return alternate([rule], [start], reader(blocks, run), run)[0]


@pytest.mark.parametrize("operators", [FreeAtoms(), UnitAtoms()])
def test_a_linear_codebook_finds_the_principal_subspace(operators):
    rows = blobs(640, 6) * [5, 4, 1, 1, 1, 1]
    start = operators.project(np.vstack([rows[0], rows[1]]))
    state = fitted(Linear(), operators, rows, start, 40)
    best = np.square(np.linalg.svd(rows, compute_uv=False)[2:]).sum() / len(rows)
    assert state.losses[-1] == pytest.approx(best)
    assert (np.diff(state.losses) < 1e-12).all()


def test_a_dead_atom_of_a_linear_codebook_is_revived():
    rows, start = blobs(640, 3), np.diag([1.0, 1.0, 0.0])
    assert fitted(Linear(), FreeAtoms(), rows, start, 2).losses[-1] < 1e-20


def test_shards_of_sorted_rows_never_raise_the_loss_and_beat_full_passes():
    rows = blobs(6400, 2, 20)
    start, rows = rows[:20], rows[np.argsort(rows[:, 0])]
    full, sharded = (fitted(OneHot(), FreeAtoms(), rows, start, 6, n) for n in (1, 8))
    assert (np.diff(sharded.losses) < 0).all()
    assert true_loss(rows, sharded.atoms) < true_loss(rows, full.atoms)


@pytest.mark.parametrize("schedule", [shards(12, 3), moving_average(3, 4, 3, 4, seed=0)])
def test_every_round_reads_every_block_once(schedule):
    for first in (0, 3, 6):
        read = [block for step in range(first, first + 3) for block in schedule.batch(step).blocks]
        assert sorted(read) == list(range(12))
