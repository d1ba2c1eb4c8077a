"""The one step, with parts other than those of k-means plugged in."""

import numpy as np
import pytest
from helpers import blobs, true_loss

from dkcode.codebooks import Linear, OneHot
from dkcode.fitting.schedules import moving_average, shards
from dkcode.fitting.step import Alternation, Scheme
from dkcode.io.sources import ArraySource
from dkcode.maths.operators import FreeAtoms, UnitAtoms
from dkcode.runtime.blocks import Blocks
from dkcode.runtime.plan import TASK_WORK, Demand
from dkcode.runtime.progress import Progress


def many_blocks(rows):
    return Blocks.open(ArraySource(rows), None, Demand(row_work=TASK_WORK), Progress("test"))


@pytest.mark.parametrize("operators", [FreeAtoms(), UnitAtoms()])
def test_a_linear_codebook_finds_the_principal_subspace(operators):
    rows = blobs(640, 6) * [5, 4, 1, 1, 1, 1]
    blocks = many_blocks(rows)
    start = operators.project(np.vstack([rows[0], rows[1]]))
    state = Alternation(Scheme(Linear(), operators), blocks, shards(len(blocks), 1)).run(start, 40)
    best = np.square(np.linalg.svd(rows, compute_uv=False)[2:]).sum() / len(rows)
    assert state.losses[-1] == pytest.approx(best)
    assert (np.diff(state.losses) < 1e-12).all()


def test_a_dead_atom_of_a_linear_codebook_is_revived():
    rows = blobs(640, 3)
    blocks, start = many_blocks(rows), np.diag([1.0, 1.0, 0.0])
    step = Alternation(Scheme(Linear(), FreeAtoms()), blocks, shards(len(blocks), 1))
    assert step.run(start, 2).losses[-1] < 1e-20


def test_shards_of_sorted_rows_never_raise_the_loss_and_beat_full_passes():
    rows = blobs(6400, 2, 20)
    start, rows = rows[:20], rows[np.argsort(rows[:, 0])]
    blocks, scheme = many_blocks(rows), Scheme(OneHot(), FreeAtoms())
    full, sharded = (
        Alternation(scheme, blocks, shards(len(blocks), n)).run(start, 6) for n in (1, 8)
    )
    assert (np.diff(sharded.losses) < 0).all()
    assert true_loss(rows, sharded.atoms) < true_loss(rows, full.atoms)


@pytest.mark.parametrize("schedule", [shards(12, 3), moving_average(3, 4, 3, 4, seed=0)])
def test_every_round_reads_every_block_once(schedule):
    for first in (0, 3, 6):
        read = [block for step in range(first, first + 3) for block in schedule.batch(step).blocks]
        assert sorted(read) == list(range(12))
